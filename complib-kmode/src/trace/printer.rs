//! The passive-level side: merging the rings, printing lines and counting losses.

#![allow(unsafe_code)]

use core::fmt;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use super::record::{self, SUPPRESSED, Shape, g_cl_trace};
use super::ring::Missing;
use super::{AL_DBG_ERROR, Level, Record, Text};
use crate::Passive;
use crate::mem::AllocError;
use crate::os::{self, PROCESSOR_SLOTS};
use crate::sync::{Event, Mutex};
use crate::thread::{self, Thread};
use crate::time::{self, Instant};

// A trace call may not even signal an event, so the printer looks for records by itself.
const BUSY_PERIOD: Duration = Duration::from_millis(5);
const QUIET_PERIOD: Duration = Duration::from_millis(250);

/// A print that takes this long went over a serial line.
const SLOW_PRINT: Duration = Duration::from_millis(1);
/// A wait lasts until a clock tick at least, so slow prints go on for as long before each.
const SLOW_BURST: Duration = Duration::from_millis(16);
/// How often losses are reported, so that those reports do not crowd out the trace.
const LOSS_PERIOD: Duration = Duration::from_secs(1);
/// How long the backlog may hold up a flush or the unload, behind a slow debugger, and a writer may hold up a listing.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);
/// Lets a writer run that has lost its processor.
const WRITER_PAUSE: Duration = Duration::from_micros(100);

/// Reads the records made before `horizon` from all rings, oldest first.
struct Merge {
    cursors: [u64; PROCESSOR_SLOTS],
    horizon: Instant,
    /// Records that the cursors have passed because they were overwritten.
    lost: u64,
    /// The last call has stopped at a record that is still being written.
    is_held_up: bool,
}

impl Iterator for Merge {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        let mut oldest: Option<(Record, &mut u64)> = None;
        self.is_held_up = false;
        for (ring, cursor) in g_cl_trace.rings.iter().zip(&mut self.cursors) {
            let record = loop {
                let positions = ring.positions();
                self.lost += positions.start.saturating_sub(*cursor);
                *cursor = positions.start.max(*cursor);
                match positions.contains(cursor).then(|| Record::read(ring, *cursor)) {
                    None => break None,
                    Some(Ok(record)) => break Some(record),
                    Some(Err(Missing::Overwritten)) => {}
                    Some(Err(Missing::Unfinished)) => {
                        self.is_held_up = true;
                        return None;
                    }
                }
            };
            if let Some(record) = record.filter(|record| record.time() <= self.horizon)
                && oldest.as_ref().is_none_or(|(oldest, _)| record.time() < oldest.time())
            {
                oldest = Some((record, cursor));
            }
        }
        let (record, cursor) = oldest?;
        *cursor += 1;
        Some(record)
    }
}

/// The records that are still in the rings, printed or not, oldest first. It consumes nothing.
///
/// It waits for a record that is being written, and ends there if that takes too long. A reader that goes on from the
/// time of its last record would never see one that had been passed over.
pub fn recent(passive: Passive) -> impl Iterator<Item = Record> {
    let horizon = Instant::now();
    let mut merge = Merge { cursors: [0; PROCESSOR_SLOTS], horizon, lost: 0, is_held_up: false };
    core::iter::from_fn(move || {
        loop {
            let record = merge.next();
            if !merge.is_held_up || horizon.elapsed() >= FLUSH_LIMIT {
                return record;
            }
            thread::sleep(passive, WRITER_PAUSE);
        }
    })
}

/// What has become of the trace calls so far. Once the printer has caught up, `printed` and
/// `dropped` add up to `written`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Calls that passed the level, the flags and the rate limit.
    pub written: u64,
    /// Records sent to the debugger and ETW.
    pub printed: u64,
    /// Records lost to a full ring.
    pub dropped: u64,
    /// Errors held back by the rate limit.
    pub suppressed: u64,
}

static PRINTED: AtomicU64 = AtomicU64::new(0);
static OVERWRITTEN: AtomicU64 = AtomicU64::new(0);

/// The counters as they stand.
pub fn counters() -> Counters {
    let refused: u64 = g_cl_trace.rings.iter().map(|ring| ring.refused()).sum();
    Counters {
        printed: PRINTED.load(Relaxed),
        dropped: OVERWRITTEN.load(Relaxed) + refused,
        written: g_cl_trace.rings.iter().map(|ring| ring.positions().end).sum::<u64>() + refused,
        suppressed: SUPPRESSED.load(Relaxed),
    }
}

struct Printer {
    merge: Merge,
    line: Text,
    /// The counters at the last report of losses, and its time.
    reported: (Counters, Option<Instant>),
}

static PRINTER: Mutex<Printer> = Mutex::new(Printer {
    merge: Merge {
        cursors: [0; PROCESSOR_SLOTS],
        horizon: Instant::from_nanos(0),
        lost: 0,
        is_held_up: false,
    },
    line: Text::new(),
    reported: (Counters { written: 0, printed: 0, dropped: 0, suppressed: 0 }, None),
});

type Origin = (Level, u32, Instant);

impl Printer {
    fn print(&mut self, passive: Passive, (level, flags, time): Origin, line: &dyn fmt::Display) {
        self.line.set(line);
        os::print(
            passive,
            &os::Line { text: self.line.as_str(), level, flags, time: time.as_nanos() },
        );
    }

    /// Prints the oldest record made before `horizon`, if there is one.
    fn print_next(&mut self, passive: Passive, horizon: Instant) -> bool {
        self.merge.horizon = horizon;
        let record = self.merge.next();
        OVERWRITTEN.store(self.merge.lost, Relaxed);
        if self.reported.1.is_none_or(|time| time.elapsed() >= LOSS_PERIOD) {
            self.report_losses(passive);
        }
        let Some(record) = record else { return false };
        self.print(passive, (record.level(), record.flags(), record.time()), &record);
        PRINTED.fetch_add(1, Relaxed);
        true
    }

    fn report_losses(&mut self, passive: Passive) {
        let (now, before) = (counters(), self.reported.0);
        let (dropped, suppressed) =
            (now.dropped - before.dropped, now.suppressed - before.suppressed);
        for (count, what) in [(dropped, "records dropped"), (suppressed, "errors suppressed")] {
            if count != 0 {
                let line = format_args!("[AL]:trace(): {count} {what}");
                self.print(passive, (Level::Warning, AL_DBG_ERROR, Instant::now()), &line);
                self.reported = (now, Some(Instant::now()));
            }
        }
    }
}

/// Prints what has been traced so far, but gives up after two seconds behind a slow debugger.
pub fn flush(passive: Passive) {
    let began = Instant::now();
    while PRINTER.lock(passive).print_next(passive, began) && began.elapsed() < FLUSH_LIMIT {}
}

/// Prints an error that does not pass through the rings or the filter.
pub(crate) fn print_error(passive: Passive, function: &str, text: fmt::Arguments<'_>) {
    let line = fmt::from_fn(|out| {
        record::write_prefix(out, function, Level::Error, Shape::Message)?;
        out.write_fmt(text)
    });
    PRINTER.lock(passive).print(passive, (Level::Error, AL_DBG_ERROR, Instant::now()), &line);
}

static STOP: Event = Event::new();
static THREAD: Mutex<Option<Thread>> = Mutex::new(None);

fn serve(passive: Passive) {
    let mut period = BUSY_PERIOD;
    while !STOP.wait_for(passive, period) {
        let verbose = super::level() > Level::Warning as u32;
        period = if verbose { BUSY_PERIOD } else { QUIET_PERIOD.min(period.saturating_mul(2)) };
        let (mut began, mut stood_still) = (Instant::now(), 0);
        while !STOP.is_set() && PRINTER.lock(passive).print_next(passive, began) {
            period = BUSY_PERIOD;
            // Every processor stands still during a print, so leave them at least half the time.
            let took = began.elapsed();
            if took >= SLOW_PRINT {
                stood_still += time::nanos(took);
            }
            if stood_still >= time::nanos(SLOW_BURST) {
                STOP.wait_for(passive, Duration::from_nanos(stood_still).min(QUIET_PERIOD));
                stood_still = 0;
            }
            began = Instant::now();
        }
    }
}

pub(crate) fn start(passive: Passive) -> Result<(), AllocError> {
    STOP.reset();
    // SAFETY: The library starts and stops in turn, and stops before the driver unloads.
    unsafe { os::open_output(passive) };
    let thread = Thread::spawn(passive, "trace printer", serve).inspect_err(|_| stop(passive))?;
    *THREAD.lock(passive) = Some(thread);
    Ok(())
}

/// Ends the thread and prints what is left. What there is no time for counts as dropped.
pub(crate) fn stop_printer(passive: Passive) {
    STOP.set();
    let Some(thread) = THREAD.lock(passive).take() else { return };
    thread.join(passive);
    flush(passive);
    let mut printer = PRINTER.lock(passive);
    let unprinted = printer.merge.by_ref().count() as u64;
    printer.merge.lost += unprinted;
    OVERWRITTEN.store(printer.merge.lost, Relaxed);
    printer.report_losses(passive);
}

pub(crate) fn stop(passive: Passive) {
    stop_printer(passive);
    os::close_output(passive);
}
