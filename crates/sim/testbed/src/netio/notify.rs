//! The IP helper's change notifications.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::address::{AF_INET, AF_INET6, AF_UNSPEC, family_of};
use super::completion::resources;
use super::rows::{AddressRow, InterfaceRow};
use crate::Status;
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::net::tables::{ADAPTER, Address};
use crate::nt::{Kernel, Patience, Thread, key};
use crate::routine::{Routine, routines};

pub(super) const EXPORTS: &[Routine] = routines! {
    NotifyUnicastIpAddressChange: APC => subscribe::<true>,
    NotifyIpInterfaceChange: APC => subscribe::<false>,
    CancelMibChangeNotify2: PASSIVE => cancel,
};

/// A handle is opaque, so following it faults. The low bits number the subscriptions.
const FIRST_HANDLE: u64 = 0xCA11 << 48;

/// `MIB_NOTIFICATION_TYPE`.
#[derive(Clone, Copy)]
pub(crate) enum Change {
    Parameter = 0,
    Add = 1,
    Delete = 2,
    Initial = 3,
}

#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Address(Address),
    Interface,
}

struct Subscription {
    handle: u64,
    family: u16,
    is_for_addresses: bool,
    callback: u64,
    context: u64,
    /// The thread that is in the callback, or zero.
    caller: AtomicU32,
    is_cancelled: AtomicBool,
}

#[derive(Default)]
pub(super) struct Subscriptions {
    all: Mutex<Vec<Arc<Subscription>>>,
    count: AtomicU64,
}

impl Subscriptions {
    pub fn leaks(&self, kernel: &Kernel) -> Vec<String> {
        let describe = |callback| format!("a change notification: {}", kernel.describe(callback));
        self.all.lock().iter().map(|subscription| describe(subscription.callback)).collect()
    }
}

impl Subscription {
    /// Runs `body` while no other thread is in the callback.
    fn in_turn(&self, thread: &Thread<'_>, body: impl FnOnce() -> Flow) -> Flow {
        if self.caller.load(SeqCst) == thread.id().0 {
            bug_check!(Hang, "a notification's callback waits for itself")
        }
        let take = || Ok(self.caller.compare_exchange(0, thread.id().0, SeqCst, SeqCst).is_ok());
        thread.kernel.wait(key(self), Patience::MustEnd("a notification's callback"), take)?;
        body()?;
        self.caller.store(0, SeqCst);
        thread.kernel.sleepers.wake(key(self));
        Ok(())
    }

    fn notify(&self, thread: &Thread<'_>, row: u64, change: Change) -> Flow {
        self.in_turn(thread, || {
            if !self.is_cancelled.load(SeqCst) {
                let arguments = [self.context, row, change as u64];
                thread.callback("a notification's callback", self.callback, &arguments)?;
            }
            Ok(())
        })
    }
}

fn subscribe<const IS_FOR_ADDRESSES: bool>(
    thread: &Thread<'_>,
    family: u16,
    callback: u64,
    context: u64,
    initial: bool,
    result: Ptr<u64>,
) -> Flow<Status> {
    let (kernel, subscriptions) = (thread.kernel, &thread.kernel.netio.subscriptions);
    if callback == 0 {
        bug_check!(Parameter, "the callback is null")
    }
    result.write(0)?;
    require([AF_UNSPEC, AF_INET, AF_INET6].contains(&family), Status::INVALID_PARAMETER)?;
    resources(thread)?;
    let handle = FIRST_HANDLE + subscriptions.count.fetch_add(1, SeqCst);
    let subscription = Arc::new(Subscription {
        handle,
        family,
        is_for_addresses: IS_FOR_ADDRESSES,
        callback,
        context,
        caller: AtomicU32::new(0),
        is_cancelled: AtomicBool::new(false),
    });
    subscriptions.all.lock().push(Arc::clone(&subscription));
    if initial && kernel.netio.one_in(2) {
        kernel.defer(move |thread| subscription.notify(thread, 0, Change::Initial));
    } else if initial {
        subscription.notify(thread, 0, Change::Initial)?;
    }
    result.write(handle).map(|()| Status::SUCCESS)
}

fn cancel(thread: &Thread<'_>, handle: u64) -> Flow<Status> {
    require(handle != 0, Status::INVALID_PARAMETER)?;
    thread.check_may_block();
    let all = &thread.kernel.netio.subscriptions.all;
    let Some(subscription) = all.lock().extract_if(.., |it| it.handle == handle).next() else {
        bug_check!(Parameter, "{handle:#x} is no notification, or has been cancelled")
    };
    subscription.is_cancelled.store(true, SeqCst);
    subscription.in_turn(thread, || Ok(())).map(|()| Status::SUCCESS)
}

/// A callback's row says only what has changed. The driver must ask for the rest.
pub(crate) fn announce(thread: &Thread<'_>, subject: Subject, change: Change) -> Flow {
    let kernel = thread.kernel;
    let rows = match subject {
        Subject::Address(it) => vec![(family_of(it.ip), AddressRow::key(&it).as_bytes().to_vec())],
        Subject::Interface => [AF_INET, AF_INET6]
            .map(|family| (family, InterfaceRow::key(family, ADAPTER).as_bytes().to_vec()))
            .into(),
    };
    let mut all = kernel.netio.subscriptions.all.lock().clone();
    all.retain(|it| it.is_for_addresses == matches!(subject, Subject::Address(_)));
    for (family, key) in rows {
        for it in all.iter().filter(|it| [AF_UNSPEC, family].contains(&it.family)) {
            let row = kernel.pool.allocate_system(key.len())?;
            Ptr::<u8>::at(row).write_bytes(&key)?;
            it.notify(thread, row, change)?;
            kernel.pool.free_system(kernel, row)?;
        }
    }
    Ok(())
}
