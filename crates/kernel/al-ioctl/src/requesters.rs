//! The numbers by which the subnet administrator tells processes apart, to give each its share.

use complib_kmode::Passive;
use complib_kmode::mem::Vec;
use complib_kmode::sync::Mutex;
use verbs::{OrNoMemory, Result};

use crate::{ProcessId, TAG};

/// A number is not the process's ID, since records outlive a process and Windows soon reuses its ID. It lasts until
/// the exit, so that closing every file earns no second share.
pub(crate) struct Requesters(Mutex<State>);

struct State {
    /// The living processes that have sent a request.
    known: Vec<(ProcessId, u32)>,
    last: u32,
}

impl Requesters {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(State { known: Vec::new(TAG), last: 0 }))
    }

    pub(crate) fn number(&self, passive: Passive, process: ProcessId) -> Result<u32> {
        let state = &mut *self.0.lock(passive);
        if let Some(&(_, number)) = state.known.iter().find(|(id, _)| *id == process) {
            return Ok(number);
        }
        state.last = state.last.wrapping_add(1);
        state.known.try_push((process, state.last)).or_no_memory()?;
        Ok(state.last)
    }

    pub(crate) fn forget(&self, passive: Passive, process: ProcessId) {
        self.0.lock(passive).known.retain(|(id, _)| *id != process);
    }
}
