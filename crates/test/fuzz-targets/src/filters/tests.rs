//! A short seeded pass, and the faults that the checks must catch.

use host_rig::eventually;
use ibal_abi::raw::MrCreate;
use verbs::QpModify;

use super::room::Room;
use super::*;
use crate::tests::{assert_reached, inputs};

fn usual() -> Input<'static> {
    Input::new(&[])
}

#[test]
fn seeded_calls_go_deep_and_break_nothing() {
    let reached = inputs(40, 3000).flat_map(|input| filters(&input)).collect();
    let verbs = ["post_send", "post_srq_recv", "poll_cq", "ndi_modify_qp", "register_mr_remap"];
    let others = ["attach_mcast", "deregister_mr", "query_ca", "send_req", "cancel_listen"];
    assert_reached(reached, &[verbs, others].concat());
}

#[test]
fn undamaged_steps_take_a_connection_through_its_whole_life() {
    eventually("each message has come in time", || {
        let reached = with_filter(Scale::Small, |f, _| _ = connections::converse(f, &mut usual()));
        ["send_rtu", "send_apr", "send_drep", "a message"].iter().all(|it| reached.contains(it))
    });
}

#[test]
fn a_region_that_ends_with_the_address_space_is_refused_before_it_is_locked() {
    with_filter(Scale::Small, |f, _| {
        let create = MrCreate { vaddr: u64::MAX - 7, length: 8, ..Default::default() };
        let (h_pd, mut h_mr, [mut lkey, mut rkey]) = (f.seen.newest(Kind::Pd), 1, [0.into(); 2]);
        let made = call!(f, verbs.register_mr(h_pd, &create, &mut lkey, &mut rkey, &mut h_mr, 1));
        assert_eq!((made, h_mr), (None, 0));
    });
}

#[test]
#[should_panic(expected = "a callback comes after its object's destroy")]
fn a_planted_late_callback_is_found() {
    with_filter(Scale::Small, |f, _| {
        callbacks::forbid(f.ids[&f.seen.newest(Kind::Listener)]);
        connections::connect(f, &mut usual()).unwrap();
        eventually("the listen is called back", || callbacks::has_heard("a request"));
    });
}

#[test]
#[should_panic(expected = "have leaked")]
fn a_planted_lost_id_is_found() {
    with_filter(Scale::Small, |f, machine| {
        machine.patience = std::time::Duration::from_millis(100);
        f.ids.clear();
    });
}

#[test]
#[should_panic(expected = "the driver stays loaded")]
fn a_planted_open_adapter_is_found() {
    with_filter(Scale::Small, |f, _| f.objects.clear());
}

#[test]
#[should_panic(expected = "a request has completed twice")]
fn a_planted_second_completion_is_found() {
    with_filter(Scale::Small, |f, _| {
        f.outstanding.clear();
        f.modify_qp(f.seen.newest(Kind::Qp), (&QpModify::Error).into()).unwrap();
        eventually("a receive is flushed", || work::poll(f, &mut usual()).is_some());
    });
}

#[test]
#[should_panic(expected = "an output exceeds its room")]
fn a_planted_write_past_an_output_is_found() {
    with_filter(Scale::Small, |f, _| {
        // The fence is part of the same allocation.
        let (h_qp, change, mut room) =
            (f.seen.newest(Kind::Qp), (&QpModify::Error).into(), Room::new(3));
        call!(f, verbs.ndi_modify_qp(h_qp, &change, std::ptr::null_mut(), 4, room.pointer()));
    });
}
