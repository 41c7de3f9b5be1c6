//! The cables and the switch: everything between one QP's packet and another QP.

mod capture;
mod counters;
mod faults;
mod multicast;
mod per_link;
mod switch;
mod transit;

use complib_kmode::mem::SharedBytes;
use iba::packet::{Headers, MANAGEMENT_LANE};

pub use capture::{Recorder, start_capture};
pub use counters::{Count, Counters, Totals};
pub use faults::Injector;
pub use multicast::{Groups, attach};
pub use per_link::{LinkId, NO_PORT, PerLink};
pub use switch::{FIRST_MULTICAST_LID, Link, Switch};
pub use transit::{Outcome, Transit};

const MULTICAST_LIDS: core::ops::Range<u16> = FIRST_MULTICAST_LID..iba::mad::smp::PERMISSIVE_LID;

/// A packet on its way.
pub struct Packet<'a> {
    pub headers: &'a Headers,
    pub payload: SharedBytes<'a>,
    /// Above 1 for a *train*: that many full middle packets, alike but for their PSNs, moved in one copy.
    /// There are no trains while faults or a capture could tell the packets apart.
    pub count: u32,
}

impl<'a> Packet<'a> {
    pub fn single(headers: &'a Headers, payload: SharedBytes<'a>) -> Self {
        Self { headers, payload, count: 1 }
    }

    pub fn is_request(&self) -> bool {
        !self.headers.bth.opcode.operation().is_response()
    }

    pub fn is_multicast(&self) -> bool {
        MULTICAST_LIDS.contains(&self.headers.lrh.dlid.get())
    }

    /// Whether it is on the lane of subnet management, which works before a port is active.
    pub fn is_management(&self) -> bool {
        self.headers.lrh.lane() == MANAGEMENT_LANE
    }
}
