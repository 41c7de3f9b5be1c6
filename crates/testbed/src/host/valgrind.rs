//! Client requests, which do nothing unless the process runs under valgrind.

use std::arch::asm;

const STACK_REGISTER: u64 = 0x1501;
const STACK_DEREGISTER: u64 = 0x1502;
const CHANGE_ERROR_DISABLEMENT: u64 = 0x1801;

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

/// Runs an access that is meant to find out whether an address is bad.
pub(super) fn unreported<R>(access: impl FnOnce() -> R) -> R {
    request(CHANGE_ERROR_DISABLEMENT, 1, 0);
    let result = access();
    request(CHANGE_ERROR_DISABLEMENT, u64::MAX, 0);
    result
}
