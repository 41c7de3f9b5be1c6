//! A port's special QP, as the tests of management use it.

use iba::mad::smp::Smp;
use iba::mad::{Attribute, GSI_QKEY, Mad, Method, overlay, overlay_mut};
use zerocopy::{FromBytes, IntoBytes};

use crate::prelude::*;

pub const SWITCH_LID: u16 = 1;
const SLOT: usize = 296;
const DEPTH: usize = 256;

pub struct SpecialQp<'a> {
    pub endpoint: Endpoint,
    buffer: Buffer,
    host: &'a Host,
}

impl<'a> SpecialQp<'a> {
    pub fn new(host: &'a Host, qp_type: QpType) -> Self {
        let special =
            Self { endpoint: host.datagram_qp(qp_type), buffer: host.buffer(DEPTH * SLOT), host };
        for slot in 0..DEPTH {
            special.post_receive(slot);
        }
        special
    }

    fn post_receive(&self, slot: usize) {
        self.endpoint.receive(slot as u64, &[self.buffer.part(slot * SLOT, SLOT)]);
    }

    pub fn send(&self, dlid: u16, bytes: &[u8]) {
        let av = self.host.av(AvAttr::new(self.host.port, dlid));
        self.endpoint.post_datagram(
            0,
            &*av,
            (self.endpoint.number(), GSI_QKEY),
            Payload::Inline(bytes),
        );
        self.endpoint.sends.expect(0, Success);
    }

    #[track_caller]
    pub fn receive(&self) -> Mad {
        let slot = self.endpoint.receives.next().wr_id as usize;
        let mad = Mad::read_from_bytes(&self.buffer.read(slot * SLOT + 40, 256)).unwrap();
        self.post_receive(slot);
        mad
    }

    #[track_caller]
    pub fn exchange(&self, dlid: u16, request: &[u8]) -> Mad {
        self.send(dlid, request);
        self.receive()
    }

    /// Asks the switch by directed route.
    #[track_caller]
    pub fn ask_switch(&self, request: Smp) -> Smp {
        let mut request = request.directed(&[self.host.port.get()]);
        request.set_hop_pointer(1);
        *self.exchange(0xffff, request.as_bytes()).view()
    }
}

pub fn get<A: Attribute>(modifier: u32) -> Smp {
    Smp::new(Method::GET, A::ID, modifier)
}

pub fn set<A: Attribute>(modifier: u32, attribute: A) -> Smp {
    let mut smp = Smp::new(Method::SET, A::ID, modifier);
    *overlay_mut(&mut smp.data) = attribute;
    smp
}

/// The attribute in a successful answer.
#[track_caller]
pub fn value<A: Attribute>(answer: Smp) -> A {
    assert_eq!((answer.header.method, answer.header.status_code()), (Method::GET_RESPONSE, 0));
    *overlay(&answer.data)
}

/// The agents of a host's own port.
pub trait LocalAgents {
    /// Gives them `request`, as if from `source`.
    fn offer_mad(&self, source: Option<&DatagramSource>, request: &[u8]) -> Option<Mad>;

    /// Their answer to a local SMP.
    fn ask(&self, request: Smp) -> Smp {
        *self.offer_mad(None, request.as_bytes()).unwrap().view()
    }
}

impl LocalAgents for Host {
    fn offer_mad(&self, source: Option<&DatagramSource>, request: &[u8]) -> Option<Mad> {
        let mut response = [0xee; 256];
        let answered = self.adapter.local_mad(
            passive(),
            self.port,
            source,
            request.try_into().unwrap(),
            &mut response,
        );
        answered.unwrap().then(|| zerocopy::transmute!(response))
    }
}
