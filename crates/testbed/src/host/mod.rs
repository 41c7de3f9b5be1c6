//! All that depends on the host: Linux system calls, x86-64 assembly and raw memory.
//!
//! The model above this module is portable, safe Rust.

#![allow(unsafe_code)]

pub(crate) mod guarded;
mod memory;
pub(crate) mod runtime;
mod signals;
mod stack;
mod thread;
pub(crate) mod valgrind;

pub(crate) use memory::{Access, Block, Mapping};
pub(crate) use signals::install_fault_handler;
pub(crate) use stack::{Departure, DriverStack, Fault, Frame, Gate, thunk};
pub(crate) use thread::{HostThread, ThreadId};

pub(crate) const PAGE: usize = 4096;
