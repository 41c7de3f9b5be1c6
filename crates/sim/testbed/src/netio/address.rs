//! Addresses and control data as Winsock lays them out.

use std::net::{IpAddr, SocketAddrV4};

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Status;
use crate::flow::{Flow, require};

pub(super) const AF_UNSPEC: u16 = 0;
pub(super) const AF_INET: u16 = 2;
pub(super) const AF_INET6: u16 = 23;
pub(super) const IPPROTO_IP: u32 = 0;
pub(super) const IP_PKTINFO: u32 = 19;

/// `SOCKADDR_IN`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct SocketAddress {
    family: u16,
    port: U16,
    address: [u8; 4],
    _zero: [u8; 8],
}

impl SocketAddress {
    pub fn get(self) -> Flow<SocketAddrV4> {
        require(self.family == AF_INET, Status::INVALID_PARAMETER)?;
        Ok(SocketAddrV4::new(self.address.into(), self.port.get()))
    }
}

impl From<SocketAddrV4> for SocketAddress {
    fn from(address: SocketAddrV4) -> Self {
        let (port, address) = (address.port().into(), address.ip().octets());
        Self { family: AF_INET, port, address, _zero: [0; 8] }
    }
}

pub(super) fn family_of(ip: IpAddr) -> u16 {
    if ip.is_ipv4() { AF_INET } else { AF_INET6 }
}

/// `SOCKADDR_INET`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct InetAddress {
    family: u16,
    _port: u16,
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    zone: u32,
}

impl InetAddress {
    /// The zone of a link-local IPv6 address is its interface.
    pub fn new(ip: IpAddr, interface: u32) -> Self {
        let blank = Self { family: family_of(ip), ..Self::new_zeroed() };
        match ip {
            IpAddr::V4(ip) => Self { ipv4: ip.octets(), ..blank },
            IpAddr::V6(ip) => {
                let zone = if ip.is_unicast_link_local() { interface } else { 0 };
                Self { ipv6: ip.octets(), zone, ..blank }
            }
        }
    }

    /// Fails if it has a zone that it could not have on `interface`.
    pub fn on(self, interface: u32) -> Flow<IpAddr> {
        if self.family == AF_INET {
            return Ok(self.ipv4.into());
        }
        let ip = self.ipv6.into();
        let is_in_zone = [0, Self::new(ip, interface).zone].contains(&self.zone);
        require(self.family == AF_INET6 && is_in_zone, Status::INVALID_PARAMETER).map(|()| ip)
    }
}

/// A `CMSGHDR` with an `IN_PKTINFO`.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct PacketInfo {
    length: u64,
    level: u32,
    kind: u32,
    pub address: [u8; 4],
    pub interface: u32,
}

impl PacketInfo {
    pub fn new(address: [u8; 4], interface: u32) -> Self {
        let length = size_of::<Self>() as u64;
        Self { length, level: IPPROTO_IP, kind: IP_PKTINFO, address, interface }
    }
}
