//! Locks, events and hand-overs on real threads.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use complib_kmode::host::passive;
use complib_kmode::sync::{Event, Mutex, Once, Rundown, SpinLock, ThreadSlots};
use complib_kmode::thread::is_passive;

#[test]
fn locks_exclude_and_keep_their_levels() {
    let (spin, mutex) = (SpinLock::new(0), Mutex::new(0));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..5000 {
                    spin.with(|count| *count += usize::from(!is_passive()));
                    let mut count = mutex.lock(passive());
                    *count += usize::from(is_passive());
                }
            });
        }
    });
    assert_eq!((spin.with(|count| *count), *mutex.lock(passive())), (20_000, 20_000));
}

#[test]
#[should_panic(expected = "not at passive level")]
fn the_host_gives_no_proof_under_a_spin_lock() {
    SpinLock::new(()).with(|()| _ = passive());
}

#[test]
#[should_panic(expected = "recursively")]
fn the_host_catches_a_recursive_lock() {
    let lock = SpinLock::new(());
    lock.with(|()| lock.with(|()| ()));
}

#[test]
fn an_event_times_out_and_stays_set_until_reset() {
    let (event, began) = (Event::new(), Instant::now());
    assert!(!event.wait_for(passive(), Duration::from_millis(10)));
    assert!(began.elapsed() >= Duration::from_millis(10));
    event.set();
    assert!(event.wait_for(passive(), Duration::ZERO) && event.wait_for(passive(), Duration::MAX));
    event.reset();
    assert!(!event.is_set() && !event.wait_for(passive(), Duration::ZERO));
}

#[test]
fn each_event_wakes_all_its_own_waiters() {
    let events: Vec<_> = (0..40).map(|_| Event::new()).collect();
    std::thread::scope(|scope| {
        for pair in events.windows(2).chain(events.windows(2)) {
            scope.spawn(|| {
                pair[0].wait(passive());
                assert!(pair[0].is_set());
                pair[1].set();
            });
        }
        events[0].set();
    });
    assert!(events.iter().all(Event::is_set));
}

#[test]
fn once_keeps_its_first_value() {
    let once = Once::new();
    assert_eq!(
        (once.get(), once.set(1), once.set(2), once.get()),
        (None, Ok(()), Err(2), Some(&1))
    );
}

#[test]
fn a_rundown_is_filled_once_and_never_reopens() {
    let cell = Rundown::empty();
    assert!(cell.acquire().is_none());
    assert_eq!((cell.fill(1), cell.fill(2)), (Ok(()), Err(2)));
    let guard = cell.acquire().unwrap();
    assert!(cell.close() && !cell.close() && !cell.is_open() && cell.acquire().is_none());
    assert_eq!(*guard, 1);
    drop(guard);
    assert!(cell.drain(passive()).is_some_and(|guard| *guard == 1 && cell.acquire().is_none()));
    assert_eq!((cell.take(passive()), cell.take(passive()), cell.fill(3)), (Some(1), None, Err(3)));
    assert!(cell.drain(passive()).is_none());
}

#[test]
fn a_thread_finds_its_own_value_or_none() {
    let (slots, stored) = (ThreadSlots::new(), std::sync::Barrier::new(70));
    assert_eq!(
        [Some(1), Some(2), None, None].map(|it| slots.replace(it)),
        [None, Some(1), Some(2), None]
    );
    let finds_its_own = |value| {
        slots.replace(Some(value));
        stored.wait();
        slots.replace(None).inspect(|found| assert_eq!(*found, value)).is_some()
    };
    let kept = std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..70).map(|value| scope.spawn(move || finds_its_own(value))));
        threads.into_iter().map(|thread| usize::from(thread.join().unwrap())).sum::<usize>()
    });
    assert_eq!(kept, 64);
}
