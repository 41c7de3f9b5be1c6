//! Keys, and the checks that stand between a key and its memory.

mod region;
mod window;

use complib_kmode::OrBug;
use complib_kmode::mem::{AllocError, SharedBytes, SharedBytesMut};
use verbs::{Access, Memory, Segment};

pub use region::RegionHandle;
pub use window::{Bind, WindowHandle};

use crate::pd::PdId;
use crate::table::{Cache, Table};

/// Set in the key of a window, and clear in that of a region.
const WINDOW_BIT: u32 = 1 << 31;

/// Every region and window of a transport.
pub struct Keys {
    regions: Table<region::ByKey>,
    windows: Table<window::ById>,
}

impl Keys {
    pub fn new() -> Result<Self, AllocError> {
        Ok(Self { regions: Table::new()?, windows: Table::new()? })
    }
}

/// A range of memory that a peer names.
#[derive(Clone, Copy, Default)]
pub struct RemoteRange {
    pub address: u64,
    pub length: u32,
    pub rkey: u32,
}

impl RemoteRange {
    /// What is left after the first `bytes`, which it has.
    pub fn after(self, bytes: u32) -> Self {
        let length = self.length.checked_sub(bytes).or_bug("a transfer is beyond its range");
        Self {
            address: self.address.wrapping_add(bytes.into()),
            length: length.unwrap_or(0),
            ..self
        }
    }
}

/// The read-only or the writable view of a region's memory.
pub trait View<'a>: Default {
    fn of(memory: &'a dyn Memory, offset: usize, length: usize) -> Option<Self>;
}

impl<'a> View<'a> for SharedBytes<'a> {
    #[inline]
    fn of(memory: &'a dyn Memory, offset: usize, length: usize) -> Option<Self> {
        memory.bytes().slice(offset, length)
    }
}

impl<'a> View<'a> for SharedBytesMut<'a> {
    #[inline]
    fn of(memory: &'a dyn Memory, offset: usize, length: usize) -> Option<Self> {
        memory.writable()?.slice(offset, length)
    }
}

/// One processor's cache of [`Keys`]. Memory is only ever borrowed from here, under that processor's lock, so
/// a region that has left every cache is no longer touched.
pub struct KeyCache {
    regions: Cache<region::ByKey>,
    windows: Cache<window::ById>,
}

impl KeyCache {
    pub fn new() -> Result<Self, AllocError> {
        Ok(Self { regions: Cache::new()?, windows: Cache::new()? })
    }

    pub fn evict(&mut self, key: u32) {
        if is_window(key) { self.windows.evict(key) } else { self.regions.evict(key) }
    }

    /// The memory of `segment`, if its key is `pd`'s and grants `access`.
    #[inline]
    pub fn local<'a, V: View<'a>>(
        &'a mut self,
        keys: &Keys,
        pd: PdId,
        segment: &Segment,
        access: Access,
    ) -> Option<V> {
        self.regions.get(&keys.regions, segment.lkey)?.view(
            pd,
            segment.address,
            segment.length,
            access,
        )
    }

    /// Whether [`Self::local`] accepts each of `segments`. An empty one needs no key.
    pub fn allows(&mut self, keys: &Keys, pd: PdId, segments: &[Segment], access: Access) -> bool {
        segments.iter().all(|segment| {
            segment.length == 0
                || self.local::<SharedBytes<'_>>(keys, pd, segment, access).is_some()
        })
    }

    /// Runs `touch` on the memory of `range`, if its key is `pd`'s and grants `access`. An empty range needs no key.
    ///
    /// A window stays bound only while `touch` runs; see [`is_window`].
    #[inline]
    pub fn remote<'a, V: View<'a>, R>(
        &'a mut self,
        keys: &Keys,
        pd: PdId,
        range: RemoteRange,
        access: Access,
        touch: impl FnOnce(V) -> R + Send,
    ) -> Option<R> {
        if range.length == 0 {
            return Some(touch(V::default()));
        }
        let regions = &mut self.regions;
        if !is_window(range.rkey) {
            return regions
                .get(&keys.regions, range.rkey)?
                .view(pd, range.address, range.length, access)
                .map(touch);
        }
        self.windows.get(&keys.windows, window::id_of(range.rkey))?.with_region(
            range,
            access,
            // The rights are checked again, because a destroyed region's key returns in the end.
            move |region| {
                regions
                    .get(&keys.regions, region)?
                    .view(pd, range.address, range.length, window::needs(access))
                    .map(touch)
            },
        )
    }

    /// Copies `payload` into `segments`, from `offset` on. They have room for it. `None` if a key is bad.
    #[inline]
    pub fn scatter(
        &mut self,
        keys: &Keys,
        pd: PdId,
        segments: &[Segment],
        offset: u32,
        payload: SharedBytes<'_>,
    ) -> Option<()> {
        let mut copied = 0;
        for piece in pieces(segments, offset, payload.len()) {
            let target = self
                .local::<SharedBytesMut<'_>>(keys, pd, piece.segment, Access::LOCAL_WRITE)?
                .slice(piece.start, piece.length)?;
            store(target, payload.slice(piece.done, piece.length)?)?;
            copied += piece.length;
        }
        (copied == payload.len()).then_some(()).or_bug("a payload is longer than its segments")
    }

    /// `length` bytes of `segments` from `offset` on: borrowed if one segment has them all, else copied to `scratch`.
    #[inline]
    pub fn gather<'a>(
        &'a mut self,
        keys: &Keys,
        pd: PdId,
        segments: &[Segment],
        (offset, length): (u32, usize),
        scratch: &'a mut [u8],
    ) -> Option<SharedBytes<'a>> {
        if let Some(piece) =
            pieces(segments, offset, length).next().filter(|piece| piece.length == length)
        {
            return self
                .local::<SharedBytes<'_>>(keys, pd, piece.segment, Access::empty())?
                .slice(piece.start, length);
        }
        let mut copied = 0;
        for piece in pieces(segments, offset, length) {
            let source = self
                .local::<SharedBytes<'_>>(keys, pd, piece.segment, Access::empty())?
                .slice(piece.start, piece.length)?;
            copied += source.read_into(scratch.get_mut(piece.done..)?)?.len();
        }
        // The rest of `scratch` holds what other QPs have sent.
        let gathered = scratch.get(..copied).filter(|_| copied == length);
        gathered.or_bug("a payload is longer than its segments").map(Into::into)
    }
}

/// Copies a payload to the start of `target`, its last byte last. Programs wait for a message by spinning on that
/// byte, which works on hardware, and `memmove` keeps no order.
#[inline]
pub fn store(target: SharedBytesMut<'_>, payload: SharedBytes<'_>) -> Option<()> {
    let Some(last) = payload.len().checked_sub(1) else { return Some(()) };
    // It is read first, since the two may overlap.
    let mut last_byte = [0];
    payload.slice(last, 1)?.read(&mut last_byte)?;
    target.slice(0, last)?.copy_from(payload.slice(0, last)?)?;
    target.slice(last, 1)?.write(&last_byte)
}

/// Whether `rkey` is a window's. Its memory must not be kept beyond [`KeyCache::remote`].
pub fn is_window(rkey: u32) -> bool {
    rkey & WINDOW_BIT != 0
}

/// The sum of the lengths, or `u32::MAX` if it is more.
pub fn total_length(segments: &[Segment]) -> u32 {
    segments.iter().fold(0, |total, segment| total.saturating_add(segment.length))
}

/// How many bytes from `offset` on lie in one segment.
pub fn contiguous(segments: &[Segment], offset: u32) -> u32 {
    pieces(segments, offset, usize::MAX).next().map_or(0, |piece| piece.length as u32)
}

/// The part of a range that lies in one segment.
struct Piece<'a> {
    segment: &'a Segment,
    start: usize,
    length: usize,
    /// The bytes of the range before this piece.
    done: usize,
}

#[inline]
fn pieces(segments: &[Segment], offset: u32, length: usize) -> impl Iterator<Item = Piece<'_>> {
    let (mut skip, mut done) = (offset as usize, 0);
    segments.iter().filter_map(move |segment| {
        let start = skip.min(segment.length as usize);
        let piece = Piece {
            segment,
            start,
            length: (segment.length as usize - start).min(length - done),
            done,
        };
        (skip, done) = (skip - start, done + piece.length);
        (piece.length != 0).then_some(piece)
    })
}
