//! The same rules at the C interface.

use std::sync::Mutex;
use std::sync::mpsc::channel;

use al_abi::SYNC_DESTROY;
use ibal::{QpModify, QpType, Status};
use ibal_abi::raw;
use lower_hca::Misbehaviour::Refuse;
use system_tests::kernel_client::{Client, QP_CONTEXT};
use system_tests::{Bed, PATIENCE, al, make};

use crate::{MOMENT, elsewhere, stack};

#[test]
fn a_cqs_destroy_waits_for_the_callback_of_a_qp_that_it_takes_along() {
    let bed = Bed::boot();
    let k = Client::of(&bed, 0);
    let ((release, released), (begin, begun)) = (channel::<()>(), channel());
    let released = Mutex::new(released);
    let on_event = k.routine(move |_, _| {
        begin.send(()).ok();
        released.lock().unwrap().recv().ok();
        0
    });
    let mut create = k.qp_create(QpType::UnreliableDatagram);
    let h_qp = k.activate(make!(k, create_qp(k.h_pd, &mut create, QP_CONTEXT, on_event)));
    al!(k, modify_qp(h_qp, &raw::QpMod::from(&QpModify::Sqd { event: true }))).unwrap();
    begun.recv_timeout(PATIENCE).unwrap();

    let (table, h_cq) = ((*k).clone(), k.h_cq);
    let destroy = elsewhere(move || al!(table, destroy_cq(h_cq, SYNC_DESTROY)));
    // Bound anew, so that a failure lets the callback go before the client closes.
    let release = release;
    destroy.assert_waits(MOMENT);
    drop(release);
    assert_eq!(destroy.result(), Ok(()));
}

#[test]
fn a_refusal_fails_a_synchronous_destroy_and_delays_a_destroy_callback() {
    let (bed, hca, _) = stack();
    let k = Client::of(&bed, 0);
    let (before, destroys) = (hca.object_count(), k.destroys());
    let h_qp = k.qp(QpType::ReliableConnected);
    hca.misbehave(&[Refuse("destroy_qp", Status::Error)]);
    assert_eq!(al!(k, destroy_qp(h_qp, SYNC_DESTROY)), Err(Status::ResourceBusy));
    al!(k, destroy_qp(h_qp, destroys.address)).unwrap();
    assert_eq!(al!(k, dealloc_pd(k.h_pd, SYNC_DESTROY)), Err(Status::ResourceBusy));
    assert_eq!(destroys.within(MOMENT), None);
    hca.misbehave(&[]);
    // The domain's region has gone meanwhile.
    assert_eq!((destroys.next(), al!(k, dealloc_pd(k.h_pd, SYNC_DESTROY))), (QP_CONTEXT, Ok(())));
    assert_eq!(hca.object_count(), before - 2);
}
