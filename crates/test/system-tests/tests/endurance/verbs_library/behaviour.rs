//! What the library must do on a machine that `ibctl run` does not make, or that plain tests can check.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use system_tests::ipoib::{self, Ipoib, REMOTE, REMOTE_MAC};
use system_tests::{Bed, address, eventually};
use testbed::net::Network;

use super::{Library, alone};
use crate::workloads;

fn succeed_on(bed: &Bed, name: &str, address: Ipv4Addr) {
    let adapter = bed.instance().first_adapter().unwrap();
    eventually("the ports are active", || workloads::is_up(&adapter));
    Library::load(bed).succeed(name, adapter.guid(), address);
}

#[test]
fn a_real_adapters_completions_name_their_qps() {
    alone("verbs_library::behaviour::a_real_adapters_completions_name_their_qps", || {
        succeed_on(&Bed::filter(), "name_qps", Ipv4Addr::LOCALHOST);
    });
}

#[test]
fn a_server_that_offers_no_reads_serves_none() {
    alone("verbs_library::behaviour::a_server_that_offers_no_reads_serves_none", || {
        succeed_on(&Bed::boot(), "serve_no_reads", Ipv4Addr::LOCALHOST);
    });
}

#[test]
fn both_ends_keep_to_the_reads_that_the_server_offers() {
    alone("verbs_library::behaviour::both_ends_keep_to_the_reads_that_the_server_offers", || {
        succeed_on(&Bed::boot(), "serve_two_reads", Ipv4Addr::LOCALHOST);
    });
}

#[test]
fn a_listen_that_no_request_could_reach_fails() {
    alone("verbs_library::behaviour::a_listen_that_no_request_could_reach_fails", || {
        let bed = Bed::on_network(&Network::new(), 1, |config| config);
        succeed_on(&bed, "listen_in_vain", Ipv4Addr::new(127, 0, 0, 2));
    });
}

#[test]
fn the_timeout_ends_the_wait_for_a_silent_administrator() {
    alone("verbs_library::behaviour::the_timeout_ends_the_wait_for_a_silent_administrator", || {
        /// Less than the driver's own wait.
        const TOO_LONG: Duration = Duration::from_secs(8);
        let bed = Bed::with(ipoib::with_network);
        let (driver, library) = (Ipoib::attach(&bed), Library::load(&bed));
        let adapter = bed.instance().adapters().unwrap()[0];
        library.succeed("start", adapter, address(1));
        ipoib::add_neighbour(&bed, REMOTE, REMOTE_MAC);
        ipoib::silence_administrator(&bed, true);
        let (context, start) = (driver.start(), Instant::now());
        library.succeed("resolve_too_briefly", adapter, REMOTE);
        assert!(start.elapsed() < TOO_LONG);
        ipoib::silence_administrator(&bed, false);
        library.succeed("resolve_patiently", adapter, REMOTE);
        driver.deregister(context);
    });
}
