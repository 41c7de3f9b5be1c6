//! Memory regions and windows.

use access_layer::object::{Kind, Ref};
use access_layer::resource::{Mr, MrChange, Mw, Pd, Range};
use al_abi::{PhysCreate, PhysRange};
use complib_kmode::Passive;
use complib_kmode::mem::{Arc, SharedBytes, SharedBytesMut, Vec, unsize};
use ibal_abi::Be32;
use ibal_abi::raw::{BindWr, MR_MOD_ACCESS, MR_MOD_ADDR, MR_MOD_PD, MrAttr, MrCreate};
use verbs::{Memory, OrNoMemory, PhysicalLayout, PhysicalRange, Region, Result, Status};

use super::{access, or_discard};
use crate::TAG;
use crate::edge::Edge;
use crate::foreign::{Ptr, passive};

/// Enough for 4 GiB in single pages.
const MAX_RANGES: u32 = 1 << 20;
const MIN_PAGE: u32 = 4096;

fn range(create: &MrCreate) -> Range {
    Range { address: create.vaddr, length: create.length }
}

/// Gives a new region's keys and handle to the client, and its address to the caller.
fn publish(
    passive: Passive,
    mr: &Ref<Mr>,
    [lkey, rkey]: [Ptr<Be32>; 2],
    h_mr: Ptr<u64>,
) -> Result<u64> {
    let (attr, _) = or_discard(passive, mr, mr.query(passive))?;
    lkey.write(attr.keys.lkey.into());
    rkey.write(attr.keys.rkey.into());
    h_mr.write(mr.handle().to_raw());
    Ok(attr.address)
}

pub(crate) fn register(
    edge: &Edge,
    h_pd: u64,
    create: Ptr<MrCreate>,
    lkey: Ptr<Be32>,
    rkey: Ptr<Be32>,
    h_mr: Ptr<u64>,
) -> Result<()> {
    let (pd, create, passive) = (edge.lookup::<Pd>(h_pd)?, create.read()?, passive()?);
    lkey.required().and(rkey.required()).and(h_mr.required())?;
    Ptr::<u8>::at(create.vaddr).required()?;
    let lock = |address, length, writable| edge.host.lock(passive, address, length, writable);
    let mr = pd.register(passive, &lock, range(&create), access(create.access_ctrl)?)?;
    publish(passive, &mr, [lkey, rkey], h_mr).map(drop)
}

/// Physical memory that the processor has no view of, which is all that hardware needs.
struct Unmapped(PhysicalLayout);

impl Memory for Unmapped {
    fn bytes(&self) -> SharedBytes<'_> {
        SharedBytes::default()
    }

    fn writable(&self) -> Option<SharedBytesMut<'_>> {
        Some(SharedBytesMut::default())
    }

    fn physical(&self) -> Option<&PhysicalLayout> {
        Some(&self.0)
    }
}

fn layout(create: &PhysCreate) -> Result<PhysicalLayout> {
    if create.num_ranges > MAX_RANGES {
        return Err(Status::InvalidSetting);
    }
    let mut ranges = Vec::try_with_capacity(TAG, create.num_ranges as usize).or_no_memory()?;
    for index in 0..create.num_ranges as usize {
        let PhysRange { base_addr, size } = Ptr::at(create.range_array).element(index).read()?;
        let range = PhysicalRange { base: base_addr, size };
        ranges.push_within_capacity(range).or(Err(Status::InsufficientMemory))?;
    }
    let PhysCreate { hca_page_size: page_size, buf_offset: offset, length, .. } = *create;
    let layout = PhysicalLayout { ranges, page_size, offset, length };
    is_sound(&layout).then_some(layout).ok_or(Status::InvalidParameter)
}

/// Whether the ranges are whole pages, but for the end of the last, and hold all the bytes.
fn is_sound(layout: &PhysicalLayout) -> bool {
    let Some((_, inner)) = layout.ranges.split_last() else { return false };
    let is_aligned = |value: u64| value.is_multiple_of(layout.page_size.into());
    let is_range = |range: &PhysicalRange| {
        let last = range.size.checked_sub(1).and_then(|span| range.base.checked_add(span));
        is_aligned(range.base) && last.is_some()
    };
    let total: u128 = layout.ranges.iter().map(|range| u128::from(range.size)).sum();
    layout.page_size.is_power_of_two()
        && layout.page_size >= MIN_PAGE
        && layout.offset < layout.page_size
        && layout.length != 0
        && layout.ranges.iter().all(is_range)
        && inner.iter().all(|range| is_aligned(range.size))
        && u128::from(layout.offset) + u128::from(layout.length) <= total
}

pub(crate) fn register_physical(
    edge: &Edge,
    h_pd: u64,
    create: Ptr<PhysCreate>,
    vaddr: Ptr<u64>,
    lkey: Ptr<Be32>,
    rkey: Ptr<Be32>,
    h_mr: Ptr<u64>,
) -> Result<()> {
    let (pd, create, passive) = (edge.lookup::<Pd>(h_pd)?, create.read()?, passive()?);
    lkey.required().and(rkey.required()).and(h_mr.required())?;
    let unmapped = Arc::try_new(TAG, Unmapped(layout(&create)?)).or_no_memory()?;
    // An adapter translates whole pages, so the address takes the memory's offset in one.
    let within_page = u64::from(create.hca_page_size).wrapping_sub(1);
    let address = vaddr.read()? & !within_page | u64::from(create.buf_offset);
    let access = access(create.access_ctrl)?;
    let register = |memory| pd.register_resident(passive, Region { memory, address, access });
    let mr = match register(unsize!(unmapped.clone() => dyn Memory)) {
        Err(Status::Unsupported) => register(edge.host.map(passive, &unmapped.0)?),
        registered => registered,
    };
    vaddr.write(publish(passive, &mr?, [lkey, rkey], h_mr)?);
    Ok(())
}

pub(crate) fn query(edge: &Edge, h_mr: u64, out: Ptr<MrAttr>) -> Result<()> {
    let (attr, pd) = edge.lookup::<Mr>(h_mr)?.query(passive()?)?;
    out.write(MrAttr { h_pd: pd.to_raw(), ..(&attr).into() });
    out.required()
}

pub(crate) fn modify(
    edge: &Edge,
    h_mr: u64,
    mask: u32,
    create: Ptr<MrCreate>,
    lkey: Ptr<Be32>,
    rkey: Ptr<Be32>,
    h_pd: u64,
) -> Result<()> {
    let (mr, passive) = (edge.lookup::<Mr>(h_mr)?, passive()?);
    lkey.required().and(rkey.required())?;
    if mask == 0 || mask & !(MR_MOD_ADDR | MR_MOD_PD | MR_MOD_ACCESS) != 0 {
        return Err(Status::InvalidParameter);
    }
    let field = |bit: u32| (mask & bit != 0).then(|| create.read()).transpose();
    let pd = (mask & MR_MOD_PD != 0).then(|| edge.lookup(h_pd)).transpose()?;
    let change = MrChange {
        range: field(MR_MOD_ADDR)?.as_ref().map(range),
        access: field(MR_MOD_ACCESS)?.map(|create| access(create.access_ctrl)).transpose()?,
        pd: pd.as_ref(),
    };
    let lock = |address, length, writable| edge.host.lock(passive, address, length, writable);
    let keys = mr.modify(passive, &lock, change)?;
    lkey.write(keys.lkey.into());
    rkey.write(keys.rkey.into());
    Ok(())
}

pub(crate) fn deregister(edge: &Edge, h_mr: u64) -> Result<()> {
    edge.lookup::<Mr>(h_mr)?.deregister(passive()?)
}

pub(crate) fn create_window(edge: &Edge, h_pd: u64, rkey: Ptr<Be32>, h_mw: Ptr<u64>) -> Result<()> {
    let (pd, passive) = (edge.lookup::<Pd>(h_pd)?, passive()?);
    rkey.required().and(h_mw.required())?;
    let mw = pd.create_mw(passive, None)?;
    rkey.write(or_discard(passive, &mw, mw.rkey(passive, None))?.into());
    h_mw.write(mw.handle().to_raw());
    Ok(())
}

pub(crate) fn query_window(edge: &Edge, h_mw: u64, h_pd: Ptr<u64>, rkey: Ptr<Be32>) -> Result<()> {
    let mw = edge.lookup::<Mw>(h_mw)?;
    rkey.write(mw.rkey(passive()?, None)?.into());
    h_pd.write(mw.parent().ok_or(Mw::INVALID)?.to_raw());
    h_pd.required().and(rkey.required())
}

pub(crate) fn bind_window(
    edge: &Edge,
    h_mw: u64,
    h_qp: u64,
    request: Ptr<BindWr>,
    rkey: Ptr<Be32>,
) -> Result<()> {
    let (mw, qp, request) = (edge.lookup::<Mw>(h_mw)?, edge.lookup(h_qp)?, request.read()?);
    rkey.required()?;
    rkey.write(mw.bind(&qp, &edge.lookup(request.h_mr)?, &(&request).try_into()?)?.into());
    Ok(())
}

pub(crate) fn destroy_window(edge: &Edge, h_mw: u64) -> Result<()> {
    edge.lookup::<Mw>(h_mw)?.destroy(passive()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sound(ranges: &[(u64, u64)], page_size: u32, offset: u32, length: u64) -> bool {
        let ranges = ranges.iter().map(|&(base, size)| PhysicalRange { base, size });
        let ranges = Vec::try_from_iter(TAG, ranges).unwrap();
        is_sound(&PhysicalLayout { ranges, page_size, offset, length })
    }

    #[test]
    fn a_layout_is_whole_pages_that_hold_its_bytes() {
        assert!(sound(&[(0, u64::MAX)], 4096, 0, u64::MAX), "all of memory, as IPoIB asks");
        assert!(sound(&[(0x9000, 4096), (0x2000, 100)], 4096, 96, 4100));
        assert!(!sound(&[(0x9000, 4096), (0x2000, 100)], 4096, 97, 4100));
        assert!(!sound(&[(0x9000, 100), (0x2000, 4096)], 4096, 0, 200), "a hole");
        assert!(!sound(&[(0x9001, 4096)], 4096, 0, 1));
        assert!(!sound(&[(0x9000, 8192)], 4096, 4096, 1));
        assert!(!sound(&[(0x9000, u64::MAX)], 4096, 0, 1), "it wraps");
        assert!(!sound(&[(0, 4096)], 0, 0, 1));
        assert!(!sound(&[(0, 4096)], 4096, 0, 0));
        assert!(!sound(&[], 4096, 0, 1));
    }
}
