//! The machine's addresses, interfaces and neighbours, from the kernel's IP helper.

use core::ffi::c_void;
use core::net::IpAddr;
use core::ptr::null_mut;

use access_layer::ibat::{self, IpStack, LookupError, Mac, OwnAddress};
use complib_kmode::Passive;
use ibal_abi::request::SockaddrInet;
use wdk_sys::{NTSTATUS, STATUS_NOT_FOUND};
use windows_sys::Win32::NetworkManagement::IpHelper::{
    MIB_IPINTERFACE_ROW, MIB_IPNET_ROW2, MIB_UNICASTIPADDRESS_ROW, MIB_UNICASTIPADDRESS_TABLE,
};
use windows_sys::Win32::NetworkManagement::Ndis::NET_LUID_LH;
use windows_sys::Win32::Networking::WinSock::{
    ADDRESS_FAMILY, AF_INET, AF_UNSPEC, IpDadStateDuplicate, NlnsIncomplete, SOCKADDR_INET,
};

use crate::status::{Failure, Result, check};

// `windows-sys` links these to the DLL of user mode.
#[link(name = "netio")]
unsafe extern "system" {
    fn GetUnicastIpAddressTable(
        family: ADDRESS_FAMILY,
        table: *mut *mut MIB_UNICASTIPADDRESS_TABLE,
    ) -> NTSTATUS;
    fn FreeMibTable(table: *mut c_void);
    fn GetIpInterfaceEntry(row: *mut MIB_IPINTERFACE_ROW) -> NTSTATUS;
    fn GetIpNetEntry2(row: *mut MIB_IPNET_ROW2) -> NTSTATUS;
    fn ResolveIpNetEntry2(row: *mut MIB_IPNET_ROW2, source: *const SOCKADDR_INET) -> NTSTATUS;
}

/// Runs `read` on the unicast addresses of a family, or of both for `AF_UNSPEC`.
pub fn with_addresses<R>(
    _: Passive,
    family: ADDRESS_FAMILY,
    read: impl FnOnce(&[MIB_UNICASTIPADDRESS_ROW]) -> R,
) -> Result<R> {
    let mut table = null_mut();
    // SAFETY: this is passive level.
    match check(unsafe { GetUnicastIpAddressTable(family, &raw mut table) }) {
        Err(Failure(STATUS_NOT_FOUND)) => return Ok(read(&[])),
        fetched => fetched?,
    }
    // SAFETY: the table has as many rows as it says, and is the caller's to free.
    unsafe {
        let rows = (&raw const (*table).Table).cast();
        let result = read(core::slice::from_raw_parts(rows, (*table).NumEntries as usize));
        FreeMibTable(table.cast());
        Ok(result)
    }
}

/// The IPv4 side of an interface.
pub fn interface(_: Passive, luid: NET_LUID_LH) -> Result<MIB_IPINTERFACE_ROW> {
    let mut row =
        MIB_IPINTERFACE_ROW { Family: AF_INET, InterfaceLuid: luid, ..Default::default() };
    // SAFETY: this is passive level, and the row names an interface.
    check(unsafe { GetIpInterfaceEntry(&raw mut row) }).map(|()| row)
}

/// What the lookup of IP addresses asks of Windows.
pub struct Stack;

fn socket_address(address: IpAddr, scope_id: u32) -> SOCKADDR_INET {
    // SAFETY: the two have one layout, and any bytes are a `SOCKADDR_INET`.
    unsafe { core::mem::transmute(SockaddrInet::new(address, scope_id)) }
}

fn own_address(row: &MIB_UNICASTIPADDRESS_ROW) -> Option<OwnAddress> {
    // SAFETY: the family says which member the stack has filled, and a LUID is one number.
    let (address, scope_id, luid) = unsafe {
        let luid = row.InterfaceLuid.Value;
        match row.Address.si_family {
            SockaddrInet::IPV4 => {
                (row.Address.Ipv4.sin_addr.S_un.S_addr.to_ne_bytes().into(), 0, luid)
            }
            SockaddrInet::IPV6 => {
                let address = row.Address.Ipv6;
                (address.sin6_addr.u.Byte.into(), address.Anonymous.sin6_scope_id, luid)
            }
            _ => return None,
        }
    };
    Some(OwnAddress { address, scope_id, prefix_length: row.OnLinkPrefixLength, luid })
}

impl IpStack for Stack {
    fn addresses(&self, passive: Passive, visit: &mut dyn FnMut(&OwnAddress)) -> ibat::Result<()> {
        let listed = with_addresses(passive, AF_UNSPEC, |rows| {
            // A duplicate has turned out to be another machine's.
            let own = rows.iter().filter(|row| row.DadState != IpDadStateDuplicate);
            own.filter_map(own_address).for_each(|address| visit(&address));
        });
        listed.or(Err(LookupError::NoResources))
    }

    fn neighbour(&self, _: Passive, local: &OwnAddress, remote: IpAddr) -> ibat::Result<Mac> {
        let is_link_local = matches!(remote, IpAddr::V6(it) if it.is_unicast_link_local());
        let key = MIB_IPNET_ROW2 {
            Address: socket_address(remote, if is_link_local { local.scope_id } else { 0 }),
            InterfaceLuid: NET_LUID_LH { Value: local.luid },
            ..Default::default()
        };
        let mut row = key;
        // SAFETY: this is passive level, and the row names an address on an interface.
        let is_listed = check(unsafe { GetIpNetEntry2(&raw mut row) }).is_ok();
        // Resolving flushes the entry, so one that is merely old is used as it is.
        if !is_listed || row.State <= NlnsIncomplete {
            row = key;
            let source = socket_address(local.address, local.scope_id);
            // SAFETY: as above.
            match check(unsafe { ResolveIpNetEntry2(&raw mut row, &raw const source) }) {
                Ok(()) if row.State > NlnsIncomplete => {}
                Err(failure) if failure.is_shortage() => return Err(LookupError::NoResources),
                _ => return Err(LookupError::NoNeighbour),
            }
        }
        let (mut mac, length) = ([0; size_of::<Mac>()], row.PhysicalAddressLength as usize);
        ibal_abi::copy_prefix(
            mac.get_mut(..length).ok_or(LookupError::NoPath)?,
            &row.PhysicalAddress,
        );
        Ok(Mac::from_le_bytes(mac))
    }
}
