//! The switch of strict mode.

use std::time::Duration;

use ibal::{Status, Strict};
use system_tests::{Bed, status_of};

#[test]
fn all_adapters_of_a_switch_share_the_setting() {
    let bed = Bed::with(|config| config.dword("SoftAdapters", 2));
    let (a, b) = bed.nodes();
    assert_eq!((b.adapter.strict().unwrap(), b.adapter.strict_reports().unwrap()), (None, 0));
    for hold in [Strict::MIN_HOLD, Strict::MAX_HOLD] {
        let strict = Some(Strict { seed: u64::MAX, hold });
        a.adapter.set_strict(strict).unwrap();
        assert_eq!(b.adapter.strict().unwrap(), strict);
    }
    b.adapter.set_strict(None).unwrap();
    assert_eq!(a.adapter.strict().unwrap(), None);
}

#[test]
fn a_hold_beyond_its_limits_changes_nothing() {
    let bed = Bed::boot();
    let adapter = bed.instance().first_adapter().unwrap();
    let least = Duration::from_nanos(1);
    for hold in [Duration::ZERO, Strict::MIN_HOLD - least, Strict::MAX_HOLD + least, Duration::MAX]
    {
        let refusal = status_of(adapter.set_strict(Some(Strict { seed: 0, hold })));
        assert_eq!((refusal, adapter.strict().unwrap()), (Err(Status::InvalidParameter), None));
    }
}

#[test]
fn the_registry_switches_it_on_from_the_start() {
    for (value, strict) in [(0, None), (1, Some(Strict::default()))] {
        let bed = Bed::with(|config| config.dword("SoftStrict", value));
        assert_eq!(bed.instance().first_adapter().unwrap().strict().unwrap(), strict);
    }
}

#[test]
fn a_real_adapter_has_no_strict_mode() {
    let bed = Bed::filter();
    let adapter = bed.instance().first_adapter().unwrap();
    assert_eq!(status_of(adapter.strict()), Err(Status::Unsupported));
    assert_eq!(status_of(adapter.set_strict(None)), Err(Status::Unsupported));
}
