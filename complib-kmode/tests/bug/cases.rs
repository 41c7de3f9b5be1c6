//! Holds both with assertions and without.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use complib_kmode::host::{attach_debugger, passive};
use complib_kmode::mem::{SharedBytes, SharedBytesMut};
use complib_kmode::{OrBug, bug, bug_on, trace};

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Runs `code`, which must report one bug with the text `what`, at the caller's line. Without
/// assertions it must then return `true`. Gives the traced lines.
#[track_caller]
fn reports(what: &str, code: impl FnOnce() -> bool) -> Vec<String> {
    let (before, place) = (bug::count(), std::panic::Location::caller());
    match catch_unwind(AssertUnwindSafe(code)) {
        Ok(went_on) => assert!(went_on && !cfg!(debug_assertions), "{what}"),
        Err(panic) => {
            let text = panic.downcast::<String>().unwrap();
            assert!(cfg!(debug_assertions) && *text == format!("BUG: {what}"), "{text}");
        }
    }
    assert_eq!(bug::count(), before + 1);
    trace::flush(passive());
    let lines = std::mem::take(&mut *LINES.lock().unwrap());
    let expected = format!("BUG at {}:{}: {what}", place.file(), place.line());
    assert!(lines.last().is_some_and(|line| line.ends_with(&expected)), "{expected}: {lines:?}");
    lines
}

/// The count and the trace are global, so this is one test.
#[test]
fn a_bug_is_counted_and_traced_and_stops_only_a_checked_build() {
    attach_debugger(|line| LINES.lock().unwrap().push(line.to_owned()));
    assert!(!bug_on!(false, "not this, {}", 1u8));
    assert_eq!((Some(1).or_bug("nor this"), Ok::<_, ()>(2).or_bug("nor this")), (Some(1), Ok(2)));
    assert_eq!(bug::count(), 0);

    reports("plain", || matches!(bug!("plain"), ()));
    reports("true", || bug_on!(true, "true"));
    reports("none", || None::<u8>.or_bug("none").is_none());
    reports("error", || Err::<(), _>(7).or_bug("error") == Err(7));
    let lines = reports("slot {}", || bug_on!(true, "slot {}", 9u8));
    assert!(lines[0].ends_with("!ERROR!: slot 9"), "{lines:?}");

    let (mut bytes, unequal) = ([0; 3], "the two sides of a copy differ in length");
    reports(unequal, || SharedBytesMut::from(&mut bytes[..]).write(b"ab").is_none());
    reports(unequal, || SharedBytes::from(&b"abcd"[..]).read(&mut bytes).is_none());
    assert_eq!(bytes, [0; 3]);
}
