//! The lock-free protocols under a model checker.
//!
//! The library's own source files are compiled here, over the model's atomics, parking and pool.

#![allow(unsafe_code)]
#![allow(dead_code, reason = "the included files have more than the models use")]

mod model;

use std::rc::Rc;
use std::time::Duration;

use complib_kmode::OrBug;
use loom::cell::UnsafeCell;
use loom::thread::spawn;

use crate::defer::Progress;
use crate::defer::job::{self, Job, Routine, Task, Ticket};
use crate::mem::Tag;
use crate::mem::arc::Arc;
use crate::model::{Passive, check, check_without_ordering, time};
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::event::Event;
use crate::sync::once::Once;
use crate::sync::rundown::Rundown;
use crate::trace::ring::{Missing, Ring};

#[path = "../../src/defer"]
mod defer {
    pub use complib_kmode::Progress;
    pub mod job;
}

#[path = "../../src/mem"]
mod mem {
    pub use complib_kmode::mem::{AllocError, Tag, Unsize};

    pub(crate) use self::arc::{Arc, RawArc};
    #[cfg(debug_assertions)]
    use crate::model::holders as checked;
    use crate::model::{block, holders};
    pub mod arc;
    pub mod table;
}

#[path = "../../src/sync"]
mod sync {
    pub use crate::model::{atomic, parking};
    pub mod event;
    pub mod once;
    pub mod rundown;
}

#[path = "../../src/trace"]
mod trace {
    pub mod ring;
}

/// The model reports a use that is not ordered after the making and before the drop.
struct Witness(UnsafeCell<()>, Rc<()>);

impl Witness {
    fn new(token: &Rc<()>) -> Self {
        Self(UnsafeCell::new(()), token.clone())
    }

    fn read(&self) {
        self.0.with(|_| ());
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.with_mut(|_| ());
        }
    }
}

fn arc<T>(value: T) -> Arc<T> {
    let arc = Arc::try_new(Tag::new(b"Loom"), value).unwrap();
    drop(Arc::downgrade(&arc));
    arc
}

fn last_reference() {
    let token = Rc::new(());
    let first = arc(Witness::new(&token));
    let (second, weak) = (first.clone(), Arc::downgrade(&first));
    let threads = [
        spawn(move || second.read()),
        spawn(move || weak.upgrade().iter().for_each(|third| third.read())),
    ];
    first.read();
    drop(first);
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    assert_eq!(Rc::strong_count(&token), 1);
}

#[test]
fn the_last_reference_drops_and_frees_once_after_every_use() {
    check(last_reference);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_catches_a_reference_count_without_ordering() {
    check_without_ordering(last_reference);
}

#[test]
fn of_two_destroyers_one_gets_the_value_after_its_last_use() {
    check(|| {
        let cell = Rc::new(Rundown::new(Witness::new(&Rc::new(()))));
        assert!(cell.is_open());
        let (user, rival) = (cell.clone(), cell.clone());
        let user = spawn(move || user.acquire().iter().for_each(|guard| guard.read()));
        let rival = spawn(move || rival.take(Passive).is_some());
        assert_ne!(cell.take(Passive).is_some(), rival.join().unwrap());
        user.join().unwrap();
    });
}

#[test]
fn a_value_is_not_taken_from_under_a_drain() {
    check(|| {
        let cell = Rc::new(Rundown::new(Witness::new(&Rc::new(()))));
        assert!(cell.is_open());
        let rival = cell.clone();
        let rival = spawn(move || rival.drain(Passive).iter().for_each(|guard| guard.read()));
        assert!(cell.take(Passive).is_some());
        rival.join().unwrap();
    });
}

#[test]
fn a_value_created_during_its_destruction_is_refused_or_taken() {
    check(|| {
        let cell = Rc::new(Rundown::empty());
        assert!(!cell.is_open());
        let creator = cell.clone();
        let creator = spawn(move || creator.fill(Witness::new(&Rc::new(()))).is_ok());
        cell.acquire().iter().for_each(|guard| guard.read());
        assert_eq!(cell.take(Passive).is_some(), creator.join().unwrap());
    });
}

/// Lends what is in `owner` to a thread that holds no reference, as a guard or a waker does.
fn lend<T>(owner: &Arc<T>) -> &'static T {
    // SAFETY: The model's pool keeps freed blocks mapped, and reports any later use of an atomic.
    unsafe { &*Arc::as_ptr(owner) }
}

#[test]
fn the_last_release_wakes_the_destroyer_and_touches_nothing_that_it_frees() {
    check(|| {
        let cell = arc(Rundown::new(Witness::new(&Rc::new(()))));
        let guard = lend(&cell).acquire().unwrap();
        spawn(move || guard.read());
        assert!(cell.take(Passive).is_some());
    });
}

#[test]
fn a_waiter_may_free_its_event_as_soon_as_it_wakes() {
    check(|| {
        let event = arc(Event::new());
        assert!(!event.is_set());
        let lent = lend(&event);
        spawn(move || lent.set());
        assert!(event.wait_for(Passive, Duration::MAX));
    });
}

#[test]
#[should_panic(expected = "used after it was freed")]
fn the_model_catches_a_waker_that_touches_a_freed_event() {
    check(|| {
        let event = arc(Event::new());
        assert!(!event.is_set());
        let lent = lend(&event);
        spawn(move || (lent.set(), loom::thread::yield_now(), lent.is_set()));
        event.wait(Passive);
    });
}

#[test]
fn once_publishes_one_whole_value() {
    check(|| {
        let once = Rc::new(Once::<Witness>::new());
        assert!(once.get().is_none());
        let other = once.clone();
        let other = spawn(move || other.set(Witness::new(&Rc::new(()))).is_ok());
        let won = once.set(Witness::new(&Rc::new(()))).is_ok();
        once.get().inspect(|value| value.read());
        assert_ne!(won, other.join().unwrap());
    });
}

struct Owner {
    job: Job,
    requested: loom::sync::atomic::AtomicU32,
    served: UnsafeCell<u32>,
}

/// Requests a run, and carries it out if that falls to this thread.
fn request(owner: &Arc<Owner>) {
    static ROUTINE: Routine = Routine {
        name: "",
        // SAFETY: The task holds an `Owner`, and the model checks the access to `served`.
        step: |owner| unsafe {
            let owner = job::borrow::<Owner>(owner);
            owner.served.with_mut(|served| *served = owner.requested.load(Relaxed));
            Progress::Done
        },
        release: job::release::<Owner>,
    };
    owner.requested.fetch_add(1, Relaxed);
    // SAFETY: The routine is for an `Owner`, which contains the job.
    let mut ticket =
        unsafe { owner.job.request(|| Task::new(Arc::into_raw(owner.clone()), &ROUTINE)) };
    while ticket.is_some() {
        ticket = ticket.and_then(Ticket::step);
    }
}

#[test]
fn a_job_serves_every_request_and_never_runs_beside_itself() {
    check(|| {
        let owner = arc(Owner { job: Job::new(), requested: 0.into(), served: UnsafeCell::new(0) });
        request(&owner);
        let other = owner.clone();
        let other = spawn(move || request(&other));
        request(&owner);
        other.join().unwrap();
        // SAFETY: The other thread has ended.
        assert_eq!(owner.served.with(|served| unsafe { *served }), 3);
    });
}

/// Two writers lap a full ring of one slot while it is read.
fn lapped_ring() {
    let ring = Rc::new(Ring::<1, 2>::new());
    let write = |ring: &Ring<1, 2>, value| {
        if let Some(record) = ring.reserve(|| value) {
            record.set(1, value);
            record.commit();
        }
    };
    write(&ring, 1);
    assert_eq!(ring.refused(), 0);
    let writers = [2, 3].map(|value| {
        let ring = ring.clone();
        spawn(move || write(&ring, value))
    });
    match ring.read(0) {
        Ok(words) => assert_eq!(words, [1, 1], "a torn record"),
        Err(missing) => assert_eq!(missing, Missing::Overwritten, "a torn record"),
    }
    writers.into_iter().for_each(|writer| writer.join().unwrap());
    assert_eq!(ring.positions().end + ring.refused(), 3);
    assert!(matches!(ring.read(ring.positions().start), Ok([2, 2] | [3, 3])), "a torn record");
}

#[test]
fn the_trace_ring_gives_whole_records_and_counts_every_write() {
    check(lapped_ring);
}

#[test]
#[should_panic(expected = "a torn record")]
fn the_model_catches_a_trace_ring_without_ordering() {
    check_without_ordering(lapped_ring);
}
