//! The attribute block: an adapter's whole description in one allocation, joined by absolute pointers.
//!
//! [`Block`] lays it out as the [`raw::CaAttr`], the ports, the page sizes, each port's GIDs and P_Keys, and
//! the vendor's data, each part aligned to 8 bytes. [`View`] reads a block with its tables in any order.

use core::ops::Deref;

use iba::Gid;
use iba::verbs::{CaAttr, Port, PortAttr, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Be16, Plain, raw};

const ALIGNMENT: usize = 8;

/// Where the port at `index` starts in a block that [`Block::write`] wrote.
pub const fn port_offset(index: usize) -> usize {
    size_of::<raw::CaAttr>() + index * size_of::<raw::PortAttr>()
}

/// The contents of a block, to be written.
pub struct Block<'a, Gids, Pkeys> {
    /// The adapter's identity and limits.
    pub ca: &'a CaAttr,
    /// The page sizes that it can map, smallest first.
    pub page_sizes: &'a [u32],
    /// Its ports, in order.
    pub ports: &'a [Port<Gids, Pkeys>],
    /// What its driver appends, which programs find by counting back from the end.
    pub vendor_data: &'a [u8],
}

impl<Gids: Deref<Target = [Gid]>, Pkeys: Deref<Target = [u16]>> Block<'_, Gids, Pkeys> {
    /// The size in bytes.
    pub fn size(&self) -> usize {
        let tables = self.ports.iter().map(|port| padded(&port.gids) + padded(&port.pkeys));
        port_offset(self.ports.len())
            + padded(self.page_sizes)
            + tables.sum::<usize>()
            + padded(self.vendor_data)
    }

    /// Fills the first [`Self::size`] bytes of `out`, with the pointers of a block that lies at `base`.
    ///
    /// Fails with `InsufficientMemory` if `out` is too short, and `Overflow` if a count does not fit its field.
    pub fn write(&self, base: u64, out: &mut [u8]) -> Result<(), Status> {
        let size = self.size();
        let out = out.get_mut(..size).ok_or(Status::InsufficientMemory)?;
        out.fill(0);
        let address = |offset: usize| base.wrapping_add(offset as u64);

        let mut next = port_offset(self.ports.len());
        let head = raw::CaAttr {
            size: count(size)?,
            num_page_sizes: count(self.page_sizes.len())?,
            num_ports: count(self.ports.len())?,
            p_page_size: address(next),
            p_port_attr: address(port_offset(0)),
            ..self.ca.into()
        };
        put(out, 0, &head)?;
        put(out, next, self.page_sizes)?;
        next += padded(self.page_sizes);

        for (index, port) in self.ports.iter().enumerate() {
            let pkeys = next + padded(&port.gids);
            let attr = raw::PortAttr {
                num_gids: count(port.gids.len())?,
                num_pkeys: count(port.pkeys.len())?,
                p_gid_table: address(next),
                p_pkey_table: address(pkeys),
                ..(&port.attr).into()
            };
            put(out, port_offset(index), &attr)?;
            put(out, next, &*port.gids)?;
            for (slot, &pkey) in port.pkeys.iter().enumerate() {
                put(out, pkeys + slot * size_of::<Be16>(), &Be16::new(pkey))?;
            }
            next = pkeys + padded(&port.pkeys);
        }
        put(out, next, self.vendor_data)
    }
}

fn padded<T>(table: &[T]) -> usize {
    size_of_val(table).next_multiple_of(ALIGNMENT)
}

fn count<T: TryFrom<usize>>(length: usize) -> Result<T, Status> {
    T::try_from(length).map_err(|_| Status::Overflow)
}

fn put<T: IntoBytes + Immutable + ?Sized>(
    out: &mut [u8],
    offset: usize,
    value: &T,
) -> Result<(), Status> {
    out.get_mut(offset..)
        .and_then(|rest| value.write_to_prefix(rest).ok())
        .ok_or(Status::InsufficientMemory)
}

/// A block that is being read. A pointer or count that leads outside it gives `InvalidParameter`.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    bytes: &'a [u8],
    base: u64,
    head: raw::CaAttr,
}

/// A port of a [`View`], with its P_Keys still in network order.
pub type PortView<'a> = Port<&'a [Gid], &'a [Be16]>;

impl<'a> View<'a> {
    /// The block that starts `bytes`, and whose pointers were written for the address `base`.
    pub fn new(bytes: &'a [u8], base: u64) -> Result<Self, Status> {
        let (head, _) =
            raw::CaAttr::read_from_prefix(bytes).map_err(|_| Status::InvalidParameter)?;
        let bytes = bytes.get(..head.size as usize).ok_or(Status::InvalidParameter)?;
        Ok(Self { bytes, base, head })
    }

    /// The adapter's identity and limits.
    pub fn ca(&self) -> Result<CaAttr, Status> {
        CaAttr::try_from(&self.head)
    }

    /// The page sizes that the adapter can map.
    pub fn page_sizes(&self) -> Result<impl ExactSizeIterator<Item = u32> + use<'a>, Status> {
        self.items(self.head.p_page_size, self.head.num_page_sizes as usize)
    }

    /// The ports, in order.
    pub fn ports(
        &self,
    ) -> Result<impl ExactSizeIterator<Item = Result<PortView<'a>, Status>>, Status> {
        Ok(self.raw_ports()?.map(|raw| {
            let gids = self.table::<Gid>(raw.p_gid_table, raw.num_gids.into())?;
            let pkeys = self.table::<Be16>(raw.p_pkey_table, raw.num_pkeys.into())?;
            Ok(Port {
                attr: PortAttr::try_from(&raw)?,
                gids: <[Gid]>::ref_from_bytes(gids).map_err(|_| Status::InvalidParameter)?,
                pkeys: <[Be16]>::ref_from_bytes(pkeys).map_err(|_| Status::InvalidParameter)?,
            })
        }))
    }

    /// What follows the last table and its padding.
    pub fn vendor_data(&self) -> Result<&'a [u8], Status> {
        let head = &self.head;
        let mut end = self.end::<u32>(head.p_page_size, head.num_page_sizes as usize)?;
        end = end.max(self.end::<raw::PortAttr>(head.p_port_attr, head.num_ports.into())?);
        for port in self.raw_ports()? {
            end = end.max(self.end::<Gid>(port.p_gid_table, port.num_gids.into())?);
            end = end.max(self.end::<Be16>(port.p_pkey_table, port.num_pkeys.into())?);
        }
        Ok(self
            .bytes
            .get(end.max(port_offset(0)).next_multiple_of(ALIGNMENT)..)
            .unwrap_or_default())
    }

    fn raw_ports(&self) -> Result<impl ExactSizeIterator<Item = raw::PortAttr> + use<'a>, Status> {
        self.items(self.head.p_port_attr, self.head.num_ports.into())
    }

    fn items<T: Plain>(
        &self,
        pointer: u64,
        count: usize,
    ) -> Result<impl ExactSizeIterator<Item = T> + use<'a, T>, Status> {
        let table = self.table::<T>(pointer, count)?;
        // Unlike `chunks_exact`, this leaves no division that could panic in the driver.
        Ok((0..count).map(move |index| {
            let rest = table.get(index * size_of::<T>()..).unwrap_or_default();
            T::read_from_prefix(rest).map(|(item, _)| item).unwrap_or_default()
        }))
    }

    fn table<T>(&self, pointer: u64, count: usize) -> Result<&'a [u8], Status> {
        let end = self.end::<T>(pointer, count)?;
        self.bytes.get(end - count * size_of::<T>()..end).ok_or(Status::InvalidParameter)
    }

    /// The offset after a table. An empty table's pointer means nothing.
    fn end<T>(&self, pointer: u64, count: usize) -> Result<usize, Status> {
        if count == 0 {
            return Ok(0);
        }
        usize::try_from(pointer.wrapping_sub(self.base))
            .ok()
            .and_then(|start| start.checked_add(count.checked_mul(size_of::<T>())?))
            .filter(|&end| end <= self.bytes.len())
            .ok_or(Status::InvalidParameter)
    }
}
