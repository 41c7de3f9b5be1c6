//! The PnP manager: which devices exist, what happens to them, and what their children may be.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use crate::Status;
use crate::flow::{Exit, Flow, bug_check, require};
use crate::native::LowerDevice;
use crate::nt::{Kernel, Thread};
use crate::wdf::{self, Stack, SystemState};

/// `MAX_DEVICE_ID_LEN`, a terminator included.
const MAX_ID: usize = 200;
/// What the PnP manager adds to an instance ID that is not unique by itself.
const PARENT_PREFIX: usize = 28;
const MAX_IDS: usize = 64;
const MAX_ID_LIST: usize = 1024;

/// Something that happens to a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pnp {
    /// Add and start. A device whose start fails is removed again.
    Add,
    /// Query-remove, then remove.
    Remove,
    /// Query-remove, then cancel-remove.
    CancelledRemove,
    /// Surprise removal, then remove.
    SurpriseRemove,
    /// Query-stop, stop, then start again.
    Rebalance,
    /// S3, in which the device goes to D3.
    Sleep,
    /// S4, in which the device goes to D3.
    Hibernate,
    /// Back to S0 and D0.
    Resume,
}

/// A place for a device in a machine. The device itself comes and goes with [`Pnp`] events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId(u32);

impl DeviceId {
    /// The root-enumerated device that every machine has.
    pub const ROOT: Self = Self(0);
}

/// A child device, as the PnP manager has queried it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Child {
    /// The device that enumerates it.
    pub parent: DeviceId,
    /// Differs between any two device objects, so it shows whether a child was made anew.
    pub serial: u64,
    /// The device ID.
    pub device_id: String,
    /// The instance ID.
    pub instance_id: String,
    /// The hardware IDs, best match first.
    pub hardware_ids: Vec<String>,
    /// The compatible IDs, best match first.
    pub compatible_ids: Vec<String>,
    /// The description, in US English or else the default locale.
    pub description: String,
    /// The location text, in the same locale.
    pub location: String,
    /// The `UniqueID` capability.
    pub unique_id: bool,
    /// The `SilentInstall` capability.
    pub silent_install: bool,
    /// The `Removable` capability.
    pub removable: bool,
    /// The bus number that the parent gives its children.
    pub bus_number: Option<u32>,
}

impl Child {
    fn check(&self) -> Flow {
        let Self { device_id, instance_id, .. } = self;
        let lists = [&self.hardware_ids, &self.compatible_ids];
        let legal =
            |id: &String| id.bytes().all(|byte| (0x21..=0x7F).contains(&byte) && byte != b',');
        let mut ids = lists.into_iter().flatten().chain([device_id, instance_id]);
        if let Some(id) = ids.find(|id| !legal(id) || id.is_empty() || id.len() >= MAX_ID) {
            bug_check!(PnpId, "bug check 0xCA (3): {id:?} is not a valid ID")
        }
        let path_length =
            device_id.len() + instance_id.len() + if self.unique_id { 1 } else { PARENT_PREFIX };
        let too_long = |ids: &&Vec<String>| {
            ids.len() > MAX_IDS || ids.iter().map(|id| id.len() + 1).sum::<usize>() >= MAX_ID_LIST
        };
        if device_id.matches('\\').count() != 1
            || instance_id.contains('\\')
            || path_length >= MAX_ID
            || lists.iter().any(too_long)
        {
            bug_check!(
                PnpId,
                "bug check 0xCA (3): the IDs of {device_id}\\{instance_id} are malformed or too long"
            )
        }
        Ok(())
    }
}

/// What `devcon install` makes: a device with nothing underneath.
pub(crate) struct RootDevice;

impl LowerDevice for RootDevice {
    fn hardware_ids(&self) -> Vec<String> {
        vec![r"root\ibbus".into()]
    }
}

struct Node {
    lower: Arc<dyn LowerDevice>,
    stack: Option<Stack>,
}

/// Sequences run one at a time, under the lock.
pub(crate) struct Manager {
    nodes: Mutex<BTreeMap<DeviceId, Node>>,
    last_id: AtomicU32,
}

impl Default for Manager {
    fn default() -> Self {
        let root = Node { lower: Arc::new(RootDevice), stack: None };
        Self { nodes: Mutex::new([(DeviceId::ROOT, root)].into()), last_id: AtomicU32::new(0) }
    }
}

impl Manager {
    pub fn register(&self, lower: Arc<dyn LowerDevice>) -> DeviceId {
        let id = DeviceId(self.last_id.fetch_add(1, Ordering::Relaxed) + 1);
        self.nodes.lock().insert(id, Node { lower, stack: None });
        id
    }

    pub fn play(&self, thread: &Thread<'_>, id: DeviceId, event: Pnp) -> Flow {
        let mut nodes = self.nodes.lock();
        nodes.get_mut(&id).ok_or(Status::NO_SUCH_DEVICE)?.play(thread, event)?;
        enumerate(thread, &nodes)
    }

    pub fn is_present(&self, id: DeviceId) -> bool {
        self.nodes.lock().get(&id).is_some_and(|node| node.stack.is_some())
    }

    pub fn ioctl(&self, id: DeviceId, code: u32) -> Status {
        let nodes = self.nodes.lock();
        let stack = nodes.get(&id).and_then(|node| node.stack.as_ref());
        stack.map_or(Status::NO_SUCH_DEVICE, |stack| stack.ioctl(code))
    }

    pub fn children(&self) -> Flow<Vec<Child>> {
        children(&self.nodes.lock())
    }

    /// Removes every device, by surprise if it refuses.
    pub fn remove_all(&self, thread: &Thread<'_>) -> Flow {
        for node in self.nodes.lock().values_mut().rev() {
            for event in [Pnp::Remove, Pnp::SurpriseRemove] {
                match node.play(thread, event) {
                    Ok(()) | Err(Exit::Failed(_)) => {}
                    Err(exit) => return Err(exit),
                }
            }
        }
        Ok(())
    }

    /// Lets go of the lower devices, which may own threads.
    pub fn clear(&self) {
        drop(std::mem::take(&mut *self.nodes.lock()));
    }
}

impl Node {
    fn play(&mut self, thread: &Thread<'_>, event: Pnp) -> Flow {
        let Some(stack) = &mut self.stack else {
            require(event == Pnp::Add, Status::NO_SUCH_DEVICE)?;
            let started =
                self.stack.insert(Stack::add(thread, Arc::clone(&self.lower))?).start(thread);
            return self.remove_on_failure(thread, started, false);
        };
        let transition = match (event, stack.state) {
            (Pnp::SurpriseRemove, _) => {
                stack.surprise(thread)?;
                return self.remove(thread, false);
            }
            // The framework wakes a device before it asks whether the device may stop or go.
            (Pnp::Remove | Pnp::CancelledRemove | Pnp::Rebalance, SystemState::Asleep) => {
                self.play(thread, Pnp::Resume)?;
                return self.play(thread, event);
            }
            (Pnp::Remove, _) => {
                stack.query_remove(thread)?;
                return self.remove(thread, false);
            }
            (Pnp::CancelledRemove, _) => return stack.query_remove(thread),
            (Pnp::Rebalance, _) => {
                stack.query_stop(thread)?;
                stack.stop(thread).and_then(|()| stack.start(thread))
            }
            (Pnp::Sleep | Pnp::Hibernate, SystemState::Working) => stack.sleep(thread),
            (Pnp::Resume, SystemState::Asleep) => stack.resume(thread),
            _ => return Err(Status::INVALID_DEVICE_STATE.into()),
        };
        self.remove_on_failure(thread, transition, true)
    }

    fn remove_on_failure(&mut self, thread: &Thread<'_>, result: Flow, was_started: bool) -> Flow {
        if let Err(Exit::Failed(_)) = result {
            self.remove(thread, was_started)?;
        }
        result
    }

    fn remove(&mut self, thread: &Thread<'_>, failed: bool) -> Flow {
        self.stack.take().map_or(Ok(()), |stack| stack.remove(thread, failed))
    }
}

/// `IoInvalidateDeviceRelations`: the query follows on another thread.
pub(crate) fn invalidate_relations(kernel: &Arc<Kernel>) {
    kernel.defer(|thread| enumerate(thread, &thread.kernel.pnp.nodes.lock()));
}

fn enumerate(thread: &Thread<'_>, nodes: &BTreeMap<DeviceId, Node>) -> Flow {
    let stacks = nodes.values().filter_map(|node| node.stack.as_ref());
    let awake = stacks.filter(|stack| stack.state == SystemState::Working);
    awake
        .filter_map(|stack| stack.device.as_ref())
        .try_for_each(|parent| wdf::enumerate(thread, parent))?;

    let mut paths = HashSet::new();
    for child in children(nodes)? {
        child.check()?;
        let path = format!(r"{}\{}", child.device_id, child.instance_id);
        if !paths.insert((path.to_uppercase(), (!child.unique_id).then_some(child.parent))) {
            bug_check!(PnpId, "bug check 0xCA (1): two children are {path}")
        }
    }
    Ok(())
}

fn children(nodes: &BTreeMap<DeviceId, Node>) -> Flow<Vec<Child>> {
    let mut all = Vec::new();
    for (&parent, node) in nodes {
        if let Some(device) = node.stack.as_ref().and_then(|stack| stack.device.as_ref()) {
            all.extend(wdf::children(device)?.into_iter().map(|child| Child { parent, ..child }));
        }
    }
    Ok(all)
}
