//! Vendor data on its way to the lower driver and back.

use core::ptr::null_mut;

use ibal_abi::raw::UmvBuf;
use verbs::{Result, Status, Vendor};

use crate::object::Object;

/// Runs `call` with the `ci_umv_buf_t` of `vendor`, or with null if there is none.
pub fn with_umv(vendor: Vendor<'_>, call: impl FnOnce(*mut UmvBuf) -> Result<()>) -> Result<()> {
    let Some(data) = vendor else { return call(null_mut()) };
    if data.input_size.max(data.output_size) as usize > data.buffer.len() {
        return Err(Status::InvalidParameter);
    }
    let mut umv = UmvBuf {
        command: data.command,
        status: data.status,
        input_size: data.input_size,
        output_size: data.output_size,
        p_inout_buf: address_of(&mut data.buffer),
    };
    let result = call(&raw mut umv);
    data.status = umv.status;
    data.output_size = data.output_size.min(umv.output_size);
    result
}

/// The address of `items` as a raw structure holds it, or 0 if there are none.
pub fn address_of<T>(items: &mut [T]) -> u64 {
    if items.is_empty() { 0 } else { items.as_mut_ptr().expose_provenance() as u64 }
}

impl Object {
    /// Runs `call` as [`with_umv`] does. Drivers take vendor data to mean that the object has a
    /// user context, and follow it unchecked, so only a provider's object may be given any.
    pub fn with_umv(
        &self,
        vendor: Vendor<'_>,
        call: impl FnOnce(*mut UmvBuf) -> Result<()>,
    ) -> Result<()> {
        if vendor.is_some() && !self.has_provider {
            return Err(Status::InvalidParameter);
        }
        with_umv(vendor, call)
    }

    /// Refuses to mix a provider's queues with the kernel's, which drivers do not check either.
    pub fn expect_provider(&self, has_provider: bool) -> Result<()> {
        if self.has_provider == has_provider { Ok(()) } else { Err(Status::InvalidParameter) }
    }
}
