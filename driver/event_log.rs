//! Why a start failed, for the System event log. Without a debugger, nothing else would say.

use core::fmt::{self, Write};
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use wdk_sys::ntddk::{IoAllocateErrorLogEntry, IoWriteErrorLogEntry};
use wdk_sys::{DRIVER_OBJECT, IO_ERROR_LOG_PACKET, PDRIVER_OBJECT};

use crate::status::Failure;

/// The message "ibbus cannot start: %2", which `build.rs` puts in the image.
const CANNOT_START: u32 = 0xE000_0001;

/// An entry must be smaller than 240 bytes.
#[repr(C)]
struct Entry {
    packet: IO_ERROR_LOG_PACKET,
    reason: [u16; 92],
}

static DRIVER: AtomicPtr<DRIVER_OBJECT> = AtomicPtr::new(null_mut());

/// Names the driver to the log.
///
/// # Safety
///
/// `driver` is the argument of `DriverEntry`, and this comes before any entry is written.
pub unsafe fn open(driver: PDRIVER_OBJECT) {
    DRIVER.store(driver, Relaxed);
}

/// Traces and logs the cause for which a start is about to fail, and gives `$failure` back.
macro_rules! refuse {
    ($failure:expr, $format:literal $(, $argument:expr)* $(,)?) => {{
        let failure: $crate::status::Failure = $failure;
        complib_kmode::trace_error!(complib_kmode::trace::AL_DBG_PNP, $format $(, $argument)*);
        $crate::event_log::write(failure, format_args!($format $(, $argument)*));
        failure
    }};
}
pub(crate) use refuse;

/// Logs the step of a start that has failed.
pub fn could_not(action: &str, failure: Failure) {
    let cause = if failure.is_shortage() { ", for lack of resources" } else { "" };
    write(failure, format_args!("it could not {action}{cause} (status {:#010x})", failure.code()));
}

/// Logs a reason, as far as it fits. This allocates nothing of the driver's, and may lose the entry.
#[inline(never)]
pub fn write(failure: Failure, reason: fmt::Arguments<'_>) {
    let packet = IO_ERROR_LOG_PACKET {
        NumberOfStrings: 1,
        StringOffset: core::mem::offset_of!(Entry, reason) as u16,
        ErrorCode: CANNOT_START.cast_signed(),
        FinalStatus: failure.0,
        ..Default::default()
    };
    let mut entry = Entry { packet, reason: [0; _] };
    let [room @ .., _terminator] = &mut entry.reason;
    _ = Units(room.iter_mut()).write_fmt(reason);
    // SAFETY: the driver object lasts as long as the image, and both calls work at dispatch level.
    // The system's entry has the size of ours, and is the system's again once it is written.
    unsafe {
        let allocated =
            IoAllocateErrorLogEntry(DRIVER.load(Relaxed).cast(), size_of::<Entry>() as u8);
        if !allocated.is_null() {
            allocated.cast::<Entry>().write_unaligned(entry);
            IoWriteErrorLogEntry(allocated);
        }
    }
}

struct Units<'a>(core::slice::IterMut<'a, u16>);

impl Write for Units<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for unit in text.encode_utf16() {
            *self.0.next().ok_or(fmt::Error)? = unit;
        }
        Ok(())
    }
}
