//! The driver's endpoints, and the thread that takes their messages to their IDs' channels.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use iba::verbs::Status;
use ibal_abi::HasStatus;
use ibal_abi::request::{
    BindCm, CepPoll, CepPollOut, CepWaitAny, Cid, CreateCep, DestroyCep, INVALID_CID,
};
use ibal_sys::{Error, File};
use parking_lot::Mutex;

use super::channel::Notice;
use super::id::{Id, Stage, State};
use super::{messages, patience};
use crate::call::{self, Result};
use crate::pointer::Handle;
use crate::shortage::spawn_reader;

static OWNERS: Mutex<BTreeMap<u32, Arc<Id>>> = Mutex::new(BTreeMap::new());
/// The IDs that will ask again, by the time and their endpoints. Only the thread fetches for an ID that connects.
static REFUSED: Mutex<BTreeMap<(Instant, u32), Refused>> = Mutex::new(BTreeMap::new());

type Refused = (Weak<Id>, Box<CepPollOut>);

/// The ID's endpoint, which is made if it has none.
pub fn open(id: Handle<Id>, state: &mut State) -> Result<u32> {
    static HAS_THREAD: Mutex<bool> = Mutex::new(false);
    let (file, mut has_thread) = (id.file()?, HAS_THREAD.lock());
    if !*has_thread {
        let waits = file.bind::<BindCm>()?;
        spawn_reader("rdma_cm", move || serve(&waits))?;
        *has_thread = true;
    }
    let cid = state.cid.map_or_else(|| file.verb::<CreateCep>(&()).map(|made| made.cid), Ok)?;
    adopt(id, state, cid);
    Ok(cid)
}

pub fn adopt(id: Handle<Id>, state: &mut State, cid: u32) {
    state.cid = Some(cid);
    OWNERS.lock().insert(cid, id.share());
}

/// The driver rejects or disconnects what it has.
pub fn close(file: &File, cid: u32) {
    if cid != INVALID_CID {
        OWNERS.lock().remove(&cid);
        // If this fails, the endpoint ends with the process.
        _ = file.request::<DestroyCep>(&Cid { cid });
    }
}

/// Moves the endpoint's messages to the channel, as far as a listen's backlog allows.
pub fn fetch(id: Handle<Id>, state: &mut State) -> Result<()> {
    while let Some(cid) =
        state.cid.filter(|_| state.stage != Stage::Listening || state.backlog != 0)
    {
        let message = id.file()?.request::<CepPoll>(&Cid { cid })?;
        match message.status() {
            Err(Status::NotDone) => break,
            status => status.map_err(Error::verb::<CepPoll>)?,
        }
        if messages::absorb(&id, state, &message) {
            continue;
        }
        if state.stage == Stage::Connecting
            && let Some(pause) = patience::pause_after(&message, state.refusals)
        {
            state.refusals += 1;
            let refused = (Arc::downgrade(&id.share()), Box::new(message));
            REFUSED.lock().insert((Instant::now() + pause, cid), refused);
            continue;
        }
        state.backlog = state.backlog.saturating_sub(1);
        Id::notify(id, state, Notice::Message(Box::new(message)));
    }
    Ok(())
}

/// Repeats the requests that are due, and gives the time until the next is.
fn ask_again() -> Duration {
    loop {
        let mut refused = REFUSED.lock();
        let Some(first) = refused.first_entry() else { return Duration::MAX };
        let left = first.key().0.saturating_duration_since(Instant::now());
        if !left.is_zero() {
            return left;
        }
        let (id, refusal) = first.remove();
        drop(refused);
        if let Some(id) = id.upgrade() {
            patience::ask_again(Handle::of(&id), refusal);
        }
    }
}

fn serve(waits: &File) -> ibal_sys::Result<()> {
    loop {
        let mut pending = waits.start::<CepWaitAny>(&())?;
        let cid = loop {
            if let Some(Cid { cid }) = pending.wait(ask_again())? {
                break cid;
            }
        };
        // One that has no ID yet is looked at when it gets that.
        let Some(id) = OWNERS.lock().get(&cid).cloned() else { continue };
        _ = call::run("rdma_get_cm_event", || fetch(Handle::of(&id), &mut id.state.lock()));
    }
}
