//! The start and the stop of the interfaces, and the driver's services behind them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use access_layer::object::{Instance, Ref};
use al_interface::{ClientEvent, Guest, Host};
use al_ioctl::{ProcessId, Server};
use complib_kmode::host::passive;
use complib_kmode::mem::{Arc, PhysicalPages};
use complib_kmode::{Passive, unsize};
use host_rig::{AddressSpace, Process};
use verbs::{Guid, Memory, OrNoMemory, QpModify, QpType, Result};

use super::callbacks;
use crate::client::MAPPINGS;
use crate::machine::Machine;
use crate::{Reached, TAG};

/// The started interfaces. A slot names no driver, so a program has them only once at a time.
pub struct Interfaces {
    _turn: MutexGuard<'static, ()>,
}

struct Kernel {
    server: Arc<Server>,
    memory: AddressSpace,
    /// The one that the filter's thread runs in.
    process: (ProcessId, AddressSpace),
    /// What keeps the driver loaded.
    holds: u32,
}

static KERNEL: Mutex<Option<Kernel>> = Mutex::new(None);

fn kernel<R>(action: impl FnOnce(&mut Kernel) -> R) -> R {
    action(KERNEL.lock().unwrap().as_mut().expect("the interfaces have stopped"))
}

/// From now on the filter runs in this process.
pub fn enter(process: &Process) {
    kernel(|kernel| kernel.process = (process.id, process.memory.clone()));
}

impl Interfaces {
    pub fn start(machine: &Machine) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        // With the process's addresses, so that a step need not know whose memory it names.
        let memory = AddressSpace::default();
        MAPPINGS.iter().for_each(|&(size, writable)| _ = memory.map(size, writable));
        let (server, process) = (machine.rig.server.clone(), &machine.client.process);
        let process = (process.id, process.memory.clone());
        *KERNEL.lock().unwrap() = Some(Kernel { server, memory, process, holds: 0 });
        callbacks::start();
        al_interface::start(passive(), &machine.rig.layer, &Services).expect("they start");
        Self { _turn }
    }

    /// For a filter that has given everything back. It gives the kinds of callback that have come.
    pub fn finish(self) -> Reached {
        self.stop();
        let Kernel { holds, memory, .. } = KERNEL.lock().unwrap().take().unwrap();
        assert!(holds == 0, "the driver stays loaded");
        assert!(memory.locks() == 0, "pages of the kernel stay locked");
        callbacks::finish()
    }

    fn stop(&self) {
        callbacks::end_reactions();
        // SAFETY: neither the filter nor its callbacks make any more calls.
        unsafe { al_interface::stop(passive()) }
    }
}

impl Drop for Interfaces {
    /// After a fault, the next start must not find this one's.
    fn drop(&mut self) {
        self.stop();
    }
}

struct Services;

impl Host for Services {
    fn hold(&self) {
        kernel(|kernel| kernel.holds += 1);
    }

    fn release(&self) {
        kernel(|kernel| kernel.holds = kernel.holds.checked_sub(1).expect("a release too many"));
    }

    fn open_guest(&self, passive: Passive) -> Result<Arc<dyn Guest>> {
        let (server, (id, memory)) = kernel(|it| (it.server.clone(), it.process.clone()));
        let session = al_ioctl::Guest::open(passive, &server, id, false)?;
        let user = Arc::try_new(TAG, User { session: session.clone(), memory });
        Ok(unsize!(user.or_no_memory().inspect_err(|_| session.close(passive))? => dyn Guest))
    }

    unsafe fn lock(
        &self,
        _: Passive,
        address: u64,
        length: u32,
        writable: bool,
    ) -> Result<Arc<dyn Memory>> {
        kernel(|kernel| kernel.memory.clone()).lock(address, length, writable)
    }

    fn map(&self, _: &PhysicalPages) -> Result<Arc<dyn Memory>> {
        unreachable!("a filter offers no physical pages")
    }

    fn device_object(&self, _: Passive, _: Guid) -> Option<u64> {
        unreachable!("a filter asks for no device")
    }

    fn set_event(&self, _: &ClientEvent) {
        unreachable!("a filter's CQ has no event")
    }
}

/// A process that is no administrator's.
struct User {
    session: al_ioctl::Guest,
    memory: AddressSpace,
}

impl Guest for User {
    fn instance(&self) -> &Ref<Instance> {
        self.session.instance()
    }

    fn lock(
        &self,
        _: Passive,
        address: u64,
        length: u32,
        writable: bool,
    ) -> Result<Arc<dyn Memory>> {
        self.memory.lock(address, length, writable)
    }

    fn may_modify_qp(&self, qp_type: QpType, change: &QpModify) -> Result<()> {
        self.session.may_modify_qp(qp_type, change)
    }

    fn close(&self, passive: Passive) {
        self.session.close(passive);
    }
}
