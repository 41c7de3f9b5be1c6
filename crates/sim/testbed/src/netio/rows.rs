//! The x64 layouts of the IP helper's rows.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::address::InetAddress;
use crate::net::tables::{Address, LOOPBACK};

/// `NET_LUID`, with the type of a loopback or an Ethernet interface.
pub(super) fn luid(interface: u32) -> u64 {
    if interface == LOOPBACK { 24 << 48 } else { 6 << 48 | 0x8000 << 24 }
}

/// `MIB_UNICASTIPADDRESS_ROW`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct AddressRow {
    address: InetAddress,
    _padding: u32,
    luid: u64,
    index: u32,
    /// Of the prefix and of the suffix.
    pub origins: [u32; 2],
    /// Valid and preferred.
    pub lifetimes: [u32; 2],
    pub prefix_length: u8,
    _skip_as_source: [u8; 3],
    pub dad_state: u32,
    _scope: u32,
    _created: u64,
}

impl AddressRow {
    /// With only the members that say which row it is.
    pub fn key(&Address { ip, interface: index, .. }: &Address) -> Self {
        Self {
            address: InetAddress::new(ip, index),
            luid: luid(index),
            index,
            ..Self::new_zeroed()
        }
    }
}

/// `MIB_IPINTERFACE_ROW`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct InterfaceRow {
    pub family: u16,
    _padding: [u16; 3],
    pub luid: u64,
    pub index: u32,
    _settings: [u32; 33],
    pub mtu: u32,
    pub connected: u8,
    _capabilities: [u8; 11],
}

impl InterfaceRow {
    /// With only the members that say which row it is.
    pub fn key(family: u16, index: u32) -> Self {
        Self { family, luid: luid(index), index, ..Self::new_zeroed() }
    }
}

/// `MIB_IPNET_ROW2`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct NeighbourRow {
    pub address: InetAddress,
    pub index: u32,
    pub luid: u64,
    pub physical_address: [u8; 32],
    pub physical_address_length: u32,
    pub state: u32,
    _flags: u32,
    _reachability_time: u32,
}

/// Where windows-sys is at hand, the compiler compares the layouts with its own.
#[cfg(windows)]
const _: () = {
    use std::mem::offset_of;

    use windows_sys::Win32::NetworkManagement::IpHelper as sdk;

    macro_rules! same {
        ($ours:ty, $theirs:ty, $($field:ident $member:ident),*) => {
            assert!(size_of::<$ours>() == size_of::<$theirs>());
            $(assert!(offset_of!($ours, $field) == offset_of!($theirs, $member));)*
        };
    }
    same!(AddressRow, sdk::MIB_UNICASTIPADDRESS_ROW, luid InterfaceLuid, index InterfaceIndex,
        origins PrefixOrigin, lifetimes ValidLifetime, prefix_length OnLinkPrefixLength,
        dad_state DadState);
    same!(InterfaceRow, sdk::MIB_IPINTERFACE_ROW, luid InterfaceLuid, index InterfaceIndex,
        mtu NlMtu, connected Connected);
    same!(NeighbourRow, sdk::MIB_IPNET_ROW2, index InterfaceIndex, luid InterfaceLuid,
        physical_address PhysicalAddress, physical_address_length PhysicalAddressLength,
        state State);
};
