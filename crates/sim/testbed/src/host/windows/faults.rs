//! Turns faults in driver code and in guarded accesses into results. An overflow of a driver stack
//! leaves no room for the exception record, and so ends the process.

use std::sync::Once;

use windows_sys::Win32::System::Diagnostics::Debug::{
    AddVectoredExceptionHandler, EXCEPTION_CONTINUE_EXECUTION, EXCEPTION_CONTINUE_SEARCH,
    EXCEPTION_POINTERS,
};

use crate::host::{Fault, guarded, stack};

/// Puts the handler first in line, for the life of the process.
pub(crate) fn install_fault_handler() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the handler has the right type.
    INSTALLED.call_once(|| _ = unsafe { AddVectoredExceptionHandler(1, Some(on_exception)) });
}

unsafe extern "system" fn on_exception(pointers: *mut EXCEPTION_POINTERS) -> i32 {
    // SAFETY: the system passes a valid record and context.
    let (record, context) =
        unsafe { (&*(*pointers).ExceptionRecord, &mut *(*pointers).ContextRecord) };
    let (instruction, stack_pointer) = (context.Rip, context.Rsp);
    if guarded::code().contains(&instruction) {
        context.Rip = guarded::code().end;
    } else if let Some(header) = stack::active_header(stack_pointer) {
        let address = record.ExceptionInformation[1] as u64;
        let fault = Fault { kind: "exception", address, instruction, stack_pointer };
        // SAFETY: the thread was running on the header's stack.
        [context.Rip, context.Rsp, context.Rdx] = unsafe { stack::abandon(header, Some(fault)) };
    } else {
        return EXCEPTION_CONTINUE_SEARCH;
    }
    EXCEPTION_CONTINUE_EXECUTION
}
