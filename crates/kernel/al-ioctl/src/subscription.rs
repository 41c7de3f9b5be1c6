//! A process's PnP registration. Events wait here for the process, so that the PnP thread never does.

use access_layer::object::{Body, Charge, Held, Kind, ObjectType, Ref, Resource};
use access_layer::pnp::{Contexts, Listener, Notice, Registration, Subject};
use complib_kmode::mem::{Box, Fifo};
use complib_kmode::sync::Mutex;
use complib_kmode::trace::AL_DBG_ERROR;
use complib_kmode::{Passive, trace_error};
use ibal_abi::attr_block::port_offset;
use ibal_abi::request::PnpEventOut;
use ibal_abi::{ntstatus, raw};
use verbs::{OrNoMemory, Result, Status};
use zerocopy::IntoBytes;

use super::call::attribute_block;
use super::{NtStatus, PendedRequest, TAG, UserEvent};

/// So many waiting events cost no quota, and so reach even a process that has used it up.
const FREE_BACKLOG: usize = 64;

/// Where the pointers in a record claim that its attribute block lies. The library rebases them.
const BLOCK_BASE: u64 = 0x1_0000;

pub(super) struct Subscription(Mutex<State>);

struct State {
    backlog: Fifo<(Entry, Charge)>,
    /// An event is missing after the backlog, so the contexts are no longer true. `DATA_OVERRUN` follows it.
    overrun: bool,
    contexts: Contexts,
    /// The oldest event that the process has not answered.
    current: Option<(Ref<CurrentEvent>, PnpEventOut)>,
    waiter: Option<Box<dyn PendedRequest>>,
    sync_event: Option<Box<dyn UserEvent>>,
}

enum Entry {
    Notice(Notice),
    EndOfReplay,
}

impl Entry {
    /// About what the kernel keeps for it. It may be the last to refer to its adapter's attributes, or its unit, of the time.
    fn footprint(&self) -> u64 {
        let attributes = match self {
            Self::Notice(Notice { subject: Some(subject), .. }) => {
                let unit = subject.io.as_ref().map_or(0, |io| io.unit.footprint());
                attribute_block(&subject.attributes).size() + unit
            }
            _ => 0,
        };
        (size_of::<(Self, Charge)>() + attributes) as u64
    }
}

/// The process's answer to an event.
pub(super) struct Answer {
    pub(super) event: u64,
    /// The new context, or `None` if its callback failed.
    pub(super) context: Option<u64>,
}

impl Subscription {
    /// `sync_event` is set once the process has answered the replay, or no longer can.
    pub(super) fn new(sync_event: Option<Box<dyn UserEvent>>) -> Self {
        Self(Mutex::new(State {
            backlog: Fifo::new(TAG),
            overrun: false,
            contexts: Contexts::default(),
            current: None,
            waiter: None,
            sync_event,
        }))
    }

    /// Takes the answer to the last event, and lets `request` wait for the next in place of any earlier request.
    ///
    /// An event that has not been answered is delivered again.
    pub(super) fn rearm(
        &self,
        passive: Passive,
        registration: &Held<'_, Registration>,
        answer: Option<Answer>,
        request: Box<dyn PendedRequest>,
    ) {
        let replaced = self.update(passive, registration, |state| {
            if let Some(answer) = answer
                && let Some((event, _)) =
                    state.current.take_if(|(_, header)| header.evt_hdl == answer.event)
            {
                if let Ok(current) = event.hold() {
                    state.contexts.finish(&current.notice, answer.context);
                }
                event.discard(passive);
            }
            state.waiter.replace(request)
        });
        drop(replaced);
    }

    /// Changes the state, and then serves the waiting request if that has become possible.
    fn update<T>(
        &self,
        passive: Passive,
        registration: &Held<'_, Registration>,
        change: impl FnOnce(&mut State) -> T,
    ) -> T {
        let mut state = self.0.lock(passive);
        let result = change(&mut state);
        let delivery = state.next(registration).and_then(|next| Some((state.waiter.take()?, next)));
        drop(state);
        match delivery {
            Some((mut request, Ok(header))) => {
                request.complete(ntstatus::SUCCESS, header.as_bytes())
            }
            Some((mut request, Err(status))) => request.complete(status, &[]),
            None => {}
        }
        result
    }
}

impl State {
    fn queue(&mut self, registration: &Held<'_, Registration>, entry: Entry) {
        if !self.overrun && self.push(registration, entry).is_err() {
            trace_error!(
                AL_DBG_ERROR,
                "a PnP registration is {} events behind, and loses the rest",
                self.backlog.len()
            );
            self.overrun = true;
        }
    }

    fn push(&mut self, registration: &Held<'_, Registration>, entry: Entry) -> Result<()> {
        let bytes = match self.backlog.len() {
            0..FREE_BACKLOG => 0,
            length if length < registration.max_backlog() => entry.footprint(),
            _ => return Err(Status::InsufficientResources),
        };
        let charge = Charge::new(registration.object().quotas(), Resource::QueueBytes, bytes)?;
        self.backlog.try_push((entry, charge)).or_no_memory()
    }

    /// What the next request is to be told, if there is anything.
    fn next(
        &mut self,
        registration: &Held<'_, Registration>,
    ) -> Option<Result<PnpEventOut, NtStatus>> {
        while self.current.is_none() {
            match self.backlog.front().map(|(entry, _)| entry) {
                Some(Entry::Notice(notice)) => {
                    match make_current(registration, &mut self.contexts, notice) {
                        Ok(current) => self.current = current,
                        // The event stays queued for the next request.
                        Err(_) => return Some(Err(ntstatus::INSUFFICIENT_RESOURCES)),
                    }
                }
                Some(Entry::EndOfReplay) => self.end_sync(),
                None if self.overrun => {
                    self.end_sync();
                    return Some(Err(ntstatus::DATA_OVERRUN));
                }
                None => return None,
            }
            self.backlog.pop();
        }
        self.current.as_ref().map(|(_, header)| Ok(*header))
    }

    fn end_sync(&mut self) {
        if let Some(event) = self.sync_event.take() {
            event.set();
        }
    }
}

fn make_current(
    registration: &Held<'_, Registration>,
    contexts: &mut Contexts,
    notice: &Notice,
) -> Result<Option<(Ref<CurrentEvent>, PnpEventOut)>> {
    let Some(context) = contexts.begin(notice)? else { return Ok(None) };
    let current = CurrentEvent {
        notice: notice.clone(),
        context,
        registration: registration.object().handle().to_raw(),
    };
    let evt_size = u32::try_from(current.size()).map_err(|_| Status::Overflow)?;
    let event = registration.create(|_| Ok(current))?;
    let header = PnpEventOut { evt_hdl: event.handle().to_raw(), evt_size, ..Default::default() };
    Ok(Some((event, header)))
}

impl Listener for Subscription {
    fn notify(&self, passive: Passive, registration: &Held<'_, Registration>, notice: &Notice) {
        self.update(passive, registration, |state| {
            state.queue(registration, Entry::Notice(notice.clone()))
        });
    }

    fn replayed(&self, passive: Passive, registration: &Held<'_, Registration>) {
        self.update(passive, registration, |state| state.queue(registration, Entry::EndOfReplay));
    }

    fn closed(&self, passive: Passive) {
        self.0.lock(passive).end_sync();
    }
}

/// The event that a process is to fetch and answer next.
pub(super) struct CurrentEvent {
    notice: Notice,
    context: u64,
    registration: u64,
}

impl Body for CurrentEvent {
    fn release(&self, _: Passive) {}
}

impl Kind for CurrentEvent {
    const TYPE: ObjectType = ObjectType::PnpEvent;
    const INVALID: Status = Status::InvalidHandle;
    const QUOTA: u32 = Registration::QUOTA;
}

impl CurrentEvent {
    /// The size of the record. An adapter's or a port's ends with the attribute block, unless it is of a removal.
    pub(super) fn size(&self) -> usize {
        if let Some(record) = self.io_record() {
            return record.size();
        }
        self.head_size()
            + self.described().map_or(0, |subject| attribute_block(&subject.attributes).size())
    }

    fn io_record(&self) -> Option<raw::IoRecord<'_>> {
        Some(raw::IoRecord(self.notice.subject.as_ref()?.io.as_ref()?.finding()))
    }

    fn head_size(&self) -> usize {
        match self.notice.subject.as_ref().map(|subject| subject.number) {
            None => size_of::<raw::PnpRec>(),
            Some(None) => size_of::<raw::PnpCaRec>(),
            Some(Some(_)) => size_of::<raw::PnpPortRec>(),
        }
    }

    fn described(&self) -> Option<&Subject> {
        self.notice.subject.as_ref().filter(|_| !self.notice.event.is_removal())
    }

    /// Writes the record to the first [`size`](Self::size) bytes of `out`.
    pub(super) fn write(&self, out: &mut [u8]) -> Result<()> {
        let subject = self.notice.subject.as_ref();
        let described = self.described();
        // The shorter heads are prefixes of this one.
        let longest = raw::PnpPortRec {
            pnp_rec: raw::PnpRec {
                pnp_event: self.notice.event.to_raw(),
                h_pnp: self.registration,
                context: self.context,
                guid: subject.map_or(0, |subject| subject.guid().get()).into(),
                ca_guid: subject.map_or(0, |subject| subject.attributes.ca.guid.get()).into(),
                ..Default::default()
            },
            p_ca_attr: described.map_or(0, |_| BLOCK_BASE),
            p_port_attr: described
                .and_then(|subject| subject.number)
                .map_or(0, |port| BLOCK_BASE + port_offset(port.index()) as u64),
        };
        if let Some(record) = self.io_record() {
            return record.write(longest.pnp_rec, out);
        }
        let (head, block) =
            out.split_at_mut_checked(self.head_size()).ok_or(Status::InsufficientMemory)?;
        for (to, from) in head.iter_mut().zip(longest.as_bytes()) {
            *to = *from;
        }
        described
            .map_or(Ok(()), |subject| attribute_block(&subject.attributes).write(BLOCK_BASE, block))
    }
}
