//! Memory that the program lends to the adapter.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use super::Buffer;
use super::raw::Raw;

/// A [`Buffer`] over the memory of a `T`, which it holds until no adapter can touch that.
///
/// ```no_run
/// # use ibal::{Access, OwnedBuffer};
/// # fn example(pd: &ibal::ProtectionDomain) -> ibal::Result<()> {
/// let buffer = OwnedBuffer::new(vec![0_u8; 1 << 20]);
/// let region = pd.register_buffer(&buffer, Access::LOCAL_WRITE)?;
/// // Read into `region.segment(..)`, and wait for the completion.
/// drop(region);
/// let bytes: Vec<u8> = buffer.into_inner().expect("no region is left");
/// # Ok(()) }
/// ```
pub struct OwnedBuffer<T> {
    buffer: Buffer,
    owner: PhantomData<fn() -> T>,
}

impl<T: Send + 'static> OwnedBuffer<T> {
    pub(super) fn from_raw(raw: Raw) -> Self {
        Self { buffer: Buffer(raw), owner: PhantomData }
    }

    /// Gives the memory back, or fails and changes nothing if it is still in use.
    ///
    /// It is in use while a region or a clone of the buffer lives. A dropped region lives on until each window that was
    /// bound to it is bound anew or dropped, and while an adapter refuses to destroy it.
    pub fn into_inner(self) -> Result<T, Self> {
        self.buffer.0.into_owner().map_err(Self::from_raw)
    }
}

impl<T> Deref for OwnedBuffer<T> {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl<T> fmt::Debug for OwnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a buffer of {} bytes at {:#x}", self.len(), self.address())
    }
}
