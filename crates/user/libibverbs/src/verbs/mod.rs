//! The `ibv_` functions. An object begins with its C structure, and holds the objects that it needs, so that
//! their destroy gives `EBUSY`.

/// The address of a function, for a table that the headers call through.
macro_rules! slot {
    ($function:path) => {
        $function as *const () as crate::abi::Slot
    };
}

pub mod address;
pub mod attributes;
pub mod builder;
pub mod completion;
pub mod context;
pub mod cq;
pub mod device;
pub mod memory;
pub mod modify;
pub mod names;
pub mod pd;
pub mod post;
pub mod qp;
pub mod srq;
mod tags;
mod transitions;

pub use address::Ah;
pub use context::Context;
pub use cq::{Channel, Cq};
pub use device::Device;
pub use memory::{Mr, Mw};
pub use pd::Pd;
pub use qp::Qp;
pub use srq::Srq;
