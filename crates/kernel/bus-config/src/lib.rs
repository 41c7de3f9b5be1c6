//! The bus driver's decisions that need no kernel: what its registry values mean, and which child
//! devices it has.

#![no_std]
#![forbid(unsafe_code)]
#![warn(missing_docs)]
#![cfg_attr(
    not(test),
    deny(
        clippy::indexing_slicing,
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::unreachable
    )
)]

mod access;
mod child;
mod identity;
mod partition;
mod registry;
mod roce;
mod settings;
mod table;
mod unit;

pub use access::GroupAccess;
pub use child::{Child, MAX_CHILDREN};
pub use identity::{AdapterKind, Identity};
pub use partition::Partition;
pub use registry::{Key, Problem, Registry, Value, ValueName};
pub use roce::roce_settings;
pub use settings::ChildSettings;
pub use table::{ChildTable, parent_port};
pub use unit::UnitChild;

const TAG: complib_kmode::mem::Tag = complib_kmode::mem::Tag::new(b"BCfg");
