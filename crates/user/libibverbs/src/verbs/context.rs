//! An open device, and its asynchronous events.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use iba::PortNumber;
use iba::verbs::Status;
use ibal_abi::request::CloseCa;
use ibal_sys::{Attributes, File, PortInfo};

use super::{Cq, Device, Qp, Srq, attributes, completion, cq, memory, post, qp, srq};
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::driver::Driver;
use crate::events::{AsyncQueue, Element, EventQueue, Source};
use crate::pointer::{Handle, Object, Out};

#[repr(C)]
pub struct Context {
    c: verbs_context,
    pub driver: &'static Driver,
    pub device: Handle<Device>,
    /// Only that of `rdma_cm`'s context changes.
    handle: AtomicU64,
    pub events: AsyncQueue,
    source: Source,
}

impl Object for Context {
    const SEEN_AT: usize = offset_of!(verbs_context, context);
}

fn table(device: Handle<Device>, async_fd: i32) -> verbs_context {
    let ops = ibv_context_ops {
        alloc_mw: slot!(memory::alloc_mw),
        bind_mw: slot!(memory::bind_mw),
        dealloc_mw: slot!(memory::dealloc_mw),
        poll_cq: slot!(completion::poll_cq),
        req_notify_cq: slot!(cq::req_notify_cq),
        post_srq_recv: slot!(post::post_srq_recv),
        post_send: slot!(post::post_send),
        post_recv: slot!(post::post_recv),
        ..Default::default()
    };
    // All ones says that the larger table is there.
    let (device, abi_compat) = (device.address(), usize::MAX);
    verbs_context {
        query_port: slot!(attributes::query_port),
        create_cq_ex: slot!(cq::create_cq_ex),
        query_device_ex: slot!(attributes::query_device_ex),
        create_qp_ex: slot!(qp::create_qp_ex),
        create_srq_ex: slot!(srq::create_srq_ex),
        sz: size_of::<verbs_context>(),
        context: ibv_context {
            device,
            ops,
            // Programs duplicate it to share the context, which is refused only afterwards.
            cmd_fd: async_fd,
            async_fd,
            num_comp_vectors: 1,
            abi_compat,
            ..Default::default()
        },
        ..Default::default()
    }
}

impl Context {
    pub fn open(device: Handle<Device>) -> Result<Handle<Self>> {
        let driver = Driver::get()?;
        let (file, events, source) =
            (driver.file()?, EventQueue::new(driver)?, driver.router.new_source());
        let handle = file.open_ca(device.guid, source.context)?;
        let ports =
            file.query_ca(handle).inspect_err(|_| _ = file.destroy::<CloseCa>(handle))?.ports;
        let element = Element::Device(ports.iter().map(|port| port.attr.guid).collect());
        driver.router.add(&source, 0, element, &events);
        let c = table(device, events.descriptor());
        Ok(Handle::new(Self { c, driver, device, handle: handle.into(), events, source }))
    }

    /// Opens the adapter again if it has left and come back. What was made before stays dead.
    pub fn revive(&self) -> Result<()> {
        let (file, old) = (self.file()?, self.handle());
        match file.query_ca(old) {
            Err(error) if error.status() == Some(Status::InvalidCaHandle) => {
                gone(file.destroy::<CloseCa>(old))?;
                self.handle.store(file.open_ca(self.device.guid, self.source.context)?, Relaxed);
                Ok(())
            }
            answer => Ok(answer.map(drop)?),
        }
    }

    pub fn handle(&self) -> u64 {
        self.handle.load(Relaxed)
    }

    #[inline]
    pub fn file(&self) -> Result<&'static File> {
        self.driver.file()
    }

    pub fn query(&self) -> Result<Attributes> {
        Ok(self.file()?.query_ca(self.handle())?)
    }

    pub fn port(&self, number: u32) -> Result<PortInfo> {
        let port = self
            .query()?
            .ports
            .into_iter()
            .find(|port| u32::from(port.attr.number.get()) == number);
        port.ok_or_else(|| Failure::invalid(format_args!("the device has no port {number}")))
    }
}

pub fn port_number(number: u8) -> Result<PortNumber> {
    PortNumber::new(number)
        .ok_or_else(|| Failure::invalid(format_args!("{number} is no port's number")))
}

pub extern "C" fn ibv_open_device(device: Option<Handle<Device>>) -> Option<Handle<Context>> {
    call::or_null("ibv_open_device", || Context::open(given(device, "device")?))
}

/// As on Linux, the objects that are left end with it, and their memory stays allocated.
pub extern "C" fn ibv_close_device(context: Option<Handle<Context>>) -> i32 {
    const NAME: &str = "ibv_close_device";
    call::minus_one(NAME, || {
        let context = given(context, "context")?;
        gone(context.file()?.destroy::<CloseCa>(context.handle()))?;
        context.driver.router.remove(NAME, &context.source);
        context.release();
        Ok(())
    })
}

/// The outcome of a destroy. An object that has ended with its adapter or its context is destroyed too.
pub fn gone(outcome: ibal_sys::Result<()>) -> Result<()> {
    use Status::*;
    match outcome.as_ref().err().and_then(ibal_sys::Error::status) {
        Some(
            InvalidCaHandle | InvalidPdHandle | InvalidAvHandle | InvalidCqHandle | InvalidQpHandle
            | InvalidSrqHandle | InvalidMrHandle | InvalidMwHandle | InvalidMcastHandle,
        ) => Ok(()),
        _ => Ok(outcome?),
    }
}

pub extern "C-unwind" fn ibv_get_async_event(
    context: Option<Handle<Context>>,
    event: Out<ibv_async_event>,
) -> i32 {
    const NAME: &str = "ibv_get_async_event";
    let Ok(context) = call::run(NAME, || given(context, "context")) else { return -1 };
    context.events.get(NAME, |taken| event.set(taken).map(|()| true))
}

pub extern "C" fn ibv_ack_async_event(event: Option<&ibv_async_event>) {
    _ = call::run("ibv_ack_async_event", || {
        let &ibv_async_event { element, event_type } = given(event, "event")?;
        let source = match event_type {
            IBV_EVENT_CQ_ERR => Handle::<Cq>::from_address(element).map(|cq| &cq.get().source),
            IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED => {
                Handle::<Qp>::from_address(element).map(|qp| &qp.get().source)
            }
            IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                Handle::<Srq>::from_address(element).map(|srq| &srq.get().source)
            }
            _ => None,
        };
        source.inspect(|source| source.acknowledgements.clone().acknowledge(1));
        Ok(())
    });
}
