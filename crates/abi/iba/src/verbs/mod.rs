//! The values that verbs take and give, shared by the driver and the user library.
//!
//! Numbers are in host order. Names follow the original's `ib_types.h`.

mod av;
mod ca;
mod cause;
mod event;
mod fabric;
mod memory;
mod object;
mod posting;
mod qp;
mod remote;
mod status;
mod strict;
mod work;

pub use av::*;
pub use ca::*;
pub use cause::*;
pub use event::*;
pub use fabric::*;
pub use memory::*;
pub use object::*;
pub use posting::*;
pub use qp::*;
pub use status::*;
pub use strict::*;
pub use work::*;
