//! Charges a process for each of its requests that waits, since Windows keeps the request's buffer in non-paged pool.

use access_layer::object::{Charge, Resource, price};
use complib_kmode::mem::{Box, unsize};
use ibal_abi::ntstatus;

use super::call::Call;
use super::{NtStatus, PendedRequest, TAG};

struct Charged {
    request: Box<dyn PendedRequest>,
    _charge: Charge,
}

impl PendedRequest for Charged {
    fn is_cancelled(&self) -> bool {
        self.request.is_cancelled()
    }

    fn unmark_cancelable(&mut self) -> bool {
        self.request.unmark_cancelable()
    }

    fn complete(&mut self, status: NtStatus, output: &[u8]) {
        self.request.complete(status, output);
    }
}

impl Call<'_> {
    /// [`Caller::pend`](super::Caller::pend), within the process's quota.
    pub(super) fn pend(&mut self) -> Result<Box<dyn PendedRequest>, NtStatus> {
        let bytes = price::PENDED_REQUEST + self.buffer_bytes as u64;
        let charge = Charge::new(self.session.instance.quotas(), Resource::WaitingBytes, bytes);
        let charge = charge.or(Err(ntstatus::INSUFFICIENT_RESOURCES))?;
        let room = Box::try_new_uninit(TAG).or(Err(ntstatus::INSUFFICIENT_RESOURCES))?;
        let charged = Charged { request: self.caller.pend(self.passive)?, _charge: charge };
        Ok(unsize!(Box::write(room, charged) => dyn PendedRequest))
    }
}
