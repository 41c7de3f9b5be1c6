//! A subnet has more controllers and paths than a backlog of any other class holds.

use std::sync::Mutex;
use std::sync::mpsc::channel;

use al_abi::{PNP_FLAG_REG_COMPLETE, PnpReq};
use ibal::{PnpClass, PnpEvent};
use ibal_abi::raw::PnpRec;
use system_tests::kernel_client::*;
use system_tests::storage::{offer, sweeping, watch};
use system_tests::{Bed, PATIENCE};

const ADAPTERS: usize = 4;
const CONTROLLERS: usize = 210;
/// Each adapter reports each controller, and a path from both its ports to both of the unit's.
const EVENTS: usize = ADAPTERS * CONTROLLERS * 5;

/// Runs `test` once all controllers have been found.
fn in_large_subnet(test: impl FnOnce(&Bed, &Client)) {
    let bed = Bed::with(|config| sweeping(config).dword("SoftAdapters", ADAPTERS as u32));
    // A sweep would wait for a node that is no unit.
    let units: [_; ADAPTERS] = std::array::from_fn(|adapter| Client::of(&bed, 2 * adapter));
    for (guid, k) in (1..).zip(units.iter().cycle()).take(CONTROLLERS) {
        offer(k, k.h_ca, guid, 1).unwrap();
    }
    let controllers = watch(&units[0], PnpClass::Ioc);
    (0..EVENTS).for_each(|_| _ = controllers.next());
    test(&bed, &units[0]);
}

/// Replays run in the order of the registrations, so this returns when the earlier ones are queued.
fn await_replays(k: &Client) {
    watch(k, PnpClass::Iou);
}

#[test]
fn a_process_that_reads_late_gets_its_whole_replay() {
    in_large_subnet(|bed, k| {
        let mut late = bed.instance().watch(PnpClass::Ioc).unwrap();
        await_replays(k);
        let events = std::iter::repeat_with(|| late.next(PATIENCE).unwrap().unwrap().event);
        assert_eq!(events.take_while(|&event| event != PnpEvent::RegComplete).count(), EVENTS);
    });
}

#[test]
fn a_slow_driver_learns_that_its_replay_is_complete() {
    in_large_subnet(|bed, k| {
        let (slow, (open, gate)) = (Client::of(bed, 1), channel::<()>());
        let gate = Mutex::new(gate);
        let events = slow.probe(PASSIVE, move |cpu, arguments| {
            _ = gate.lock().unwrap().recv();
            cpu.read::<PnpRec>(arguments.get(0)).unwrap().pnp_event
        });
        let pnp_class = PnpClass::Ioc.to_raw() | PNP_FLAG_REG_COMPLETE;
        let request = PnpReq { pnp_class, pfn_pnp_cb: events.address, ..Default::default() };
        make!(slow, reg_pnp(slow.h_al, &request));
        await_replays(k);
        drop(open);
        (0..EVENTS).for_each(|_| _ = events.next());
        assert_eq!(events.next(), PnpEvent::RegComplete.to_raw());
    });
}
