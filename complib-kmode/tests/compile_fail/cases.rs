//! Each line marked `//~` must fail to compile with that message, and every other line must pass.

#![forbid(unsafe_code)]

use complib_kmode::list::*;
use complib_kmode::mem::{Arc, Box, SharedBytes, SharedBytesMut, unsize};
use complib_kmode::sync::*;
use complib_kmode::trace::*;
use complib_kmode::*;

pub fn at_passive_level(passive: Passive, event: &Event, mutex: &Mutex<u8>, cell: &Rundown<u8>) {
    event.wait(passive);
    drop(mutex.lock(passive));
    cell.take(passive);
    flush(passive);
    trace_text!(passive, Error, AL_DBG_QP, "printed");
}

pub fn under_a_spin_lock(lock: &SpinLock<u8>, event: &Event) {
    lock.with(|_| event.set());
    lock.with(|_| trace_error!(AL_DBG_QP, "only recorded"));
}

pub fn wait_under_a_spin_lock(passive: Passive, lock: &SpinLock<u8>, event: &Event) {
    lock.with(|_| event.wait(passive)); //~ between threads safely
}

pub fn mutex_under_a_spin_lock(passive: Passive, lock: &SpinLock<u8>, mutex: &Mutex<u8>) {
    lock.with(|_| drop(mutex.lock(passive))); //~ between threads safely
}

pub fn sleep_under_a_spin_lock(passive: Passive, lock: &SpinLock<u8>) {
    lock.with(move |_| thread::sleep(passive, time::Duration::ZERO)); //~ between threads safely
}

pub fn print_under_a_spin_lock(passive: Passive, lock: &SpinLock<u8>) {
    lock.with(|_| trace_text!(passive, Error, AL_DBG_QP, "printed")); //~ between threads safely
}

pub fn proof_inside_a_spin_lock(passive: Passive) {
    SpinLock::new(passive).with(|passive| flush(*passive)); //~ between threads safely
}

pub fn mutex_released_under_a_spin_lock(guard: MutexGuard<u8>, lock: &SpinLock<u8>) {
    lock.with(move |_| drop(guard)); //~ between threads safely
}

pub struct Smuggler(Dpc, Timer, Passive);

impl Deferred for Smuggler { //~ between threads safely
    const NAME: &'static str = "";

    fn dpc(&self) -> &Dpc {
        &self.0
    }

    fn step(this: &Arc<Self>) -> Progress {
        flush(this.2);
        Progress::Done
    }
}

impl Timeout for Smuggler { //~ between threads safely
    const NAME: &'static str = "";

    fn timer(&self) -> &Timer {
        &self.1
    }

    fn step(_: &Arc<Self>) -> Progress {
        flush(Passive::assume()); //~ call to unsafe function
        Progress::Done
    }
}

pub fn bad_trace_calls(borrowed: &str) {
    trace_info!(AL_DBG_QP, "{} {}", 1u8); //~ one argument for each placeholder
    trace_info!(AL_DBG_QP, "{borrowed}"); //~ with no name
    trace_info!(AL_DBG_QP, "{}", borrowed); //~ borrowed data escapes
}

pub struct Node {
    link: ListItem,
    boxed: Box<ListItem>,
}

list_adapter!(pub Linked = Node { link });
list_adapter!(pub Indirect = Node { boxed }); //~ mismatched types
map_adapter!(pub TooSmall = Node { link }); //~ mismatched types

pub fn inserted_twice(list: &mut QList<Linked>, node: ListArc<Linked>) {
    list.insert_head(node);
    list.insert_tail(node); //~ use of moved value
}

pub fn freed_while_lent(list: &mut QList<Linked>) -> bool {
    let head = list.head();
    list.remove_all(); //~ cannot borrow
    head.is_some()
}

pub fn not_a_coercion(number: Arc<u8>) {
    unsize!(number => u64); //~ mismatched types
}

pub fn written_though_read_only(view: SharedBytes, constant: &[u8]) {
    _ = view.write(&[0]); //~ no method named `write`
    _ = view.copy_from(view); //~ no method named `copy_from`
    _ = view.atomic_u64(0); //~ no method named `atomic_u64`
    _ = SharedBytesMut::from(view); //~ is not satisfied
    _ = SharedBytesMut::from(constant); //~ is not satisfied
}

pub fn plain_access_beside_a_shared_one(bytes: &mut [u8]) -> Option<()> {
    let view = SharedBytesMut::from(&mut *bytes);
    bytes.fill(1); //~ cannot borrow
    view.write(&[0])
}

pub struct Small {
    byte: u8,
}

adapter!(u8, pub NotLinks = Small { byte }); //~ Links` is not satisfied

pub fn changed_while_a_dpc_points_into_it(mut owner: Arc<Dpc>) {
    *owner = Dpc::new(); //~ cannot assign
}

pub fn physical_pages_from_numbers(layout: mem::PhysicalLayout) {
    mem::PhysicalPages::new(layout); //~ call to unsafe function
}

pub fn physical_pages_changed(mut pages: mem::PhysicalPages) {
    pages.length = u64::MAX; //~ cannot assign
}
