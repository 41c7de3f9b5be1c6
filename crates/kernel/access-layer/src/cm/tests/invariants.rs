//! Each check that follows a transition catches a planted fault.

use super::stage::*;
use crate::cm::cep::{Cep, LockedCep};

/// Damages an endpoint that has a REQ to answer, and then takes it through a transition.
fn plant(fault: fn(&mut LockedCep<'_>)) {
    Stage::play(|stage| {
        let endpoint = stage.requested(&req(|_| ()));
        endpoint.send_mra(20, &[]).unwrap();
        Cep::lock(&endpoint.cep, fault);
        // Its drop would meet the fault again, during the panic.
        core::mem::forget(endpoint);
        stage.deliver(&req(|_| ()));
    });
}

#[test]
#[should_panic(expected = "is not listed under its ID")]
fn an_endpoint_that_messages_cannot_find_is_a_bug() {
    plant(|locked| drop(locked.tables.by_local_id.remove_item(locked.cep)));
}

#[test]
#[should_panic(expected = "the timer of an endpoint does not fit")]
fn a_deadline_in_a_state_without_a_timeout_is_a_bug() {
    plant(|locked| locked.inner.deadline = Some(complib_kmode::time::Instant::now()));
}

#[test]
#[should_panic(expected = "waits for an owner that has gone")]
fn an_orphan_that_waits_for_its_owner_is_a_bug() {
    plant(|locked| locked.inner.orphaned = true);
}
