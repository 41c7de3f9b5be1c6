//! The names of the switch's ports, and tables that have an entry for each.

use core::ops::{Index, IndexMut};
use core::slice;

use complib_kmode::mem::{AllocError, Box, Vec};

use crate::TAG;
use crate::fabric::Config;

/// In the forwarding table, a LID with no route.
pub const NO_PORT: u8 = 0xff;

/// The number of a switch port, which also names its cable and the end port there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(pub u8);

impl LinkId {
    /// The switch's own end port.
    pub const SWITCH: Self = Self(0);
}

/// A `T` for each link. Indexing cannot fail: a port that the switch lacks is a link that never comes up.
pub struct PerLink<T> {
    present: Vec<T>,
    absent: Box<T>,
}

impl<T> PerLink<T> {
    #[inline(never)]
    pub fn new(config: &Config, make: impl Fn(LinkId) -> T) -> Result<Self, AllocError> {
        let present = Vec::try_from_iter(TAG, (0..=config.cables()).map(LinkId).map(&make))?;
        Ok(Self { present, absent: Box::try_new(TAG, make(LinkId(NO_PORT)))? })
    }

    /// The entries, from that of the switch's own port.
    pub fn iter(&self) -> slice::Iter<'_, T> {
        self.present.iter()
    }

    pub fn iter_mut(&mut self) -> slice::IterMut<'_, T> {
        self.present.iter_mut()
    }
}

impl<T> Index<LinkId> for PerLink<T> {
    type Output = T;

    #[inline]
    fn index(&self, link: LinkId) -> &T {
        self.present.get(usize::from(link.0)).unwrap_or(&self.absent)
    }
}

impl<T> IndexMut<LinkId> for PerLink<T> {
    #[inline]
    fn index_mut(&mut self, link: LinkId) -> &mut T {
        self.present.get_mut(usize::from(link.0)).unwrap_or(&mut self.absent)
    }
}
