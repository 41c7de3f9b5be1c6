//! Socket addresses in C's form.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ibal_abi::copy_prefix;

use crate::call::{Failure, Result};
use crate::os::{AF_INET, AF_INET6};
use crate::pointer::Array;

/// `struct sockaddr_storage`.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct SocketAddress([u8; 128]);

impl Default for SocketAddress {
    fn default() -> Self {
        Self([0; _])
    }
}

pub fn family(address: IpAddr) -> u16 {
    if address.is_ipv4() { AF_INET } else { AF_INET6 }
}

pub fn wildcard_like(address: IpAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// A `sockaddr_in` or a `sockaddr_in6`.
pub fn encode(address: SocketAddr) -> Vec<u8> {
    let head = [family(address.ip()).to_ne_bytes(), address.port().to_be_bytes()].concat();
    match address.ip() {
        IpAddr::V4(ip) => [&head[..], &ip.octets(), &[0; 8]].concat(),
        IpAddr::V6(ip) => [&head[..], &[0; 4], &ip.octets(), &[0; 4]].concat(),
    }
}

impl From<SocketAddr> for SocketAddress {
    fn from(address: SocketAddr) -> Self {
        let mut storage = Self::default();
        copy_prefix(&mut storage.0, &encode(address));
        storage
    }
}

impl SocketAddress {
    /// In network order.
    pub fn port(&self) -> u16 {
        u16::from_ne_bytes([self.0[2], self.0[3]])
    }
}

fn bytes_at<const N: usize>(address: &Array<u8>, offset: usize) -> Result<[u8; N]> {
    address.first(offset + N)?.last_chunk().copied().ok_or_else(Failure::bug)
}

/// `None` for a null pointer, or for the family `AF_UNSPEC`.
pub fn decode(address: &Array<u8>) -> Result<Option<SocketAddr>> {
    let Ok(&[a, b, high, low]) = address.first(4) else { return Ok(None) };
    let ip: IpAddr = match u16::from_ne_bytes([a, b]) {
        0 => return Ok(None),
        AF_INET => bytes_at::<4>(address, 4)?.into(),
        AF_INET6 => bytes_at::<16>(address, 8)?.into(),
        family => {
            return Err(Failure::new(
                libc::EAFNOSUPPORT,
                format_args!("the address family {family} is not IP"),
            ));
        }
    };
    Ok(Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes([high, low]))))
}
