//! The names of the switch's ports, and tables that have an entry for each.

use core::ops::{Index, IndexMut};
use core::slice;

use complib_kmode::OrBug;
use complib_kmode::mem::{AllocError, Box, Vec};
use soft_transport::PortId;

use crate::TAG;

/// In the forwarding table, a LID with no route.
pub const NO_PORT: u8 = 0xff;

/// The number of a switch port, which also names its cable and the end port there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(pub u8);

impl LinkId {
    /// The switch's own end port.
    pub const SWITCH: Self = Self(0);

    /// The link of one of the transport's ports.
    #[inline]
    pub fn of(port: PortId) -> Self {
        Self(port.0 + 1)
    }

    /// The transport's port on this link. `None` for the switch's own.
    #[inline]
    pub fn port_id(self) -> Option<PortId> {
        self.0.checked_sub(1).map(PortId)
    }
}

const NO_SUCH_LINK: &str = "a link is beyond the switch";

/// A `T` for each link. An index that the switch lacks is a bug, and gets a link that never comes up.
pub struct PerLink<T> {
    present: Vec<T>,
    absent: Box<T>,
}

impl<T> PerLink<T> {
    #[inline(never)]
    pub fn new(cables: u8, make: impl Fn(LinkId) -> T) -> Result<Self, AllocError> {
        let present = Vec::try_from_iter(TAG, (0..=cables).map(LinkId).map(&make))?;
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
        self.present.get(usize::from(link.0)).or_bug(NO_SUCH_LINK).unwrap_or(&self.absent)
    }
}

impl<T> IndexMut<LinkId> for PerLink<T> {
    #[inline]
    fn index_mut(&mut self, link: LinkId) -> &mut T {
        self.present.get_mut(usize::from(link.0)).or_bug(NO_SUCH_LINK).unwrap_or(&mut self.absent)
    }
}
