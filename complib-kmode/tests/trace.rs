//! Tracing, from the call to the printed line.

#![forbid(unsafe_code)]

use std::sync::{Mutex, MutexGuard, PoisonError};

use complib_kmode::host::{attach_debugger, fail_allocation, passive};
use complib_kmode::sync::SpinLock;
use complib_kmode::trace::*;

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The trace is global, so tests take turns.
struct Session(#[expect(dead_code, reason = "it is only held")] MutexGuard<'static, ()>);

impl Session {
    fn new(level: u32, flags: u32) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let session = Self(TURN.lock().unwrap_or_else(PoisonError::into_inner));
        attach_debugger(|line| LINES.lock().unwrap().push(line.to_owned()));
        session.lines();
        set_level(level);
        set_flags(flags);
        session
    }

    /// What has been traced since the last call, without reports of losses.
    fn lines(&self) -> Vec<String> {
        while counters().written > counters().printed + counters().dropped {
            flush(passive());
        }
        let lines = std::mem::take(&mut *LINES.lock().unwrap());
        lines.into_iter().filter(|line| !line.starts_with("[AL]:trace()")).collect()
    }
}

struct Port<T>(T);

impl<T> Port<T> {
    fn open(&self, fail: bool) -> Option<()> {
        trace_scope!(AL_DBG_CA);
        SpinLock::new(()).with(|()| trace_warn!(AL_DBG_CA, "port {}", 1u8));
        (!fail).then_some(())?;
        trace_error!(AL_DBG_CA, "no link");
        Some(())
    }
}

#[test]
fn lines_have_the_original_shapes() {
    let session = Session::new(5, DEFAULT_FLAGS);
    let (entry, message, exit) = ("[AL]:open() [", "[AL]:open(): port 1", "[AL]:open() ]");
    Port(0).open(false);
    assert_eq!(session.lines(), [entry, message, "[AL]:open() !ERROR!: no link", exit]);
    Port("").open(true);
    assert_eq!(session.lines(), [entry, message, exit]);
}

#[test]
fn the_level_and_flags_choose_what_is_traced() {
    let session = Session::new(0, 0);
    let traced = |level, flags| {
        set_level(level);
        set_flags(flags);
        trace_text!(passive(), Error, AL_DBG_QP, "e");
        trace_warn!(AL_DBG_QP, "w");
        trace_info!(AL_DBG_QP | AL_DBG_CQ, "i");
        trace_verbose!(AL_DBG_QP, "v");
        session.lines().iter().filter_map(|line| line.chars().last()).collect::<String>()
    };
    assert_eq!(traced(DEFAULT_LEVEL, DEFAULT_FLAGS), "e");
    assert_eq!([1, 3, 4, 5].map(|level| traced(level, !0)), ["", "ew", "ewi", "ewiv"]);
    assert_eq!(
        [AL_DBG_QP, AL_DBG_CQ, 1, 1 << 31].map(|flags| traced(5, flags)),
        ["ewv", "", "e", "e"]
    );
}

#[test]
fn arguments_are_not_evaluated_while_tracing_is_off() {
    let _session = Session::new(3, DEFAULT_FLAGS);
    let mut calls = 0u32;
    let mut count = || {
        calls += 1;
        calls
    };
    trace_info!(AL_DBG_QP, "{}", count());
    trace_warn!(AL_DBG_QP, "{}", count());
    assert_eq!(calls, 1);
}

#[test]
fn formats_agree_with_rust() {
    let session = Session::new(4, DEFAULT_FLAGS);
    macro_rules! check {
        ($($message:tt)*) => {
            trace_info!(AL_DBG_QP, $($message)*);
            assert_eq!(session.lines()[0].split_once("(): ").unwrap().1, format!($($message)*));
        };
    }
    let (text, by_reference) = ("größe", &5u16);
    check!("{} {} {} {}", u64::MAX, i64::MIN, true, text);
    check!("{:x} {:#X} {:#018x} {:#6x}", 255u8, 255u32, 7u64, by_reference);
    check!("{:#x} {:x} {:05} {:5}", -2i32, -1i8, -42i16, -42isize);
    check!("{:#x} {} {{{:8}}} }}{{", u128::MAX - 1, u128::MAX, "ab");
    trace_info!(AL_DBG_QP, "{}", Arg::custom(3, |bits, out| write!(out, "<{bits}>")));
    assert!(session.lines()[0].ends_with(": <3>"));
}

#[test]
fn a_phrase_ends_its_message_with_its_own_arguments() {
    let session = Session::new(4, DEFAULT_FLAGS);
    let arguments = [0x50u32.to_arg(), "RESET".to_arg(), 7u8.to_arg()];
    for format in ["no cause", "rkey {:#x}", "{:x}, {} and {{{}}}"] {
        trace_info!(AL_DBG_QP, "{} {} {} {}: {}", 1u8, 2u8, 3u8, "four"; Phrase { format, arguments });
    }
    let lines = session.lines();
    let endings = Vec::from_iter(lines.iter().filter_map(|line| line.split_once("1 2 3 four: ")));
    let endings = Vec::from_iter(endings.iter().map(|(_, ending)| *ending));
    assert_eq!(endings, ["no cause", "rkey 0x50", "50, RESET and {7}"]);
}

#[test]
fn long_text_with_percent_signs_is_one_bounded_line_and_allocates_nothing() {
    let session = Session::new(4, DEFAULT_FLAGS);
    let text: &'static str = "%s%n{}é\r\n".repeat(200).leak();
    let failure = fail_allocation(0);
    SpinLock::new(()).with(|()| trace_info!(AL_DBG_QP, "{}", text));
    trace_text!(passive(), Warning, AL_DBG_PNP, "{text}");
    let lines = session.lines();
    assert!(!failure.happened() && lines.len() == 2);
    for line in lines {
        assert!(
            (300..=LINE_BYTES).contains(&line.len()) && line.contains(": %s%n{}é  %s"),
            "{line}"
        );
    }
}

#[test]
fn errors_are_rate_limited_by_site() {
    let session = Session::new(2, DEFAULT_FLAGS);
    let before = counters().suppressed;
    (0..1000u32).for_each(|number| trace_error!(AL_DBG_MAD, "flood {}", number));
    trace_error!(AL_DBG_MAD, "another");
    let lines = session.lines();
    assert!((11..100).contains(&lines.len()) && lines.last().unwrap().ends_with("another"));
    assert_eq!(counters().suppressed - before, 1001 - lines.len() as u64);
}

#[test]
fn a_full_ring_keeps_the_newest_and_counts_the_rest() {
    let session = Session::new(5, DEFAULT_FLAGS);
    let before = counters();
    (0..5000u32).for_each(|number| trace_verbose!(AL_DBG_QP, "{}", number));
    let (lines, after) = (session.lines(), counters());
    assert!(lines.last().unwrap().ends_with(": 4999"));
    assert_eq!((lines.len(), after.written - before.written), (512, 5000));
    assert_eq!((after.printed - before.printed, after.dropped - before.dropped), (512, 5000 - 512));
    let newest = recent(passive()).last().unwrap();
    assert_eq!(&newest.to_string(), lines.last().unwrap());
}

#[test]
fn lines_from_all_processors_are_merged_in_time_order() {
    let session = Session::new(5, DEFAULT_FLAGS);
    let next = SpinLock::new(0u32);
    let mut lines = Vec::new();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                for _ in 0..2000 {
                    next.with(|next| {
                        trace_verbose!(AL_DBG_QP, "{} {:x} {} {:x}", next, next, next, next);
                        *next += 1;
                    });
                }
            });
        }
        while next.with(|next| *next) < 16_000 {
            lines.extend(session.lines());
            std::thread::yield_now();
        }
    });
    lines.extend(session.lines());
    let numbers = lines.iter().map(|line| {
        let number: u32 = line.split(' ').nth(1).unwrap().parse().unwrap();
        assert!(line.ends_with(&format!(": {number} {number:x} {number} {number:x}")), "{line}");
        number
    });
    assert!(lines.len() >= 512 && numbers.is_sorted_by(|a, b| a < b));
    let Counters { written, printed, dropped, .. } = counters();
    assert_eq!(written, printed + dropped);
}
