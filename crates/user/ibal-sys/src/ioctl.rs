//! Typed ioctls, synchronous and pended.

use std::time::Duration;

use iba::verbs::{Cause, Status};
use ibal_abi::request::{TakeRefusal, TakeRefusalIn};
use ibal_abi::{HasStatus, Request, copy_prefix, extension};
use zerocopy::IntoBytes;

use crate::{Error, Result, os};

/// A handle to the device that takes any request. The driver writes through the addresses in some inputs, so this
/// type stays in the crate, whose verbs pass only addresses that they have borrowed.
pub(crate) struct Device(pub(crate) os::File);

impl Device {
    pub(crate) fn bytes<R: Request>(&self, input: &[u8], output: &mut [u8]) -> Result<usize> {
        self.0.ioctl(R::CODE, input, output).map_err(|status| Error::request(R::NAME, status))
    }

    /// Sends a request whose input has a variable length.
    pub(crate) fn request_with<R: Request>(&self, input: &[u8]) -> Result<R::Output> {
        let mut output = R::Output::default();
        let returned = self.bytes::<R>(input, output.as_mut_bytes())?;
        check_length::<R>(returned)?;
        Ok(output)
    }

    pub(crate) fn request<R: Request>(&self, input: &R::Input) -> Result<R::Output> {
        self.request_with::<R>(input.as_bytes())
    }

    pub(crate) fn verb<R: Request<Output: HasStatus>>(
        &self,
        input: &R::Input,
    ) -> Result<R::Output> {
        let output = self.request::<R>(input)?;
        output.status().map_err(|status| self.refused::<R>(status))?;
        Ok(output)
    }

    /// The failure of the verb `R`, which this thread has just called.
    #[cold]
    pub(crate) fn refused<R: Request>(&self, status: Status) -> Error {
        Error::Verb { request: R::NAME, status, cause: self.take_cause(status) }
    }

    /// Why this thread's last verb gave `status`. A failure to learn that must not hide the status.
    pub(crate) fn take_cause(&self, status: Status) -> Option<Cause> {
        let output =
            self.request::<TakeRefusal>(&TakeRefusalIn { status: status.to_raw() }).ok()?;
        Cause::from_raw(output.code, output.fields)
    }

    pub(crate) fn start<R: Request>(&self, input: &R::Input) -> Result<Pending<R::Output>> {
        self.start_with::<R, _>(input.as_bytes(), output_of::<R>)
    }

    /// Starts a request with any bytes as its input, whose output `decode` turns into the result.
    pub(crate) fn start_with<R: Request, T>(
        &self,
        input: &[u8],
        decode: fn(&[u8]) -> Result<T>,
    ) -> Result<Pending<T>> {
        let inner = self.0.start(R::CODE, input, size_of::<R::Output>());
        let inner = inner.map_err(|status| Error::request(R::NAME, status))?;
        Ok(Pending { inner, name: R::NAME, decode })
    }

    /// Starts a request that writes a status and a handle before it waits, and gives that handle too. `input` gets
    /// the two addresses, in that order.
    pub(crate) fn start_with_handle<R: Request, T>(
        &self,
        input: impl FnOnce(u64, u64) -> R::Input,
        decode: fn(&[u8]) -> Result<T>,
    ) -> Result<(u64, Pending<T>)> {
        let (mut status, mut handle) = (Status::NotDone.to_raw(), 0_u64);
        let input = input(crate::address_of(&raw mut status), crate::address_of(&raw mut handle));
        let pending = self.start_with::<R, T>(input.as_bytes(), decode);
        if status == Status::NotDone.to_raw() {
            // The driver refused the request before it wrote a status, so the request's own status is the reason.
            pending?.wait(Duration::MAX)?;
            return Err(Error::BadAnswer(R::NAME));
        }
        Status::result_of(status).map_err(|status| self.refused::<R>(status))?;
        Ok((handle, pending?))
    }
}

/// An older driver may know only the start of the output of one of ibbus's own ioctls. The rest then stays zero.
fn check_length<R: Request>(returned: usize) -> Result<()> {
    let size = size_of::<R::Output>();
    let whole = returned == size
        || returned < size && extension::is_own(R::CODE) && extension::holds_output(size, returned);
    if whole { Ok(()) } else { Err(Error::BadAnswer(R::NAME)) }
}

/// The output of `R`, from the bytes that the driver returned.
pub(crate) fn output_of<R: Request>(returned: &[u8]) -> Result<R::Output> {
    check_length::<R>(returned.len())?;
    let mut output = R::Output::default();
    copy_prefix(output.as_mut_bytes(), returned);
    Ok(output)
}

/// A request that may still be waiting in the driver.
///
/// Dropping it cancels it. So do [`File::cancel`](crate::File::cancel) and, as Windows has it, the end of the thread
/// that started it. It then fails with `STATUS_CANCELLED`.
pub struct Pending<T> {
    inner: os::Pending,
    name: &'static str,
    decode: fn(&[u8]) -> Result<T>,
}

impl<T> Pending<T> {
    /// The result, or `None` if the time ran out.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<T>> {
        let bytes = self.inner.wait(timeout).map_err(|status| Error::request(self.name, status))?;
        bytes.map(|bytes| (self.decode)(&bytes)).transpose()
    }
}
