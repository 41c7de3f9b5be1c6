//! The filter's callbacks, which check what the interfaces promise about them.
//!
//! A panic cannot leave a C function, so the first fault is kept until the end.

use std::collections::BTreeMap;
use std::ptr::null;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, ThreadId};

use al_abi::{CmEventType, EventRec, IbaCmApr, IbaCmEvent, IbaCmRejEvent};
use al_interface::Routine;
use complib_kmode::thread::is_passive;
use ibal_abi::ntstatus;
use zerocopy::{FromBytes, IntoBytes};

use super::address;
use super::tables::cm;
use crate::Reached;

/// The room for additional information in a REJ or an APR.
const MAX_INFO: u8 = 72;

/// What the callback of an ID does.
#[derive(Clone, Copy, PartialEq)]
pub enum Reaction {
    Nothing,
    /// Sends the message that comes next.
    Answer,
    /// Which destroys the ID, unless that is a listen.
    Fail,
    Destroy,
}

struct State {
    /// The contexts that may be called back.
    expected: BTreeMap<u64, Reaction>,
    last_context: u64,
    filter: Option<ThreadId>,
    is_in_id_callback: bool,
    fault: Option<&'static str>,
    heard: Reached,
}

static STATE: Mutex<State> = Mutex::new(State::new());

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap()
}

impl State {
    const fn new() -> Self {
        Self {
            expected: BTreeMap::new(),
            last_context: 0,
            filter: None,
            is_in_id_callback: false,
            fault: None,
            heard: Reached::new(),
        }
    }

    fn check(&mut self, holds: bool, fault: &'static str) {
        self.fault = self.fault.or((!holds).then_some(fault));
    }

    fn hear(&mut self, context: u64, kind: &'static str) -> Reaction {
        let reaction = self.expected.get(&context).copied();
        self.check(reaction.is_some(), "a callback comes after its object's destroy");
        self.check(!is_passive(), "a callback comes at passive level");
        self.heard.insert(kind);
        reaction.unwrap_or(Reaction::Nothing)
    }
}

pub fn start() {
    *state() = State { filter: Some(thread::current().id()), ..State::new() };
}

/// Returns when no callback makes a call any more. A destroy at dispatch level has not waited for that.
pub fn end_reactions() {
    state().expected.values_mut().for_each(|reaction| *reaction = Reaction::Nothing);
    host_rig::eventually("the last callback has returned", || !state().is_in_id_callback);
}

/// Gives the kinds of callback that have come.
pub fn finish() -> Reached {
    let State { fault, heard, .. } = std::mem::replace(&mut *state(), State::new());
    fault.map_or(heard, |fault| panic!("{fault}"))
}

#[cfg(test)]
pub fn has_heard(kind: &str) -> bool {
    state().heard.contains(kind)
}

/// A context that may be called back from now on.
pub fn new_context(reaction: Reaction) -> u64 {
    let mut state = state();
    state.last_context += 1;
    let context = state.last_context;
    state.expected.insert(context, reaction);
    context
}

/// For an event handler, whose context is its address.
pub fn expect(context: u64) {
    state().expected.insert(context, Reaction::Nothing);
}

/// From now on, a callback with this context is a fault.
pub fn forbid(context: u64) {
    state().expected.remove(&context);
}

pub fn on_completion() -> Routine {
    extern "system" fn callback(context: u64) {
        state().hear(context, "a completion");
    }
    Routine(address(callback as *const ()))
}

pub fn on_event() -> Routine {
    extern "system" fn callback(event: &EventRec) {
        state().hear(event.context, "an event");
    }
    Routine(address(callback as *const ()))
}

pub fn on_message() -> Routine {
    Routine(address(id_callback as *const ()))
}

/// An ID begins with its context.
extern "system" fn id_callback(id: &AtomicU64, event: &IbaCmEvent) -> i32 {
    let (context, is) = (id.load(Acquire), |it: CmEventType| event.event_type == it as u32);
    let is_listen = is(CmEventType::ReqReceived);
    let kind = if is_listen { "a request" } else { "a message" };
    let reaction = {
        let mut state = state();
        let is_alone = !state.is_in_id_callback && state.filter != Some(thread::current().id());
        state.check(is_alone, "an ID's callback comes within a call, or beside another");
        state.check(info_length(event) <= MAX_INFO, "an event is longer than its message");
        state.is_in_id_callback = true;
        state.hear(context, kind)
    };
    react(address(id), reaction, event);
    let mut state = state();
    state.is_in_id_callback = false;
    if reaction != Reaction::Destroy {
        // The filter's own destroy must have waited for this.
        state.hear(context, kind);
    }
    if reaction == Reaction::Destroy || (reaction == Reaction::Fail && !is_listen) {
        state.expected.remove(&context);
    }
    if reaction == Reaction::Fail { ntstatus::NO_MEMORY } else { ntstatus::SUCCESS }
}

fn info_length(event: &IbaCmEvent) -> u8 {
    let data = event.data.as_bytes();
    if event.event_type == CmEventType::RejReceived as u32 {
        IbaCmRejEvent::read_from_prefix(data).unwrap().0.ari_length
    } else if event.event_type == CmEventType::AprReceived as u32 {
        IbaCmApr::read_from_prefix(data).unwrap().0.info_length
    } else {
        0
    }
}

fn react(id: u64, reaction: Reaction, event: &IbaCmEvent) {
    let (cm, is) = (cm(), |it: CmEventType| event.event_type == it as u32);
    // SAFETY: the interfaces are calling back, and each pointer is null.
    unsafe {
        match reaction {
            Reaction::Nothing | Reaction::Fail => {}
            Reaction::Destroy => (cm.destroy_id)(id),
            _ if is(CmEventType::RepReceived) => _ = (cm.send_rtu)(id, null(), 0),
            _ if is(CmEventType::DreqReceived) => _ = (cm.send_drep)(id, null(), 0),
            _ if is(CmEventType::LapReceived) => _ = (cm.send_apr)(id, &IbaCmApr::default()),
            _ => _ = (cm.send_dreq)(id, null(), 0),
        }
    }
}
