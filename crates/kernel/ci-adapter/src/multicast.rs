//! A QP's attachment to a multicast group.

use complib_kmode::Passive;
use complib_kmode::mem::{Box, unsize};
use complib_kmode::sync::Mutex;
use complib_kmode::trace::{AL_DBG_CA, trace_error};
use verbs::{Gid, OrNoMemory, Resource, Result, Vendor};

use crate::TAG;
use crate::object::Object;
use crate::table::Handle;

/// With no pause between them, since mlx4 fails every detach from a card that is gone.
const TRIES: usize = 3;

struct Attachment {
    qp: Object,
    mgid: [u64; 2],
    mlid: u16,
    state: Mutex<State>,
}

#[derive(PartialEq)]
enum State {
    Attached(Handle),
    /// mlx4 and mthca free the handle when a detach fails, and may leave the QP in the group. They
    /// give a new one for a QP that is attached again.
    Stranded,
    Detached,
}

pub fn attach(qp: &Object, mgid: Gid, mlid: u16, vendor: Vendor<'_>) -> Result<Box<dyn Resource>> {
    let (mgid, state) = (zerocopy::transmute!(mgid), Mutex::new(State::Detached));
    let mut group =
        Box::try_new(TAG, Attachment { qp: qp.clone(), mgid, mlid, state }).or_no_memory()?;
    *group.state.get_mut() = State::Attached(group.attach(vendor)?);
    Ok(unsize!(group => dyn Resource))
}

impl Attachment {
    fn attach(&self, vendor: Vendor<'_>) -> Result<Handle> {
        let (qp, mlid, mut handle) = (&self.qp, self.mlid.to_be(), 0);
        // SAFETY: the QP outlives its attachments, and suits the vendor data.
        qp.with_umv(vendor, |umv| unsafe {
            call!(qp.hca, attach_mcast(qp.handle, &self.mgid, mlid, &raw mut handle, umv))
        })?;
        Ok(handle)
    }

    fn detach(&self, state: &mut State) -> Result<()> {
        let handle = match *state {
            State::Attached(handle) => handle,
            State::Stranded => self.attach(None)?,
            State::Detached => return Ok(()),
        };
        *state = State::Stranded;
        // SAFETY: the QP is still live, and each handle is passed once.
        unsafe { call!(self.qp.hca, detach_mcast(handle)) }?;
        *state = State::Detached;
        Ok(())
    }
}

impl Resource for Attachment {
    fn destroy(&self, passive: Passive) {
        let mut state = self.state.lock(passive);
        for _ in 0..TRIES {
            let Err(status) = self.detach(&mut state) else { return };
            trace_error!(
                AL_DBG_CA,
                "the driver below did not detach a QP from a group: {}",
                status.name()
            );
        }
    }

    fn remains(&self, passive: Passive) -> bool {
        *self.state.lock(passive) != State::Detached
    }
}
