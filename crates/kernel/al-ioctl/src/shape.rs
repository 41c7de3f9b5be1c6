//! The few shapes that handlers come in. Each reads the input once, and returns no byte that it did not write.

use complib_kmode::trace::{AL_DBG_DEV, AL_DBG_ERROR};
use complib_kmode::{OrBug, bug_on, trace_error, trace_info};
use ibal_abi::raw::UmvBuf;
use ibal_abi::{HasStatus, Plain, Request, copy_prefix, ntstatus};
use verbs::{Result, Status, Vendor};

use super::call::Call;
use super::{Buffers, NtStatus, Outcome, vendor};

/// How a handler ends. An error is the request's own status, with no output.
pub(super) type Reply = Result<Outcome, NtStatus>;

pub(super) const fn done(length: usize) -> Reply {
    Ok(Outcome::Done { status: ntstatus::SUCCESS, length })
}

/// Fails the request as a whole, and traces why.
pub(super) fn refuse<T>(
    request: &'static str,
    reason: &'static str,
    status: NtStatus,
) -> Result<T, NtStatus> {
    trace_error!(AL_DBG_ERROR, "{} is refused: {}", request, reason);
    Err(status)
}

/// The two places of a process through which a request reports before it waits.
pub(super) struct Results {
    status: u64,
    handle: u64,
}

impl Results {
    /// Reports an error and no handle for the time being, which tests both places.
    pub(super) fn clear<R: Request>(
        call: &Call<'_>,
        status: u64,
        handle: u64,
    ) -> Result<Self, NtStatus> {
        let results = Self { status, handle };
        if results.report(call, Err(Status::Error), 0).is_err() {
            let reason = "its result pointers cannot be written";
            return refuse(R::NAME, reason, ntstatus::INVALID_PARAMETER);
        }
        Ok(results)
    }

    /// This comes before the request is pended, since the process may free both places once it completes.
    pub(super) fn succeed(&self, call: &Call<'_>, handle: u64) -> Result<(), NtStatus> {
        self.report(call, Ok(()), handle).map_err(|_| ntstatus::INVALID_PARAMETER)
    }

    /// Reports `reason`, and passes on the status that the request is to fail with.
    pub(super) fn fail(&self, call: &Call<'_>, reason: Status, status: NtStatus) -> NtStatus {
        // A process that has taken the places away still gets the request's own status.
        _ = self.report(call, Err(reason), 0);
        status
    }

    fn report(&self, call: &Call<'_>, result: Result<()>, handle: u64) -> Result<()> {
        call.write(self.handle, &handle.to_ne_bytes())?;
        call.write(self.status, &Status::code_of(&result).to_ne_bytes())
    }
}

impl Buffers<'_> {
    pub(super) fn input(&self) -> &[u8] {
        self.bytes
            .get(..self.input_len)
            .or_bug("a buffer is shorter than its input")
            .unwrap_or_default()
    }

    pub(super) fn output(&mut self) -> &mut [u8] {
        self.bytes
            .get_mut(..self.output_len)
            .or_bug("a buffer is shorter than its output")
            .unwrap_or_default()
    }

    /// The start of the input. An older caller's, which the dispatcher allows where it may grow, is extended with zeros.
    pub(super) fn read<T: Plain>(&self) -> T {
        let mut value = T::default();
        copy_prefix(value.as_mut_bytes(), self.input());
        value
    }

    /// Writes the start of the output, and ends the request with it and the `tail` bytes that follow. An older
    /// caller gets as much of `head` as it has room for.
    pub(super) fn reply<T: Plain>(&mut self, head: &T, tail: usize) -> Reply {
        let length = copy_prefix(self.output(), head.as_bytes()) + tail;
        if bug_on!(length > self.output_len, "an answer does not fit its request") {
            return Err(ntstatus::DRIVER_INTERNAL_ERROR);
        }
        done(length)
    }

    /// The room in the output after a `T`.
    pub(super) fn after<T>(&mut self) -> &mut [u8] {
        self.output().get_mut(size_of::<T>()..).unwrap_or_default()
    }
}

/// A verb: the request succeeds, and its output carries the verb's status. The output starts as zeros.
pub(super) fn verb<R: Request<Output: HasStatus>>(
    call: &mut Call<'_>,
    mut buffers: Buffers<'_>,
    handler: impl FnOnce(&Call<'_>, &R::Input, &mut R::Output) -> Result<()>,
) -> Reply {
    let mut output = R::Output::default();
    let result = handler(call, &buffers.read(), &mut output);
    conclude::<R>(&mut output, result);
    buffers.reply(&output, 0)
}

/// A verb whose input and output both begin with a provider's `umv_buf`.
pub(super) fn vendor_verb<R: Request<Output: HasStatus>>(
    call: &mut Call<'_>,
    mut buffers: Buffers<'_>,
    handler: impl FnOnce(&Call<'_>, &R::Input, &mut R::Output, Vendor<'_>) -> Result<()>,
) -> Reply {
    let (input, mut umv) = (buffers.read(), buffers.read::<UmvBuf>());
    let mut output = R::Output::default();
    let result =
        vendor::exchange(call, &mut umv, |vendor| handler(call, &input, &mut output, vendor));
    conclude::<R>(&mut output, result);
    buffers.reply(&output, 0)?;
    buffers.reply(&umv, size_of::<R::Output>() - size_of::<UmvBuf>())
}

/// Any other request: one that pends, has a variable size, or reports through its own status.
pub(super) fn custom<R: Request>(
    call: &mut Call<'_>,
    buffers: Buffers<'_>,
    handler: impl FnOnce(&mut Call<'_>, &R::Input, Buffers<'_>) -> Reply,
) -> Reply {
    handler(call, &buffers.read(), buffers)
}

pub(super) fn conclude<R: Request<Output: HasStatus>>(output: &mut R::Output, result: Result<()>) {
    if let Err(status) = result {
        trace_info!(AL_DBG_DEV, "{} gives {}", R::NAME, status.name());
    }
    output.set_status(result);
}
