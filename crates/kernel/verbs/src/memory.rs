//! Memory that an adapter may read and write.

use core::any::Any;

use complib_kmode::mem::{Arc, SharedBuffer, SharedBytes, SharedBytesMut};
pub use complib_kmode::mem::{PhysicalLayout, PhysicalPages, PhysicalRange};

use crate::Access;

/// Bytes that stay resident and mapped until this is dropped, which may happen at dispatch level.
pub trait Memory: Any + Send + Sync {
    /// The bytes. Their owner may change them at any time.
    fn bytes(&self) -> SharedBytes<'_>;

    /// The same bytes, if the memory was locked for writing.
    fn writable(&self) -> Option<SharedBytesMut<'_>>;

    /// Where the memory lies, if its owner has named it by physical address.
    ///
    /// Such memory may have no mapping, and then no bytes. An adapter that needs them gives `Unsupported`.
    fn physical(&self) -> Option<&PhysicalPages> {
        None
    }
}

impl Memory for SharedBuffer {
    fn bytes(&self) -> SharedBytes<'_> {
        *self.view()
    }

    fn writable(&self) -> Option<SharedBytesMut<'_>> {
        Some(self.view())
    }
}

/// Memory to register.
#[derive(Clone)]
pub struct Region {
    /// The memory. It has to be [writable](Memory::writable) if `access` writes.
    pub memory: Arc<dyn Memory>,
    /// The address by which work requests and peers name its first byte.
    pub address: u64,
    /// The rights.
    pub access: Access,
}

impl Region {
    /// The size in bytes.
    pub fn length(&self) -> u64 {
        self.memory.physical().map_or(self.memory.bytes().len() as u64, |layout| layout.length)
    }
}
