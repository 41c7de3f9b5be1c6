//! An endpoint in the driver, and waiting for what happens to it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use iba::verbs::Status;
use ibal_abi::HasStatus;
use ibal_abi::request::{CepPoll, CepPollOut, Cid, CreateCep, DestroyCep};
use ibal_sys::SelfContained;

use crate::callbacks::Subscription;
use crate::error::failed;
use crate::session::Session;
use crate::{Error, Result, lock};

/// The calls on one endpoint.
#[derive(Clone)]
pub struct Cep {
    pub session: Arc<Session>,
    pub cid: u32,
}

impl Cep {
    pub fn create(session: &Arc<Session>) -> Result<Self> {
        Ok(Self { session: session.clone(), cid: session.main.verb::<CreateCep>(&())?.cid })
    }

    pub fn verb<R: SelfContained<Output: HasStatus>>(&self, input: &R::Input) -> Result<R::Output> {
        Ok(self.session.main.verb::<R>(input)?)
    }

    /// Sends a request whose input is the endpoint's number.
    pub fn call<R: SelfContained<Input = Cid, Output: HasStatus>>(&self) -> Result<R::Output> {
        self.verb::<R>(&Cid { cid: self.cid })
    }

    /// The oldest event.
    pub fn poll(&self) -> Result<Option<CepPollOut>> {
        let output = self.session.main.request::<CepPoll>(&Cid { cid: self.cid })?;
        match output.status() {
            Err(Status::NotDone) => Ok(None),
            status => status.map(|()| Some(output)).map_err(failed::<CepPoll>),
        }
    }

    pub fn destroy(&self) {
        // If this fails, the endpoint ends with the instance.
        let _ = self.session.main.request::<DestroyCep>(&Cid { cid: self.cid });
    }
}

/// An endpoint with the library's state of it. Dropping it destroys the endpoint.
pub struct Endpoint<T> {
    pub cep: Cep,
    shared: Arc<Shared<T>>,
    _subscription: Subscription<()>,
}

struct Shared<T> {
    /// Emptied by the drop, so that the callback thread never holds the last reference to anything.
    state: Mutex<Option<(Cep, T)>>,
    changed: Condvar,
}

impl<T: Send + 'static> Endpoint<T> {
    /// Takes `cep` over. `attend` runs on the instance's callback thread after each event.
    pub fn new(cep: Cep, state: T, attend: fn(&mut T, &Cep)) -> Result<Self> {
        let callbacks = cep.session.connections().inspect_err(|_| cep.destroy())?;
        let state = Mutex::new(Some((cep.clone(), state)));
        let shared = Arc::new(Shared { state, changed: Condvar::new() });
        let watcher = shared.clone();
        let subscription = callbacks.subscribe_as(cep.cid.into(), move |_| {
            if let Some((cep, state)) = &mut *lock(&watcher.state) {
                attend(state, cep);
            }
            watcher.changed.notify_all();
        });
        Ok(Self { cep, shared, _subscription: subscription })
    }

    /// Works on the state, while the callback thread does not.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(state_in(&mut lock(&self.shared.state)))
    }

    /// Calls `check` now and after each event, until it gives something or `timeout` has passed.
    pub fn wait<R>(
        &self,
        timeout: Duration,
        mut check: impl FnMut(&mut T) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        /// Without a callback, as after the loss of the driver, `check` still gets to see the error.
        const LOOK_AGAIN: Duration = Duration::from_secs(1);
        let (start, mut guard) = (Instant::now(), lock(&self.shared.state));
        loop {
            let (found, left) =
                (check(state_in(&mut guard))?, timeout.saturating_sub(start.elapsed()));
            if found.is_some() || left.is_zero() {
                // `check` may have taken an event that other waiters want to know of.
                self.shared.changed.notify_all();
                return Ok(found);
            }
            let woken = self.shared.changed.wait_timeout(guard, left.min(LOOK_AGAIN));
            guard = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

fn state_in<'a, T>(guard: &'a mut MutexGuard<'_, Option<(Cep, T)>>) -> &'a mut T {
    &mut guard.as_mut().expect("only the drop takes the state").1
}

impl<T> Drop for Endpoint<T> {
    fn drop(&mut self) {
        let state = lock(&self.shared.state).take();
        self.cep.destroy();
        drop(state);
    }
}

/// Copies `data` into a request's array, and gives its length.
pub fn put(array: &mut [u8], data: &[u8], too_long: &'static str) -> Result<u8> {
    array.get_mut(..data.len()).ok_or(Error::InvalidArgument(too_long))?.copy_from_slice(data);
    Ok(data.len() as u8)
}
