//! What a trace call stores, and how it reads as a line.

#![allow(unsafe_code)]

use core::fmt::{self, Write};
use core::ptr;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use super::arg::{self, Arg, TraceArg, Value};
use super::ring::{Missing, Ring};
use super::{Level, format};
use crate::os::{self, PROCESSOR_SLOTS};
use crate::time::Instant;

pub(super) const MAX_ARGUMENTS: usize = 4;
const RECORDS_PER_RING: usize = 512;

// The words of a record. The debugger script knows them.
const TIME: usize = 0;
const SITE: usize = 1;
/// Two words: the function's path.
const FUNCTION: usize = 2;
/// A byte with the kind of each argument, and the processor's number in the high half.
const KINDS: usize = 4;
const THREAD: usize = 5;
/// Two words for each argument.
const ARGUMENTS: usize = 6;
const WORDS: usize = 15;

const _: () = assert!(ARGUMENTS + 2 * MAX_ARGUMENTS <= WORDS);

pub(super) type TraceRing = Ring<RECORDS_PER_RING, WORDS>;

/// Part of the image, so that it is in every kernel dump and works before the library starts.
#[unsafe(no_mangle)]
pub(super) static g_cl_trace_rings: [TraceRing; PROCESSOR_SLOTS] =
    [const { Ring::new() }; PROCESSOR_SLOTS];

/// Errors that the rate limit has kept out of the rings.
pub(super) static SUPPRESSED: AtomicU64 = AtomicU64::new(0);

const ERRORS_PER_WINDOW: u64 = 10;
const WINDOW_NANOS: u64 = 5_000_000_000;

/// The kinds of line.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Shape {
    /// Has text.
    Message = 0,
    /// A function begins.
    Entry = 1,
    /// A function ends.
    Exit = 2,
}

/// What is constant about one trace call.
#[repr(C)]
pub struct Site {
    format: &'static str,
    file: &'static str,
    line: u32,
    flags: u32,
    level: Level,
    shape: Shape,
    /// The current window of the rate limit, and in the low byte the errors traced in it.
    limit: AtomicU64,
}

impl Site {
    /// Describes a call.
    pub const fn new(
        level: Level,
        flags: u32,
        shape: Shape,
        format: &'static str,
        file: &'static str,
        line: u32,
    ) -> Self {
        Self { format, file, line, flags, level, shape, limit: AtomicU64::new(0) }
    }

    /// Stores a record, unless it is an error beyond the rate limit.
    #[inline(never)]
    pub fn write<const N: usize>(&'static self, function: &'static str, arguments: [Arg; N]) {
        if self.level > Level::Error || self.admit(os::now()) {
            self.store(function, arguments);
        }
    }

    #[cold]
    fn admit(&self, now: u64) -> bool {
        let window = now / WINDOW_NANOS;
        let count = |limit: u64| match (limit >> 8 < window, limit & 0xff) {
            (true, _) => Some(window << 8 | 1),
            (false, traced) => (traced < ERRORS_PER_WINDOW).then_some(limit + 1),
        };
        let admitted = self.limit.fetch_update(Relaxed, Relaxed, count).is_ok();
        SUPPRESSED.fetch_add(u64::from(!admitted), Relaxed);
        admitted
    }

    #[inline(always)]
    pub(super) fn store<const N: usize>(
        &'static self,
        function: &'static str,
        arguments: [Arg; N],
    ) {
        const { assert!(N <= MAX_ARGUMENTS) };
        let (processor, thread) = (os::processor(), os::thread_id());
        g_cl_trace_rings[processor as usize % PROCESSOR_SLOTS].write(os::now, |words| {
            let store_pair = |at: usize, pair: [u64; 2]| {
                words[at].store(pair[0], Relaxed);
                words[at + 1].store(pair[1], Relaxed);
            };
            let mut kinds = u64::from(processor) << 32;
            for (index, argument) in arguments.iter().enumerate() {
                kinds |= (argument.kind as u64) << (8 * index);
                store_pair(ARGUMENTS + 2 * index, argument.words);
            }
            store_pair(FUNCTION, function.to_arg().words);
            words[SITE].store(ptr::from_ref(self).expose_provenance() as u64, Relaxed);
            words[KINDS].store(kinds, Relaxed);
            words[THREAD].store(thread as u64, Relaxed);
        });
    }
}

/// Traces the exit from a function when dropped.
pub struct Scope {
    exit: &'static Site,
    function: &'static str,
}

impl Scope {
    /// Traces the entry.
    pub fn enter(entry: &'static Site, exit: &'static Site, function: &'static str) -> Self {
        entry.write(function, []);
        Self { exit, function }
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.exit.write(self.function, []);
    }
}

/// A copy of one trace call. It displays as its line, without a line end.
#[derive(Clone, Copy)]
pub struct Record([u64; WORDS]);

impl Record {
    pub(super) fn read(ring: &TraceRing, position: u64) -> Result<Self, Missing> {
        ring.read(position).map(Self)
    }

    fn site(&self) -> &'static Site {
        // SAFETY: A ring gives only whole records, and `store` put a static site in each.
        unsafe { &*ptr::with_exposed_provenance(self.0[SITE] as usize) }
    }

    fn pair(&self, at: usize) -> [u64; 2] {
        [self.0[at], self.0[at + 1]]
    }

    /// When the call was made.
    pub fn time(&self) -> Instant {
        Instant::from_nanos(self.0[TIME])
    }

    /// The processor on which it was made.
    pub fn processor(&self) -> u32 {
        (self.0[KINDS] >> 32) as u32
    }

    /// The id of the thread that made it, or that its DPC interrupted.
    pub fn thread(&self) -> u64 {
        self.0[THREAD]
    }

    /// The message's level.
    pub fn level(&self) -> Level {
        self.site().level
    }

    /// The message's `AL_DBG_` flags.
    pub fn flags(&self) -> u32 {
        self.site().flags
    }

    /// The source file and line of the call.
    pub fn source(&self) -> (&'static str, u32) {
        (self.site().file, self.site().line)
    }
}

impl fmt::Display for Record {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let site = self.site();
        // SAFETY: `store` put a static string there.
        let function = function_name(unsafe { arg::text(self.pair(FUNCTION)) });
        write_prefix(out, function, site.level, site.shape)?;
        let kinds = self.0[KINDS].to_le_bytes().into_iter().take(MAX_ARGUMENTS).enumerate();
        // SAFETY: `store` put each argument's words in the place that goes with its kind.
        let values = kinds
            .map_while(|(at, kind)| unsafe { Value::decode(kind, self.pair(ARGUMENTS + 2 * at)) });
        format::write_message(out, site.format, values)
    }
}

pub(super) fn write_prefix(
    out: &mut dyn Write,
    function: &str,
    level: Level,
    shape: Shape,
) -> fmt::Result {
    let mark = match shape {
        Shape::Entry => " [",
        Shape::Exit => " ]",
        Shape::Message if level <= Level::Error => " !ERROR!: ",
        Shape::Message => ": ",
    };
    write!(out, "[AL]:{function}(){mark}")
}

/// The function in a path such as `a::Type<T>::name::{{closure}}::f`.
fn function_name(path: &str) -> &str {
    let mut names = path.rsplit(':').filter(|name| !name.is_empty() && !name.starts_with('{'));
    names.nth(1).unwrap_or(path)
}
