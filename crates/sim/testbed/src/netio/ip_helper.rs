//! The IP helper's queries.

use std::net::IpAddr;

use zerocopy::{FromZeros, IntoBytes};

use super::address::{AF_INET, AF_INET6, AF_UNSPEC, InetAddress, family_of};
use super::rows::{AddressRow, InterfaceRow, NeighbourRow, luid};
use crate::flow::{Flow, Ptr, require};
use crate::net::tables::{ADAPTER, Address, LOOPBACK, Link, Tables, Unresolved};
use crate::nt::Thread;
use crate::nt::pool::Purpose;
use crate::routine::{Routine, routines};
use crate::{Status, UNINITIALIZED};

pub(super) const EXPORTS: &[Routine] = routines! {
    GetUnicastIpAddressTable: APC => address_table [fallible],
    FreeMibTable: APC => free_table,
    GetIpInterfaceEntry: APC => interface_entry [fallible],
    GetIpNetEntry2: APC => neighbour_entry [fallible],
    ResolveIpNetEntry2: APC => resolve_neighbour [fallible],
};

/// The rows are aligned, and so do not follow the count at once.
const FIRST_ROW: usize = 8;
const ORIGIN_MANUAL: u32 = 1;
const ORIGIN_WELL_KNOWN: u32 = 2;
const REACHABLE: u32 = 5;

fn address_row(address: &Address) -> AddressRow {
    let mut row = AddressRow::key(address);
    row.origins =
        [if address.interface == LOOPBACK { ORIGIN_WELL_KNOWN } else { ORIGIN_MANUAL }; 2];
    row.lifetimes = [u32::MAX; 2];
    (row.prefix_length, row.dad_state) = (address.prefix, address.state as u32);
    row
}

fn address_table(thread: &Thread<'_>, family: u16, result: Ptr<u64>) -> Flow<Status> {
    let is_known = [AF_UNSPEC, AF_INET, AF_INET6].contains(&family);
    require(is_known && !result.is_null(), Status::INVALID_PARAMETER)?;
    let mut addresses = thread.kernel.net.tables.read().addresses.clone();
    addresses.retain(|it| [AF_UNSPEC, family_of(it.ip)].contains(&family));
    require(!addresses.is_empty(), Status::NOT_FOUND)?;
    let rows = Vec::from_iter(addresses.iter().map(address_row));
    let size = FIRST_ROW + rows.as_bytes().len();
    let table = Ptr::at(thread.allocate_pool(size, 16, UNINITIALIZED, Purpose::MibTable)?);
    table.write(rows.len() as u32)?;
    table.field::<u8>(FIRST_ROW as u64).write_bytes(rows.as_bytes())?;
    result.write(table.0).map(|()| Status::SUCCESS)
}

fn free_table(thread: &Thread<'_>, table: u64) -> Flow {
    thread.kernel.pool.free(thread.kernel, table, |purpose| purpose == Purpose::MibTable).map(drop)
}

/// The index counts only if the LUID is zero.
fn find_interface(tables: &Tables, wanted: u64, index: u32) -> Flow<(u32, Link)> {
    require((wanted, index) != (0, 0), Status::INVALID_PARAMETER)?;
    let is_it = |&it: &u32| if wanted == 0 { it == index } else { luid(it) == wanted };
    let index = [LOOPBACK, ADAPTER].into_iter().find(is_it).ok_or(Status::NOT_FOUND)?;
    Ok((index, tables.link(index).ok_or(Status::NOT_FOUND)?))
}

fn interface_entry(thread: &Thread<'_>, pointer: Ptr<InterfaceRow>) -> Flow<Status> {
    let asked = pointer.read_optional()?.ok_or(Status::INVALID_PARAMETER)?;
    require([AF_INET, AF_INET6].contains(&asked.family), Status::INVALID_PARAMETER)?;
    let (index, link) = find_interface(&thread.kernel.net.tables.read(), asked.luid, asked.index)?;
    let mut row = InterfaceRow::key(asked.family, index);
    (row.mtu, row.connected) = (link.mtu, link.is_up.into());
    pointer.write(row).map(|()| Status::SUCCESS)
}

/// The neighbour's address, and the interface that it is sought on.
fn asked_neighbour(tables: &Tables, pointer: Ptr<NeighbourRow>) -> Flow<(IpAddr, u32, Link)> {
    let asked = pointer.read_optional()?.ok_or(Status::INVALID_PARAMETER)?;
    let (index, link) = find_interface(tables, asked.luid, asked.index)?;
    let ip = asked.address.on(index)?;
    require(!ip.is_unspecified(), Status::INVALID_PARAMETER).map(|()| (ip, index, link))
}

fn answer(pointer: Ptr<NeighbourRow>, ip: IpAddr, mac: [u8; 6], state: u32) -> Flow<Status> {
    let mut row = NeighbourRow::new_zeroed();
    (row.address, row.index, row.luid) = (InetAddress::new(ip, ADAPTER), ADAPTER, luid(ADAPTER));
    row.physical_address[..mac.len()].copy_from_slice(&mac);
    (row.physical_address_length, row.state) = (mac.len() as u32, state);
    pointer.write(row).map(|()| Status::SUCCESS)
}

fn neighbour_entry(thread: &Thread<'_>, pointer: Ptr<NeighbourRow>) -> Flow<Status> {
    let tables = thread.kernel.net.tables.read();
    let (ip, index, _) = asked_neighbour(&tables, pointer)?;
    require(index == ADAPTER, Status::NOT_FOUND)?;
    if let Some(neighbour) = tables.neighbours.get(&ip).filter(|it| it.cached) {
        return answer(pointer, ip, neighbour.mac, REACHABLE);
    }
    answer(pointer, ip, [0; 6], *tables.unresolved.get(&ip).ok_or(Status::NOT_FOUND)? as u32)
}

fn resolve_neighbour(
    thread: &Thread<'_>,
    pointer: Ptr<NeighbourRow>,
    source: Ptr<InetAddress>,
) -> Flow<Status> {
    thread.check_may_block();
    let tables = &mut *thread.kernel.net.tables.write();
    let (ip, index, link) = asked_neighbour(tables, pointer)?;
    require(!ip.is_loopback(), Status::INVALID_PARAMETER)?;
    if let Some(source) = source.read_optional()? {
        let source = source.on(index)?;
        require(source.is_ipv4() == ip.is_ipv4(), Status::INVALID_PARAMETER)?;
        require(tables.interface_of(source) == Some(index), Status::NOT_FOUND)?;
    }
    require(index == ADAPTER, Status::BAD_NETWORK_NAME)?;
    // The old entry is flushed first.
    tables.unresolved.remove(&ip);
    if let Some(neighbour) = tables.neighbours.get_mut(&ip) {
        neighbour.cached = link.is_up;
        if link.is_up {
            return answer(pointer, ip, neighbour.mac, REACHABLE);
        }
    }
    tables.unresolved.insert(ip, Unresolved::Unreachable);
    Ok(Status::BAD_NETWORK_NAME)
}
