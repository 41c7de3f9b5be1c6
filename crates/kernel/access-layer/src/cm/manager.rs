//! What all endpoints share: the lock, the tables under it, and the adapters.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::map::{MapItem, QMap};
use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use complib_kmode::{OrBug, Passive, map_adapter, random};
use iba::mad::Mad;
use iba::mad::cm::RejectReason;
use verbs::{Attributes, Guid, OrNoMemory, Result, Status};

use super::cep::{ByLocalId, Cep, MAX_ENDPOINTS};
use super::listen::Listens;
use super::machine::Input;
use super::peers::{Peers, insert_new};
use super::{PeerAddress, TAG, Wake};
use crate::object::Shared;

/// The MAD agents of one adapter, through which the connection manager sends.
pub(super) trait CmAgent: Send + Sync {
    fn attributes(&self) -> Arc<Attributes>;

    /// Sends a message once, at any IRQL. One that cannot be sent counts as lost on the way.
    fn send(&self, to: &PeerAddress, mad: &Mad, cause: Cause);

    /// Waits a short while for what has been sent to leave the adapter.
    fn flush(&self, passive: Passive);
}

/// What has led to a message.
#[derive(Clone, Copy, Default)]
pub(super) enum Cause {
    /// An owner's call or a timer.
    #[default]
    Local,
    /// A peer's message, which the peer repeats if the answer is lost.
    Peer,
    /// A message that has found no endpoint, as anyone can send.
    Refusal,
}

struct CmDevice {
    item: MapItem,
    agent: Arc<dyn CmAgent>,
    /// The adapter still carries messages, but takes no new connection.
    leaving: AtomicBool,
}

map_adapter!(ByGuid = CmDevice { item });

/// The connection manager. An access layer has one, for all its adapters.
pub(crate) struct Manager {
    /// Taken before an endpoint's own lock.
    tables: SpinLock<Tables>,
    /// The endpoints that exist, with or without an owner.
    pub(super) endpoints: Shared,
}

/// What is under the manager's lock.
pub(super) struct Tables {
    devices: QMap<ByGuid>,
    listens: Listens,
    datagram_listens: Listens,
    /// Every endpoint that is neither idle nor listening.
    pub(super) by_local_id: QMap<ByLocalId>,
    pub(super) peers: Peers,
}

/// What is to be done once the lock has been released.
#[derive(Default)]
pub(super) struct Deferred {
    pub(super) mad: Mad,
    /// Where `mad` is to go, if anywhere.
    pub(super) send: Option<(Arc<dyn CmAgent>, PeerAddress)>,
    pub(super) cause: Cause,
    pub(super) wake: Option<Arc<dyn Wake>>,
}

impl Manager {
    pub(crate) fn try_new() -> Result<Arc<Self>> {
        let tables = Tables {
            devices: QMap::try_new(TAG).or_no_memory()?,
            listens: Listens::try_new()?,
            datagram_listens: Listens::try_new()?,
            by_local_id: QMap::try_new(TAG).or_no_memory()?,
            peers: Peers::try_new()?,
        };
        let manager = Self { tables: SpinLock::new(tables), endpoints: Shared::new(MAX_ENDPOINTS) };
        Arc::try_new(TAG, manager).or_no_memory()
    }

    /// Runs `work` under the lock, and then what it has deferred.
    pub(super) fn lock<R: Send>(
        &self,
        work: impl FnOnce(&mut Tables, &mut Deferred) -> R + Send,
    ) -> R {
        let mut deferred = Deferred::default();
        let result = self.tables.with(|tables| work(tables, &mut deferred));
        if let Some((agent, to)) = &deferred.send {
            agent.send(to, &deferred.mad, deferred.cause);
        }
        if let Some(owner) = &deferred.wake {
            owner.wake();
        }
        result
    }

    pub(super) fn add_adapter(&self, guid: Guid, agent: Arc<dyn CmAgent>) -> Result<()> {
        let device = CmDevice { item: MapItem::new(), agent, leaving: AtomicBool::new(false) };
        let device = Arc::try_new(TAG, device).or_no_memory()?;
        self.tables.with(|tables| {
            if tables.devices.get(guid.get()).is_some() {
                return Err(Status::InvalidGuid);
            }
            insert_new(&mut tables.devices, guid.get(), &device)
        })
    }

    /// Ends every connection on an adapter. Each peer is told once, and none is waited for. Listens stay.
    pub(crate) fn remove_adapter(&self, passive: Passive, guid: Guid) {
        self.tables.with(|tables| {
            if let Some(device) = tables.devices.get(guid.get()) {
                device.leaving.store(true, Relaxed);
            }
        });
        let mut from = Some(0);
        while let Some(first) = from {
            from = self.lock(|tables, deferred| {
                let cep = tables.by_local_id.at_or_after(first)?.to_arc();
                let id = tables.by_local_id.key(&cep).or_bug("a listed endpoint has no key")?;
                Cep::lock_within(&cep, tables, deferred, |locked| {
                    if locked.conn().is_ok_and(|conn| conn.local.ca == guid.get()) {
                        locked.end(RejectReason::NO_RESOURCES);
                        locked.reset_to_idle();
                    }
                });
                Some(id + 1)
            });
        }
        if let Some(device) = self.tables.with(|tables| tables.devices.remove(guid.get())) {
            device.agent.flush(passive);
        }
    }

    /// Ends the connection that has this remote QP, if one has, since that QP is now in another.
    pub(super) fn end_stale(&self, ca: u64, qp: u32) {
        self.lock(|tables, deferred| {
            if let Some(cep) = tables.peers.by_qp(ca, qp) {
                Cep::lock_within(&cep, tables, deferred, |locked| {
                    locked.transition_if_any(Input::Stale)
                });
            }
        });
    }
}

impl Tables {
    pub(super) fn agent(&self, ca: u64) -> Option<Arc<dyn CmAgent>> {
        Some(self.devices.get(ca)?.agent.clone())
    }

    /// The attributes of an adapter that takes new connections.
    pub(super) fn adapter(&self, ca: u64) -> Result<Arc<Attributes>> {
        let device = self.devices.get(ca).filter(|device| !device.leaving.load(Relaxed));
        Ok(device.ok_or(Status::InvalidCaHandle)?.agent.attributes())
    }

    /// The listens for SIDR_REQs, or else those for REQs.
    pub(super) fn listens(&mut self, is_datagram: bool) -> &mut Listens {
        if is_datagram { &mut self.datagram_listens } else { &mut self.listens }
    }

    /// A random number whose low half is an unused communication ID. So neither a guess nor what is left of an earlier
    /// connection is likely to fit the ID or the first PSN of a new one.
    pub(super) fn new_comm_id(&self) -> Result<u64> {
        /// Fewer than one ID in 16,000 is ever in use.
        const TRIES: usize = 8;
        for _ in 0..TRIES {
            let random = random::draw();
            let id = random & u64::from(u32::MAX);
            if id != 0 && self.by_local_id.get(id).is_none() {
                return Ok(random);
            }
        }
        Err(Status::InsufficientResources)
    }
}
