//! The layout of the queues that a process shares with the software adapter.
//!
//! A process allocates zeroed memory for a CQ, an SRQ or a QP, and has the driver lock it with `MAP_RING`. The memory
//! begins with a [`header`]. The entries follow: for a QP, those of its sends and then those of its receives. Both
//! sides count entries from 0 and wrap at 2^32, and everything is read and written in aligned 64-bit words.
//!
//! | To | The process |
//! |---|---|
//! | Post | Writes the entries and then its count, fences, and sends `DOORBELL` if the queue's [flag](Flags) asks for it |
//! | Poll | Looks for the next entry's [stamp](Completion::stamp), copies the entry, and then writes its count |
//! | Resize | Maps a larger ring in place of the old one, and carries the entries over. The counts go on |
//!
//! The driver sets a doorbell flag, fences, and reads the count again, so no post is missed. It trusts nothing here:
//! it copies an entry once, and then checks the copy. An impossible count or entry puts the queue in error.
//!
//! The process keeps track of [free slots](iba::verbs::QpSlots), as a hardware adapter's library does.

#![no_std]
#![deny(missing_docs)]
#![forbid(unsafe_code)]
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

mod completion;
mod geometry;
pub mod header;
mod work;

pub use completion::Completion;
pub use geometry::Geometry;
pub use header::Flags;
pub use work::{ReceiveHead, SendEntry, segment_from_words, segment_to_words};

/// The most entries in a CQ.
pub const MAX_COMPLETIONS: u32 = 1 << 20;
/// The most work requests in a queue.
pub const MAX_WORK_REQUESTS: u32 = 1 << 14;
/// The alignment of a ring's memory, in bytes.
pub const ALIGNMENT: usize = 64;
/// The size of a word, in bytes.
pub const WORD: usize = size_of::<u64>();
