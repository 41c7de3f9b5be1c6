//! The datagrams that wait for the switch's thread.

use complib_kmode::mem::{AllocError, Ring};
use complib_kmode::sync::SpinLock;
use iba::mad::{GSI_QKEY, MAD_SIZE, Mad};
use iba::packet::{Operation, Transport};
use soft_transport::Packet;
use zerocopy::IntoBytes;

use super::Sender;
use crate::TAG;
use crate::network::LinkId;
use crate::subnet::Subnet;

pub const INBOX_DEPTH: usize = 512;

pub struct Inbox(SpinLock<State>);

struct State {
    mads: Ring<ReceivedMad>,
    /// A bit for each of the transport's ports that has found the inbox full.
    refused: u64,
}

pub struct ReceivedMad {
    pub(super) sender: Sender,
    pub mad: Mad,
}

impl ReceivedMad {
    /// `None` unless the switch's QP0 or QP1 would take the packet.
    pub fn new(subnet: &Subnet, link: LinkId, packet: &Packet<'_>) -> Option<Self> {
        let Packet { headers, payload, .. } = packet;
        let (opcode, qp) = (headers.bth.opcode, headers.bth.destination_qp());
        let is_addressed = if packet.is_management() {
            qp == 0
        } else {
            qp == 1
                && headers.deth.qkey == GSI_QKEY
                && subnet.switch.link(LinkId::SWITCH).pkeys.find(headers.bth.pkey.get()).is_some()
        };
        let is_mad = opcode.transport() == Transport::UD
            && opcode.operation() == Operation::SEND_ONLY
            && payload.len() == MAD_SIZE;
        if !is_addressed || !is_mad {
            return None;
        }
        let (lid, service_level) = (headers.lrh.slid.get(), headers.lrh.service_level());
        let sender = Sender { link, lid, qp: headers.deth.source_qp(), service_level };
        let mut mad = Mad::default();
        payload.read(mad.as_mut_bytes())?;
        Some(Self { sender, mad })
    }
}

impl Inbox {
    pub fn new() -> Result<Self, AllocError> {
        let mads = Ring::try_with_capacity(TAG, INBOX_DEPTH)?;
        Ok(Self(SpinLock::new(State { mads, refused: 0 })))
    }

    /// Adds a datagram, and calls `on_taken` before anything can answer it. Says `false` if there is no room, and
    /// [`Self::pop`] then wakes the sender's port.
    pub fn push(&self, received: ReceivedMad, on_taken: impl FnOnce() + Send) -> bool {
        let port = received.sender.link.port_id();
        self.0.with(|state| {
            let is_taken = state.mads.push(received).is_ok();
            if is_taken {
                on_taken();
            } else if let Some(port) = port {
                state.refused |= 1 << port.0;
            }
            is_taken
        })
    }

    /// Takes the oldest datagram. Once half the room is free, it wakes the ports that were refused.
    pub fn pop(&self, subnet: &Subnet) -> Option<ReceivedMad> {
        let (oldest, refused) = self.0.with(|state| {
            let has_room = state.mads.len() <= INBOX_DEPTH / 2;
            (state.mads.pop(), if has_room { core::mem::take(&mut state.refused) } else { 0 })
        });
        subnet.wake_ports(refused);
        oldest
    }
}
