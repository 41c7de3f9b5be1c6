//! The memory of a MAD element, which the client reads and writes too.

use core::ptr;

use complib_kmode::OrBug;
use complib_kmode::mem::{SharedBuffer, SharedBytesMut};
use iba::packet::Grh;
use ibal_abi::raw::{self, MadElement};
use verbs::{OrNoMemory, Result, Status};
use zerocopy::IntoBytes;

use super::In;
use crate::TAG;

const GRH: usize = size_of::<MadElement>();
const MESSAGE: usize = GRH + size_of::<Grh>();

/// An `ib_mad_element_t`, and behind it the GRH and the message that it points to. After it has been made, only
/// the client changes those two pointers.
pub struct ElementMemory(SharedBuffer);

impl ElementMemory {
    /// The bytes of an element with room for a message of `capacity`.
    pub const fn size(capacity: usize) -> usize {
        MESSAGE + capacity
    }

    /// An element of zeros, but for its pointers.
    pub fn try_new(capacity: usize) -> Result<Self> {
        let this = Self(SharedBuffer::try_zeroed(TAG, Self::size(capacity)).or_no_memory()?);
        let (p_grh, p_mad_buf) = (this.address() + GRH as u64, this.address() + MESSAGE as u64);
        this.write(0, MadElement { p_grh, p_mad_buf, ..MadElement::default() }.as_bytes())?;
        Ok(this)
    }

    pub fn address(&self) -> u64 {
        self.0.view().address()
    }

    fn part(&self, offset: usize, size: usize) -> Result<SharedBytesMut<'_>> {
        self.0.view().slice(offset, size).or_bug("an element is too small").ok_or(Status::Error)
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.part(offset, bytes.len())?.write(bytes).ok_or(Status::Error)
    }

    pub fn head(&self) -> Result<MadElement> {
        let mut head = MadElement::default();
        self.part(0, GRH)?.read(head.as_mut_bytes()).ok_or(Status::Error)?;
        Ok(head)
    }

    /// The GRH that the head points to.
    pub fn grh(&self) -> Result<raw::Grh> {
        let address = ptr::with_exposed_provenance(self.head()?.p_grh as usize);
        // SAFETY: it is the one within this element, which is borrowed, or the client has named its own.
        unsafe { In::new(address) }.read()
    }

    /// Changes the head, except for `p_grh` and `p_mad_buf`.
    pub fn edit_head(&self, edit: impl FnOnce(&mut MadElement)) -> Result<()> {
        let mut head = self.head()?;
        let MadElement { p_grh, p_mad_buf, .. } = head;
        edit(&mut head);
        self.write(0, MadElement { p_grh, p_mad_buf, ..head }.as_bytes())
    }

    pub fn set_grh(&self, grh: &Grh) -> Result<()> {
        self.write(GRH, grh.as_bytes())
    }

    /// The first `size` bytes of the message, if the element has that many.
    pub fn message(&self, size: usize) -> Option<SharedBytesMut<'_>> {
        self.0.view().slice(MESSAGE, size)
    }
}
