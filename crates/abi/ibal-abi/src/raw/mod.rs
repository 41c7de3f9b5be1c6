//! The C structures that requests embed, under their original field names.
//!
//! Pointer fields are `u64`. Those whose names start with `h_` carry handles in an ioctl.

mod adapter;
mod connection;
mod mad;
mod objects;
mod work;

pub use adapter::*;
pub use connection::*;
pub use mad::*;
pub use objects::*;
pub use work::*;
