//! Memory that is named by physical address.

#![allow(unsafe_code)]

use core::ops::Deref;

use super::Vec;

const MIN_PAGE: u32 = 4096;

/// Whole pages that lie in a row. It has the layout of `ib_phys_range_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PhysicalRange {
    /// The first physical address.
    pub base: u64,
    /// The size in bytes.
    pub size: u64,
}

/// `length` bytes of `ranges`, from `offset` in the first.
pub struct PhysicalLayout {
    /// The pages, in order.
    pub ranges: Vec<PhysicalRange>,
    /// The size of a page, as a device is to see it.
    pub page_size: u32,
    /// Less than a page.
    pub offset: u32,
    /// The size in bytes.
    pub length: u64,
}

impl PhysicalLayout {
    fn is_well_formed(&self) -> bool {
        let Some((_, inner)) = self.ranges.split_last() else { return false };
        let is_aligned = |value: u64| value.is_multiple_of(self.page_size.into());
        let is_range = |range: &PhysicalRange| {
            let last = range.size.checked_sub(1).and_then(|span| range.base.checked_add(span));
            is_aligned(range.base) && last.is_some()
        };
        let total: u128 = self.ranges.iter().map(|range| u128::from(range.size)).sum();
        self.page_size.is_power_of_two()
            && self.page_size >= MIN_PAGE
            && self.offset < self.page_size
            && self.length != 0
            && self.ranges.iter().all(is_range)
            && inner.iter().all(|range| is_aligned(range.size))
            && u128::from(self.offset) + u128::from(self.length) <= total
    }
}

/// A layout that may be mapped or given to a device. Its ranges are whole pages, but for the end
/// of the last, and hold all its bytes.
pub struct PhysicalPages(PhysicalLayout);

impl PhysicalPages {
    /// `None` if `layout` is not of that form.
    ///
    /// # Safety
    ///
    /// The pages' owner allows them to be read and written at any time, and keeps them locked, for
    /// as long as this or a mapping of it is used.
    pub unsafe fn new(layout: PhysicalLayout) -> Option<Self> {
        layout.is_well_formed().then_some(Self(layout))
    }
}

impl Deref for PhysicalPages {
    type Target = PhysicalLayout;

    fn deref(&self) -> &PhysicalLayout {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mem::Tag;

    fn accepts(ranges: &[(u64, u64)], page_size: u32, offset: u32, length: u64) -> bool {
        let ranges = ranges.iter().map(|&(base, size)| PhysicalRange { base, size });
        let ranges = Vec::try_from_iter(Tag::new(b"Test"), ranges).unwrap();
        PhysicalLayout { ranges, page_size, offset, length }.is_well_formed()
    }

    #[test]
    fn a_layout_is_whole_pages_that_hold_its_bytes() {
        assert!(accepts(&[(0, u64::MAX)], 4096, 0, u64::MAX), "all of memory, as IPoIB asks");
        assert!(accepts(&[(0x9000, 4096), (0x2000, 100)], 4096, 96, 4100));
        assert!(!accepts(&[(0x9000, 4096), (0x2000, 100)], 4096, 97, 4100));
        assert!(!accepts(&[(0x9000, 100), (0x2000, 4096)], 4096, 0, 200), "a hole");
        assert!(!accepts(&[(0x9001, 4096)], 4096, 0, 1));
        assert!(!accepts(&[(0x9000, 8192)], 4096, 4096, 1));
        assert!(!accepts(&[(0x9000, u64::MAX)], 4096, 0, 1), "it wraps");
        assert!(!accepts(&[(0, 4096)], 0, 0, 1));
        assert!(!accepts(&[(0, 4096)], 4096, 0, 0));
        assert!(!accepts(&[], 4096, 0, 1));
    }
}
