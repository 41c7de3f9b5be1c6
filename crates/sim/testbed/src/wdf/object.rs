//! Framework objects: handles, contexts, references and the tree.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use zerocopy::{FromBytes, FromZeros};

use super::child_list::ChildList;
use super::device::Device;
use super::request::Request;
use crate::Status;
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::nt::{Kernel, PASSIVE, SHARDS, Sharded, Thread, shard};
use crate::routine::{Routine, routines};

pub(super) const FUNCTIONS: &[Routine] = routines! {
    WdfObjectGetTypedContextWorker: HIGH => typed_context,
    WdfObjectReferenceActual: DISPATCH => reference,
    WdfObjectDereferenceActual: DISPATCH => dereference,
    WdfObjectDelete: DISPATCH => delete,
};

const INHERIT_FROM_PARENT: u32 = 1;
const LEVEL_DISPATCH: u32 = 3;
const SCOPE_NONE: u32 = 4;

/// Handles are not addresses, so a driver that dereferences one faults.
const HANDLE_TAG: u64 = 0x7DF0_0000_0000_0000;

/// `WDF_OBJECT_ATTRIBUTES`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub(super) struct Attributes {
    _size: u32,
    cleanup: u64,
    destroy: u64,
    execution_level: u32,
    synchronization_scope: u32,
    pub parent: u64,
    context_size: usize,
    context_type: u64,
}

/// `WDF_OBJECT_CONTEXT_TYPE_INFO`.
#[derive(FromBytes)]
#[repr(C)]
struct ContextType {
    _size: u32,
    name: u64,
    context_size: usize,
    unique_type: u64,
    get_unique_type: u64,
}

/// What a kind of object lets its attributes choose.
#[derive(Clone, Copy)]
pub(super) struct Allowed {
    pub parent: bool,
    /// The execution level and the synchronisation scope.
    pub constraints: bool,
}

impl Allowed {
    pub const NOTHING: Self = Self { parent: false, constraints: false };
    pub const PARENT: Self = Self { parent: true, constraints: false };
    pub const CONSTRAINTS: Self = Self { parent: false, constraints: true };
}

impl Default for Attributes {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

impl Ptr<Attributes> {
    pub(super) fn validated(self, allowed: Allowed) -> Flow<Attributes> {
        if self.is_null() {
            return Ok(Attributes::default());
        }
        let invalid = Status::WDF_OBJECT_ATTRIBUTES_INVALID;
        let mut attributes = self.sized()?;
        if attributes.context_type == 0 {
            require(attributes.context_size == 0, invalid)?;
        } else {
            let info = Ptr::<ContextType>::at(attributes.context_type).sized()?;
            require(info.context_size == 0 || info.name != 0, invalid)?;
            if attributes.context_size == 0 {
                attributes.context_size = info.context_size;
            }
            require(attributes.context_size >= info.context_size, invalid)?;
            if info.get_unique_type != 0
                || ![0, attributes.context_type].contains(&info.unique_type)
            {
                bug_check!(Unmodelled, "the testbed does not model shared context types")
            }
        }
        let Attributes { execution_level: level, synchronization_scope: scope, .. } = attributes;
        require(
            allowed.parent || attributes.parent == 0,
            Status::WDF_PARENT_ASSIGNMENT_NOT_ALLOWED,
        )?;
        require((INHERIT_FROM_PARENT..=LEVEL_DISPATCH).contains(&level), invalid)?;
        require((INHERIT_FROM_PARENT..=SCOPE_NONE).contains(&scope), invalid)?;
        if ![INHERIT_FROM_PARENT, SCOPE_NONE].contains(&scope) {
            require(allowed.constraints, Status::WDF_SYNCHRONIZATION_SCOPE_INVALID)?;
            bug_check!(Unmodelled, "the testbed does not model automatic synchronisation")
        }
        require(
            allowed.constraints || level == INHERIT_FROM_PARENT,
            Status::WDF_EXECUTION_LEVEL_INVALID,
        )?;
        Ok(attributes)
    }
}

pub(super) enum Body {
    Driver,
    Device(Box<Device>),
    File { wdm: u64 },
    Queue { on_cancel: u64 },
    Request(Request),
    Key { path: String },
    ChildList(Box<ChildList>),
}

impl Body {
    fn type_name(&self) -> &'static str {
        match self {
            Self::Driver => "WDFDRIVER",
            Self::Device(_) => "WDFDEVICE",
            Self::File { .. } => "WDFFILEOBJECT",
            Self::Queue { .. } => "WDFQUEUE",
            Self::Request(_) => "WDFREQUEST",
            Self::Key { .. } => "WDFKEY",
            Self::ChildList(_) => "WDFCHILDLIST",
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Live,
    Disposed,
    /// Only the driver's references keep the object.
    Deleted,
    Destroyed,
}

#[derive(Default)]
struct Life {
    stage: Stage,
    references: usize,
    children: BTreeSet<u64>,
}

pub(crate) struct Object {
    pub(super) handle: u64,
    pub(super) body: Body,
    attributes: Attributes,
    /// Zero until it is allocated. A request's waits for its first use, which most never see.
    context: AtomicU64,
    life: Mutex<Life>,
    /// Whether the handle is still in the table.
    valid: AtomicBool,
}

#[derive(Default)]
struct TableShard {
    objects: BTreeMap<u64, Arc<Object>>,
    count: u64,
}

/// The valid handles. None is ever used again, so a stale one is always caught.
#[derive(Default)]
pub(super) struct Table(Sharded<Mutex<TableShard>>);

impl Table {
    fn shard(&self, handle: u64) -> &Mutex<TableShard> {
        &self.0[(handle / 16) as usize % SHARDS]
    }

    pub fn get(&self, handle: u64) -> Option<Arc<Object>> {
        self.shard(handle).lock().objects.get(&handle).cloned()
    }

    pub fn filter(&self, wanted: impl Fn(&Object) -> bool) -> Vec<Arc<Object>> {
        let mut found = Vec::new();
        for shard in &self.0 {
            found.extend(shard.lock().objects.values().filter(|object| wanted(object)).cloned());
        }
        found
    }
}

/// The object behind a handle from the driver.
#[inline]
pub(super) fn look_up<'t>(thread: &Thread<'t>, handle: u64) -> Flow<Cow<'t, Arc<Object>>> {
    let is_it =
        |object: &&&Arc<Object>| object.handle == handle && object.valid.load(Ordering::Acquire);
    match thread.near.iter().find(is_it) {
        Some(&object) => Ok(Cow::Borrowed(object)),
        None => look_up_in_table(thread.kernel, handle).map(Cow::Owned),
    }
}

fn look_up_in_table(kernel: &Kernel, handle: u64) -> Flow<Arc<Object>> {
    match kernel.framework.objects.get(handle) {
        Some(object) => Ok(object),
        None if was_handle(handle) => bug_check!(WdfHandle, "{handle:#x} has been destroyed"),
        None => bug_check!(WdfHandle, "{handle:#x} is not a handle"),
    }
}

pub(super) fn was_handle(handle: u64) -> bool {
    handle >> 52 == HANDLE_TAG >> 52
}

impl Object {
    /// The parent is the one in `attributes`, or else `parent`, or else none.
    pub(super) fn create(
        kernel: &Kernel,
        body: Body,
        mut attributes: Attributes,
        parent: u64,
    ) -> Flow<Arc<Self>> {
        let table = &kernel.framework.objects;
        if attributes.parent == 0 {
            attributes.parent = parent;
        }
        let parent = match attributes.parent {
            0 => None,
            handle => match table.get(handle) {
                None => bug_check!(WdfHandle, "the parent {handle:#x} is not a valid handle"),
                found => found,
            },
        };
        let mut parent = parent.as_ref().map(|parent| parent.life.lock());
        require(
            parent.as_ref().is_none_or(|life| life.stage == Stage::Live),
            Status::DELETE_PENDING,
        )?;
        let context = AtomicU64::new(match (attributes.context_type, &body) {
            (0, _) | (_, Body::Request(_)) => 0,
            _ => kernel.pool.allocate_system(attributes.context_size)?,
        });

        let home = shard();
        let mut shard = table.0[home].lock();
        shard.count += 1;
        let handle = HANDLE_TAG | ((shard.count * SHARDS as u64 + home as u64) * 16);
        let (life, valid) = (Mutex::default(), AtomicBool::new(true));
        let object = Arc::new(Self { handle, body, attributes, context, life, valid });
        shard.objects.insert(handle, Arc::clone(&object));
        if let Some(parent) = &mut parent {
            parent.children.insert(handle);
        }
        Ok(object)
    }

    /// The address of the context, of an object whose attributes give it one.
    fn context(&self, kernel: &Kernel) -> Flow<u64> {
        let address = || self.context.load(Ordering::Acquire);
        if address() == 0 {
            let _life = self.life.lock();
            if address() == 0 {
                let new = kernel.pool.allocate_system(self.attributes.context_size)?;
                self.context.store(new, Ordering::Release);
            }
        }
        Ok(address())
    }

    /// Whether its deletion has not begun.
    pub(super) fn is_live(&self) -> bool {
        self.life.lock().stage == Stage::Live
    }

    pub(super) fn parent(&self) -> u64 {
        self.attributes.parent
    }

    pub(super) fn wrong_type<T>(&self, expected: &str) -> Flow<T> {
        bug_check!(WdfHandle, "{:#x} is a {}, not a {expected}", self.handle, self.body.type_name())
    }

    pub(super) fn describe_leak(&self) -> String {
        let references = self.life.lock().references;
        format!("{} {:#x}, with {references} references", self.body.type_name(), self.handle)
    }

    /// Cleans up the object's subtree, children first, and then lets go of it.
    pub(super) fn delete(self: &Arc<Self>, thread: &Thread<'_>) -> Flow {
        if self.attributes.parent != 0
            && let Some(parent) = thread.kernel.framework.objects.get(self.attributes.parent)
        {
            parent.life.lock().children.remove(&self.handle);
        }
        let mut disposed = Vec::new();
        if self.dispose(thread, &mut disposed)? {
            disposed.iter().chain([self]).try_for_each(|object| object.let_go(thread))?;
        }
        Ok(())
    }

    /// Returns false if someone else has got there first.
    fn dispose(&self, thread: &Thread<'_>, descendants: &mut Vec<Arc<Self>>) -> Flow<bool> {
        let mut life = self.life.lock();
        if life.stage != Stage::Live {
            return Ok(false);
        }
        life.stage = Stage::Disposed;
        let children = std::mem::take(&mut life.children);
        drop(life);
        for child in
            children.into_iter().filter_map(|child| thread.kernel.framework.objects.get(child))
        {
            if child.dispose(thread, descendants)? {
                descendants.push(child);
            }
        }
        self.clean_up(thread).map(|()| true)
    }

    pub(super) fn has_cleanup(&self) -> bool {
        self.attributes.cleanup != 0
    }

    pub(super) fn clean_up(&self, thread: &Thread<'_>) -> Flow {
        thread
            .optional_callback("EvtCleanupCallback", self.attributes.cleanup, &[self.handle])
            .map(drop)
    }

    /// Drops the framework's own reference.
    pub(super) fn let_go(&self, thread: &Thread<'_>) -> Flow {
        let mut life = self.life.lock();
        life.stage = Stage::Deleted;
        self.destroy_if_unused(thread, life)?;
        // A reference keeps a `WDFDEVICE`, but not its `DEVICE_OBJECT`.
        if let Body::Device(device) = &self.body { device.wdm.release(thread) } else { Ok(()) }
    }

    fn destroy_if_unused(
        &self,
        thread: &Thread<'_>,
        mut life: parking_lot::MutexGuard<'_, Life>,
    ) -> Flow {
        if life.stage != Stage::Deleted || life.references > 0 {
            return Ok(());
        }
        life.stage = Stage::Destroyed;
        drop(life);
        let kernel = thread.kernel;
        thread.optional_callback("EvtDestroyCallback", self.attributes.destroy, &[self.handle])?;
        self.valid.store(false, Ordering::Release);
        kernel.framework.objects.shard(self.handle).lock().objects.remove(&self.handle);
        if let Body::ChildList(list) = &self.body {
            list.free_descriptions(kernel)?;
        }
        match self.context.load(Ordering::Acquire) {
            0 => Ok(()),
            context => kernel.pool.free_system(kernel, context),
        }
    }
}

fn typed_context(thread: &Thread<'_>, handle: u64, context_type: u64) -> Flow<u64> {
    let object = look_up(thread, handle)?;
    if context_type == 0 {
        bug_check!(Parameter, "the context type is null")
    }
    if object.attributes.context_type == context_type {
        object.context(thread.kernel)
    } else {
        Ok(0)
    }
}

fn reference(thread: &Thread<'_>, handle: u64) -> Flow {
    let object = look_up(thread, handle)?;
    let mut life = object.life.lock();
    if life.stage == Stage::Destroyed {
        bug_check!(WdfHandle, "{handle:#x} is being destroyed")
    }
    life.references += 1;
    Ok(())
}

fn dereference(thread: &Thread<'_>, handle: u64) -> Flow {
    let object = look_up(thread, handle)?;
    let mut life = object.life.lock();
    let Some(left) = life.references.checked_sub(1) else {
        bug_check!(WdfHandle, "the driver holds no reference to {handle:#x}")
    };
    life.references = left;
    // KMDF frees a request to its device's lookaside list, and holds no reference for that.
    if let Body::Request(request) = &object.body
        && thread.kernel.framework.objects.get(request.device).is_none()
    {
        bug_check!(WdfHandle, "the request {handle:#x} has outlived its device")
    }
    object.destroy_if_unused(thread, life)
}

fn delete(thread: &Thread<'_>, handle: u64) -> Flow {
    let object = look_up(thread, handle)?;
    match &object.body {
        Body::Device(device) if device.is_control() => {
            if thread.irql() > PASSIVE {
                bug_check!(Irql, "a control device is deleted at IRQL {}", thread.irql())
            }
            super::device::delete_control(thread, &object)
        }
        Body::Key { .. } => object.delete(thread),
        body => bug_check!(WdfHandle, "the driver may not delete this {}", body.type_name()),
    }
}
