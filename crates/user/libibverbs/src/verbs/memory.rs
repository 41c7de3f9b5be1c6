//! Memory regions and windows.

#![allow(unsafe_code)]

use std::ptr::{slice_from_raw_parts, with_exposed_provenance};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use iba::verbs::{Access, Binding, Segment, WindowType};
use ibal_abi::request::{DeregMr, DestroyMw};
use ibal_sys::MrChange;
use parking_lot::Mutex;

use super::context::gone;
use super::post::send_flags;
use super::{Pd, Qp};
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::pointer::{Handle, Object};

const PAGE: u64 = 4096;
const RIGHTS: [(u32, Access); 5] = [
    (IBV_ACCESS_LOCAL_WRITE, Access::LOCAL_WRITE),
    (IBV_ACCESS_REMOTE_WRITE, Access::RDMA_WRITE),
    (IBV_ACCESS_REMOTE_READ, Access::RDMA_READ),
    (IBV_ACCESS_REMOTE_ATOMIC, Access::ATOMIC),
    (IBV_ACCESS_MW_BIND, Access::MW_BIND),
];

#[repr(C)]
pub struct Mr {
    c: ibv_mr,
    handle: u64,
    /// What a new registration can change.
    present: Mutex<(Arc<Pd>, Access)>,
}

#[repr(C)]
pub struct Mw {
    c: ibv_mw,
    pd: Arc<Pd>,
    window: ibal_sys::Mw,
}

impl Object for Mr {}
impl Object for Mw {}

/// Hints, and the flags that Linux lets an adapter ignore, are ignored.
pub fn access_of(flags: u32) -> Result<Access> {
    let known = RIGHTS
        .iter()
        .fold(IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE, |all, (flag, _)| all | flag);
    match flags & !known {
        0 => Ok(RIGHTS
            .iter()
            .filter(|(flag, _)| flags & flag != 0)
            .map(|&(_, right)| right)
            .collect()),
        rest if rest & IBV_ACCESS_ON_DEMAND != 0 => Err(Failure::not_offered("on-demand paging")),
        IBV_ACCESS_ZERO_BASED => Err(Failure::not_offered("IBV_ACCESS_ZERO_BASED")),
        rest => Err(Failure::invalid(format_args!("the access flags {rest:#x} are unknown"))),
    }
}

fn memory_at(address: usize, length: usize) -> *const [u8] {
    slice_from_raw_parts(with_exposed_provenance(address), length)
}

pub extern "C" fn ibv_reg_mr(
    pd: Option<Handle<Pd>>,
    address: usize,
    length: usize,
    access: u32,
) -> Option<Handle<Mr>> {
    ibv_reg_mr_iova2(pd, address, length, address as u64, access)
}

pub extern "C" fn ibv_reg_mr_iova2(
    pd: Option<Handle<Pd>>,
    address: usize,
    length: usize,
    iova: u64,
    access: u32,
) -> Option<Handle<Mr>> {
    call::or_null("ibv_reg_mr", || {
        let (pd, access) = (given(pd, "pd")?, access_of(access)?);
        if iova % PAGE != address as u64 % PAGE {
            return Err(Failure::invalid("iova and addr have different offsets in their pages"));
        }
        let file = pd.context.file()?;
        // SAFETY: the memory is the program's, which answers for its lifetime and for what else uses it.
        let mut region = unsafe { file.reg_mr(pd.handle(), memory_at(address, length), access) }?;
        if iova != region.base {
            // SAFETY: it is the same memory.
            let moved = unsafe { file.reg_shared_mr(pd.handle(), region.handle, iova, access) };
            file.destroy::<DeregMr>(region.handle)?;
            region = moved?;
        }
        let c = ibv_mr {
            context: pd.c.context,
            pd: pd.address().into(),
            addr: address.into(),
            length: length.into(),
            handle: pd.context.driver.router.new_handle(),
            lkey: region.keys.lkey.into(),
            rkey: region.keys.rkey.into(),
        };
        Ok(Handle::new(Mr { c, handle: region.handle, present: Mutex::new((pd.share(), access)) }))
    })
}

pub extern "C" fn ibv_rereg_mr(
    mr: Option<Handle<Mr>>,
    flags: u32,
    pd: Option<Handle<Pd>>,
    address: usize,
    length: usize,
    access: u32,
) -> i32 {
    const NAME: &str = "ibv_rereg_mr";
    let changes =
        [IBV_REREG_MR_CHANGE_TRANSLATION, IBV_REREG_MR_CHANGE_PD, IBV_REREG_MR_CHANGE_ACCESS];
    let [new_memory, new_pd, new_access] = changes.map(|flag| flags & flag != 0);
    let check = || {
        if flags & !changes.iter().sum::<u32>() != 0
            || new_memory && (address == 0 || length == 0)
            || !new_access && access != 0
        {
            return Err(Failure::invalid(
                "the flags are unknown, or do not fit the other arguments",
            ));
        }
        Ok((given(mr, "mr")?, new_pd.then(|| given(pd, "pd")).transpose()?, access_of(access)?))
    };
    let Ok((mr, pd, access)) = call::run(NAME, check) else { return IBV_REREG_MR_ERR_INPUT };
    let change = || {
        let mut present = mr.present.lock();
        let (address, length) = if new_memory {
            (address, length)
        } else {
            (mr.c.addr.load(Relaxed), mr.c.length.load(Relaxed))
        };
        let (memory, access) =
            (memory_at(address, length), if new_access { access } else { present.1 });
        let change =
            MrChange { memory, new_memory, access, new_access, new_pd: pd.map(|pd| pd.handle()) };
        // SAFETY: as for the first registration.
        let keys = unsafe { present.0.context.file()?.rereg_mr(mr.handle, &change) }?;
        *present = (pd.map_or(present.0.clone(), Handle::share), access);
        mr.c.pd.store(Handle::of(&present.0).address(), Relaxed);
        mr.c.addr.store(address, Relaxed);
        mr.c.length.store(length, Relaxed);
        mr.c.lkey.store(keys.lkey, Relaxed);
        mr.c.rkey.store(keys.rkey, Relaxed);
        Ok(())
    };
    call::run(NAME, change).map_or(IBV_REREG_MR_ERR_CMD, |()| 0)
}

pub extern "C" fn ibv_dereg_mr(mr: Option<Handle<Mr>>) -> i32 {
    call::errno("ibv_dereg_mr", || {
        given(mr, "mr")?.destroy("a window", |mr| {
            gone(mr.present.lock().0.context.file()?.destroy::<DeregMr>(mr.handle))
        })
    })
}

pub extern "C" fn alloc_mw(pd: Handle<Pd>, r#type: u32) -> Option<Handle<Mw>> {
    call::or_null("ibv_alloc_mw", || {
        let window_type = WindowType::from_raw(r#type)
            .ok_or_else(|| Failure::invalid("a window's type is 1 or 2"))?;
        let window = pd.context.file()?.create_mw(pd.handle(), window_type)?;
        let (rkey, handle) = (window.rkey().into(), pd.context.driver.router.new_handle());
        let c = ibv_mw { context: pd.c.context, pd: pd.address(), rkey, handle, r#type };
        Ok(Handle::new(Mw { c, pd: pd.share(), window }))
    })
}

pub extern "C" fn dealloc_mw(mw: Handle<Mw>) -> i32 {
    call::errno("ibv_dealloc_mw", || {
        mw.destroy("a bind", |mw| {
            gone(mw.pd.context.file()?.destroy::<DestroyMw>(mw.window.handle))
        })
    })
}

/// The range and the rights of a bind. One that unbinds needs no region.
fn exposed(info: &ibv_mw_bind_info) -> Result<(Segment, Access)> {
    let length =
        info.length.try_into().map_err(|_| Failure::not_offered("windows of 4 GiB or more"))?;
    let lkey = if length == 0 && info.mr.is_none() {
        0
    } else {
        given(info.mr, "bind_info.mr")?.c.lkey.load(Relaxed)
    };
    Ok((Segment { address: info.addr, length, lkey }, access_of(info.mw_access_flags)?))
}

/// For a work request.
pub fn type_2_binding(
    mw: Option<Handle<Mw>>,
    rkey: u32,
    info: &ibv_mw_bind_info,
) -> Result<Binding> {
    let mw = given(mw, "mw")?;
    if mw.c.r#type != WindowType::Type2.to_raw() {
        return Err(Failure::invalid("a type 1 window is bound with ibv_bind_mw"));
    }
    // Only the tag is the program's to choose.
    let ((segment, access), rkey) =
        (exposed(info)?, mw.window.rkey() & !Binding::TAG | rkey & Binding::TAG);
    Ok(Binding { rkey, segment, access })
}

pub extern "C" fn bind_mw(qp: Option<Handle<Qp>>, mw: Handle<Mw>, bind: &ibv_mw_bind) -> i32 {
    call::errno("ibv_bind_mw", || {
        let (qp, (segment, access)) = (given(qp, "qp")?, exposed(&bind.bind_info)?);
        let place = (bind.bind_info.mr.map_or(0, |mr| mr.handle), segment);
        let (flags, mut tags) = (send_flags(bind.send_flags)?, qp.tags(false));
        let wr_id = tags.as_ref().map_or(bind.wr_id, |(tags, _)| tags.next());
        let rkey = qp.file()?.bind_mw(&qp.queues, &mw.window, place, access, (wr_id, flags))?;
        if let Some((tags, queue)) = &mut tags {
            tags.record(*queue, bind.wr_id, qp.signals(flags));
        }
        mw.c.rkey.store(rkey, Relaxed);
        Ok(())
    })
}
