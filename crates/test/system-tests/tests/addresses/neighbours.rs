//! The IP helper's rarer answers: IPv6, no address at all, and a neighbour that is not resolved.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Mutex, mpsc};
use std::thread;

use ibal::{Error, Unreachable};
use system_tests::ipoib::*;
use system_tests::{Bed, PATIENCE};
use testbed::Pnp;
use testbed::net::{DadState, Neighbour};

use crate::boot;

#[test]
fn a_route_over_ipoib_may_be_between_ipv6_addresses() {
    let bed = boot();
    let (instance, ipoib) = (bed.instance(), Ipoib::attach(&bed));
    let (context, [mac @ .., _, _]) = (ipoib.start(), REMOTE_MAC.to_le_bytes());
    for ends in [["fe80::1", "fe80::2"], ["2001:db8::1", "2001:db8::2"]] {
        let [local, remote]: [IpAddr; 2] = ends.map(|text| text.parse().unwrap());
        bed.network().set_address(local, 64, DadState::Preferred);
        bed.network().set_neighbour(remote, Some(Neighbour { mac, cached: false }));
        assert!(instance.addresses().unwrap().contains(&local));
        let route = instance.route(None, remote).unwrap();
        assert_eq!((route.local, route.path.dgid), (local, ipoib.remote_gid));
    }
    ipoib.deregister(context);
}

#[test]
fn an_empty_table_of_addresses_is_no_failure() {
    let bed = Bed::boot();
    let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    loopback.into_iter().for_each(|address| bed.network().remove_address(address));
    assert_eq!(bed.instance().addresses().unwrap(), loopback);
}

#[test]
fn an_entry_without_a_mac_is_resolved_again() {
    let bed = boot();
    let (instance, ipoib, late) = (bed.instance(), Ipoib::attach(&bed), Ipv4Addr::new(10, 0, 0, 3));
    let context = ipoib.start();
    bed.network().begin_resolving(REMOTE);
    let unanswered = instance.route(None, late.into());
    assert!(matches!(unanswered, Err(Error::Unreachable(_, Unreachable::NoNeighbour))));
    add_neighbour(&bed, late, REMOTE_MAC);
    for remote in [REMOTE, late] {
        assert_eq!(instance.route(None, remote.into()).unwrap().path.dgid, ipoib.remote_gid);
    }
    ipoib.deregister(context);
}

#[test]
fn a_wait_for_a_neighbour_holds_up_only_its_caller() {
    let ((asked, has_asked), (answer, answered)) = (mpsc::channel(), mpsc::channel::<()>());
    let answered = Mutex::new(answered);
    let bed = Bed::with(|config| {
        with_network(config).fail_when(move |call| {
            if call.routine == "ResolveIpNetEntry2" {
                asked.send(()).unwrap();
                _ = answered.lock().unwrap().recv();
            }
            false
        })
    });
    add_neighbour(&bed, REMOTE, REMOTE_MAC);
    let (instance, ipoib) = (bed.instance(), Ipoib::attach(&bed));
    let context = ipoib.start();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| instance.route(None, REMOTE.into()));
        has_asked.recv_timeout(PATIENCE).unwrap();
        assert!(instance.route(None, Ipv4Addr::LOCALHOST.into()).is_ok());
        ipoib.deregister(context);
        assert!(bed.pnp(Pnp::Sleep).is_success());
        drop(answer);
        let route = waiting.join().unwrap();
        assert!(matches!(route, Err(Error::Unreachable(_, Unreachable::NoPath))), "{route:?}");
    });
}
