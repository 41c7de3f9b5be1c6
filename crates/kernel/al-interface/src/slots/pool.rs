//! MAD pools and their keys. Messages are copied on their way, so a pool only counts its elements.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use access_layer::object::{Body, Held, Instance, Kind, ObjectType};
use access_layer::resource::Pd;
use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use ibal_abi::raw::MadElement;
use verbs::{OrNoMemory, Result, Status};

use crate::TAG;
use crate::edge::Edge;
use crate::foreign::{In, Out};
use crate::node::{self, Node};

/// How many more elements a pool may hand out. Its keys and its elements refer to this.
struct Allowance(AtomicU64);

impl Allowance {
    fn try_new(limit: u64) -> Result<Arc<Self>> {
        Arc::try_new(TAG, Self(AtomicU64::new(limit))).or_no_memory()
    }
}

/// Counts one element against its pool's limit, until it is dropped.
pub(super) struct Permit(Arc<Allowance>);

impl Permit {
    fn take(allowance: Arc<Allowance>) -> Result<Self> {
        let taken = allowance.0.try_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        taken.map(|_| Self(allowance)).or(Err(Status::InsufficientResources))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.0.fetch_add(1, Relaxed);
    }
}

struct Pool(Arc<Allowance>);

impl Body for Pool {
    fn release(&self, _: Passive) {}
}

impl Kind for Pool {
    const TYPE: ObjectType = ObjectType::MadPool;
    const INVALID: Status = Status::InvalidHandle;
    const QUOTA: u32 = 4096;
}

/// The key of a pool. It lets go of the allowance as soon as it is deregistered, though its destroy may end later.
struct Key {
    allowance: SpinLock<Option<Arc<Allowance>>>,
    /// It has come with an alias, and ends only with that.
    of_alias: bool,
}

impl Body for Key {
    fn release(&self, _: Passive) {}
}

impl Kind for Key {
    const TYPE: ObjectType = ObjectType::PoolKey;
    const INVALID: Status = Status::InvalidParameter;
    const QUOTA: u32 = 4096;
}

/// The handle of a new key, which ends with `owner`.
fn new_key<K: Kind>(owner: &Held<'_, K>, parent: &Arc<Node>, key: Key) -> Result<u64> {
    let node = Node::under(parent, 0)?;
    Ok(Node::bind(&node, &owner.create(|_| Ok(key))?))
}

/// The key without a limit that comes with an alias.
pub(super) fn default_key<K: Kind>(owner: &Held<'_, K>, parent: &Arc<Node>) -> Result<u64> {
    let allowance = SpinLock::new(Some(Allowance::try_new(u64::MAX)?));
    new_key(owner, parent, Key { allowance, of_alias: true })
}

pub(crate) fn create(
    edge: &Edge,
    h_al: u64,
    min: u64,
    max: u64,
    grow_size: u64,
    h_pool: Out<u64>,
) -> Result<()> {
    let (instance, parent) = edge.find::<Instance>(h_al)?;
    h_pool.required()?;
    let limit = match (max, grow_size) {
        (1.., _) if min > max => return Err(Status::InvalidSetting),
        (_, 0) => min,
        (0, _) => u64::MAX,
        _ => max,
    };
    let (allowance, node) = (Allowance::try_new(limit)?, Node::under(&parent, 0)?);
    h_pool.write(Node::bind(&node, &instance.hold()?.create(|_| Ok(Pool(allowance)))?));
    Ok(())
}

pub(crate) fn destroy(edge: &Edge, h_pool: u64) -> Result<()> {
    if Arc::strong_count(&edge.lookup::<Pool>(h_pool)?.hold()?.0) > 1 {
        return Err(Status::ResourceBusy);
    }
    node::destroy_promptly::<Pool>(edge, h_pool)
}

pub(crate) fn register(edge: &Edge, h_pool: u64, h_pd: u64, pool_key: Out<u64>) -> Result<()> {
    let allowance = edge.lookup::<Pool>(h_pool)?.hold()?.0.clone();
    let (pd, parent) = edge.find::<Pd>(h_pd)?;
    pool_key.required()?;
    let key = Key { allowance: SpinLock::new(Some(allowance)), of_alias: false };
    pool_key.write(new_key(&pd.hold()?, &parent, key)?);
    Ok(())
}

pub(crate) fn deregister(edge: &Edge, pool_key: u64) -> Result<()> {
    // One whose adapter has gone cannot be held, and has no allowance any more.
    if let Ok(key) = edge.lookup::<Key>(pool_key)?.hold() {
        if key.of_alias {
            return Err(Status::InvalidParameter);
        }
        key.allowance.with(Option::take);
    }
    node::destroy_promptly::<Key>(edge, pool_key)
}

pub(crate) fn get(
    edge: &Edge,
    _file: In<u8>,
    _line: u32,
    pool_key: u64,
    size: u64,
    element: Out<u64>,
) -> Result<()> {
    let (key, node) = edge.find::<Key>(pool_key)?;
    element.required()?;
    if size == 0 {
        return Err(Status::InvalidParameter);
    }
    // Held to the end, so that closing the instance finds the element.
    let key = key.hold()?;
    let permit =
        Permit::take(key.allowance.with(|allowance| allowance.clone()).ok_or(Key::INVALID)?)?;
    element.write(edge.elements.issue(&node.client, size as usize, Some(permit))?.memory.address());
    Ok(())
}

pub(crate) fn put(edge: &Edge, _file: In<u8>, _line: u32, list: In<MadElement>) -> Result<()> {
    let mut next = edge.elements.take_back(list.address())?;
    while next != 0 {
        next = edge.elements.take_back(next)?;
    }
    Ok(())
}
