//! A destroy and a running callback, with the threads and the synchronous file of the original's library.
//!
//! A callback runs from the answer to one request on its queue until the next request.

use std::sync::Arc;
use std::time::Duration;

use ibal::Status;
use ibal::diagnostics::ObjectType;
use ibal_abi::Request;
use ibal_abi::request::*;
use system_tests::{Bed, Client, Objects, eventually};
use testbed::Pnp;

use crate::{Elsewhere, MOMENT, elsewhere};

/// More than the driver waits where it suspects a deadlock.
const SLOW: Duration = Duration::from_millis(5500);

pub fn end<R: Request<Output = StatusOut>>(
    client: &Arc<Client>,
    handle: u64,
) -> Elsewhere<Result<(), Status>> {
    let client = client.clone();
    elsewhere(move || client.end::<R>(handle))
}

/// A process in a completion callback, whose record this thread has asked for.
fn in_completion(bed: &Bed) -> (Arc<Client>, Objects, u64) {
    let client = Arc::new(bed.client());
    let objects = client.objects();
    let h_cq = client.busy_cq(&objects, 1);
    client.start::<GetCompCbInfo>(client.cq, &()).finish().unwrap();
    (client, objects, h_cq)
}

/// The same for the event of a CQ that has overflowed.
fn in_event(bed: &Bed) -> (Arc<Client>, Objects, u64) {
    let client = Arc::new(bed.client());
    let objects = client.objects();
    let h_cq = client.busy_cq(&objects, 64);
    while client.next_misc().rec_type != MiscRecordType::CqError.to_raw() {}
    (client, objects, h_cq)
}

/// Any thread of the pool may have run the callback.
fn return_from_callbacks(client: &Arc<Client>) {
    let client = client.clone();
    let ask = move || {
        client.start::<GetCompCbInfo>(client.cq, &());
        client.start::<GetMiscCbInfo>(client.misc, &());
    };
    elsewhere(ask).result();
}

#[test]
fn a_destroy_waits_for_as_long_as_the_callback_takes() {
    let bed = Bed::boot();
    let mut waiting = Vec::new();
    for enter in [in_completion, in_event] {
        let (client, _, h_cq) = enter(&bed);
        waiting.push((end::<DestroyCq>(&client, h_cq), client));
        let (client, objects, _) = enter(&bed);
        waiting.push((end::<CloseCa>(&client, objects.h_ca), client));
    }
    waiting[0].0.assert_waits(SLOW);
    for (destroy, client) in waiting {
        destroy.assert_waits(Duration::ZERO);
        return_from_callbacks(&client);
        assert_eq!(destroy.result(), Ok(()));
    }
}

#[test]
fn a_destroy_waits_for_each_of_several_readers() {
    let bed = Bed::boot();
    let client = Arc::new(bed.client());
    let objects = client.objects();
    let requests = [(); 2].map(|()| client.start::<GetCompCbInfo>(client.cq, &()));
    let [first, _second] = [(); 2].map(|()| client.busy_cq(&objects, 1));
    requests.iter().for_each(|request| _ = request.finish().unwrap());
    let destroy = end::<DestroyCq>(&client, first);
    destroy.assert_waits(MOMENT);
    return_from_callbacks(&client);
    assert_eq!(destroy.result(), Ok(()));
}

#[test]
fn a_callback_may_destroy_its_own_object() {
    let bed = Bed::boot();
    let (client, _, h_cq) = in_completion(&bed);
    assert_eq!(client.end::<DestroyCq>(h_cq), Ok(()));
}

/// The thread that opens the original's library asks for the first record, and a pool runs its callback.
#[test]
fn a_destroy_from_the_thread_that_asked_waits_if_the_record_went_to_a_completion_port() {
    let bed = Bed::boot();
    let client = Arc::new(bed.client());
    assert!(client.process.bind_completion_port(client.cq).is_success());
    let h_cq = client.busy_cq(&client.objects(), 1);
    client.start::<GetCompCbInfo>(client.cq, &()).finish().unwrap();
    let destroy = client.start::<DestroyCq>(client.destroy, &DestroyCqIn { h_cq });
    assert_eq!(destroy.pending.wait_timeout(SLOW), None);
    return_from_callbacks(&client);
    assert_eq!(destroy.finish().unwrap().status, 0);
}

#[test]
fn a_callback_holds_up_only_the_destroy_of_its_own_object() {
    let bed = Bed::boot();
    let (client, objects, h_cq) = in_completion(&bed);
    let own = {
        let client = client.clone();
        elsewhere(move || client.start::<DestroyCq>(client.destroy, &DestroyCqIn { h_cq })).result()
    };
    assert_eq!(end::<DestroyCq>(&client, objects.h_cq).result(), Ok(()));
    assert!(own.stays_pending());
    return_from_callbacks(&client);
    assert_eq!(own.finish().unwrap().status, 0);
}

#[test]
fn a_callback_whose_verb_queues_behind_the_destroy_does_not_deadlock() {
    let bed = Bed::boot();
    let (client, objects, h_cq) = in_completion(&bed);
    let destroy = end::<DestroyCq>(&client, h_cq);
    eventually("the CQ has ended", || bed.count(ObjectType::Cq) == 1);
    let verb = end::<DestroyAv>(&client, objects.h_av);
    assert_eq!((destroy.result(), verb.result()), (Ok(()), Ok(())));
}

#[test]
fn a_waiting_destroy_holds_up_neither_sleep_nor_removal_nor_exit() {
    let bed = Bed::boot();
    let (client, _, h_cq) = in_completion(&bed);
    let sender = client.clone();
    let destroy = elsewhere(move || sender.call::<DestroyCq>(&DestroyCqIn { h_cq }).err());
    eventually("the CQ has ended", || bed.count(ObjectType::Cq) == 1);
    for event in [Pnp::Sleep, Pnp::Resume, Pnp::Remove] {
        assert_eq!(bed.pnp(event), testbed::Status::SUCCESS);
    }
    destroy.assert_waits(MOMENT);
    client.process.exit();
    assert_eq!(destroy.result(), Some(ibal_abi::ntstatus::CANCELLED));
}

#[test]
fn closing_the_queues_file_ends_the_wait() {
    let bed = Bed::boot();
    let (client, _, h_cq) = in_completion(&bed);
    let destroy = end::<DestroyCq>(&client, h_cq);
    destroy.assert_waits(MOMENT);
    client.process.close(client.cq);
    assert_eq!(destroy.result(), Ok(()));
}
