//! A client's pointers and functions.
//!
//! A kernel client is trusted, as the kernel trusts it: an address that it passes is null, or is what the header
//! says for as long as the header says. That is why calling a slot is unsafe.
//!
//! Safe code cannot turn a number into any type here. Each comes from an argument of a slot, in `entry`, or from a
//! field of a client's structure, in `fields`. The pointers are not `Send`, so none outlives the slot's call. Two
//! things are left to the rest of the crate: it passes a callback true handles and records, and it uses no
//! callback or event after the destroy that ends it has been reported.

mod callback;
mod element;
mod fields;
mod filters;
mod host;
mod pages;
mod pointer;

pub use callback::{Callback, DestroyMode, Routine, Words, lend};
use complib_kmode::Passive;
use complib_kmode::trace::AL_DBG_ERROR;
use complib_kmode::trace_error;
pub use element::ElementMemory;
pub use fields::QueryInput;
pub use filters::IdCallback;
pub(crate) use filters::IdFields;
pub use host::{ClientEvent, Guest, Host, modify_region, register_region};
pub use pages::OfferedPages;
pub use pointer::{In, InArray, InOut, Out, OutArray, Snapshot, WcLists, WideText};
use verbs::{Result, Status};

/// The proof that the caller of a slot may wait. It is not to be kept beyond the call.
///
/// WinOFED's filters destroy and register under a fast mutex, so `APC_LEVEL` counts.
pub(crate) fn try_passive() -> Option<Passive> {
    // SAFETY: a slot returns at the IRQL that it was called at, and no proof can enter a spin lock's section. The
    // slots that start a thread or look at a token check the level themselves.
    unsafe { Passive::if_caller_may_wait() }
}

/// As [`try_passive`], for a slot that cannot do without.
pub(crate) fn passive() -> Result<Passive> {
    let Some(passive) = try_passive() else {
        trace_error!(AL_DBG_ERROR, "a kernel client has made a call that waits at DISPATCH_LEVEL");
        return Err(Status::InvalidState);
    };
    Ok(passive)
}
