//! What a QP does in strict mode: it starts each send as late as it can, and looks for misuse of buffers.
//!
//! A send is held back until the thread that posted it finds a CQ empty, since until then that thread cannot know of
//! its completion. Programs also wait in ways that the driver cannot see, so a timer releases it too.

use complib_kmode::time::Instant;
use complib_kmode::trace::{AL_DBG_QP, trace_error};
use verbs::{Cause, phrase};

use super::context::{Context, Receives};
use super::send_queue::SendWqe;
use crate::memory::{KeyCache, overlap};

/// A source is compared by this many samples, which cover it wholly if it has up to 4 KiB.
const SAMPLES: u32 = 64;
const SAMPLE_BYTES: usize = 64;
/// How many earlier sends are searched for the read that fills a source.
const SEARCHED_SENDS: usize = 64;
/// How many sends one wait releases at most.
const RELEASE_BATCH: usize = 256;
/// An overtaken send waits for this many holds more. The one that overtakes it waits for at most two.
const OVERTAKEN_HOLDS: u32 = 3;

#[derive(Default)]
pub struct Hold {
    /// When the timer releases sends, while any is held.
    until: Option<Instant>,
    /// The count of the sends that were posted when that was set. Later ones get a time of their own.
    due: u32,
    /// `until` has been put off, which happens only once.
    is_overtaken: bool,
    /// How many of the newest sends are still to be examined.
    unexamined: usize,
}

impl Context {
    pub fn holds_requests(&self) -> bool {
        self.sends.held != 0
    }

    pub(super) fn release_time(&self) -> Option<Instant> {
        if self.holds_requests() { self.rare.hold.until } else { None }
    }

    /// Holds back the `count` newest sends, if strict mode is on, and says whether it does.
    #[inline]
    pub(super) fn hold_newest(&mut self, count: usize) -> bool {
        if !self.transport.strict.is_on() || self.is_special() || count == 0 {
            return false;
        }
        let has_time = self.holds_requests();
        self.sends.held += count;
        self.rare.hold.unexamined += count;
        if !has_time {
            self.set_release_time();
        }
        true
    }

    fn set_release_time(&mut self) {
        let until = self.transport.strict.draw_hold().map(|hold| Instant::now() + hold);
        let hold = &mut self.rare.hold;
        (hold.until, hold.due, hold.is_overtaken) = (until, self.sends.posted(), false);
        if until.is_none() {
            self.release_all();
        }
    }

    /// The thread that posted the held sends has since posted to another QP, whose sends are to go first.
    pub fn be_overtaken(&mut self) {
        if self.holds_requests()
            && !self.rare.hold.is_overtaken
            && let Some(strict) = self.transport.strict.settings()
        {
            let until = Instant::now() + strict.hold.saturating_mul(OVERTAKEN_HOLDS);
            let hold = &mut self.rare.hold;
            (hold.until, hold.is_overtaken) = (hold.until.max(Some(until)), true);
        }
    }

    pub fn release_all(&mut self) {
        self.sends.held = 0;
    }

    /// Releases what one more completion needs. After a read it may go on, so that several are outstanding at once.
    pub fn release_next(&mut self) {
        let passes_reads = self.transport.strict.toss_coin();
        for _ in 0..RELEASE_BATCH {
            let Some(&wqe) = self.sends.get(self.sends.released()) else { return };
            self.sends.held -= 1;
            if wqe.signaled && !(passes_reads && wqe.operation.is_rd_atomic()) {
                return;
            }
        }
    }

    /// The QP's timer has expired.
    pub(super) fn release_due(&mut self, now: Instant) {
        if self.release_time().is_some_and(|until| until <= now) {
            let later = self.sends.posted().wrapping_sub(self.rare.hold.due);
            self.sends.held = self.sends.held.min(later as usize);
            self.set_release_time();
        }
    }

    /// Examines one send that has just been posted, and says whether there was one.
    pub(super) fn examine_next(&mut self, keys: &mut KeyCache) -> bool {
        let unexamined = self.rare.hold.unexamined.min(self.sends.held);
        self.rare.hold.unexamined = unexamined.saturating_sub(1);
        let index = self.sends.len() - unexamined;
        let Some(&wqe) = self.sends.get(index) else { return false };
        if !wqe.operation.has_source() || wqe.inline {
            return true;
        }
        match self.read_that_fills(index) {
            Some((wr_id, false)) => {
                self.report_misuse("send", wqe.wr_id, Cause::SourceAwaitsRead { wr_id })
            }
            Some((_, true)) => {}
            // A fence may also stand behind a read that is too far back to be found.
            None if index > SEARCHED_SENDS && self.sends.has_fence() => {}
            None => {
                let fingerprint = self.fingerprint(&wqe, keys);
                if let Some(wqe) = self.sends.get_mut(index) {
                    wqe.fingerprint = fingerprint;
                }
            }
        }
        true
    }

    /// An earlier read or atomic operation whose result goes into the source of the send at `index`, and whether a
    /// fence is between the two. One behind a fence may do so under another key, so it always counts.
    fn read_that_fills(&self, index: usize) -> Option<(u64, bool)> {
        let send = self.sends.get(index)?;
        let (source, mut is_fenced) = (self.sends.segments(send)?, send.fenced);
        for earlier in
            (0..index).rev().take(SEARCHED_SENDS).filter_map(|index| self.sends.get(index))
        {
            if earlier.operation.is_rd_atomic()
                && (is_fenced || overlap(source, self.sends.segments(earlier)?))
            {
                return Some((earlier.wr_id, is_fenced));
            }
            is_fenced |= earlier.fenced;
        }
        None
    }

    /// A hash of samples of a send's source. `None` if a key is bad, which the send itself will report.
    fn fingerprint(&self, wqe: &SendWqe, keys: &mut KeyCache) -> Option<u64> {
        let (segments, mut hash) = (self.sends.segments(wqe)?, 0_u64);
        let samples = wqe.length.div_ceil(SAMPLE_BYTES as u32).min(SAMPLES);
        let length = SAMPLE_BYTES.min(wqe.length as usize);
        let last_offset = u64::from(wqe.length) - length as u64;
        for sample in 0..samples {
            let offset =
                (last_offset * u64::from(sample)).checked_div((samples - 1).into()).unwrap_or(0);
            let (mut scratch, mut copy) = ([0; SAMPLE_BYTES], [0; SAMPLE_BYTES]);
            let place = (offset as u32, length);
            keys.gather(&self.transport.keys, self.pd, segments, place, &mut scratch)
                .ok()?
                .read_into(&mut copy)?;
            for &word in copy.as_chunks().0 {
                hash = (hash.rotate_left(23) ^ u64::from_ne_bytes(word))
                    .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            }
        }
        Some(hash)
    }

    /// Compares the source of the send at the cursor with what it was at the post.
    #[cold]
    #[inline(never)]
    pub(super) fn check_source(&mut self, wqe: &SendWqe, keys: &mut KeyCache) {
        if self.fingerprint(wqe, keys).is_some_and(|now| Some(now) != wqe.fingerprint) {
            self.report_misuse("send", wqe.wr_id, Cause::SourceChanged);
            if let Some(wqe) = self.sends.get_mut(self.requester.cursor) {
                wqe.fingerprint = None;
            }
        }
    }

    /// Compares the receive that has just been taken with those behind it. Benchmarks post one buffer over and over, so
    /// a QP reports this once.
    #[cold]
    #[inline(never)]
    pub(super) fn check_receive(&mut self) {
        if self.rare.diagnosis.has_reported_overlap || self.is_special() {
            return;
        }
        let segments = &self.recv_wqe.segments;
        let other = match &mut self.receives {
            Receives::Own(queue) => queue.find_overlap(segments),
            Receives::Shared(queue) => {
                queue.with_receives(|receives| receives.find_overlap(segments))
            }
        };
        if let Some((own, wr_id)) = self.recv_wqe.wr_id.zip(other) {
            self.rare.diagnosis.has_reported_overlap = true;
            self.report_misuse("receive", own, Cause::OverlappingReceives { wr_id });
        }
    }

    fn report_misuse(&mut self, request: &'static str, wr_id: u64, cause: Cause) {
        self.rare.diagnosis.cause = Some(cause);
        self.transport.strict.count_report();
        trace_error!(AL_DBG_QP, "QP {}: strict mode finds a bug in {} {}: {}", self.number, request, wr_id; phrase(cause));
    }
}
