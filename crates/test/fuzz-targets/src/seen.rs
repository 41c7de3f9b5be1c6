//! What a run has learned, for later steps to draw on. Nothing is forgotten, so some of it is stale.

use iba::mad::Mad;
use verbs::{Gid, PortNumber};

use crate::input::Input;

/// The group that the built-in manager starts with.
pub const BROADCAST: Gid = Gid(0xff12_401b_ffff_0000_0000_0000_ffff_ffff_u128.to_be_bytes());
pub const BROADCAST_LID: u16 = 0xC000;
pub const SWITCH_LID: u16 = 1;
pub const QKEY: u32 = 0x0b1b;
/// The service on which a process listens from the start.
pub const SERVICE_ID: u64 = 0x1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Ca,
    Pd,
    AliasPd,
    Cq,
    Qp,
    DatagramQp,
    Alias,
    Av,
    Srq,
    Mr,
    Mw,
    Attachment,
    Pool,
    Service,
    Send,
    Message,
    SaRequest,
    Pnp,
    PnpEvent,
    Capture,
    Listener,
    Endpoint,
    Key,
    RemoteKey,
    WindowKey,
    QpNumber,
    Address,
}

#[derive(Clone, Copy)]
pub struct Port {
    pub node_guid: u64,
    pub guid: u64,
    pub number: PortNumber,
    pub lid: u16,
    pub gid: Gid,
}

#[derive(Clone, Default)]
pub struct Seen {
    by_kind: [Vec<u64>; Kind::Address as usize + 1],
    /// The values of all kinds.
    pub words: Vec<u64>,
    /// The two ports of the process's adapter, and then those of the other.
    pub ports: Vec<Port>,
    /// The MADs that have arrived, each with its sender's LID.
    pub heard: Vec<(Mad, u16)>,
    /// The MAD that was made last, with the LID that it was for.
    pub said: (Mad, u16),
}

impl Seen {
    pub fn note(&mut self, kind: Kind, value: u64) -> u64 {
        if value != 0 {
            self.by_kind[kind as usize].push(value);
            self.words.push(value);
        }
        value
    }

    pub fn all(&self, kind: Kind) -> &[u64] {
        &self.by_kind[kind as usize]
    }

    pub fn newest(&self, kind: Kind) -> u64 {
        self.all(kind).last().copied().unwrap_or(0)
    }

    pub fn draw(&self, kind: Kind, input: &mut Input) -> u64 {
        input.recent(self.all(kind)).unwrap_or(0)
    }

    pub fn port(&self, input: &mut Input) -> Port {
        input.pick(&self.ports)
    }

    /// A port of the process's adapter.
    pub fn own_port(&self, input: &mut Input) -> Port {
        input.pick(&self.ports[..2])
    }
}
