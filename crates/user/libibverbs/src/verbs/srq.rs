//! Shared receive queues.

use std::sync::Arc;

use iba::verbs::{SrqAttr, SrqModify};
use ibal_abi::request::DestroySrq;

use super::context::gone;
use super::{Context, Pd};
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::events::{Element, Source};
use crate::pointer::{Handle, Object, Out};

#[repr(C)]
pub struct Srq {
    c: ibv_srq,
    pub pd: Arc<Pd>,
    pub queue: ibal_sys::Srq,
    pub source: Source,
}

impl Object for Srq {}

impl Srq {
    pub fn query(&self) -> Result<SrqAttr> {
        Ok(self.pd.context.file()?.query_srq(self.queue.handle)?)
    }
}

/// `attr` gets the actual sizes. As on Linux, its limit is ignored.
pub fn create(pd: Handle<Pd>, srq_context: usize, attr: &mut ibv_srq_attr) -> Result<Handle<Srq>> {
    let (file, router) = (pd.context.file()?, &pd.context.driver.router);
    let source = router.new_source();
    let queue = file.create_srq(pd.handle(), attr.max_wr, attr.max_sge, source.context)?;
    let actual = file
        .query_srq(queue.handle)
        .inspect_err(|_| _ = file.destroy::<DestroySrq>(queue.handle))?;
    (attr.max_wr, attr.max_sge) = (actual.max_wr, actual.max_sge);
    let (context, srq_context, handle) = (pd.c.context, srq_context.into(), router.new_handle());
    let c = ibv_srq { context, srq_context, pd: pd.address(), handle, ..Default::default() };
    let srq = Handle::new(Srq { c, pd: pd.share(), queue, source });
    router.add(&srq.source, srq.address(), Element::Srq, &pd.context.events);
    Ok(srq)
}

pub extern "C" fn ibv_create_srq(
    pd: Option<Handle<Pd>>,
    init: Option<&mut ibv_srq_init_attr>,
) -> Option<Handle<Srq>> {
    call::or_null("ibv_create_srq", || {
        let init = given(init, "srq_init_attr")?;
        create(given(pd, "pd")?, init.srq_context, &mut init.attr)
    })
}

/// The PD that is named for an SRQ of the one type that there is.
pub fn basic_pd(init: &ibv_srq_init_attr_ex) -> Result<Option<Handle<Pd>>> {
    if init.comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0 && init.srq_type != IBV_SRQT_BASIC {
        return Err(Failure::not_offered("XRC or tag matching"));
    }
    Ok(init.pd.filter(|_| init.comp_mask & IBV_SRQ_INIT_ATTR_PD != 0))
}

pub extern "C" fn create_srq_ex(
    _: Handle<Context>,
    init: &mut ibv_srq_init_attr_ex,
) -> Option<Handle<Srq>> {
    call::or_null("ibv_create_srq_ex", || {
        create(given(basic_pd(init)?, "pd")?, init.srq_context, &mut init.attr)
    })
}

pub extern "C" fn ibv_modify_srq(
    srq: Option<Handle<Srq>>,
    attr: Option<&ibv_srq_attr>,
    mask: u32,
) -> i32 {
    call::errno("ibv_modify_srq", || {
        let (srq, attr) = (given(srq, "srq")?, given(attr, "srq_attr")?);
        if mask & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) != 0 {
            return Err(Failure::invalid(format_args!("the mask {mask:#x} has unknown bits")));
        }
        let max_wr = (mask & IBV_SRQ_MAX_WR != 0).then_some(attr.max_wr);
        let change =
            SrqModify { max_wr, srq_limit: (mask & IBV_SRQ_LIMIT != 0).then_some(attr.srq_limit) };
        Ok(if mask != 0 { srq.pd.context.file()?.modify_srq(&srq.queue, &change) } else { Ok(()) }?)
    })
}

pub extern "C" fn ibv_query_srq(srq: Option<Handle<Srq>>, attr: Out<ibv_srq_attr>) -> i32 {
    call::errno("ibv_query_srq", || {
        let SrqAttr { max_wr, max_sge, srq_limit } = given(srq, "srq")?.query()?;
        attr.set(ibv_srq_attr { max_wr, max_sge, srq_limit })
    })
}

pub extern "C" fn ibv_destroy_srq(srq: Option<Handle<Srq>>) -> i32 {
    const NAME: &str = "ibv_destroy_srq";
    call::errno(NAME, || {
        given(srq, "srq")?.destroy("a QP", |srq| {
            gone(srq.pd.context.file()?.destroy::<DestroySrq>(srq.queue.handle))?;
            srq.pd.context.driver.router.remove(NAME, &srq.source);
            Ok(())
        })
    })
}
