//! A process's address space.

use std::sync::Arc as StdArc;

use complib_kmode::mem::{Arc, SharedBuffer, SharedBytes, SharedBytesMut, Tag};
use complib_kmode::unsize;
use verbs::{Memory, OrNoMemory, Result, Status};

const TAG: Tag = Tag::new(b"User");
/// Each mapping starts at a multiple of this, with nothing mapped between two.
const SPACING: u64 = 1 << 32;

#[derive(Default)]
pub(crate) struct AddressSpace {
    mappings: Vec<(StdArc<SharedBuffer>, bool)>,
}

impl AddressSpace {
    pub(crate) fn map(&mut self, length: usize, writable: bool) -> u64 {
        let buffer = SharedBuffer::try_zeroed(TAG, length).expect("memory for a mapping");
        self.mappings.push((StdArc::new(buffer), writable));
        self.mappings.len() as u64 * SPACING
    }

    pub(crate) fn find(&self, address: u64, length: usize, write: bool) -> Option<View> {
        let (buffer, writable) = self.mappings.get((address / SPACING).checked_sub(1)? as usize)?;
        let view = View {
            buffer: buffer.clone(),
            offset: (address % SPACING) as usize,
            length,
            writable: write,
        };
        (buffer.view().slice(view.offset, length).is_some() && (*writable || !write))
            .then_some(view)
    }

    pub(crate) fn lock(&self, address: u64, length: u32, write: bool) -> Result<Arc<dyn Memory>> {
        let view = self.find(address, length as usize, write).ok_or(Status::InvalidPermission)?;
        let view = Arc::try_new(TAG, view).or_no_memory()?;
        Ok(unsize!(view => dyn Memory))
    }

    pub(crate) fn locks(&self) -> usize {
        self.mappings.iter().map(|(buffer, _)| StdArc::strong_count(buffer) - 1).sum()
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
