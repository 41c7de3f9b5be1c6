//! All that depends on the host: system calls, x86-64 assembly and raw memory.
//!
//! The model above this module is portable, safe Rust.

#![allow(unsafe_code)]

pub(crate) mod guarded;
mod memory;
pub(crate) mod runtime;
mod stack;
pub(crate) mod valgrind;

#[cfg_attr(unix, path = "linux/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod os;

pub(crate) use memory::{Access, Block, Mapping};
pub(crate) use os::faults::install_fault_handler;
pub(crate) use os::thread::{HostThread, ThreadId};
pub(crate) use stack::{Departure, DriverStack, Fault, Frame, Gate, thunk};

pub(crate) const PAGE: usize = 4096;
