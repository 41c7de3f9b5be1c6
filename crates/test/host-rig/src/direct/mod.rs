//! Drives adapters through the `verbs` traits, with no access layer to check or correct the calls.
//!
//! Objects destroy themselves when they are dropped, so declare each after those that it uses.

mod events;
mod host;
mod qp;
mod subnet;

use std::ops::Deref;

use complib_kmode::host::passive;
use complib_kmode::mem::{Box, Tag};
use verbs::Resource;

pub use events::Events;
pub use host::{ALL_ACCESS, Buffer, Host, Queue, qp_size, region};
pub use qp::{Endpoint, QKEY, SEND, connect};
pub use subnet::{Subnet, start_complib};

const TAG: Tag = Tag::new(b"Test");

/// An adapter's object that is destroyed when it is dropped.
pub struct Owned<T: Resource + ?Sized>(pub Box<T>);

impl<T: Resource + ?Sized> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Resource + ?Sized> Drop for Owned<T> {
    fn drop(&mut self) {
        self.0.destroy(passive());
    }
}
