//! A caller's `OVERLAPPED` in the testbed, which has no status blocks. Its `information` owns the request until the
//! caller has learnt of the end. No event is set, and there is no completion port that would let a request outlive its thread.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use ibal_abi::ntstatus;
use testbed::{Handle, Pending};

use super::testbed::until_thread_ends;
use super::{FOREVER, Process};
use crate::Overlapped;

impl Process {
    /// # Safety
    ///
    /// `overlapped` is valid.
    pub unsafe fn start_overlapped(
        &self,
        file: u64,
        code: u32,
        input: &[u8],
        overlapped: *mut Overlapped,
    ) -> i32 {
        let request = self.local().map(|process| process.start_ioctl(Handle(file), code, input, 0));
        let status = request.as_ref().map_or_else(|status| *status, |it| it.start_status().0);
        let waiting = request.ok().filter(|_| status == ntstatus::PENDING);
        let owned =
            waiting.map_or(0, |it| Arc::into_raw(until_thread_ends(it)).expose_provenance());
        // SAFETY: as the caller promises.
        unsafe { ((*overlapped).status, (*overlapped).information) = (status as usize, owned) };
        status
    }
}

/// # Safety
///
/// As for [`Overlapped::status`].
pub unsafe fn overlapped_status(overlapped: *mut Overlapped, waits: bool) -> i32 {
    // SAFETY: nothing else uses it.
    let overlapped = unsafe { &mut *overlapped };
    let request = ptr::with_exposed_provenance::<Pending>(overlapped.information);
    let patience = if waits { FOREVER } else { Duration::ZERO };
    // SAFETY: it is null, or the reference that the start has left.
    if let Some(done) = unsafe { request.as_ref() }.and_then(|it| it.wait_timeout(patience)) {
        (overlapped.status, overlapped.information) = (done.status.0 as usize, 0);
        // SAFETY: the `OVERLAPPED` has given that reference up.
        drop(unsafe { Arc::from_raw(request) });
    }
    overlapped.status as i32
}
