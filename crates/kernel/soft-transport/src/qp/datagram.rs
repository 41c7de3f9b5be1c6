//! Unreliable datagrams, on UD QPs and on QP0 and QP1.

use complib_kmode::mem::SharedBytes;
use complib_kmode::trace::{AL_DBG_QP, trace_info};
use iba::mad::MAD_SIZE;
use iba::packet::{Bth, Grh, Headers, MANAGEMENT_LANE, Opcode, Operation, Psn, Transport};
use verbs::{CompletionStatus, CompletionType, DatagramSource, QpType, WorkCompletion};
use zerocopy::IntoBytes;

use super::completions::completion;
use super::context::Context;
use super::path::fill_route_headers;
use super::send_queue::Route;
use crate::memory::{KeyCache, total_length};
use crate::{Dropped, Packet, PortId};

/// In the Q_Key of a send, stands for the sending QP's own (section 10.2.5).
const OWN_QKEY: u32 = 1 << 31;
/// Every receive begins with room for a GRH.
const GRH_BYTES: u32 = size_of::<Grh>() as u32;

impl Context {
    /// Fills in a datagram's headers, and gives the port to send it on. `None` if the route is another port's.
    pub(super) fn address_datagram(
        &self,
        route: &Route,
        operation: Operation,
        psn: Psn,
        headers: &mut Headers,
    ) -> Option<PortId> {
        let (id, port) = self.port()?;
        if self.ports.id(route.av.port) != Ok(id) {
            return None;
        }
        let target = route.target;
        fill_route_headers(port, &route.av, headers);
        let pkey = match self.create.qp_type {
            QpType::Qp0 => {
                headers.lrh.set_lane(MANAGEMENT_LANE);
                if headers.lrh.dlid == iba::mad::smp::PERMISSIVE_LID {
                    headers.lrh.slid = headers.lrh.dlid;
                }
                u16::MAX
            }
            QpType::Qp1 => port.pkeys().get(target.pkey_index),
            _ => port.pkeys().get(self.settings.pkey_index),
        };
        headers.bth = Bth::new(Opcode::new(Transport::UD, operation), pkey, target.remote_qp, psn);
        headers.deth.qkey.set(if target.remote_qkey & OWN_QKEY != 0 {
            self.settings.qkey
        } else {
            target.remote_qkey
        });
        headers.deth.set_source_qp(self.number);
        Some(id)
    }

    #[cold]
    fn trace_drop(&self, headers: &Headers, key: &'static str, value: u32) {
        trace_info!(
            AL_DBG_QP,
            "QP {} drops a datagram from LID {:#x}: its {} is {:#x}",
            self.number,
            headers.lrh.slid.get(),
            key,
            value
        );
    }

    pub(super) fn receive_datagram(
        &mut self,
        port: PortId,
        packet: &Packet<'_>,
        keys: &mut KeyCache,
    ) -> Result<(), Dropped> {
        let (headers, qp_type) = (packet.headers, self.create.qp_type);
        // Anyone can send to the special QPs, so a datagram of the wrong size must not be able to stop them.
        let too_long = qp_type != QpType::UnreliableDatagram && packet.payload.len() > MAD_SIZE;
        if too_long || self.port_id() != Some(port) {
            return Err(Dropped::NoQp);
        }
        let Ok(pkey_index) = self.find_pkey(headers) else {
            self.trace_drop(headers, "P_Key", headers.bth.pkey.get().into());
            return Err(Dropped::Pkey);
        };
        if qp_type != QpType::Qp0 && headers.deth.qkey != self.settings.qkey {
            self.trace_drop(headers, "Q_Key", headers.deth.qkey.get());
            return Err(Dropped::Qkey);
        }
        if !self.take_receive() {
            return Err(Dropped::NoReceive);
        }
        self.store_datagram(packet, pkey_index, keys);
        Ok(())
    }

    /// Fills and completes the receive that was taken for `packet`.
    fn store_datagram(&mut self, packet: &Packet<'_>, pkey_index: u16, keys: &mut KeyCache) {
        let headers = packet.headers;
        let length = GRH_BYTES + packet.payload.len() as u32;
        if length > total_length(&self.recv_wqe.segments) {
            return self.drop_long_message(length);
        }
        let (pd, grh_valid, grh) = (self.receive_pd(), headers.lrh.is_global(), headers.grh);
        let mut store = |offset, bytes: SharedBytes<'_>| {
            keys.scatter(&self.transport.keys, pd, &self.recv_wqe.segments, offset, bytes).is_some()
        };
        if (grh_valid && !store(0, grh.as_bytes().into())) || !store(GRH_BYTES, packet.payload) {
            return self.fail_receive(CompletionStatus::LocalProtectionErr);
        }
        // A multicast or the permissive LID has no path bits.
        let path_bits = self.port().and_then(|(_, port)| port.path_bits(headers.lrh.dlid.get()));
        let source = DatagramSource {
            remote_qp: headers.deth.source_qp(),
            remote_lid: headers.lrh.slid.get(),
            pkey_index,
            remote_sl: headers.lrh.service_level(),
            path_bits: path_bits.unwrap_or(0),
            grh_valid,
            forward: false,
        };
        let immediate =
            headers.bth.opcode.operation().has_immediate().then(|| headers.immediate.get());
        let done = WorkCompletion {
            immediate,
            source,
            ..completion(0, CompletionType::Recv, CompletionStatus::Success, length)
        };
        self.complete_receive(done, headers.bth.solicited() != 0);
    }
}
