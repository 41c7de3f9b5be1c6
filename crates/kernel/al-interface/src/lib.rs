//! The C edge of the access layer: the interfaces for other drivers.
//!
//! | Module | Job |
//! |---|---|
//! | `entry`, `table`, `filter_tables`, `foreign` | The only `unsafe`: the entry points, and the types of a client's pointers and functions |
//! | `edge` | What all clients share |
//! | `client` | One `open_al`, with the threads of its callbacks |
//! | `node` | What is kept for each object, and how a destroy waits for callbacks |
//! | `slots` | The calls of the AL and IBAT interfaces, by group |
//! | `filters` | The verbs and CM interfaces |
//! | `proposals` | The paths of a REQ or LAP, for those two |
//!
//! A slot has no argument for its interface, so all clients' instances lie within one, and share its checked
//! handles. A callback that may block runs on a thread of its own client, and holds no object meanwhile. So a
//! slow client delays only itself, and an adapter can leave without it.

#![no_std]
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

mod client;
mod edge;
#[allow(unsafe_code)]
mod entry;
#[allow(unsafe_code)]
mod filter_tables;
mod filters;
#[allow(unsafe_code)]
#[doc(hidden)]
pub mod foreign;
mod node;
mod proposals;
mod slots;
#[allow(unsafe_code)]
mod table;

pub use entry::{start, stop};
pub use filter_tables::{cm_interface, verbs_interface};
pub use filters::adapter::identity;
pub use foreign::{ClientEvent, Guest, Host, Routine};
pub use slots::child::ipoib_data;
pub use table::{ibat_interface, interface};

const TAG: complib_kmode::mem::Tag = complib_kmode::mem::Tag::new(b"IbIf");
