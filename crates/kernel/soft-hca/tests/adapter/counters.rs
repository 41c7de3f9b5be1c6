//! The performance agents of the ports and of the switch.

use iba::mad::perf::{PerfMad, PortCounters, PortCountersExtended};
use iba::mad::{Attribute, Class, Header, Mad, Method, overlay, overlay_mut, status};
use zerocopy::IntoBytes;

use crate::mads::*;
use crate::prelude::*;

fn counters_request<A: Attribute>(port: u8, clear: u16) -> PerfMad {
    let method = if clear == 0 { Method::GET } else { Method::SET };
    let mut request =
        PerfMad { header: Header::new(Class::PERFORMANCE, 1, method, A::ID), ..PerfMad::default() };
    *overlay_mut(&mut request.data) =
        PortCounters { port_select: port, counter_select: clear.into(), ..PortCounters::default() };
    request
}

fn counters_in<A: Attribute>(answer: Mad) -> A {
    assert_eq!(answer.header.status, 0);
    *overlay(&answer.view::<PerfMad>().data)
}

fn counters<A: Attribute>(host: &Host, clear: u16) -> A {
    counters_in(
        host.offer_mad(None, counters_request::<A>(host.port.get(), clear).as_bytes()).unwrap(),
    )
}

#[test]
fn the_switch_counts_like_the_ports_and_a_set_clears_only_what_it_selects() {
    let subnet = Subnet::start();
    let (a, b) = subnet.hosts();
    let (requester, _responder) = connect(&a, &b);
    let (source, target) = (a.buffer(10_240), b.buffer(10_240));
    assert_eq!(requester.run(target.rdma_write(), &[source.whole()]), Success);
    // Each of 40 packets has an LRH, a BTH and an ICRC, and the first a RETH. The ACK has an AETH.
    let (write, ack) = ([40, (10_240 + 40 * 24 + 16) / 4], [1, 28 / 4]);
    let sent_and_received = |counters: PortCounters| {
        [
            [counters.transmit_packets, counters.transmit_data],
            [counters.receive_packets, counters.receive_data],
        ]
        .map(|counts| counts.map(|count| count.get()))
    };
    let bystander = subnet.host(0, 2);
    let request = counters_request::<PortCounters>(1, 0);
    let answer = SpecialQp::new(&bystander, QpType::Qp1).exchange(SWITCH_LID, request.as_bytes());
    assert_eq!([counters_in(answer), counters(&b, 0)].map(sent_and_received), [[ack, write]; 2]);

    const TRANSMIT_PACKETS: u16 = 1 << 14;
    assert_eq!(sent_and_received(counters(&a, TRANSMIT_PACKETS)), [[0, write[1]], ack]);
    let extended: PortCountersExtended = counters(&a, 0);
    assert_eq!(
        [
            extended.transmit_packets,
            extended.unicast_transmit_packets,
            extended.multicast_transmit_packets
        ],
        [40, 40, 0]
    );
    let no_such_port = a.offer_mad(None, counters_request::<PortCounters>(3, 0).as_bytes());
    assert_eq!(no_such_port.unwrap().header.status, status::INVALID_FIELD);
}
