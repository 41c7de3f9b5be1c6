//! A port's QP1, as a client of the administrator.

use super::*;

pub struct Client<'a>(pub SpecialQp<'a>);

impl<'a> Client<'a> {
    pub fn new(host: &'a Host) -> Self {
        Self(SpecialQp::new(host, QpType::Qp1))
    }

    pub fn exchange(&self, request: &SaMad) -> SaMad {
        *self.0.exchange(SWITCH_LID, request.as_bytes()).view()
    }

    pub fn one<R: Attribute>(&self, method: Method, mask: u64, record: &R) -> Result<R, u16> {
        let answer = self.exchange(&SaMad::request(method, mask, record));
        assert_eq!(answer.header.method, method.response());
        if answer.header.status == 0 {
            Ok(*overlay(&answer.data))
        } else {
            Err(answer.header.status.get())
        }
    }

    pub fn steer(&self, mut segment: SaMad, kind: Kind, number: u32, window_end: u32) {
        segment.header.method.0 &= !Method::RESPONSE_BIT;
        segment.rmpp = RmppHeader::new(kind, 0, number, window_end);
        self.0.send(SWITCH_LID, segment.as_bytes());
    }

    pub fn table<R: Attribute>(&self, mask: u64, record: &R) -> Vec<R> {
        self.collect(&SaMad::request(Method::GET_TABLE, mask, record))
    }

    pub fn trusted_table<R: Attribute>(&self, mask: u64, record: &R) -> Vec<R> {
        self.collect(
            &SaMad::request(Method::GET_TABLE, mask, record).with(|it| it.sa.sm_key.set(1)),
        )
    }

    pub fn create(&self, record: Member) -> Result<Member, u16> {
        self.one(Method::SET, Member::TO_JOIN | Member::TO_CREATE, &record)
    }

    pub fn join(&self, record: Member) -> Result<Member, u16> {
        self.one(Method::SET, Member::TO_JOIN, &record)
    }

    pub fn leave(&self, record: Member) -> Result<Member, u16> {
        self.one(Method::DELETE, Member::TO_JOIN, &record)
    }

    /// Whatever comes before the answer to a further request.
    pub fn unread(&self) -> Vec<SaMad> {
        self.0
            .send(SWITCH_LID, SaMad::request(Method::GET, 0, &ClassPortInfo::default()).as_bytes());
        let mads = std::iter::repeat_with(|| *self.0.receive().view::<SaMad>());
        mads.take_while(|mad| mad.header.attribute_id != ClassPortInfo::ID).collect()
    }

    pub fn collect<R: Attribute>(&self, request: &SaMad) -> Vec<R> {
        self.collect_from(self.exchange(request))
    }

    /// Receives a table with a window of four segments, and checks its lengths.
    pub fn collect_from<R: Attribute>(&self, first: SaMad) -> Vec<R> {
        assert_eq!(
            (first.header.status.get(), first.rmpp.flags() & flags::FIRST),
            (0, flags::FIRST)
        );
        let (mut segment, mut bytes, mut received) = (first, Vec::new(), 0);
        loop {
            // A slow test may see a segment again.
            if segment.rmpp.segment == received + 1 {
                received += 1;
                let last = segment.rmpp.flags() & flags::LAST != 0;
                bytes.extend(
                    &segment.data[..if last {
                        segment.rmpp.length_or_window.get() as usize - 20
                    } else {
                        200
                    }],
                );
                if last || received % 4 == 1 {
                    self.steer(segment, Kind::ACK, received, received + 4);
                }
                if last {
                    break;
                }
            }
            segment = *self.0.receive().view();
        }
        assert_eq!(
            first.rmpp.length_or_window.get() as usize,
            bytes.len() + 20 * received as usize
        );
        // Segments may have been sent again.
        self.unread();
        let stride = usize::from(first.sa.attribute_offset.get()) * 8;
        assert_eq!(stride == 0, bytes.is_empty());
        bytes
            .chunks(stride.max(1))
            .map(|record| R::read_from_prefix(record).ok().unwrap().0)
            .collect()
    }
}
