//! Datagrams for the port itself. The adapter's agents may block, so a thread runs these errands.

use complib_kmode::mem::{Arc, Fifo};
use complib_kmode::sync::SpinLock;
use complib_kmode::{Dpc, Passive};
use iba::mad::smp::PERMISSIVE_LID;
use iba::mad::{Class, Mad, Method};
use verbs::{CompletionStatus, DatagramSource, OrNoMemory, PortNumber, Result, Status};
use zerocopy::{transmute_mut, transmute_ref};

use super::channel::Channel;
use super::message::Message;
use super::queues::Queues;
use super::route::{self, Way};
use super::send::Request;
use super::{Address, Incoming, TAG};
use crate::Device;
use crate::object::Ref;
use crate::resource::Ca;

/// How many errands of each origin may wait. Further sends wait with their agents, and further arrivals are dropped.
const MAX_WAITING: usize = 256;

pub(super) struct Errands(SpinLock<Waiting>);

struct Waiting {
    errands: Fifo<Errand>,
    from_clients: usize,
}

struct Errand {
    incoming: Incoming,
    origin: Origin,
}

enum Origin {
    Link,
    Client(Option<Arc<Request>>),
}

impl Errands {
    pub(super) const fn new() -> Self {
        Self(SpinLock::new(Waiting { errands: Fifo::new(TAG), from_clients: 0 }))
    }

    pub(super) fn has_room_for_client(&self) -> bool {
        self.0.with(|waiting| waiting.from_clients < MAX_WAITING)
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.0.with(|waiting| !waiting.errands.is_empty())
    }

    fn push(&self, errand: Errand) -> Result<()> {
        self.0.with(|waiting| {
            let from_client = matches!(errand.origin, Origin::Client(_));
            if !from_client && waiting.errands.len() - waiting.from_clients >= MAX_WAITING {
                return Err(Status::InsufficientResources);
            }
            waiting.errands.try_push(errand).or_no_memory()?;
            waiting.from_clients += usize::from(from_client);
            Ok(())
        })
    }

    fn pop(&self) -> Option<Errand> {
        self.0.with(|waiting| {
            let errand = waiting.errands.pop()?;
            waiting.from_clients -= usize::from(matches!(errand.origin, Origin::Client(_)));
            Some(errand)
        })
    }
}

impl Channel {
    /// Queues a datagram from the link for the adapter's agents.
    pub(super) fn ask_adapter(this: &Arc<Self>, incoming: Incoming) {
        match this.errands.push(Errand { incoming, origin: Origin::Link }) {
            Ok(()) => this.thread.queue(this),
            Err(_) => this.discard("the adapter's agents are behind"),
        }
    }

    /// Queues a datagram that the port sends to itself.
    pub(super) fn loop_back(
        this: &Arc<Self>,
        mad: &Mad,
        to: &Address,
        request: Option<&Arc<Request>>,
    ) -> Result<()> {
        let incoming = this.as_received(mad, to)?;
        this.errands.push(Errand { incoming, origin: Origin::Client(request.cloned()) })?;
        this.thread.queue(this);
        Ok(())
    }

    /// The datagram as it would have come back from the link.
    fn as_received(&self, mad: &Mad, to: &Address) -> Result<Incoming> {
        let addresses = self.with_port(|port| Some((port.attr.lid, route::path_mask(&port.attr))));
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

    /// Runs the oldest errand, and says whether it did. It waits for a completion if an answer would not fit.
    pub(super) fn run_errand(this: &Arc<Self>, passive: Passive) -> bool {
        let fits = this.with_queues(|queues| queues.is_none_or(Queues::has_room));
        let Some(Errand { incoming, origin }) = fits.then(|| this.errands.pop()).flatten() else {
            return false;
        };
        let from_link = matches!(origin, Origin::Link);
        if incoming.source.forward {
            Self::forward_trap(this, incoming);
        } else if from_link || this.is_for_adapter(&incoming.mad().header) {
            Self::consult(this, passive, incoming, from_link);
        } else {
            this.deliver(incoming);
        }
        if let Origin::Client(request) = origin {
            request.inspect(|request| Request::left(request, CompletionStatus::Success));
            Dpc::schedule(this);
        }
        true
    }

    fn forward_trap(this: &Arc<Self>, mut trap: Incoming) {
        let posted =
            this.manager().and_then(|to| trap.message.edit(|mad| Self::emit(this, mad, to)));
        if posted != Some(true) {
            this.discard("the trap cannot reach a subnet manager");
        }
    }

    #[inline(never)]
    fn consult(this: &Arc<Self>, passive: Passive, request: Incoming, from_link: bool) {
        let mut answer = Mad::default();
        let source = from_link.then_some(&request.source);
        let answered = ask(passive, &this.device, this.port, source, request.mad(), &mut answer);
        let to = request.reply_address();
        let sent = match answered {
            Ok(true) if from_link => Self::emit(this, &mut answer, to),
            Ok(true) => this.answer_locally(&mut answer, &to).is_some(),
            // An SMP goes unanswered when its M_Key is wrong, and must then reach nobody else.
            _ if request.mad().header.class.is_subnet() => {
                request.mad().header.method == Method::TRAP_REPRESS
            }
            _ => return this.deliver(request),
        };
        if !sent {
            this.discard("the adapter's agents give no answer that can be sent");
        }
    }

    fn answer_locally(&self, answer: &mut Mad, to: &Address) -> Option<()> {
        // The request may have changed the port's LID, so only a directed route is followed.
        if answer.header.class == Class::SUBNET_DIRECTED && answer.header.class_specific[1] == 0 {
            self.way(answer, to).filter(|way| *way == Way::Local)?;
        }
        let mut incoming = self.as_received(answer, to).ok()?;
        if let Some(lid) = to.unicast_lid() {
            let mask = self.with_port(|port| Some(route::path_mask(&port.attr)))?;
            incoming.source.remote_lid = lid & !mask | u16::from(to.path_bits);
        }
        self.deliver(incoming);
        Some(())
    }

    fn emit(this: &Arc<Self>, mad: &mut Mad, to: Address) -> bool {
        // A sender with LID 0 cannot be answered, and must not pass for this port.
        !to.is_blank() && this.with_queues(|queues| Self::post(this, queues, mad, to, None)).is_ok()
    }
}

fn ask(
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
        ask(passive, &ca.device, port, None, request, response)?
            .then_some(())
            .ok_or(Status::Unsupported)
    }
}
