//! The two tables, and what `call!` needs to know of their members.

use std::ffi::c_void;

use al_abi::{CmInterface, InterfaceHeader, VerbsInterface};
use al_interface::Routine;
use complib_kmode::sync::SpinLock;

/// The tables are used with no reference, as the filters do.
fn header() -> InterfaceHeader {
    extern "system" fn unused(_: *mut c_void) {}
    let context = std::ptr::null_mut();
    InterfaceHeader { size: 0, version: 0, context, reference: unused, dereference: unused }
}

pub fn verbs() -> VerbsInterface<Routine> {
    al_interface::verbs_interface(header(), Default::default())
}

pub fn cm() -> CmInterface<Routine> {
    al_interface::cm_interface(header())
}

pub fn works_at_dispatch(table: &str, member: &str) -> bool {
    table == "cm"
        || member.starts_with("post_")
        || matches!(member, "poll_cq" | "enable_cq_notify" | "unregister_event_handler")
}

pub fn at_level<R>(is_raised: bool, call: impl FnOnce() -> R + Send) -> R {
    if is_raised { SpinLock::new(()).with(|()| call()) } else { call() }
}

/// What a member returns.
pub trait Outcome {
    fn is_success(&self) -> bool;
}

macro_rules! outcomes {
    ($($type:ty: $success:expr),*) => {$(
        impl Outcome for $type {
            fn is_success(&self) -> bool {
                *self == $success
            }
        }
    )*};
}

outcomes!((): (), u32: 0, i32: 0);
