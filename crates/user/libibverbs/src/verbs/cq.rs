//! Completion queues and their channels.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use iba::verbs::Notify;
use ibal_abi::request::DestroyCq;
use parking_lot::Mutex;

use super::context::gone;
use super::tags::Tags;
use super::{Context, completion};
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::events::{CompletionQueue, Element, EventQueue, Source};
use crate::pointer::{Handle, Object, Out};
use crate::section::Section;

#[repr(C)]
pub struct Channel {
    c: ibv_comp_channel,
    events: CompletionQueue,
}

#[repr(C)]
pub struct Cq {
    pub c: ibv_cq_ex,
    pub context: Arc<Context>,
    pub queue: ibal_sys::Cq,
    /// The completion that `ibv_start_poll` or `ibv_next_poll` has come to.
    pub current: Section<ibv_wc>,
    pub source: Source,
    pub tags: Mutex<Tags>,
    channel: Option<Arc<Channel>>,
}

impl Object for Channel {}
impl Object for Cq {}

impl Channel {
    pub fn create(context: Handle<Context>) -> Result<Handle<Self>> {
        let events = EventQueue::new(context.driver)?;
        let c = ibv_comp_channel {
            context: context.address(),
            fd: events.descriptor(),
            refcnt: 0.into(),
        };
        Ok(Handle::new(Self { c, events }))
    }
}

pub extern "C" fn ibv_create_comp_channel(
    context: Option<Handle<Context>>,
) -> Option<Handle<Channel>> {
    call::or_null("ibv_create_comp_channel", || Channel::create(given(context, "context")?))
}

pub extern "C" fn ibv_destroy_comp_channel(channel: Option<Handle<Channel>>) -> i32 {
    call::errno("ibv_destroy_comp_channel", || {
        given(channel, "channel")?.destroy("a CQ", |_| Ok(()))
    })
}

pub fn create(
    context: Handle<Context>,
    size: i64,
    cq_context: usize,
    channel: Option<Handle<Channel>>,
    vector: i64,
) -> Result<Handle<Cq>> {
    if vector != 0 {
        return Err(Failure::invalid(format_args!(
            "comp_vector is {vector}, and the device has only 0"
        )));
    }
    let size = size.try_into().map_err(|_| Failure::invalid("cqe is negative"))?;
    let (file, router) = (context.file()?, &context.driver.router);
    let source = router.new_source();
    let queue = file.create_cq(context.handle(), size, None, source.context)?;
    let c = ibv_cq_ex {
        context: context.address(),
        channel: channel.map_or(0, Handle::address),
        cq_context: cq_context.into(),
        handle: router.new_handle(),
        cqe: queue.first_size.into(),
        ..completion::extended_table()
    };
    channel.inspect(|channel| _ = channel.c.refcnt.fetch_add(1, Relaxed));
    let element = Element::Cq(channel.map(|channel| channel.events.clone()));
    let (channel, (current, tags)) = (channel.map(Handle::share), Default::default());
    let cq = Handle::new(Cq { c, context: context.share(), queue, current, source, tags, channel });
    router.add(&cq.source, cq.address(), element, &context.events);
    Ok(cq)
}

pub extern "C" fn ibv_create_cq(
    context: Option<Handle<Context>>,
    size: i32,
    cq_context: usize,
    channel: Option<Handle<Channel>>,
    vector: i32,
) -> Option<Handle<Cq>> {
    call::or_null("ibv_create_cq", || {
        create(given(context, "context")?, size.into(), cq_context, channel, vector.into())
    })
}

pub extern "C" fn create_cq_ex(
    context: Handle<Context>,
    attr: Option<&ibv_cq_init_attr_ex>,
) -> Option<Handle<Cq>> {
    call::or_null("ibv_create_cq_ex", || {
        let attr = given(attr, "cq_attr")?;
        let flags = if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { attr.flags } else { 0 };
        if attr.wc_flags & !u64::from(IBV_WC_STANDARD_FLAGS) != 0 {
            return Err(Failure::not_offered(
                "timestamps, VLANs, flow tags or tag matching in completions",
            ));
        }
        if attr.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS != 0
            || flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0
        {
            return Err(Failure::not_offered("parent domains, or CQs that ignore an overrun"));
        }
        create(context, attr.cqe.into(), attr.cq_context, attr.channel, attr.comp_vector.into())
    })
}

pub extern "C" fn ibv_resize_cq(cq: Option<Handle<Cq>>, size: i32) -> i32 {
    call::errno("ibv_resize_cq", || {
        let (cq, size) =
            (given(cq, "cq")?, size.try_into().map_err(|_| Failure::invalid("cqe is negative"))?);
        // The driver says that the queue would overflow.
        let too_small = |failure: Failure| failure.replacing(libc::EIO, libc::EINVAL);
        cq.c.cqe.store(
            cq.context
                .file()?
                .resize_cq(&cq.queue, size)
                .map_err(|error| too_small(error.into()))?,
            Relaxed,
        );
        Ok(())
    })
}

pub extern "C" fn ibv_destroy_cq(cq: Option<Handle<Cq>>) -> i32 {
    const NAME: &str = "ibv_destroy_cq";
    call::errno(NAME, || {
        given(cq, "cq")?.destroy("a QP", |cq| {
            gone(cq.context.file()?.destroy::<DestroyCq>(cq.queue.handle))?;
            cq.context.driver.router.remove(NAME, &cq.source);
            cq.channel.as_ref().inspect(|channel| _ = channel.c.refcnt.fetch_sub(1, Relaxed));
            Ok(())
        })
    })
}

pub extern "C" fn req_notify_cq(cq: Handle<Cq>, solicited_only: i32) -> i32 {
    let notify = if solicited_only == 0 { Notify::Next } else { Notify::Solicited };
    call::errno("ibv_req_notify_cq", || Ok(cq.context.file()?.arm_cq(cq.queue.handle, notify)?))
}

pub extern "C-unwind" fn ibv_get_cq_event(
    channel: Option<Handle<Channel>>,
    cq: Out<usize>,
    cq_context: Out<usize>,
) -> i32 {
    const NAME: &str = "ibv_get_cq_event";
    let Ok(channel) = call::run(NAME, || given(channel, "channel")) else { return -1 };
    channel.events.get(NAME, |address| {
        cq.set(address)?;
        cq_context
            .set(given(Handle::<Cq>::from_address(address), "cq")?.c.cq_context.load(Relaxed))?;
        Ok(true)
    })
}

pub extern "C" fn ibv_ack_cq_events(cq: Option<Handle<Cq>>, count: u32) {
    // A destroy that waits for this may free the CQ at once.
    _ = call::run("ibv_ack_cq_events", || {
        given(cq, "cq").map(|cq| cq.source.acknowledgements.clone().acknowledge(count))
    });
}
