//! Carries a provider library's private data to the adapter and back.

use complib_kmode::OrBug;
use ibal_abi::raw::UmvBuf;
use verbs::{Result, Status, Vendor, VendorData};

use super::call::{Call, zeroed};

/// The most bytes that a process can have copied into the kernel for an adapter, in one buffer.
pub(super) const MAX_VENDOR_BYTES: u32 = 64 * 1024;

/// Runs `verb` with a copy of the data that `umv` describes. On success the adapter's answer goes back.
pub(super) fn exchange(
    call: &Call<'_>,
    umv: &mut UmvBuf,
    verb: impl FnOnce(Vendor<'_>) -> Result<()>,
) -> Result<()> {
    let size = umv.input_size.max(umv.output_size);
    if size > MAX_VENDOR_BYTES {
        return Err(Status::InvalidParameter);
    }
    if size == 0 && umv.command == 0 {
        return verb(None);
    }
    let mut buffer = zeroed(size as usize)?;
    call.read(umv.p_inout_buf, prefix(&mut buffer, umv.input_size)?)?;
    call.write(umv.p_inout_buf, prefix(&mut buffer, umv.output_size)?)?;
    let mut data = VendorData {
        command: umv.command,
        status: umv.status,
        input_size: umv.input_size,
        output_size: umv.output_size,
        buffer,
    };

    // Command 0 is how a caller without a provider says so.
    verb((umv.command != 0).then_some(&mut data))?;

    umv.status = data.status;
    if data.status == 0 {
        umv.output_size = umv.output_size.min(data.output_size);
        call.write(umv.p_inout_buf, prefix(&mut data.buffer, umv.output_size)?)?;
    }
    Ok(())
}

fn prefix(buffer: &mut [u8], size: u32) -> Result<&mut [u8]> {
    buffer.get_mut(..size as usize).or_bug("vendor data exceeds its buffer").ok_or(Status::Error)
}
