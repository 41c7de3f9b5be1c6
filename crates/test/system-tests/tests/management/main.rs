//! Management datagrams and the subnet administrator, through the library and through raw ioctls.

mod administrator;
mod ioctls;
mod rmpp;
mod services;
mod sharing;

use std::time::Duration;

use ibal::diagnostics::DropCause;
use ibal::mad::{Class, Header, Mad, Method};
use ibal::{Claim, IncomingMad, Interface, MadAddress, MadEvent, MadMode, MadService};
use system_tests::{Node, PATIENCE, pattern};
use zerocopy::IntoBytes;

/// A vendor class with no RMPP header, and one with.
const PLAIN: Class = Class(0x0C);
const LONG: Class = Class(0x30);
/// For a send that must not time out while a test runs.
const FOREVER: Duration = Duration::from_secs(3600);

fn get(class: Class, transaction_id: u64) -> Mad {
    let mut mad = Mad { header: Header::new(class, 1, Method::GET, 0x10), ..Mad::default() };
    mad.header.transaction_id.set(transaction_id);
    mad
}

/// A request of `length` bytes, which needs RMPP.
fn long_request(transaction_id: u64, length: usize) -> Vec<u8> {
    let head = get(LONG, transaction_id);
    [&head.as_bytes()[..36], &pattern(transaction_id, length - 36)].concat()
}

/// Each cause for which any port has dropped datagrams, and how many.
fn drops(node: &Node) -> Vec<(DropCause, u64)> {
    let records = node.instance.dropped_mads().unwrap();
    records.iter().map(|it| (DropCause::from_raw(it.cause).unwrap(), it.count)).collect()
}

fn response(request: &IncomingMad) -> Mad {
    let mut mad = *request.mad();
    mad.header.respond(0);
    mad
}

fn address(node: &Node) -> MadAddress {
    MadAddress::general(node.port.attr.lid)
}

fn client(node: &Node, interface: Interface) -> MadService {
    node.adapter.mad_service(node.port.attr.number, interface, MadMode::Default, None).unwrap()
}

/// A service that gets the Get requests of version 1 of a class.
fn server(node: &Node, class: Class) -> MadService {
    let claim = Some(Claim::new(class, 1, &[Method::GET]));
    node.adapter
        .mad_service(node.port.attr.number, Interface::of(class), MadMode::Default, claim)
        .unwrap()
}

#[track_caller]
fn event(service: &MadService) -> MadEvent {
    service.next(PATIENCE).unwrap().expect("no event came")
}

/// The next request, past the ends of the service's own sends.
#[track_caller]
fn received(service: &MadService) -> IncomingMad {
    loop {
        if let MadEvent::Received(request) = event(service) {
            return request;
        }
    }
}
