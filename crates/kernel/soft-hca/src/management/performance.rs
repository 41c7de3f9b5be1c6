//! The performance management agent.

use iba::mad::perf::{self, PerfMad, PortCounters, PortCountersExtended};
use iba::mad::{Attribute, BASE_VERSION, ClassPortInfo, overlay, status};

use super::Agents;
use super::agent::{ArrivalPort, MadStatus, RESPONSE_TIME, is_set, put};
use super::port::Side;
use crate::network::{Count, Totals};

/// One port's counters, over the counts of its link.
struct CounterView<'a> {
    now: Totals,
    origin: &'a mut Totals,
    side: Side,
    /// The counters that the request clears.
    clear: u16,
}

impl CounterView<'_> {
    /// The counter that `bit` of the select mask clears, given what it counts at an end port and at a switch port.
    fn read(&mut self, bit: u32, [at_end, at_switch]: [Option<Count>; 2]) -> u64 {
        let Some(count) = (if self.side == Side::End { at_end } else { at_switch }) else {
            return 0;
        };
        if self.clear >> bit & 1 != 0 {
            self.origin.rebase(&self.now, count, 0);
        }
        self.now.since(self.origin, count)
    }

    /// A counter of traffic that is sent and the one after it, of traffic that is received.
    /// What an end port sends, the switch port receives.
    fn pair(&mut self, bit: u32, sent: Count, received: Count) -> [u64; 2] {
        [
            self.read(bit, [Some(sent), Some(received)]),
            self.read(bit + 1, [Some(received), Some(sent)]),
        ]
    }

    fn counters(&mut self, request: &PortCounters) -> PortCounters {
        let narrow = |value: u64| u16::try_from(value).unwrap_or(u16::MAX).into();
        let wide = |value: u64| u32::try_from(value).unwrap_or(u32::MAX).into();
        let [transmit_data, receive_data] =
            self.pair(12, Count::SentWords, Count::ReceivedWords).map(wide);
        let [transmit_packets, receive_packets] =
            self.pair(14, Count::SentPackets, Count::ReceivedPackets).map(wide);
        PortCounters {
            port_select: request.port_select,
            counter_select: request.counter_select,
            link_downed: self.read(2, [Some(Count::LinkDowned); 2]).try_into().unwrap_or(u8::MAX),
            receive_errors: narrow(self.read(3, [Some(Count::Lost), None])),
            receive_switch_relay_errors: narrow(self.read(5, [None, Some(Count::Unroutable)])),
            transmit_discards: narrow(
                self.read(6, [Some(Count::Discarded), Some(Count::Undeliverable)]),
            ),
            vl15_dropped: narrow(self.read(11, [Some(Count::Vl15Dropped), None])),
            transmit_data,
            receive_data,
            transmit_packets,
            receive_packets,
            ..PortCounters::default()
        }
    }

    fn extended(&mut self, request: &PortCountersExtended) -> PortCountersExtended {
        let [transmit_data, receive_data] =
            self.pair(0, Count::SentWords, Count::ReceivedWords).map(Into::into);
        let [transmit_packets, receive_packets] =
            self.pair(2, Count::SentPackets, Count::ReceivedPackets).map(Into::into);
        let [unicast_transmit_packets, unicast_receive_packets] =
            self.pair(4, Count::SentUnicast, Count::ReceivedUnicast).map(Into::into);
        let [multicast_transmit_packets, multicast_receive_packets] =
            self.pair(6, Count::SentMulticast, Count::ReceivedMulticast).map(Into::into);
        PortCountersExtended {
            port_select: request.port_select,
            counter_select: request.counter_select,
            transmit_data,
            receive_data,
            transmit_packets,
            receive_packets,
            unicast_transmit_packets,
            unicast_receive_packets,
            multicast_transmit_packets,
            multicast_receive_packets,
            ..PortCountersExtended::default()
        }
    }
}

impl Agents<'_> {
    pub(super) fn answer_performance(
        &mut self,
        arrival: ArrivalPort,
        mad: &mut PerfMad,
    ) -> Result<(), MadStatus> {
        let set = is_set(&mad.header, perf::CLASS_VERSION)?;
        let extended = match mad.header.attribute_id.get() {
            PortCounters::ID => false,
            PortCountersExtended::ID => true,
            ClassPortInfo::ID if !set => {
                put(
                    &mut mad.data,
                    class_port_info(perf::CLASS_VERSION, perf::HAS_EXTENDED_COUNTERS),
                );
                return Ok(());
            }
            _ => return Err(status::UNSUPPORTED_ATTRIBUTE),
        };
        // Both attributes begin alike.
        let request: PortCounters = *overlay(&mad.data);
        let (link, side) = self.select_port(arrival.agent, request.port_select.into())?;
        let now = Totals::read(&self.subnet.counters, link);
        let port = self.cable(link).port(side);
        let origin = if extended { &mut port.extended_origin } else { &mut port.origin };
        let mut view = CounterView {
            now,
            origin,
            side,
            clear: if set { request.counter_select.get() } else { 0 },
        };
        if extended {
            let counters = view.extended(overlay(&mad.data));
            put(&mut mad.data, counters);
        } else {
            put(&mut mad.data, view.counters(&request));
        }
        Ok(())
    }
}

pub fn class_port_info(class_version: u8, capabilities: u16) -> ClassPortInfo {
    let mut info = ClassPortInfo::default();
    (info.base_version, info.class_version) = (BASE_VERSION, class_version);
    info.capability_mask.set(capabilities);
    info.set_response_time(RESPONSE_TIME);
    info
}
