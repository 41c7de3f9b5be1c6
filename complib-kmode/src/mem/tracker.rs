//! The memory tracker, and its reports. No report frees anything.

#![allow(unsafe_code)]

use super::sites::{SITES, SiteTable};
use super::{AllocError, Holder, Tag, Vec};
use crate::{Passive, trace};

const TAG: Tag = Tag::new(b"ClRp");

#[repr(C)]
pub(super) struct MemTracker {
    pub(super) sites: SiteTable,
    #[cfg(debug_assertions)]
    pub(super) holder_sites: SiteTable,
    #[cfg(debug_assertions)]
    pub(super) blocks: crate::sync::SpinLock<super::checked::Blocks>,
}

pub(super) static TRACKER: MemTracker = MemTracker {
    sites: SiteTable::new(),
    #[cfg(debug_assertions)]
    holder_sites: SiteTable::new(),
    #[cfg(debug_assertions)]
    blocks: crate::sync::SpinLock::new(super::checked::Blocks::new()),
};

/// The name by which a debugger finds the tracker.
#[unsafe(no_mangle)]
static gp_mem_tracker: &MemTracker = &TRACKER;

/// What one source line has allocated and not freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LiveSite {
    /// The allocations' tag.
    pub tag: Tag,
    /// The source file.
    pub file: &'static str,
    /// The line in it.
    pub line: u32,
    /// Live blocks.
    pub blocks: u64,
    /// The sum of their requested sizes.
    pub bytes: u64,
    /// The first entry of the table that belongs to this line.
    index: usize,
}

impl LiveSite {
    fn at(index: usize) -> Self {
        let site = TRACKER.sites.get(index);
        let ((file, line), (blocks, bytes)) = (site.source(), site.live());
        Self { tag: site.tag(), file, line, blocks, bytes, index }
    }

    /// The compiler may give one line several entries.
    fn is_same_line(&self, other: &Self) -> bool {
        (self.line, self.tag, self.file) == (other.line, other.tag, other.file)
    }
}

/// Every source line that has live blocks, once each. It neither allocates nor locks.
pub fn live_sites(_: Passive) -> impl Iterator<Item = LiveSite> {
    let entries = |range: core::ops::Range<usize>| {
        range.filter(|&index| TRACKER.sites.get(index).live().0 != 0).map(LiveSite::at)
    };
    entries(0..SITES).filter_map(move |mut site| {
        if entries(0..site.index).any(|earlier| earlier.is_same_line(&site)) {
            return None;
        }
        for later in entries(site.index + 1..SITES) {
            if later.is_same_line(&site) {
                site.blocks += later.blocks;
                site.bytes += later.bytes;
            }
        }
        Some(site)
    })
}

/// The references to one site's blocks that one source line made.
#[derive(Clone, Copy, Debug)]
pub struct SiteHolder {
    site: usize,
    /// Who holds them, and how many.
    pub holder: Holder,
}

impl SiteHolder {
    /// Whether the references are to blocks of `site`.
    pub fn holds(&self, site: &LiveSite) -> bool {
        LiveSite::at(self.site).is_same_line(site)
    }
}

/// Who holds the references to all live [`Arc`](super::Arc)s. Empty in release builds.
pub fn holders(_: Passive) -> Result<Vec<SiteHolder>, AllocError> {
    #[cfg_attr(not(debug_assertions), expect(unused_mut))]
    let (mut found, mut result) = (Vec::<SiteHolder>::new(TAG), Ok(()));
    #[cfg(debug_assertions)]
    super::checked::for_each_arc(|site, holder| {
        let same = |known: &&mut SiteHolder| {
            (known.holder.line, known.holder.file) == (holder.line, holder.file)
                && known.holds(&LiveSite::at(site))
        };
        match found.iter_mut().find(same) {
            Some(known) => known.holder.references += holder.references,
            None => result = result.and(found.try_push(SiteHolder { site, holder })),
        }
    });
    result.map(|()| found)
}

/// Prints every live block as a leak, whatever the trace level, and returns their number.
pub(crate) fn report_leaks(passive: Passive) -> usize {
    let print = |text: core::fmt::Arguments<'_>| trace::print_error(passive, "report_leaks", text);
    let holders = holders(passive);
    let mut leaks = 0;
    for site in live_sites(passive).filter(|site| site.tag != TAG) {
        let LiveSite { tag, file, line, blocks, bytes, .. } = site;
        print(format_args!("leaked {blocks} blocks, {bytes} bytes, tag {tag}, at {file}:{line}"));
        for known in holders.iter().flatten().filter(|known| known.holds(&site)) {
            let Holder { file, line, references } = known.holder;
            print(format_args!("  {references} references held from {file}:{line}"));
        }
        leaks += blocks as usize;
    }
    drop(holders);
    #[cfg(debug_assertions)]
    super::checked::free_spare_headers();
    leaks
}
