//! A machine's interfaces, addresses and neighbours, and the routes that follow from them.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{Interface, Target};
use crate::Status;
use crate::flow::{Flow, require};

/// Interface indices.
pub(crate) const LOOPBACK: u32 = 1;
pub(crate) const ADAPTER: u32 = 7;

/// `NL_DAD_STATE`: how far duplicate address detection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DadState {
    /// It is being tested, and cannot be used yet.
    Tentative = 1,
    /// Another machine has it.
    Duplicate = 2,
    /// It serves only the sockets that are bound to it already.
    Deprecated = 3,
    /// It can be bound.
    Preferred = 4,
}

/// A machine on the interface's link that answers ARP or neighbour discovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    /// Its physical address.
    pub mac: [u8; 6],
    /// Whether `GetIpNetEntry2` finds it. `ResolveIpNetEntry2` sets this.
    pub cached: bool,
}

/// The values of `NL_NEIGHBOR_STATE` that come with no physical address.
#[derive(Clone, Copy)]
pub(crate) enum Unresolved {
    Unreachable = 0,
    Incomplete = 1,
}

#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub ip: IpAddr,
    pub prefix: u8,
    pub state: DadState,
    pub interface: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub mtu: u32,
    pub is_up: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub source: Ipv4Addr,
    pub interface: u32,
    pub mtu: u32,
}

pub(crate) struct Tables {
    /// The loopback interface's come last, so that an adapter with the same address hides it.
    pub addresses: Vec<Address>,
    pub adapter: Option<Link>,
    pub neighbours: HashMap<IpAddr, Neighbour>,
    /// The adapter's other entries in the table of neighbours.
    pub unresolved: HashMap<IpAddr, Unresolved>,
}

impl Tables {
    pub(super) fn new(adapter: Option<&Interface>) -> Self {
        let state = DadState::Preferred;
        let loopback = [(Ipv4Addr::LOCALHOST.into(), 8), (Ipv6Addr::LOCALHOST.into(), 128)]
            .map(|(ip, prefix)| Address { ip, prefix, state, interface: LOOPBACK });
        let address = adapter.map(|it| Address {
            ip: it.address.into(),
            prefix: it.prefix,
            state,
            interface: ADAPTER,
        });
        Self {
            addresses: address.into_iter().chain(loopback).collect(),
            adapter: adapter.map(|it| Link { mtu: it.mtu, is_up: true }),
            neighbours: HashMap::new(),
            unresolved: HashMap::new(),
        }
    }

    pub fn link(&self, interface: u32) -> Option<Link> {
        match interface {
            LOOPBACK => Some(Link { mtu: u32::MAX, is_up: true }),
            ADAPTER => self.adapter,
            _ => None,
        }
    }

    fn in_service(&self) -> impl Iterator<Item = &Address> {
        let serves = |it: &&Address| matches!(it.state, DadState::Preferred | DadState::Deprecated);
        self.addresses.iter().filter(serves)
    }

    pub fn preferred(&self) -> impl Iterator<Item = &Address> {
        self.addresses.iter().filter(|address| address.state == DadState::Preferred)
    }

    pub fn interface_of(&self, ip: impl Into<IpAddr>) -> Option<u32> {
        let ip = ip.into();
        self.in_service().find(|address| address.ip == ip).map(|address| address.interface)
    }

    pub fn default_interface(&self) -> u32 {
        if self.adapter.is_some() { ADAPTER } else { LOOPBACK }
    }

    pub fn accepts(&self, target: &Target) -> bool {
        let ip = *target.destination.ip();
        let is_it = |address: &Address| address.ip == ip && address.interface == target.interface;
        self.link(target.interface).is_some_and(|link| link.is_up)
            && (ip.is_multicast() || self.in_service().any(is_it))
    }

    /// As in a strong host, a packet leaves only by the interface of its source. The adapter has a
    /// default route.
    pub fn route(
        &self,
        source: Option<Ipv4Addr>,
        multicast_interface: Option<u32>,
        destination: Ipv4Addr,
    ) -> Flow<Route> {
        require(!destination.is_broadcast(), Status::ACCESS_DENIED)?;
        require(!destination.is_unspecified(), Status::INVALID_ADDRESS_COMPONENT)?;
        let required = multicast_interface.filter(|_| destination.is_multicast());
        let best_source = || {
            let interface = required.or(destination.is_loopback().then_some(LOOPBACK));
            let interface = interface.unwrap_or(self.default_interface());
            self.preferred().find_map(|address| match address.ip {
                IpAddr::V4(ip) if address.interface == interface => Some(ip),
                _ => None,
            })
        };
        let source = source.or_else(best_source).ok_or(Status::NETWORK_UNREACHABLE)?;
        let interface = self.interface_of(source).ok_or(Status::INVALID_ADDRESS_COMPONENT)?;
        let reaches = if destination.is_multicast() {
            required.is_none_or(|required| required == interface)
        } else {
            source.is_loopback() == destination.is_loopback()
        };
        let link = self.link(interface).filter(|link| link.is_up && reaches);
        Ok(Route { source, interface, mtu: link.ok_or(Status::NETWORK_UNREACHABLE)?.mtu })
    }
}
