//! The RoCE adapter. It exists while it has an address and the first software bus is in D0.

use access_layer::{AccessLayer, Device};
use complib_kmode::Passive;
use complib_kmode::mem::{AllocError, Arc, Box, unsize};
use complib_kmode::sync::Mutex;
use complib_kmode::trace::{AL_DBG_PNP, trace_error};
use iba::roce::{Condition, Counter, Prefix, Settings};
use ibal_abi::request::{QueryRoceOut, RoceSettings};
use soft_roce::{Network, RoceAdapter};
use verbs::{Adapter, FabricControl, Guid, OrNoMemory, Result, Strict};
use wdk_sys::{WDFDEVICE, WDFDEVICE__};

use crate::TAG;
use crate::bus::Owners;
use crate::parameters::Parameters;
use crate::wdf::Handle;
use crate::wsk::Winsock;

pub struct Roce {
    layer: Arc<AccessLayer>,
    state: Mutex<State>,
}

struct State {
    /// They outlast D0, so that an administrator's choice holds across sleep.
    settings: Option<Box<Settings>>,
    /// Likewise, for the next adapter.
    strict: Option<Strict>,
    bus: Option<Handle<WDFDEVICE__>>,
    running: Option<(Arc<RoceAdapter>, Arc<Device>)>,
}

impl State {
    /// Whether an adapter is due, and could not be started.
    fn has_failed(&self) -> bool {
        self.settings.is_some() && self.bus.is_some() && self.running.is_none()
    }
}

fn copy(settings: Option<&Settings>) -> Result<Option<Box<Settings>>, AllocError> {
    settings.map(|settings| Box::try_new(TAG, *settings)).transpose()
}

impl Roce {
    #[inline(never)]
    pub fn try_new(layer: &Arc<AccessLayer>, parameters: &Parameters) -> Result<Self, AllocError> {
        let state = State {
            settings: copy(parameters.roce.as_deref())?,
            strict: parameters.strict,
            bus: None,
            running: None,
        };
        Ok(Self { layer: layer.clone(), state: Mutex::new(state) })
    }

    /// The bus runs without an adapter that cannot start. [`Self::power_down`] must follow.
    pub fn power_up(&self, passive: Passive, owners: &Owners, bus: WDFDEVICE) {
        let state = &mut *self.state.lock(passive);
        state.bus = Some(Handle(bus));
        if let Err(status) = self.start(passive, owners, state) {
            trace_error!(AL_DBG_PNP, "the RoCE port cannot start: {}", status.name());
        }
    }

    /// Does nothing for another bus than its own.
    pub fn power_down(&self, passive: Passive, owners: &Owners, bus: WDFDEVICE) {
        let state = &mut *self.state.lock(passive);
        if state.bus.take_if(|own| own.0 == bus).is_some() {
            self.stop(passive, owners, state);
        }
    }

    /// Replaces the adapter, unless it runs with these settings. After a failure there is none.
    pub fn set(&self, passive: Passive, owners: &Owners, new: Option<&Settings>) -> Result<()> {
        let state = &mut *self.state.lock(passive);
        if state.settings.as_deref() == new && !state.has_failed() {
            return Ok(());
        }
        state.settings = copy(new).or_no_memory()?;
        self.stop(passive, owners, state);
        self.start(passive, owners, state).inspect_err(|_| state.settings = None)
    }

    pub fn describe(&self, passive: Passive, output: &mut QueryRoceOut) {
        let state = self.state.lock(passive);
        output.settings = state.settings.as_deref().map(RoceSettings::from).unwrap_or_default();
        let absence = if state.has_failed() { Condition::NoMemory } else { Condition::NoBus };
        output.condition = absence.to_raw();
        let Some((adapter, _)) = &state.running else { return };
        let outcome = adapter.condition();
        (output.condition, output.ntstatus) = (outcome.condition.to_raw(), outcome.status);
        output.ca_guid = adapter.guid().get().into();
        output.subnet_length = adapter.subnet().map(Prefix::parts).map_or(32, |(_, length)| length);
        for (count, counter) in output.counts.iter_mut().zip(Counter::all()) {
            *count = adapter.counted(counter);
        }
    }

    fn start(&self, passive: Passive, owners: &Owners, state: &mut State) -> Result<()> {
        let (Some(settings), Some(bus)) = (&state.settings, &state.bus) else { return Ok(()) };
        let network = unsize!(Winsock::try_new().or_no_memory()? => dyn Network);
        let adapter = RoceAdapter::start(passive, settings, network)?;
        let device = (adapter.set_strict(passive, state.strict))
            .and_then(|()| owners.add(passive, adapter.guid(), bus.0).or_no_memory())
            .and_then(|()| self.layer.add_adapter(passive, unsize!(adapter.clone() => dyn Adapter)))
            .inspect_err(|_| release(passive, owners, &adapter))?;
        state.running = Some((adapter, device));
        Ok(())
    }

    fn stop(&self, passive: Passive, owners: &Owners, state: &mut State) {
        if let Some((adapter, device)) = state.running.take() {
            state.strict = adapter.strict();
            self.layer.remove_adapter(passive, &device);
            release(passive, owners, &adapter);
        }
    }
}

fn release(passive: Passive, owners: &Owners, adapter: &RoceAdapter) {
    let own: Guid = adapter.guid();
    owners.remove(passive, |guid, _| guid == own);
    adapter.stop(passive);
}
