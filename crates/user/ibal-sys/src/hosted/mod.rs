//! On Linux: a machine inside this process that has a RoCE port on the host's sockets.
//!
//! Rings and registered memory need the driver in the program's address space. So `ibctl run` only [reserves an
//! address](Reservation) and puts a [`Plan`] in the environment, and the program's first
//! [`Process::current`](crate::Process::current) boots the machine. That runs until the program exits, sends `run` its
//! [notices](Notice), and lets its owner [attach](crate::Process::attach).

mod machine;
mod plan;
mod reporter;
mod reservation;
mod values;

pub use machine::Hosted;
pub use plan::Plan;
pub use reservation::{Notice, Notices, Reservation};
pub use values::Value;
