//! One service's share of a special QP.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use complib_kmode::list::{ListArc, ListItem, QList};
use complib_kmode::map::{MapItem, QMap};
use complib_kmode::mem::{Arc, Box, Fifo};
use complib_kmode::sync::{Mutex, Rundown, SpinLock};
use complib_kmode::trace::AL_DBG_MAD_SVC;
use complib_kmode::{
    Deferred, Dpc, Passive, Progress, list_adapter, map_adapter, trace_info, unsize,
};
use iba::mad::rmpp::{RmppHeader, RmppMad};
use iba::mad::{Header, Mad};
use verbs::{CompletionStatus, OrNoMemory, Result, Status};

use super::channel::Channel;
use super::reassembly::Reassembly;
use super::send::{ByKey, Queued, Request};
use super::{Address, Claim, Incoming, Interface, Mode, TAG};

/// RMPP acknowledgements and aborts that may wait to be sent. The peer's retry makes up for one beyond that.
const MAX_SIGNALS: usize = 4096;
/// How many of those go before one of the agent's own packets. A peer decides how many there are, and a send that
/// has not had its turn cannot time out.
const SIGNALS_IN_A_ROW: u8 = 16;

pub(super) type Receiver = dyn Fn(&Arc<Agent>, Incoming) + Send + Sync;

/// Sends and receives management datagrams on one port.
///
/// All but [`close`](Self::close) works at dispatch level, also under a spin lock, and runs no callback itself.
pub struct Agent {
    by_id: MapItem,
    turn: ListItem,
    /// The high half of the transaction ID of its requests.
    pub(super) id: u32,
    pub(super) mode: Mode,
    pub(super) channel: Arc<Channel>,
    /// Held by every callback, so that closing waits for them.
    pub(super) receiver: Rundown<Box<Receiver>>,
    pub(super) state: SpinLock<State>,
    pub(super) reassembly: Reassembly,
    closing: Mutex<()>,
    reporter: Dpc,
}

map_adapter!(pub(super) ById = Agent { by_id });
list_adapter!(pub(super) Turn = Agent { turn });

pub(super) struct State {
    /// The sends that have not ended.
    pub(super) sends: QMap<ByKey>,
    /// Those of them that have a packet to send.
    pub(super) ready: QList<Queued>,
    /// The sends that have ended and are still to be reported.
    pub(super) finished: QList<Queued>,
    pub(super) signals: Fifo<Signal>,
    /// The signals that have gone before the first send in `ready`.
    in_a_row: u8,
    pub(super) serial: u32,
    pub(super) closed: bool,
}

/// An RMPP packet without data.
pub(super) struct Signal {
    pub(super) header: Header,
    pub(super) rmpp: RmppHeader,
    pub(super) to: Address,
}

impl State {
    pub(super) fn signal(&mut self, agent: &Arc<Agent>, signal: Signal) {
        if !self.closed && self.signals.len() < MAX_SIGNALS && self.signals.try_push(signal).is_ok()
        {
            Channel::ask_turn(agent);
        }
    }
}

impl Agent {
    pub(super) fn open(
        channel: &Arc<Channel>,
        mode: Mode,
        claim: Option<Claim>,
        receive: impl Fn(&Arc<Self>, Incoming) + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        /// IDs are not reused soon, so that a late response finds no new owner.
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        if claim.is_some_and(|claim| Interface::of(claim.class) != channel.interface) {
            return Err(Status::InvalidSetting);
        }
        let receive = Box::try_new(TAG, receive).or_no_memory()?;
        let state = State {
            sends: QMap::try_new(TAG).or_no_memory()?,
            ready: QList::try_new(TAG).or_no_memory()?,
            finished: QList::try_new(TAG).or_no_memory()?,
            signals: Fifo::new(TAG),
            in_a_row: 0,
            serial: 0,
            closed: false,
        };
        let agent = Self {
            by_id: MapItem::new(),
            turn: ListItem::new(),
            id: NEXT_ID.fetch_add(1, Relaxed),
            mode,
            channel: channel.clone(),
            receiver: Rundown::new(unsize!(receive => Receiver)),
            state: SpinLock::new(state),
            reassembly: Reassembly::new(),
            closing: Mutex::new(()),
            reporter: Dpc::new(),
        };
        let agent = Arc::try_new(TAG, agent).or_no_memory()?;
        channel.add(&agent, claim)?;
        trace_info!(AL_DBG_MAD_SVC, "agent {} is open on QP{}", agent.id, channel.interface.qp());
        Ok(agent)
    }

    /// Reports each send that is left as `Canceled`, on this thread. No callback runs after it has returned.
    ///
    /// The removal of the adapter does this too.
    pub fn close(&self, passive: Passive) {
        let _one_at_a_time = self.closing.lock(passive);
        self.state.with(|state| state.closed = true);
        drop(self.receiver.take(passive));
        let cancel_one = |state: &mut State| {
            let request = state.sends.head()?.to_arc();
            Request::retire(&request, state, CompletionStatus::Canceled, None);
            Some(())
        };
        while self.report_one() || self.state.with(cancel_one).is_some() || self.report_one() {}
        drop(self.state.with(|state| state.signals.take()));
        self.reassembly.close(passive);
        // Last, so that a removal that still finds the agent waits for all this.
        self.channel.remove(self);
    }

    /// Writes a packet over zeros, and gives its address, if it has one just now, and its send.
    pub(super) fn next_packet(
        this: &Arc<Self>,
        mad: &mut Mad,
    ) -> Option<(Option<Address>, Option<Arc<Request>>)> {
        this.state.with(|state| {
            if state.ready.is_empty() {
                state.in_a_row = 0;
            }
            let signal = (state.in_a_row < SIGNALS_IN_A_ROW).then(|| state.signals.pop()).flatten();
            let packet = if let Some(Signal { header, rmpp, to }) = signal {
                state.in_a_row += 1;
                let packet = mad.view_mut::<RmppMad>();
                (packet.header, packet.rmpp) = (header, rmpp);
                (Some(to), None)
            } else {
                let request = state.ready.remove_head().map(ListArc::into_arc)?;
                state.in_a_row = 0;
                (Request::write_packet(&request, state, mad), Some(request))
            };
            if !state.signals.is_empty() || !state.ready.is_empty() {
                Channel::ask_turn(this);
            }
            Some(packet)
        })
    }

    fn report_one(&self) -> bool {
        let request = self.state.with(|state| state.finished.remove_head());
        request.map(|request| request.report()).is_some()
    }
}

impl Deferred for Agent {
    const NAME: &'static str = "MAD send reports";

    fn dpc(&self) -> &Dpc {
        &self.reporter
    }

    fn step(this: &Arc<Self>) -> Progress {
        match this.receiver.acquire() {
            Some(_open) if this.report_one() => Progress::More,
            _ => Progress::Done,
        }
    }
}
