//! The address space of a process, or of the kernel.

use std::sync::{Arc as StdArc, Mutex};

use complib_kmode::mem::{Arc, SharedBuffer, SharedBytes, SharedBytesMut, Tag};
use complib_kmode::unsize;
use verbs::{Memory, OrNoMemory, Result, Status};

const TAG: Tag = Tag::new(b"User");
/// Each mapping starts at a multiple of this, with nothing mapped between two.
const SPACING: u64 = 1 << 32;

/// Memory at made-up addresses. Its clones share it.
#[derive(Clone, Default)]
pub struct AddressSpace {
    mappings: StdArc<Mutex<Vec<Mapping>>>,
}

struct Mapping {
    buffer: StdArc<SharedBuffer>,
    writable: bool,
}

impl AddressSpace {
    /// Maps zeroed memory, and gives its address.
    pub fn map(&self, length: usize, writable: bool) -> u64 {
        let buffer = SharedBuffer::try_zeroed(TAG, length).expect("memory for a mapping");
        let mut mappings = self.mappings.lock().unwrap();
        mappings.push(Mapping { buffer: StdArc::new(buffer), writable });
        mappings.len() as u64 * SPACING
    }

    pub(crate) fn find(&self, address: u64, length: usize, write: bool) -> Option<View> {
        let mappings = self.mappings.lock().unwrap();
        let Mapping { buffer, writable } =
            mappings.get((address / SPACING).checked_sub(1)? as usize)?;
        let view = View {
            buffer: buffer.clone(),
            offset: (address % SPACING) as usize,
            length,
            writable: write,
        };
        (buffer.view().slice(view.offset, length).is_some() && (*writable || !write))
            .then_some(view)
    }

    /// Locks a range, until the result is dropped.
    pub fn lock(&self, address: u64, length: u32, write: bool) -> Result<Arc<dyn Memory>> {
        assert!(
            length != 0 && address.checked_add(length.into()).is_some(),
            "an empty or wrapping range"
        );
        let view = self.find(address, length as usize, write).ok_or(Status::InvalidPermission)?;
        let view = Arc::try_new(TAG, view).or_no_memory()?;
        Ok(unsize!(view => dyn Memory))
    }

    /// How many ranges are locked.
    pub fn locks(&self) -> usize {
        self.mappings.lock().unwrap().iter().map(|it| StdArc::strong_count(&it.buffer) - 1).sum()
    }
}

pub(crate) struct View {
    buffer: StdArc<SharedBuffer>,
    offset: usize,
    length: usize,
    writable: bool,
}

impl View {
    /// The bytes, whatever the view was made for.
    pub(crate) fn unprotected(&self) -> SharedBytesMut<'_> {
        self.buffer.view().slice(self.offset, self.length).expect("checked when it was made")
    }
}

impl Memory for View {
    fn bytes(&self) -> SharedBytes<'_> {
        *self.unprotected()
    }

    fn writable(&self) -> Option<SharedBytesMut<'_>> {
        self.writable.then(|| self.unprotected())
    }
}
