//! The entries of a CQ that has no ring.
//!
//! A QP's reset takes its entries away, and frees their room at once. They stay behind as stale ones, in spare room,
//! until that is used up. Only then is the queue purged, so ending many QPs takes time in proportion to their entries.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::bug_on;
use complib_kmode::mem::{Arc, Ring};
use ring_abi::Completion;
use verbs::{FreedSlots, QpSlots, Result, queue_bytes};

use super::resizable::{self, ResizableRing};

/// A queue has one spare place for so many entries.
const ENTRIES_PER_SPARE: u32 = 32;
/// How many entries one hold of the lock purges.
const BATCH: usize = 256;

/// `None` is a gap that a purge has left so far.
type Entry = Option<(Completion, Arc<Slots>)>;

// In a checked build a reference also records its holder.
const _: () = assert!(
    cfg!(debug_assertions)
        || size_of::<Entry>() * (ENTRIES_PER_SPARE as usize + 1)
            <= queue_bytes::COMPLETION * ENTRIES_PER_SPARE as usize
);

/// What a QP shares with its completions.
pub struct Slots {
    /// A poll frees them.
    pub freed: QpSlots<Arc<FreedSlots>>,
    sends: Stored,
    receives: Stored,
}

/// How many entries one work queue has in its CQ, whose lock guards both counts. The stale ones are the oldest.
#[derive(Default)]
struct Stored {
    stale: AtomicU32,
    live: AtomicU32,
}

impl Slots {
    pub fn new(srq: Option<Arc<FreedSlots>>) -> Self {
        Self { freed: QpSlots::new(srq), sends: Stored::default(), receives: Stored::default() }
    }

    fn stored(&self, is_receive: bool) -> &Stored {
        if is_receive { &self.receives } else { &self.sends }
    }
}

/// Changes a count that a lock guards.
#[inline]
fn add(count: &AtomicU32, change: i32) {
    count.store(count.load(Relaxed).wrapping_add_signed(change), Relaxed);
}

/// Whether the oldest entry of its work queue is stale. If so, it no longer counts.
#[inline]
fn take_if_stale((completion, slots): &(Completion, Arc<Slots>)) -> bool {
    let stale = &slots.stored(completion.is_receive()).stale;
    let is_stale = stale.load(Relaxed) != 0;
    add(stale, -i32::from(is_stale));
    is_stale
}

pub struct CompletionStore {
    entries: ResizableRing<Entry>,
    pub size: u32,
    /// How many entries are neither stale nor gaps.
    pub live: u32,
    /// The places of the gaps, during a purge.
    gap: (usize, usize),
}

/// Memory for a [`CompletionStore`].
pub struct Room(Ring<Entry>, u32);

fn capacity(size: u32) -> u32 {
    size + size / ENTRIES_PER_SPARE
}

impl Room {
    pub fn new(size: u32) -> Result<Self> {
        Ok(Self(resizable::ring(capacity(size))?, size))
    }
}

impl CompletionStore {
    pub fn new(size: u32) -> Result<Self> {
        Ok(Self { entries: ResizableRing::new(capacity(size))?, size, live: 0, gap: (0, 0) })
    }

    /// Whether it has nothing, not even a stale entry.
    pub fn is_empty(&self) -> bool {
        self.entries.len() == 0
    }

    /// Says whether there was room.
    #[inline]
    pub fn push(&mut self, completion: &Completion, slots: &Arc<Slots>) -> bool {
        let fits = self.live < self.size && self.entries.push(Some((*completion, slots.clone())));
        if fits {
            self.live += 1;
            add(&slots.stored(completion.is_receive()).live, 1);
        }
        fits
    }

    /// Removes the oldest entry. If that is a live one, it frees its slots and gives it.
    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        let entry = self.entries.pop()?;
        self.gap = (self.gap.0.saturating_sub(1), self.gap.1.saturating_sub(1));
        let (completion, slots) = entry.filter(|entry| !take_if_stale(entry))?;
        self.live -= 1;
        add(&slots.stored(completion.is_receive()).live, -1);
        // Its QP may have been reset, and be about to say so.
        slots.freed.free(completion.is_receive(), completion.count).then_some(completion)
    }

    /// Makes the entries of one work queue stale, and says whether a purge is due. None is under way.
    pub fn discard(&mut self, slots: &Slots, is_receive: bool) -> bool {
        let stored = slots.stored(is_receive);
        let count = stored.live.swap(0, Relaxed);
        stored.stale.fetch_add(count, Relaxed);
        self.live -= count;
        self.entries.len() - self.live as usize > (self.size / ENTRIES_PER_SPARE) as usize
    }

    /// Goes on with a purge, and says whether it is over. Stale entries join a gap, which moves to the queue's end.
    pub fn purge_some(&mut self) -> bool {
        let (entries, (start, end)) = (self.entries.settled(), &mut self.gap);
        for _ in 0..BATCH {
            if entries.len() == self.live as usize {
                self.gap = (0, 0);
                return true;
            }
            if let Some(entry) = entries.get_mut(*end) {
                *end += 1;
                let kept = entry.take().filter(|entry| !take_if_stale(entry));
                if let Some(place) = entries.get_mut(*start).filter(|_| kept.is_some()) {
                    (*place, *start) = (kept, *start + 1);
                }
            } else if bug_on!(start == end, "a purge has left a stale entry") {
                self.gap = (0, 0);
                return true;
            } else {
                entries.pop_newest();
                *end -= 1;
            }
        }
        false
    }

    /// Begins to move into `room`, which is enough for every entry.
    pub fn begin_resize(&mut self, Room(ring, size): Room) {
        self.entries.begin_resize(ring);
        self.size = size;
    }

    /// Gives the old memory, to be freed outside the lock, once all entries have moved.
    pub fn continue_resize(&mut self) -> Option<Room> {
        self.entries.continue_resize().map(|ring| Room(ring, 0))
    }
}

#[cfg(test)]
mod tests {
    use verbs::CompletionType;

    use super::*;

    #[test]
    fn only_live_entries_take_room_and_they_keep_their_order_through_purges() {
        const SIZE: u32 = 2000;
        let mut random = fastrand::Rng::with_seed(1);
        let qps = [(); 40].map(|()| Arc::try_new(crate::TAG, Slots::new(None)).unwrap());
        let mut store = CompletionStore::new(SIZE).unwrap();
        let mut model = Ring::try_with_capacity(crate::TAG, SIZE as usize).unwrap();
        let (mut count, mut is_purging, mut purges) = (0, false, 0);
        for _ in 0..200_000 {
            let qp = random.usize(..qps.len());
            match random.u32(..200) {
                0 if !is_purging => {
                    is_purging = store.discard(&qps[qp], false);
                    for _ in 0..model.len() {
                        let entry: (usize, u32) = model.pop().unwrap();
                        assert!(entry.0 == qp || model.push(entry).is_ok());
                    }
                }
                1..20 if is_purging => {
                    is_purging = !store.purge_some();
                    purges += u32::from(!is_purging);
                }
                20..60 => {
                    let mut polled = None;
                    while polled.is_none() && !store.is_empty() {
                        polled = store.pop();
                    }
                    assert_eq!(polled.map(|it| it.count), model.pop().map(|it| it.1));
                }
                _ => {
                    count += 1;
                    let mut completion = Completion::success(CompletionType::Send, 0);
                    completion.count = count;
                    // The room of a reset is certain only when its purge is over.
                    if store.push(&completion, &qps[qp]) {
                        model.push((qp, count)).unwrap();
                    } else {
                        assert!(is_purging || model.is_full());
                    }
                }
            }
            assert_eq!(store.live as usize, model.len());
        }
        assert!(purges > 100, "{purges}");
    }
}
