//! A registration for PnP events.

use std::time::Duration;

use iba::verbs::{PnpClass, PnpEvent};
use ibal_abi::request::{BindPnp, RearmPnp};
use ibal_abi::{Request, ntstatus};
use ibal_sys::{Error, File, PnpNotice, Result};

use crate::shortage::persist;

/// The driver replays what exists at once, unless it is stuck.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Subscription {
    file: File,
    handle: u64,
    /// The event that was taken last. Until the driver hears of that, it gives the same one again.
    taken: u64,
}

impl Subscription {
    /// Also gives the events that describe what exists.
    pub fn open(instance: &File, class: PnpClass) -> Result<(Self, Vec<PnpNotice>)> {
        let file = instance.bind::<BindPnp>()?;
        let (handle, _) = file.register_pnp(class)?;
        let (mut this, mut existing) = (Self { file, handle, taken: 0 }, Vec::new());
        loop {
            let stuck = Error::Request { request: RearmPnp::NAME, ntstatus: ntstatus::IO_TIMEOUT };
            match this.next(PATIENCE)?.ok_or(stuck)? {
                PnpNotice { event: PnpEvent::RegComplete, .. } => return Ok((this, existing)),
                notice => existing.push(notice),
            }
        }
    }

    /// `None` if the time runs out. A failure loses no event.
    pub fn next(&mut self, timeout: Duration) -> Result<Option<PnpNotice>> {
        let announced = self.file.rearm_pnp(self.handle, self.taken)?.wait(timeout)?;
        announced.map(|it| self.file.poll_pnp(&it).inspect(|_| self.taken = it.evt_hdl)).transpose()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        _ = persist(|| self.file.deregister_pnp(self.handle));
    }
}
