//! What a handler has at hand.

use access_layer::object::{Kind, Ref};
use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Vec};
use ibal_abi::Be64;
use ibal_abi::attr_block::Block;
use verbs::{Attributes, Gid, Guid, Memory, OrNoMemory, Result, Status};

use super::session::Session;
use super::{Caller, File, TAG};

/// A request that has passed the dispatch table's checks, on a bound file.
pub(super) struct Call<'a> {
    pub(super) passive: Passive,
    pub(super) caller: &'a mut dyn Caller,
    pub(super) file: &'a File,
    pub(super) session: &'a Arc<Session>,
    /// The size of the request's buffer.
    pub(super) buffer_bytes: usize,
}

impl Call<'_> {
    pub(super) fn lookup<K: Kind>(&self, handle: u64) -> Result<Ref<K>> {
        self.session.instance.lookup(handle)
    }

    /// Destroys the object behind `handle` with all that depends on it.
    pub(super) fn destroy<K: Kind>(&self, handle: u64) -> Result<()> {
        self.lookup::<K>(handle)?.destroy(self.passive)
    }

    /// Reads what the caller is to learn of a new object, and destroys the object if that fails.
    pub(super) fn describe<K: Kind, T>(
        &self,
        new: &Ref<K>,
        read: impl FnOnce(&Ref<K>) -> Result<T>,
    ) -> Result<T> {
        read(new).inspect_err(|_| new.discard(self.passive))
    }

    /// Locks the caller's memory. Like a copy, this happens under no hold, since the caller decides how long its
    /// pages take to come in.
    pub(super) fn lock(
        &self,
        address: u64,
        length: u32,
        writable: bool,
    ) -> Result<Arc<dyn Memory>> {
        if length == 0 || address.checked_add(length.into()).is_none() {
            return Err(Status::InvalidPermission);
        }
        self.caller.lock(self.passive, address, length, writable)
    }

    /// Fills `buffer` from the caller's memory.
    pub(super) fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        if buffer.is_empty() { Ok(()) } else { self.caller.read(self.passive, address, buffer) }
    }

    /// Copies `bytes` to the caller's memory. A handler that reports a change this way also writes the place
    /// beforehand, so that a wrong pointer changes nothing.
    pub(super) fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() { Ok(()) } else { self.caller.write(self.passive, address, bytes) }
    }
}

pub(super) fn guid(raw: Be64) -> Result<Guid> {
    Guid::new(raw.get()).ok_or(Status::InvalidGuid)
}

#[track_caller]
pub(super) fn zeroed(length: usize) -> Result<Vec<u8>> {
    Vec::try_filled(TAG, length, 0).or_no_memory()
}

pub(super) fn attribute_block(attributes: &Attributes) -> Block<'_, Vec<Gid>, Vec<u16>> {
    Block {
        ca: &attributes.ca,
        page_sizes: &attributes.page_sizes,
        ports: &attributes.ports,
        vendor_data: &attributes.vendor_data,
    }
}
