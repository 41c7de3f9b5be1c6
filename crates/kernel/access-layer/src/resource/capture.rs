//! A packet capture on a software adapter.

use complib_kmode::Passive;
use complib_kmode::mem::Box;
use verbs::{Result, Status};

use super::Ca;
use crate::object::{Body, Kind, ObjectType, Ref};

/// A running capture. As an object, it stops when its reader goes away.
pub struct Capture(Box<dyn verbs::Capture>);

impl Body for Capture {
    fn release(&self, _: Passive) {}
}

impl Kind for Capture {
    const TYPE: ObjectType = ObjectType::Capture;
    const INVALID: Status = Status::InvalidHandle;
    const QUOTA: u32 = 64;
}

impl Ref<Ca> {
    /// Starts recording the packets that cross the adapter's switch.
    pub fn start_capture(&self, passive: Passive) -> Result<Ref<Capture>> {
        let ca = self.hold()?;
        let adapter = ca.device.adapter()?;
        ca.create(|_| adapter.fabric().ok_or(Status::Unsupported)?.capture(passive).map(Capture))
    }
}

impl Ref<Capture> {
    /// Moves whole records into `buffer`, and gives their size and the number of packets lost so far.
    pub fn read(&self, passive: Passive, buffer: &mut [u8]) -> Result<(usize, u64)> {
        let capture = self.hold()?;
        Ok((capture.0.read(passive, buffer), capture.0.lost()))
    }
}
