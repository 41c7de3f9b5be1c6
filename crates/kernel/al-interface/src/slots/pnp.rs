//! PnP registration. The access layer's thread only queues; the client's own makes the calls.

use access_layer::object::{Held, Instance, Ref};
use access_layer::pnp::{
    Contexts, Interest, Listener, Notice, Registration, RemovalGuard, Subject,
};
use al_abi::{PNP_FLAG_REG_COMPLETE, PNP_FLAG_REG_SYNC, PnpReq};
use complib_kmode::mem::{Arc, Box, Fifo, Vec, unsize};
use complib_kmode::sync::{Event, SpinLock};
use complib_kmode::trace::AL_DBG_ERROR;
use complib_kmode::{Passive, Work, WorkItem, trace_error};
use ibal_abi::attr_block::port_offset;
use ibal_abi::raw::{IoRecord, PnpPortRec, PnpRec};
use ibal_abi::request::PNP_CLASS_MASK;
use verbs::{OrNoMemory, PnpClass, Result, Status};
use zerocopy::{FromBytes, IntoBytes};

use super::ca::block;
use super::instance::close_if_abandoned;
use crate::TAG;
use crate::client::CallbackThread;
use crate::edge::Edge;
use crate::foreign::{Callback, DestroyMode, In, Out, passive};
use crate::node::{Node, destroy};

struct Mailbox {
    node: Arc<Node>,
    callback: Callback<PnpPortRec>,
    state: SpinLock<State>,
    /// Set once what existed at the registration has been reported, or never will be.
    caught_up: Event,
    item: WorkItem,
}

struct State {
    notices: Fifo<(Notice, Option<RemovalGuard>)>,
    /// Taken by the thread while it delivers, and not there until the client has its handle.
    contexts: Option<Contexts>,
    /// Once the events for what existed at the registration are queued, how many of them are left.
    replay: Option<usize>,
}

struct Relay(Arc<Mailbox>);

impl Relay {
    fn wake(&self) {
        self.0.node.client.queue(CallbackThread::Pnp, &self.0);
    }
}

impl Listener for Relay {
    fn notify(&self, _: Passive, registration: &Held<'_, Registration>, notice: &Notice) {
        let guard = notice.event.is_removal().then(|| registration.removal_guard());
        // Removals have as much room again.
        let limit = registration.max_backlog() * if guard.is_some() { 2 } else { 1 };
        let entry = (notice.clone(), guard);
        let queued = (self.0.state)
            .with(|state| state.notices.len() < limit && state.notices.try_push(entry).is_ok());
        if !queued {
            self.0.trace_loss(notice);
        }
        self.wake();
    }

    fn replayed(&self, _: Passive, _: &Held<'_, Registration>) {
        self.0.state.with(|state| state.replay = Some(state.notices.len()));
        self.wake();
    }

    fn closed(&self, _: Passive) {
        drop(self.0.state.with(|state| state.notices.take()));
        self.0.caught_up.set();
    }
}

impl Mailbox {
    fn trace_loss(&self, notice: &Notice) {
        trace_error!(
            AL_DBG_ERROR,
            "{} for {:#x} is lost: its client is too slow, or memory is short",
            notice.event.name(),
            self.node.handle()
        );
    }

    fn next(&self) -> Option<(Notice, Option<RemovalGuard>)> {
        self.state.with(|state| {
            if state.replay == Some(0) {
                self.caught_up.set();
            }
            state.replay = state.replay.map(|left| left.saturating_sub(1));
            state.notices.pop()
        })
    }

    fn deliver(&self, passive: Passive, contexts: &mut Contexts, notice: &Notice) -> Result<()> {
        // A port's record begins as an adapter's does.
        let mut record = PnpPortRec::default();
        let described =
            notice.subject.as_ref().filter(|it| it.io.is_none() && !notice.event.is_removal());
        let _attributes = described.map(|subject| describe(subject, &mut record)).transpose()?;
        let io = notice.subject.as_ref().and_then(|it| Some(IoRecord(it.io.as_ref()?.finding())));
        let words = io.map_or(0, |io| io.size().div_ceil(8));
        let mut longer = Vec::try_filled(TAG, words, 0_u64).or_no_memory()?;
        let Some(context) = contexts.begin(notice)? else { return Ok(()) };
        let subject = notice.subject.as_ref();
        record.pnp_rec = PnpRec {
            pnp_event: notice.event.to_raw(),
            h_pnp: self.node.handle(),
            pnp_context: self.node.context,
            context,
            guid: subject.map_or(0, |subject| subject.guid().get()).into(),
            ca_guid: subject.map_or(0, |subject| subject.attributes.ca.guid.get()).into(),
            ..PnpRec::default()
        };
        let (status, head) = match io {
            Some(io) => {
                io.write(record.pnp_rec, longer.as_mut_bytes())?;
                let status = self.callback.report_variant(passive, &mut longer);
                (status, PnpRec::read_from_prefix(longer.as_bytes()).or(Err(Status::Error))?.0)
            }
            None => (self.callback.report(passive, &mut record), record.pnp_rec),
        };
        contexts.finish(notice, (status == 0).then_some(head.context));
        Ok(())
    }
}

/// Points `record` at a copy of the attributes, which it gives.
fn describe(subject: &Subject, record: &mut PnpPortRec) -> Result<Vec<u64>> {
    let block = block(&subject.attributes);
    let mut copy = Vec::try_filled(TAG, block.size().div_ceil(8), 0_u64).or_no_memory()?;
    let base = copy.as_mut_ptr().expose_provenance() as u64;
    block.write(base, copy.as_mut_bytes())?;
    record.p_ca_attr = base;
    record.p_port_attr = subject.number.map_or(0, |port| base + port_offset(port.index()) as u64);
    Ok(copy)
}

impl Work for Mailbox {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        let Some(mut contexts) = this.state.with(|state| state.contexts.take()) else { return };
        while let Some((notice, _guard)) = this.next() {
            if let Some(_pending) = Node::begin_callback(&this.node, CallbackThread::Pnp)
                && this.deliver(passive, &mut contexts, &notice).is_err()
            {
                this.trace_loss(&notice);
            }
        }
        this.state.with(|state| state.contexts = Some(contexts));
    }
}

pub(crate) fn register(edge: &Edge, h_al: u64, request: In<PnpReq>, h_pnp: Out<u64>) -> Result<()> {
    let (instance, parent) = edge.find::<Instance>(h_al)?;
    subscribe(&instance, &parent, request, h_pnp)
        .inspect_err(|_| close_if_abandoned(edge, &parent.client))
}

pub(crate) fn deregister(edge: &Edge, h_pnp: u64, mode: DestroyMode) -> Result<()> {
    let (_, node) = edge.find::<Registration>(h_pnp)?;
    destroy::<Registration>(edge, h_pnp, mode).map(|()| close_if_abandoned(edge, &node.client))
}

fn subscribe(
    instance: &Ref<Instance>,
    parent: &Arc<Node>,
    request: In<PnpReq>,
    h_pnp: Out<u64>,
) -> Result<()> {
    let (passive, request) = (passive()?, request.snapshot()?);
    h_pnp.required()?;
    let class = PnpClass::from_raw(request.pnp_class & PNP_CLASS_MASK);
    let class = class.ok_or(Status::InvalidSetting)?;
    let waits = request.pnp_class & PNP_FLAG_REG_SYNC != 0;
    if waits && parent.client.is_on(CallbackThread::Pnp) {
        return Err(Status::InvalidState);
    }
    let mailbox = Mailbox {
        node: Node::under(parent, request.pnp_context)?,
        callback: request.pfn_pnp_cb().ok_or(Status::InvalidSetting)?,
        state: SpinLock::new(State { notices: Fifo::new(TAG), contexts: None, replay: None }),
        caught_up: Event::new(),
        item: WorkItem::new(),
    };
    let mailbox = Arc::try_new(TAG, mailbox).or_no_memory()?;
    let relay = Box::try_new(TAG, Relay(mailbox.clone())).or_no_memory()?;
    let interest = Interest { class, complete: request.pnp_class & PNP_FLAG_REG_COMPLETE != 0 };
    let registration = instance.register_pnp(passive, interest, unsize!(relay => dyn Listener))?;
    h_pnp.write(Node::bind(&mailbox.node, &registration));
    mailbox.state.with(|state| state.contexts = Some(Contexts::default()));
    parent.client.queue(CallbackThread::Pnp, &mailbox);
    if waits {
        mailbox.caught_up.wait(passive);
    }
    Ok(())
}
