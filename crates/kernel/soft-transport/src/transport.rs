//! What all the adapters of one transport share: their ports, their tables, and each processor's caches.

use complib_kmode::mem::{AllocError, Arc, Vec};
use complib_kmode::sync::{Mutex, SpinLock};
use complib_kmode::{OrBug, Share};
use iba::packet::MAX_PAYLOAD;

use crate::memory::{KeyCache, Keys};
use crate::multicast::ByGroup;
use crate::qp::{ByKey, ByPeer};
use crate::table::{Cache, Table};
use crate::wait_queue::WaitQueue;
use crate::{PerProcessor, Port, PortId, StrictMode, TAG};

/// The transport of one or more [`Device`](crate::Device)s. QP numbers and keys are unique across them.
pub struct SoftTransport {
    ports: Vec<PortEntry>,
    /// Strict mode.
    pub strict: StrictMode,
    /// Of the QPs that have been given none.
    pub(crate) share: Arc<Share>,
    pub(crate) qps: Table<ByKey>,
    /// The connected QPs of a RoCE port, by the address and the number of their peers.
    pub(crate) peers: Table<ByPeer>,
    pub(crate) claiming: Mutex<()>,
    pub(crate) keys: Keys,
    pub(crate) attachments: Table<ByGroup>,
    pub(crate) tx: PerProcessor<SpinLock<TxState>>,
    pub(crate) rx: PerProcessor<SpinLock<RxState>>,
}

pub(crate) struct PortEntry {
    pub port: Arc<dyn Port>,
    pub waiters: Arc<WaitQueue>,
}

/// Locked from the making of a packet until its port has returned, so its payload may be borrowed from `keys`.
pub(crate) struct TxState {
    pub keys: KeyCache,
    /// Holds a payload that cannot be borrowed: inline data, or bytes from several segments or through a window.
    pub scratch: Vec<u8>,
    /// The most payload that this step may move.
    pub step_bytes: u32,
}

/// Locked while a QP takes a packet.
pub(crate) struct RxState {
    pub qps: Cache<ByKey>,
    pub keys: KeyCache,
}

impl SoftTransport {
    /// A transport whose [`PortId`]s count through `ports`.
    #[inline(never)]
    pub fn new(ports: &[Arc<dyn Port>]) -> Result<Arc<Self>, AllocError> {
        let mut entries = Vec::new(TAG);
        for port in ports {
            entries.try_push(PortEntry { port: port.clone(), waiters: WaitQueue::new()? })?;
        }
        let tx = || {
            let scratch = Vec::try_filled(TAG, MAX_PAYLOAD, 0)?;
            Ok(SpinLock::new(TxState { keys: KeyCache::new()?, scratch, step_bytes: 0 }))
        };
        let rx = || Ok(SpinLock::new(RxState { qps: Cache::new()?, keys: KeyCache::new()? }));
        let transport = Self {
            ports: entries,
            strict: StrictMode::new()?,
            share: Share::try_new()?,
            qps: Table::new()?,
            peers: Table::new()?,
            claiming: Mutex::new(()),
            keys: Keys::new()?,
            attachments: Table::new()?,
            tx: PerProcessor::new(tx)?,
            rx: PerProcessor::new(rx)?,
        };
        Arc::try_new(TAG, transport)
    }

    /// Lets the QPs that found a port [busy](crate::Transmitted::Busy) try again, in a DPC.
    pub fn wake(&self, port: PortId) {
        if let Some(entry) = self.port(port) {
            WaitQueue::wake(&entry.waiters);
        }
    }

    #[inline]
    pub(crate) fn port(&self, id: PortId) -> Option<&PortEntry> {
        self.ports.get(usize::from(id.0)).or_bug("a port ID names no port")
    }

    /// Visits each processor's state. Like `synchronize_rcu`, it returns only when every transmit and every receive
    /// that was running at the call is over.
    pub(crate) fn for_each_processor(
        &self,
        mut visit_tx: impl FnMut(&mut TxState) + Send,
        mut visit_rx: impl FnMut(&mut RxState) + Send,
    ) {
        self.tx.iter().for_each(|tx| tx.with(&mut visit_tx));
        self.rx.iter().for_each(|rx| rx.with(&mut visit_rx));
    }

    /// [`Self::for_each_processor`], only for its wait.
    pub(crate) fn synchronize(&self) {
        self.for_each_processor(|_| (), |_| ());
    }

    /// Takes a key out of every cache, which ends all use of its memory.
    pub(crate) fn evict_key(&self, key: u32) {
        self.for_each_processor(|tx| tx.keys.evict(key), |rx| rx.keys.evict(key));
    }
}
