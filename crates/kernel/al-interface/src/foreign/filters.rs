//! The pointers and functions that only the filters' two interfaces have.

use core::mem::offset_of;
use core::ptr::with_exposed_provenance_mut;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Acquire;

use al_abi::IbaCmEvent;
use complib_kmode::mem::Vec;
use ibal_abi::raw::UmvBuf;
use ibal_abi::request::VENDOR_COMMAND;
use verbs::{OrNoMemory, Result, Vendor, VendorData};

use super::{Callback, InOut, Out, Words};
use crate::TAG;

impl InOut<UmvBuf> {
    /// Runs `verb` with the vendor data, if the vendor library has asked for an answer, and passes that on.
    pub fn exchange<T>(&self, verb: impl FnOnce(Vendor<'_>) -> Result<T>) -> Result<T> {
        const SIZE: u32 = size_of::<u64>() as u32;
        let asks = |umv: &UmvBuf| umv.command == VENDOR_COMMAND && umv.output_size >= SIZE;
        let Some(umv) = self.get().filter(asks) else { return verb(None) };
        let buffer = Vec::try_filled(TAG, SIZE as usize, 0).or_no_memory()?;
        let mut data = VendorData {
            command: umv.command,
            status: 0,
            input_size: 0,
            output_size: SIZE,
            buffer,
        };
        let result = verb(Some(&mut data))?;
        // SAFETY: the header declares a buffer of `output_size` bytes there, and the status as an output.
        let (output, status) = unsafe {
            let output = Out::<[u8; 8]>::new(with_exposed_provenance_mut(umv.p_inout_buf as usize));
            (output, self.field::<u32>(offset_of!(UmvBuf, status)))
        };
        data.buffer.first_chunk().inspect(|answer| output.write(**answer));
        status.write(data.status);
        Ok(result)
    }
}

/// The callback of an `iba_cm_id`.
#[derive(Clone, Copy)]
pub struct IdCallback(pub(crate) Callback<Words<2>>);

impl IdCallback {
    pub(crate) fn address(self) -> u64 {
        self.0.address()
    }

    /// Calls it at dispatch level, and gives its `NTSTATUS`.
    pub(crate) fn call(self, id: u64, event: &mut IbaCmEvent) -> i32 {
        self.0
            .ask_at_dispatch([id, core::ptr::from_mut(event).expose_provenance() as u64])
            .cast_signed()
    }
}

/// `iba_cm_id`. Its owner may replace the context and the callback.
#[repr(C)]
pub(crate) struct IdFields {
    pub(crate) context: AtomicU64,
    pub(crate) callback: AtomicU64,
    /// ndfltr makes a port number of it.
    pub(crate) number: u32,
}

impl IdFields {
    pub(crate) fn callback(&self) -> Option<IdCallback> {
        // SAFETY: the field starts as a client's callback, and only that client replaces it.
        unsafe { Callback::new(self.callback.load(Acquire)) }.map(IdCallback)
    }
}
