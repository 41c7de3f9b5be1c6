//! The values that verbs take and give, shared by the driver and the user library.
//!
//! Numbers are in host order. Names follow the original's `ib_types.h`.

mod av;
mod ca;
mod event;
mod fabric;
mod memory;
mod object;
mod qp;
mod status;
mod strict;
mod work;

pub use av::*;
pub use ca::*;
pub use event::*;
pub use fabric::*;
pub use memory::*;
pub use object::*;
pub use qp::*;
pub use status::*;
pub use strict::*;
pub use work::*;
