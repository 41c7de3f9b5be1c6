//! A QP's port, partition and paths: how it addresses packets, which it accepts, and when it migrates.

use complib_kmode::trace::{AL_DBG_QP, trace_info};
use iba::packet::{Bth, Grh, Headers, Lrh, Opcode, Operation, Psn};
use verbs::{ApmState, AvAttr, EventCode, Mtu, PortNumber, QpType};

use super::context::Context;
use crate::network::{Count, Counters, Link, LinkId};

/// The most payload in one packet of a QP.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PathMtu(pub Mtu);

impl PathMtu {
    #[inline]
    pub fn bytes(self) -> u32 {
        self.0.bytes()
    }

    /// How many packets `length` bytes fill to the end.
    #[inline]
    pub fn full_packets(self, length: u32) -> u32 {
        length >> self.bytes().trailing_zeros()
    }

    /// How many packets a message of `length` bytes takes. An empty one takes one.
    #[inline]
    pub fn packets(self, length: u32) -> u32 {
        self.full_packets(length.saturating_sub(1)) + 1
    }
}

impl Default for PathMtu {
    /// That of the ports, which a datagram QP keeps.
    fn default() -> Self {
        Self(Mtu::Bytes4096)
    }
}

#[derive(Clone, Copy)]
pub struct Paths {
    /// From INIT on, or always in a special QP.
    pub port: Option<(PortNumber, LinkId)>,
    /// It is on `port`, and holds the timeout and the retry counts.
    pub primary: Option<AvAttr>,
    pub alternate: Option<AvAttr>,
    pub migration: ApmState,
}

impl Paths {
    pub fn on(port: Option<(PortNumber, LinkId)>) -> Self {
        Self { port, primary: None, alternate: None, migration: ApmState::Migrated }
    }
}

/// Fills in the route headers for a packet that leaves `port` by `route`.
#[inline]
pub fn address(port: &Link, route: &AvAttr, headers: &mut Headers) {
    headers.lrh =
        Lrh::new(route.dlid, port.lid_with(route.path_bits), route.sl, route.grh.is_some());
    if let Some(global) = &route.grh {
        headers.grh = Grh::new(port.gid(), global.dest_gid);
        headers.grh.set_traffic_class(global.traffic_class);
        headers.grh.set_flow_label(global.flow_label);
        headers.grh.hop_limit = global.hop_limit;
    }
}

impl Context {
    /// The link of the QP's port.
    pub fn link(&self) -> Option<LinkId> {
        self.paths.port.map(|(_, link)| link)
    }

    /// Fills in the headers that every packet to the peer has, and gives the link to send it on.
    #[inline]
    pub(super) fn address_peer(
        &self,
        operation: Operation,
        psn: Psn,
        headers: &mut Headers,
    ) -> Option<LinkId> {
        let link = self.link()?;
        let port = self.subnet.switch.link(link);
        address(port, self.paths.primary.as_ref()?, headers);
        let opcode = Opcode::new(self.transport(), operation);
        headers.bth =
            Bth::new(opcode, port.pkey(self.settings.pkey_index), self.settings.dest_qp, psn);
        // Only a datagram has this header on the wire. See `is_from_peer`.
        headers.deth.set_source_qp(self.number);
        headers.bth.set_migrated((self.paths.migration == ApmState::Migrated).into());
        Some(link)
    }

    /// The index of the P_Key under which the QP takes a packet. A refusal is counted.
    #[inline]
    pub(super) fn find_pkey(
        &self,
        link: LinkId,
        headers: &Headers,
        counters: &mut Counters,
    ) -> Option<u16> {
        let (port, pkey) = (self.subnet.switch.link(link), headers.bth.pkey.get());
        let index = match self.create.qp_type {
            QpType::Qp0 => Some(0),
            QpType::Qp1 => port.find_pkey(pkey),
            _ => Some(self.settings.pkey_index).filter(|&index| port.admits(index, pkey)),
        };
        if index.is_none() {
            counters.add(link, Count::PkeyViolations, 1);
        }
        index
    }

    /// Whether a packet on `link` came from the peer, by the connection's path. One that asks for migration may
    /// change that path.
    ///
    /// Hardware cannot tell the QPs of a port apart. Here all processes share the ports, and any of them could
    /// otherwise guess its way into another's connection and memory.
    #[inline]
    pub(super) fn is_from_peer(&mut self, link: LinkId, headers: &Headers) -> bool {
        if headers.deth.source_qp() != self.settings.dest_qp {
            return false;
        }
        let came_by = |path: &AvAttr| {
            path.dlid == headers.lrh.slid.get()
                && self.subnet.config.link(self.adapter, path.port) == Ok(link)
        };
        let by_primary = self.paths.primary.as_ref().is_some_and(came_by);
        if self.paths.migration == ApmState::Migrated {
            return by_primary;
        }
        let peer_migrated = headers.bth.migrated() != 0;
        if by_primary {
            if !peer_migrated {
                self.paths.migration = ApmState::Armed;
            }
            return true;
        }
        if peer_migrated && self.paths.alternate.as_ref().is_some_and(came_by) {
            return self.migrate();
        }
        if peer_migrated && self.paths.migration == ApmState::Armed {
            self.events.raise(EventCode::QpApmError);
        }
        false
    }

    /// Moves to the alternate path, and says whether one was ready.
    ///
    /// REARM counts as ready. It lasts only until the first packet, and a path may fail before that.
    pub(super) fn migrate(&mut self) -> bool {
        let ready = self.paths.migration != ApmState::Migrated;
        let Some(path) = self.paths.alternate.filter(|_| ready) else { return false };
        let Ok(link) = self.subnet.config.link(self.adapter, path.port) else { return false };
        trace_info!(
            AL_DBG_QP,
            "QP {}: migrating to port {} and LID {}",
            self.number,
            path.port.get(),
            path.dlid
        );
        let switch = &self.subnet.switch;
        let pkey = self.link().map(|old| switch.link(old).pkey(self.settings.pkey_index));
        if let Some(index) =
            pkey.and_then(|pkey| switch.link(link).find_pkey(pkey | Link::FULL_MEMBER))
        {
            self.settings.pkey_index = index;
        }
        // Only the timeout belongs to a path. The MTU and the retry counts are the connection's.
        let primary = self.paths.primary.map(|old| AvAttr {
            path_mtu: old.path_mtu,
            seq_err_retry_cnt: old.seq_err_retry_cnt,
            rnr_retry_cnt: old.rnr_retry_cnt,
            local_ack_timeout: if path.local_ack_timeout == 0 {
                old.local_ack_timeout
            } else {
                path.local_ack_timeout
            },
            ..path
        });
        self.paths = Paths { primary, ..Paths::on(Some((path.port, link))) };
        self.requester.retries = 0;
        self.events.raise(EventCode::QpApm);
        true
    }
}
