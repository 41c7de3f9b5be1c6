//! Datagrams for the port itself. The adapter's agents may block, so a thread processes them.

use complib_kmode::mem::{Arc, Fifo};
use complib_kmode::sync::SpinLock;
use complib_kmode::{Dpc, Passive};
use iba::mad::smp::PERMISSIVE_LID;
use iba::mad::{Class, Mad, Method};
use verbs::{CompletionStatus, DatagramSource, OrNoMemory, PortNumber, Result, Status};
use zerocopy::{transmute_mut, transmute_ref};

use super::message::Message;
use super::queues::Queues;
use super::route::{self, NextHop};
use super::send::SendWr;
use super::special_qp::SpecialQp;
use super::{Address, DropCause, Incoming, TAG};
use crate::Device;
use crate::object::Ref;
use crate::resource::Ca;

/// How many datagrams of each origin may wait. Further sends wait with their agents, and further arrivals are dropped.
const MAX_WAITING: usize = 256;

pub(super) struct LocalQueue(SpinLock<Waiting>);

struct Waiting {
    mads: Fifo<LocalMad>,
    from_clients: usize,
}

struct LocalMad {
    incoming: Incoming,
    origin: Origin,
}

enum Origin {
    Link,
    Client(Option<Arc<SendWr>>),
}

impl LocalQueue {
    pub(super) const fn new() -> Self {
        Self(SpinLock::new(Waiting { mads: Fifo::new(TAG), from_clients: 0 }))
    }

    pub(super) fn has_room_for_client(&self) -> bool {
        self.0.with(|waiting| waiting.from_clients < MAX_WAITING)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.with(|waiting| waiting.mads.is_empty())
    }

    fn push(&self, mad: LocalMad) -> Result<()> {
        self.0.with(|waiting| {
            let from_client = matches!(mad.origin, Origin::Client(_));
            if !from_client && waiting.mads.len() - waiting.from_clients >= MAX_WAITING {
                return Err(Status::InsufficientResources);
            }
            waiting.mads.try_push(mad).or_no_memory()?;
            waiting.from_clients += usize::from(from_client);
            Ok(())
        })
    }

    fn pop(&self) -> Option<LocalMad> {
        self.0.with(|waiting| {
            let mad = waiting.mads.pop()?;
            waiting.from_clients -= usize::from(matches!(mad.origin, Origin::Client(_)));
            Some(mad)
        })
    }
}

impl SpecialQp {
    /// Queues a datagram from the link for the adapter's agents.
    pub(super) fn queue_for_adapter(this: &Arc<Self>, incoming: Incoming) {
        match this.local.push(LocalMad { incoming, origin: Origin::Link }) {
            Ok(()) => _ = this.thread.queue(this),
            Err(_) => this.discard(DropCause::AgentsBehind),
        }
    }

    /// Queues a datagram that the port sends to itself.
    pub(super) fn loop_back(
        this: &Arc<Self>,
        mad: &Mad,
        to: &Address,
        wr: Option<&Arc<SendWr>>,
    ) -> Result<()> {
        let incoming = this.as_received(mad, to)?;
        this.local.push(LocalMad { incoming, origin: Origin::Client(wr.cloned()) })?;
        this.thread.queue(this);
        Ok(())
    }

    /// The datagram as it would have come back from the link.
    fn as_received(&self, mad: &Mad, to: &Address) -> Result<Incoming> {
        let addresses = self.with_port(|port| (port.attr.lid, route::path_mask(&port.attr)));
        let (lid, mask) = addresses.ok_or(Status::InvalidPort)?;
        let source = DatagramSource {
            remote_qp: self.interface.qp(),
            remote_lid: match mad.header.class {
                Class::SUBNET_DIRECTED => PERMISSIVE_LID,
                _ => lid | (u16::from(to.path_bits) & mask),
            },
            pkey_index: to.pkey_index,
            remote_sl: to.sl,
            path_bits: (to.lid & mask) as u8,
            ..DatagramSource::default()
        };
        Ok(Incoming { message: Message::copy_of(mad)?, source, grh: None, immediate: None })
    }

    /// Processes the oldest datagram, and says whether it did. While the send queue has no room for an answer, it
    /// leaves that to the next send completion.
    pub(super) fn process_local(this: &Arc<Self>, passive: Passive) -> bool {
        if !this.with_queues(|queues| queues.is_none_or(Queues::has_room)) {
            return false;
        }
        let Some(LocalMad { incoming, origin }) = this.local.pop() else { return false };
        let from_link = matches!(origin, Origin::Link);
        if incoming.source.forward {
            Self::forward_trap(this, incoming);
        } else if from_link || this.is_for_adapter(&incoming.mad().header) {
            Self::process_mad(this, passive, incoming, from_link);
        } else {
            this.deliver(incoming);
        }
        if let Origin::Client(wr) = origin {
            if let Some(wr) = &wr {
                SendWr::packet_done(wr, CompletionStatus::Success);
            }
            Dpc::schedule(this);
        }
        true
    }

    fn forward_trap(this: &Arc<Self>, mut trap: Incoming) {
        let posted = match (this.sm_address(), trap.message.mad_mut()) {
            (Some(to), Ok(mad)) => Self::post_own(this, mad, to),
            _ => false,
        };
        if !posted {
            this.discard(DropCause::NoManager);
        }
    }

    /// Gives a request to the adapter's agents and sends their answer. A service may get what they do not answer.
    #[inline(never)]
    fn process_mad(this: &Arc<Self>, passive: Passive, request: Incoming, from_link: bool) {
        let mut answer = Mad::default();
        let source = from_link.then_some(&request.source);
        let answered =
            local_mad(passive, &this.device, this.port, source, request.mad(), &mut answer);
        let to = request.reply_address();
        let sent = match answered {
            Ok(true) if from_link => Self::post_own(this, &mut answer, to),
            Ok(true) => this.answer_locally(&mut answer, &to).is_some(),
            // An SMP goes unanswered when its M_Key is wrong, and must then reach nobody else.
            _ if request.mad().header.class.is_subnet() => {
                request.mad().header.method == Method::TRAP_REPRESS
            }
            _ => return this.deliver(request),
        };
        if !sent {
            this.discard(DropCause::NoAnswer);
        }
    }

    fn answer_locally(&self, answer: &mut Mad, to: &Address) -> Option<()> {
        // The request may have changed the port's LID, so only a directed route is followed.
        if answer.header.class == Class::SUBNET_DIRECTED && answer.header.class_specific[1] == 0 {
            let NextHop::Local = self.next_hop(answer, to)? else { return None };
        }
        let mut incoming = self.as_received(answer, to).ok()?;
        if let Some(lid) = to.unicast_lid() {
            let mask = self.with_port(|port| route::path_mask(&port.attr))?;
            incoming.source.remote_lid = lid & !mask | u16::from(to.path_bits);
        }
        self.deliver(incoming);
        Some(())
    }

    /// Posts a datagram of the adapter's own agents, and says whether it could.
    fn post_own(this: &Arc<Self>, mad: &mut Mad, to: Address) -> bool {
        // A sender with LID 0 cannot be answered, and must not pass for this port.
        !to.is_blank() && this.with_queues(|queues| Self::post(this, queues, mad, to, None)).is_ok()
    }
}

fn local_mad(
    passive: Passive,
    device: &Device,
    port: PortNumber,
    source: Option<&DatagramSource>,
    request: &Mad,
    response: &mut Mad,
) -> Result<bool> {
    let (input, output) = (transmute_ref!(request), transmute_mut!(response));
    let answered = device.adapter()?.local_mad(passive, port, source, input, output);
    if request.header.class.is_subnet() && request.header.method == Method::SET {
        device.poll();
    }
    answered
}

impl Ref<Ca> {
    /// Puts a request to one of a port's own agents. If none answers, this gives `Unsupported`.
    pub fn local_mad(
        &self,
        passive: Passive,
        port: PortNumber,
        request: &Mad,
        response: &mut Mad,
    ) -> Result<()> {
        let ca = self.hold()?;
        ca.device.check_port(port)?;
        let answered = local_mad(passive, &ca.device, port, None, request, response)?;
        if answered { Ok(()) } else { Err(Status::Unsupported) }
    }
}
