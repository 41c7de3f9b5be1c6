//! The sending side of a transfer. The fields have the names that Linux's `mad_rmpp.c` gives them.

use super::{Kind, RmppHeader, RmppMad, SEGMENT_PAYLOAD, Status, flags, header_size};
use crate::mad::{Class, MAD_SIZE};

/// The window of one message. Its owner keeps the data, the timer and the count of retries.
///
/// The owner sends while [`can_send`](Self::can_send) holds, passes on each ACK, and calls
/// [`rewind`](Self::rewind) when it has waited too long for one. Segments count from 1.
///
/// ```
/// use iba::mad::Class;
/// use iba::mad::rmpp::{Kind, RmppHeader, RmppMad, Sender};
///
/// let (table, mut segment) = ([7; 300], RmppMad::default());
/// let mut sender = Sender::new(Class::SUBNET_ADMINISTRATION, 300);
/// for number in [1, 2] {
///     sender.write_next(&table, &mut segment).unwrap();
///     assert!(!sender.can_send());
///     sender.process_ack(&RmppHeader::new(Kind::ACK, 0, number, number + 1)).unwrap();
/// }
/// assert!(sender.is_complete());
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    /// The bytes of the message that follow its headers.
    data_length: u32,
    /// How many of them fit in a segment.
    seg_size: u32,
    seg_count: u32,
    /// The segment before the one that is sent next.
    seg_num: u32,
    /// The last segment that the receiver has allowed.
    newwin: u32,
    last_ack: u32,
    /// The greatest `seg_num` so far, which no ACK can exceed.
    highest_sent: u32,
    /// The greatest `last_ack` so far. It differs only after the whole message has been rewound.
    highest_ack: u32,
}

/// What a valid ACK has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ack {
    /// Nothing: it is a duplicate, or has been overtaken.
    Old,
    /// The window has moved, but no segment is acknowledged for the first time.
    Window,
    /// A segment is acknowledged for the first time. Only this should renew the retries, or a receiver that
    /// acknowledges a request and never answers it could have it sent for ever.
    Progress,
}

impl Sender {
    /// The sender of a message of `class` with `data_length` bytes after its [headers](header_size).
    pub fn new(class: Class, data_length: u32) -> Self {
        let seg_size = (MAD_SIZE - header_size(class)) as u32;
        Self {
            data_length,
            seg_size,
            seg_count: data_length.div_ceil(seg_size).max(1),
            seg_num: 0,
            newwin: 1,
            last_ack: 0,
            highest_sent: 0,
            highest_ack: 0,
        }
    }

    /// How many segments the message has. One without data has one.
    pub fn seg_count(&self) -> u32 {
        self.seg_count
    }

    /// How many segments have been sent since the last one that is acknowledged.
    pub fn in_flight(&self) -> u32 {
        self.seg_num - self.last_ack
    }

    /// Whether the window has room for another segment.
    pub fn can_send(&self) -> bool {
        self.seg_num < self.newwin
    }

    /// Whether the last segment is acknowledged.
    pub fn is_complete(&self) -> bool {
        self.last_ack == self.seg_count
    }

    /// Makes `segment`, which has the common and the class's header already, the next segment of `data`.
    ///
    /// It gives `None` and changes nothing if the window is closed, or `data` has another length than the message.
    #[must_use]
    pub fn write_next(&mut self, data: &[u8], segment: &mut RmppMad) -> Option<()> {
        if !self.can_send() || data.len() != self.data_length as usize {
            return None;
        }
        let seg_size = self.seg_size as usize;
        let rest = data.get(self.seg_num as usize * seg_size..)?;
        let piece = rest.get(..seg_size).unwrap_or(rest);
        let room = segment.data.get_mut(SEGMENT_PAYLOAD - seg_size..)?;
        let (used, pad) = room.split_at_mut_checked(piece.len())?;
        used.copy_from_slice(piece);
        pad.fill(0);

        self.seg_num += 1;
        self.highest_sent = self.highest_sent.max(self.seg_num);
        let (position, length) = match (self.seg_num == 1, self.seg_num == self.seg_count) {
            (true, true) => (flags::FIRST | flags::LAST, self.payload_length(1)),
            (true, false) => (flags::FIRST, self.payload_length(self.seg_count)),
            (false, true) => (flags::LAST, self.payload_length(1)),
            (false, false) => (0, 0),
        };
        segment.rmpp = RmppHeader::new(Kind::DATA, position, self.seg_num, length);
        Some(())
    }

    /// The payload of the last `segments`, with the class's header in each. One too long for the field is given
    /// as 0, which means unknown.
    fn payload_length(&self, segments: u32) -> u32 {
        let pad =
            u64::from(self.seg_count) * u64::from(self.seg_size) - u64::from(self.data_length);
        u32::try_from(u64::from(segments) * SEGMENT_PAYLOAD as u64 - pad).unwrap_or(0)
    }

    /// Takes an ACK, or gives the status with which the transfer must be aborted.
    pub fn process_ack(&mut self, ack: &RmppHeader) -> Result<Ack, Status> {
        let (seg_num, newwin) = (ack.segment.get(), ack.length_or_window.get());
        if ack.status != Status::NORMAL {
            return Err(Status::BAD_STATUS);
        }
        if newwin < seg_num {
            return Err(Status::WINDOW_TOO_SMALL);
        }
        if seg_num > self.highest_sent {
            return Err(Status::SEGMENT_TOO_BIG);
        }
        let newwin = newwin.min(self.seg_count);
        if seg_num < self.last_ack || (seg_num == self.last_ack && newwin <= self.newwin) {
            return Ok(Ack::Old);
        }
        self.last_ack = seg_num;
        self.newwin = self.newwin.max(newwin);
        self.seg_num = self.seg_num.max(seg_num);
        if seg_num <= self.highest_ack {
            return Ok(Ack::Window);
        }
        self.highest_ack = seg_num;
        Ok(Ack::Progress)
    }

    /// Goes back to the first unacknowledged segment, which can then be sent. A complete message starts again,
    /// for a request whose response has not come.
    pub fn rewind(&mut self) {
        if self.is_complete() {
            (self.last_ack, self.newwin) = (0, 1);
        }
        self.seg_num = self.last_ack;
        // If the ACK that opens a closed window is lost, only a segment can draw another.
        self.newwin = self.newwin.max(self.seg_num + 1);
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;

    const SA: Class = Class::SUBNET_ADMINISTRATION;
    /// Five segments of the SA class.
    const TABLE: [u8; 1000] = [7; 1000];

    fn ack(sender: &mut Sender, seg_num: u32, newwin: u32) -> Result<Ack, Status> {
        sender.process_ack(&RmppHeader::new(Kind::ACK, 0, seg_num, newwin))
    }

    fn burst(sender: &mut Sender, data: &[u8]) -> Vec<RmppMad> {
        let mut segment = RmppMad { data: [0xee; SEGMENT_PAYLOAD], ..RmppMad::default() };
        core::iter::from_fn(|| sender.write_next(data, &mut segment).map(|()| segment)).collect()
    }

    fn numbers(sender: &mut Sender) -> Vec<u32> {
        burst(sender, &TABLE).iter().map(|segment| segment.rmpp.segment.get()).collect()
    }

    /// The first segment is acknowledged, and the window ends at `newwin`.
    fn started(newwin: u32) -> Sender {
        let mut sender = Sender::new(SA, TABLE.len() as u32);
        assert_eq!(numbers(&mut sender), [1]);
        assert_eq!(ack(&mut sender, 1, newwin), Ok(Ack::Progress));
        sender
    }

    #[test]
    fn segments_hold_the_data_and_state_the_payload_lengths() {
        use flags::{FIRST, LAST};
        // The class, the size of its header, the data's length, and each segment's flags and payload length.
        let cases: [(_, _, _, &[_]); 6] = [
            (SA, 20, 0, &[(FIRST | LAST, 20)]),
            (SA, 20, 200, &[(FIRST | LAST, 220)]),
            (SA, 20, 201, &[(FIRST, 241), (LAST, 21)]),
            (Class(0x30), 4, 442, &[(FIRST, 454), (0, 0), (LAST, 14)]),
            (Class::DEVICE, 28, 384, &[(FIRST, 440), (LAST, 220)]),
            (Class(0x0c), 0, 221, &[(FIRST, 221), (LAST, 1)]),
        ];
        for (class, class_header, length, expected) in cases {
            let mut data = Vec::from_iter((1..=255_u8).cycle().take(length));
            let mut sender = Sender::new(class, length as u32);
            let mut segments = burst(&mut sender, &data);
            ack(&mut sender, 1, u32::MAX).unwrap();
            segments.extend(burst(&mut sender, &data));

            let headers = segments.iter().map(|it| it.rmpp);
            let stated = headers.map(|it| (it.flags() & (FIRST | LAST), it.length_or_window.get()));
            assert_eq!(Vec::from_iter(stated), expected);
            assert!(segments.iter().all(|it| it.data[..class_header].iter().all(|&b| b == 0xee)));
            data.resize(segments.len() * (SEGMENT_PAYLOAD - class_header), 0);
            assert!(segments.iter().flat_map(|it| &it.data[class_header..]).eq(&data));
        }
    }

    #[test]
    fn a_payload_length_that_does_not_fit_is_unknown() {
        let sender = Sender::new(SA, u32::MAX);
        assert_eq!((sender.payload_length(sender.seg_count), sender.payload_length(1)), (0, 115));
    }

    #[test]
    fn data_of_another_length_is_refused() {
        let mut sender = Sender::new(SA, 999);
        assert!(numbers(&mut sender).is_empty() && sender.can_send());
    }

    #[test]
    fn the_window_only_moves_forward() {
        let mut sender = started(3);
        assert_eq!((numbers(&mut sender), sender.in_flight()), ([2, 3].into(), 2));
        for (seg_num, newwin) in [(1, 3), (1, 2), (0, 5)] {
            assert_eq!(
                (ack(&mut sender, seg_num, newwin), sender.can_send()),
                (Ok(Ack::Old), false)
            );
        }
        assert_eq!(ack(&mut sender, 1, 99), Ok(Ack::Window));
        assert_eq!(ack(&mut sender, 2, 2), Ok(Ack::Progress));
        assert_eq!(numbers(&mut sender), [4, 5]);
        assert_eq!((ack(&mut sender, 5, 5), sender.is_complete()), (Ok(Ack::Progress), true));
    }

    #[test]
    fn an_impossible_ack_is_refused() {
        let mut sender = started(5);
        assert_eq!(ack(&mut sender, 1, 0), Err(Status::WINDOW_TOO_SMALL));
        assert_eq!(ack(&mut sender, 2, 5), Err(Status::SEGMENT_TOO_BIG));
        let failed = RmppHeader::ending(Kind::ACK, Status::UNSPECIFIED);
        assert_eq!(sender.process_ack(&failed), Err(Status::BAD_STATUS));
    }

    #[test]
    fn a_rewind_repeats_what_is_unacknowledged_unless_a_late_ack_comes() {
        let mut sender = started(4);
        for _ in 0..2 {
            assert_eq!(numbers(&mut sender), [2, 3, 4]);
            sender.rewind();
        }
        assert_eq!(ack(&mut sender, 3, 4), Ok(Ack::Progress));
        assert_eq!(numbers(&mut sender), [4]);
    }

    #[test]
    fn a_rewind_probes_a_closed_window() {
        let mut sender = started(1);
        assert!(!sender.can_send());
        sender.rewind();
        assert_eq!(numbers(&mut sender), [2]);
    }

    #[test]
    fn a_second_pass_makes_no_progress() {
        let mut sender = started(5);
        numbers(&mut sender);
        assert_eq!(ack(&mut sender, 5, 5), Ok(Ack::Progress));
        sender.rewind();
        assert_eq!(numbers(&mut sender), [1]);
        assert_eq!([ack(&mut sender, 1, 5), ack(&mut sender, 5, 5)], [Ok(Ack::Window); 2]);
    }
}
