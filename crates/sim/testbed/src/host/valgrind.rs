//! Client requests, which do nothing unless the process runs under valgrind.

use std::arch::asm;
use std::ops::Range;

const STACK_REGISTER: u64 = 0x1501;
const STACK_DEREGISTER: u64 = 0x1502;
const CHANGE_ERROR_DISABLEMENT: u64 = 0x1801;
const MAKE_NO_ACCESS: u64 = 0x4D43_0000;
const MAKE_UNDEFINED: u64 = 0x4D43_0001;
const MAKE_DEFINED: u64 = 0x4D43_0002;
const CHECK_ADDRESSABLE: u64 = 0x4D43_0004;
const CHECK_DEFINED: u64 = 0x4D43_0005;

fn request(code: u64, first: u64, second: u64) -> u64 {
    let words = [code, first, second, 0, 0, 0];
    let mut result = 0;
    // SAFETY: the rotations add up to 128 bits and the exchange is of a register with itself, so
    // nothing changes. Valgrind recognises the sequence and reads `words`.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words.as_ptr(), inout("rdx") result, options(nostack),
        );
    }
    result
}

/// Without this, a switch between two nearby stacks looks like one huge frame.
pub(super) fn register_stack(low: u64, high: u64) -> u64 {
    request(STACK_REGISTER, low, high)
}

pub(super) fn deregister_stack(id: u64) {
    request(STACK_DEREGISTER, id, 0);
}

/// Makes any access to the bytes an error.
pub(crate) fn forbid(bytes: Range<u64>) {
    request(MAKE_NO_ACCESS, bytes.start, bytes.end - bytes.start);
}

/// Undoes [`forbid`].
pub(crate) fn allow(bytes: Range<u64>) {
    request(MAKE_DEFINED, bytes.start, bytes.end - bytes.start);
}

/// Makes the bytes count as never written, whatever they hold.
pub(crate) fn mark_undefined(bytes: Range<u64>) {
    request(MAKE_UNDEFINED, bytes.start, bytes.end - bytes.start);
}

/// Whether the bytes are the program's. Valgrind's own memory is mapped too, and is not.
pub(crate) fn is_addressable(address: u64, length: usize) -> bool {
    unreported(|| request(CHECK_ADDRESSABLE, address, length as u64) == 0)
}

/// The offset of the first undefined byte, which valgrind also reports as an error.
pub(crate) fn first_undefined(address: u64, length: usize) -> Option<u64> {
    request(CHECK_DEFINED, address, length as u64).checked_sub(address)
}

/// Runs an access that is meant to find out whether an address is bad.
pub(super) fn unreported<R>(access: impl FnOnce() -> R) -> R {
    request(CHANGE_ERROR_DISABLEMENT, 1, 0);
    let result = access();
    request(CHANGE_ERROR_DISABLEMENT, u64::MAX, 0);
    result
}
