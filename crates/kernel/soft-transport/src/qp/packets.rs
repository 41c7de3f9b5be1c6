//! A QP's two ends on the wire: which half makes the next packet, and which takes one that arrives.

use complib_kmode::OrBug;
use complib_kmode::mem::SharedBytes;
use iba::packet::{Headers, Psn, Transport};
use verbs::{EventCode, QpState};

use super::context::Context;
use super::responses::ResponderResource;
use crate::memory::KeyCache;
use crate::transport::TxState;
use crate::{Dropped, Origin, Packet, PortId, Transmitted};

/// A packet that a QP has made, but for its headers.
pub struct Outgoing<'a> {
    pub port: PortId,
    pub payload: SharedBytes<'a>,
    pub count: u32,
}

/// What it takes to make a packet again, if its port is busy.
#[derive(Clone, Copy)]
pub enum InFlight {
    Request(Psn),
    /// With its resource as that was before.
    Response(ResponderResource),
    Acknowledgement,
}

impl Context {
    /// Does one piece of work. If that gives a packet, [`Self::end_transmit`] must follow.
    #[inline]
    pub fn begin_transmit<'a>(
        &mut self,
        tx: &'a mut TxState,
        headers: &mut Headers,
    ) -> Option<Outgoing<'a>> {
        if self.in_flight.is_some() {
            return None;
        }
        if self.must_flush() {
            self.flush_some();
        }
        if self.waits_for.is_some() {
            return None;
        }
        // The two halves take turns, so that neither starves the other.
        let (outgoing, in_flight) = if self.responses.are_pending()
            && (self.responses.take_turn() || !self.can_request())
        {
            self.next_response(tx, headers)?
        } else if self.can_request() {
            (self.next_request(tx, headers)?, InFlight::Request(headers.bth.psn()))
        } else {
            return None;
        };
        self.in_flight = Some(in_flight);
        Some(outgoing)
    }

    #[inline]
    pub fn origin(&self) -> Origin {
        Origin { qp: Some(self.number), resume: self.requester.resume }
    }

    /// Learns what the port did with the packet. The QP may have changed in any way meanwhile.
    #[inline]
    pub fn end_transmit(&mut self, transmitted: Transmitted) {
        let Some(in_flight) = self.in_flight.take().or_bug("a transmit ends twice") else { return };
        match in_flight {
            InFlight::Request(psn) => self.end_request(psn, transmitted),
            _ if transmitted == Transmitted::Taken => {}
            InFlight::Response(before) => self.responses.take_back(before),
            InFlight::Acknowledgement => self.owe_acknowledgement_again(),
        }
    }

    /// Checks a packet's headers against the QP (section 9.6.1), and gives it to the half that it is for.
    #[inline]
    pub fn receive(
        &mut self,
        port: PortId,
        packet: &Packet<'_>,
        keys: &mut KeyCache,
        may_come_from: impl FnOnce(u32) -> bool,
    ) -> Result<(), Dropped> {
        let listens = !matches!(self.state, QpState::Reset | QpState::Init | QpState::Error);
        if !listens || packet.headers.bth.opcode.transport() != self.service() {
            return Err(Dropped::NoQp);
        }
        if self.service() == Transport::UD {
            return self.receive_datagram(port, packet, keys);
        }
        if !may_come_from(self.settings.dest_qp) || !self.follow_path(port, packet.headers) {
            return Err(Dropped::NoQp);
        }
        self.find_pkey(packet.headers)?;
        match self.duplicates_at_start(packet) {
            0 => self.receive_connected(packet, keys),
            skipped => {
                packet.with_part(skipped..packet.count, |rest| self.receive_connected(rest, keys));
            }
        }
        Ok(())
    }

    /// How many duplicates lead a burst whose other packets are new. For any other packet it is 0.
    #[inline]
    fn duplicates_at_start(&self, packet: &Packet<'_>) -> u32 {
        let awaited =
            if packet.is_request() { self.responder.expected } else { self.requester.unacked };
        let before = awaited.since(packet.headers.bth.psn());
        if self.is_reliable() && before < packet.count { before } else { 0 }
    }

    #[inline]
    fn receive_connected(&mut self, packet: &Packet<'_>, keys: &mut KeyCache) {
        if !packet.is_request() {
            return self.receive_response(packet, keys);
        }
        if self.state == QpState::Rtr && !self.settings.established {
            self.settings.established = true;
            self.events.raise(EventCode::QpComm);
        }
        self.receive_request(packet, keys);
    }
}
