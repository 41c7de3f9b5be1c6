//! `vstat` and `ibctl`, as a library so that the demo and the tests can run them on a driver of their own.

#[cfg(target_os = "linux")]
pub mod bridge;
mod driver;
pub mod ibctl;
mod parse;
mod port;
mod table;
pub mod vstat;

pub use driver::DriverOptions;
