//! What a trace call stores, and how it reads as a line.

#![allow(unsafe_code)]

use core::fmt::{self, Write};
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64};

use super::arg::{Arg, Kind, TraceArg, Value};
use super::ring::{Missing, Reservation, Ring};
use super::{Level, format};
use crate::mem::table;
use crate::os::{self, PROCESSOR_SLOTS};
use crate::time::Instant;

pub(super) const MAX_ARGUMENTS: usize = 8;
const RECORDS_PER_RING: usize = 512;

// The words of a record. The debugger script knows them.
const TIME: usize = 0;
const SITE: usize = 1;
/// A byte with the kind of each argument.
const KINDS: usize = 2;
/// The thread's ID, and the processor's number in the high half.
const ORIGIN: usize = 3;
/// Two words for each argument.
const ARGUMENTS: usize = 4;
const WORDS: usize = ARGUMENTS + 2 * MAX_ARGUMENTS;

pub(super) type TraceRing = Ring<RECORDS_PER_RING, WORDS>;

#[repr(C)]
pub(super) struct TraceRings {
    pub(super) rings: [TraceRing; PROCESSOR_SLOTS],
}

/// Part of the image, so that it is in every kernel dump and works before the library starts.
#[unsafe(no_mangle)]
pub(super) static g_cl_trace: TraceRings =
    TraceRings { rings: [const { Ring::new() }; PROCESSOR_SLOTS] };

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
    /// Has text that was formatted at passive level.
    Note = 3,
}

/// What is constant about one trace call.
#[repr(C)]
pub struct Site {
    /// Whether the function has been named, and no rate limit applies.
    unhindered: AtomicBool,
    level: Level,
    shape: Shape,
    flags: u32,
    format: &'static str,
    /// A function's path is not available to a `const`.
    function_path: fn() -> &'static str,
    /// Its address and length, kept from the first call on for the debugger.
    function: [AtomicU64; 2],
    /// The current window of the rate limit, and in the low byte the errors traced in it.
    limit: AtomicU64,
}

impl Site {
    /// Describes a call.
    pub const fn new(
        (level, flags): (Level, u32),
        (shape, format): (Shape, &'static str),
        function_path: fn() -> &'static str,
    ) -> Self {
        let (unhindered, limit) = (AtomicBool::new(false), AtomicU64::new(0));
        let function = [const { AtomicU64::new(0) }; 2];
        Self { unhindered, level, shape, flags, format, function_path, function, limit }
    }

    /// Stores a record, unless it is an error beyond the rate limit. Inlining lets the arguments
    /// go from their registers straight to the ring.
    #[inline(always)]
    pub fn write<const N: usize>(&'static self, arguments: [Arg; N]) {
        const { assert!(N <= MAX_ARGUMENTS) };
        let kinds =
            arguments.iter().rev().fold(0, |kinds, argument| kinds << 8 | argument.kind as u64);
        let Some(record) = self.begin(kinds) else { return };
        for (index, argument) in arguments.iter().enumerate() {
            record.set(ARGUMENTS + 2 * index, argument.words[0]);
            if !matches!(argument.kind, Kind::Unsigned) {
                record.set(ARGUMENTS + 2 * index + 1, argument.words[1]);
            }
        }
        record.commit();
    }

    #[cold]
    #[inline(never)]
    fn begin(&'static self, kinds: u64) -> Option<Reservation<'static, WORDS>> {
        if !self.unhindered.load(Acquire) && !self.prepare() {
            return None;
        }
        let (processor, thread) = (os::processor(), os::thread_id());
        let origin = u64::from(processor) << 32 | u64::from(thread as u32);
        let record = table::entry(&g_cl_trace.rings, processor as usize).reserve(os::now)?;
        record.set(SITE, ptr::from_ref(self).expose_provenance() as u64);
        record.set(KINDS, kinds);
        record.set(ORIGIN, origin);
        Some(record)
    }

    /// Names the function, and returns whether the record may be written.
    #[cold]
    #[inline(never)]
    fn prepare(&self) -> bool {
        for (word, value) in self.function.iter().zip(self.function_name().to_arg().words) {
            word.store(value, Relaxed);
        }
        let limited = self.level <= Level::Error && self.shape == Shape::Message;
        self.unhindered.store(!limited, Release);
        !limited || self.admit(os::now())
    }

    /// The function in a path such as `a::Type<T>::name::{{closure}}::f`.
    fn function_name(&self) -> &'static str {
        // Splitting a `str` would link code that can panic.
        let names = (self.function_path)().as_bytes().rsplit(|&byte| byte == b':');
        let name = names.filter(|name| !matches!(name, [] | [b'{', ..])).nth(1);
        name.and_then(|name| str::from_utf8(name).ok()).unwrap_or_default()
    }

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
}

/// Traces the exit from a function when dropped.
pub struct Scope(&'static Site);

impl Scope {
    /// Traces the entry.
    pub fn enter(entry: &'static Site, exit: &'static Site) -> Self {
        entry.write([]);
        Self(exit)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.0.write([]);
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
        // SAFETY: A ring gives only whole records, and `write` put a static site in each.
        unsafe { &*ptr::with_exposed_provenance(self.0[SITE] as usize) }
    }

    /// When the call was made.
    pub fn time(&self) -> Instant {
        Instant::from_nanos(self.0[TIME])
    }

    /// The processor on which it was made.
    pub fn processor(&self) -> u32 {
        (self.0[ORIGIN] >> 32) as u32
    }

    /// The message's level.
    pub fn level(&self) -> Level {
        self.site().level
    }

    /// The message's `AL_DBG_` flags.
    pub fn flags(&self) -> u32 {
        self.site().flags
    }
}

impl fmt::Display for Record {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let site = self.site();
        write_prefix(out, site.function_name(), site.level, site.shape)?;
        let (arguments, _) = self.0[ARGUMENTS..].as_chunks();
        let arguments = self.0[KINDS].to_le_bytes().into_iter().zip(arguments);
        // SAFETY: `write` put each argument's words in the place that goes with its kind.
        let values = arguments.map_while(|(kind, &words)| unsafe { Value::decode(kind, words) });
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
        _ if level <= Level::Error => " !ERROR!: ",
        _ => ": ",
    };
    write!(out, "[AL]:{function}(){mark}")
}
