//! A request, from both sides.

use std::sync::{Arc, Condvar, Mutex};

use al_ioctl::{NtStatus, PendedRequest};
use ibal_abi::{Plain, extension, ntstatus};

use crate::PATIENCE;

#[derive(Default)]
enum Stage {
    #[default]
    Cancellable,
    Claimed,
    Done(NtStatus, Vec<u8>),
}

/// A request that has been sent, and may have ended.
#[derive(Clone, Default)]
pub struct Sent(Arc<(Mutex<Stage>, Condvar)>);

impl Sent {
    /// The status and output, if it has ended.
    pub fn outcome(&self) -> Option<(NtStatus, Vec<u8>)> {
        match &*self.0.0.lock().unwrap() {
            Stage::Done(status, output) => Some((*status, output.clone())),
            _ => None,
        }
    }

    /// Waits for the output, or for the status of a failure.
    #[track_caller]
    pub fn wait(&self) -> Result<Vec<u8>, NtStatus> {
        let (stage, changed) = &*self.0;
        drop(changed.wait_timeout_while(stage.lock().unwrap(), PATIENCE, |stage| {
            !matches!(stage, Stage::Done(..))
        }));
        let (status, output) = self.outcome().expect("the request never ended");
        if status == ntstatus::SUCCESS { Ok(output) } else { Err(status) }
    }

    /// Waits for an output that is exactly a `T`.
    #[track_caller]
    pub fn output<T: Plain>(&self) -> Result<T, NtStatus> {
        Ok(T::read_from_bytes(&self.wait()?).expect("the output has the size of its structure"))
    }

    /// Cancels it, unless that is too late.
    pub fn cancel(&self) {
        let mut stage = self.0.0.lock().unwrap();
        if matches!(*stage, Stage::Cancellable) {
            *stage = Stage::Done(ntstatus::CANCELLED, Vec::new());
            self.0.1.notify_all();
        }
    }

    /// Ends it before its sender has it. So nobody waits, and a wake-up would be a system call for nothing.
    pub(crate) fn finish_at_once(&self, status: NtStatus, output: &[u8]) {
        let before =
            std::mem::replace(&mut *self.0.0.lock().unwrap(), Stage::Done(status, output.to_vec()));
        assert!(!matches!(before, Stage::Done(..)), "a request was completed twice");
    }

    fn finish(&self, status: NtStatus, output: &[u8]) {
        self.finish_at_once(status, output);
        self.0.1.notify_all();
    }
}

/// The access layer's side of a request that it has pended.
pub(crate) struct Pended {
    pub(crate) request: Sent,
    pub(crate) code: u32,
    pub(crate) output_len: usize,
    pub(crate) claimed: bool,
}

impl PendedRequest for Pended {
    fn is_cancelled(&self) -> bool {
        !self.claimed && self.request.outcome().is_some()
    }

    fn unmark_cancelable(&mut self) -> bool {
        let mut stage = self.request.0.0.lock().unwrap();
        if matches!(*stage, Stage::Cancellable) {
            (*stage, self.claimed) = (Stage::Claimed, true);
        }
        self.claimed
    }

    fn complete(&mut self, status: NtStatus, mut output: &[u8]) {
        if extension::is_own(self.code) {
            output = &output[..output.len().min(self.output_len)];
        }
        assert!(output.len() <= self.output_len, "the output does not fit the request's buffer");
        if self.unmark_cancelable() {
            self.request.finish(status, output);
        }
    }
}

impl Drop for Pended {
    fn drop(&mut self) {
        if self.unmark_cancelable() && self.request.outcome().is_none() {
            self.request.finish(ntstatus::CANCELLED, &[]);
        }
    }
}
