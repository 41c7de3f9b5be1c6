//! Events about adapters and ports.

use std::sync::Arc;
use std::time::Duration;

use iba::verbs::PnpClass;
use ibal_abi::ntstatus;
use ibal_abi::request::PnpEventOut;
use ibal_sys::{Error as SysError, Pending};

use crate::session::Session;
use crate::{Error, PnpNotice, Result};

/// A registration for PnP events, from [`Instance::watch`](crate::Instance::watch).
pub struct PnpWatch {
    handle: u64,
    next: Pending<PnpEventOut>,
    /// The event that was fetched last. Acknowledging it again does no harm.
    fetched: u64,
    session: Arc<Session>,
}

impl PnpWatch {
    pub(crate) fn register(session: &Arc<Session>, class: PnpClass) -> Result<Self> {
        let (handle, next) = session.pnp.register_pnp(class)?;
        Ok(Self { handle, next, fetched: 0, session: session.clone() })
    }

    /// The next event, or `None` if there is none within `timeout`.
    ///
    /// The driver keeps 4,096 events for a slow reader, or 65,536 of controllers. If more pile up, this gives those and then fails.
    /// Any other failure loses no event.
    pub fn next(&mut self, timeout: Duration) -> Result<Option<PnpNotice>> {
        let event = match self.wait(timeout) {
            // Windows cancels a request when the thread that sent it ends.
            Err(Error::Request { ntstatus: ntstatus::CANCELLED, .. }) => self.wait(timeout),
            other => other,
        };
        let Some(event) = event? else { return Ok(None) };
        let notice = self.session.main.poll_pnp(&event);
        // A record that cannot be decoded is acknowledged too, or it would block those behind it.
        if matches!(notice, Ok(_) | Err(SysError::BadAnswer(_))) {
            self.fetched = event.evt_hdl;
            self.rearm()?;
        }
        Ok(Some(notice?))
    }

    /// Waits for the request, and replaces it if it has failed.
    fn wait(&mut self, timeout: Duration) -> Result<Option<PnpEventOut>> {
        let event = self.next.wait(timeout);
        if event.is_err() {
            self.rearm()?;
        }
        Ok(event?)
    }

    fn rearm(&mut self) -> Result<()> {
        self.next = self.session.pnp.rearm_pnp(self.handle, self.fetched)?;
        Ok(())
    }
}

impl Drop for PnpWatch {
    fn drop(&mut self) {
        // If this fails, the registration ends with the instance.
        let _ = self.session.pnp.deregister_pnp(self.handle);
    }
}
