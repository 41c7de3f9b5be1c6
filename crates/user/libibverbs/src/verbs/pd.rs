//! Protection domains.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use iba::verbs::PdType;
use ibal_abi::request::DeallocPd;

use super::Context;
use super::context::gone;
use crate::abi::*;
use crate::call::{self, Result, given};
use crate::pointer::{Handle, Object};

#[repr(C)]
pub struct Pd {
    pub c: ibv_pd,
    pub context: Arc<Context>,
    /// Only that of `rdma_cm`'s default PD changes.
    handle: AtomicU64,
}

impl Object for Pd {}

impl Pd {
    pub fn allocate(context: Handle<Context>) -> Result<Handle<Self>> {
        let handle = context.file()?.alloc_pd(context.handle(), PdType::Normal)?;
        let c = ibv_pd { context: context.address(), handle: context.driver.router.new_handle() };
        Ok(Handle::new(Self { c, context: context.share(), handle: handle.into() }))
    }

    /// Gives it a new domain of the driver, in place of one that has ended.
    pub fn allocate_again(&self) -> Result<()> {
        let handle = self.context.file()?.alloc_pd(self.context.handle(), PdType::Normal)?;
        self.handle.store(handle, Relaxed);
        Ok(())
    }

    pub fn handle(&self) -> u64 {
        self.handle.load(Relaxed)
    }
}

pub extern "C" fn ibv_alloc_pd(context: Option<Handle<Context>>) -> Option<Handle<Pd>> {
    call::or_null("ibv_alloc_pd", || Pd::allocate(given(context, "context")?))
}

pub extern "C" fn ibv_dealloc_pd(pd: Option<Handle<Pd>>) -> i32 {
    call::errno("ibv_dealloc_pd", || {
        given(pd, "pd")?.destroy("a region, a window, an address handle, a QP or an SRQ", |pd| {
            gone(pd.context.file()?.destroy::<DeallocPd>(pd.handle()))
        })
    })
}
