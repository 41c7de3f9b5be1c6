//! Shared receive queues (section 10.2.9).

use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use complib_kmode::sync::{Mutex, SpinLock};
use verbs::{
    EventCode, EventSink, OrNoMemory, Resource, Result, Segment, Srq, SrqAttr, SrqModify, Status,
    Vendor,
};

use super::{ReceiveQueue, RecvWqe, queue_size};
use crate::TAG;
use crate::device::{Counted, Device, Owned, kind};
use crate::notifier::Notifier;
use crate::pd::{PdId, ProtectionDomain};

#[repr(align(64))]
pub struct SharedQueue {
    /// The domain of the memory that its receives name.
    pub pd: PdId,
    pub max_segments: u32,
    state: SpinLock<State>,
    notifier: Notifier,
}

struct State {
    receives: ReceiveQueue,
    limit: u32,
}

impl SharedQueue {
    pub fn posted(&self) -> u32 {
        self.state.with(|state| state.receives.posted())
    }

    /// As [`ReceiveQueue::take`].
    pub fn take(&self, receive: &mut RecvWqe) -> bool {
        self.state.with(|state| {
            let taken = state.receives.take(receive);
            if state.receives.posted() < state.limit {
                state.limit = 0;
                self.notifier.raise(EventCode::SrqLimitReached);
            }
            taken
        })
    }
}

pub struct SrqHandle {
    device: Counted<{ kind::SRQ }>,
    pub queue: Arc<SharedQueue>,
    modifying: Mutex<()>,
}

impl SrqHandle {
    pub fn new(pd: &ProtectionDomain, attr: &SrqAttr, events: Arc<dyn EventSink>) -> Result<Self> {
        if attr.max_wr == 0 {
            return Err(Status::InvalidMaxWrs);
        }
        let device = Counted::new(&pd.device)?;
        let receives = ReceiveQueue::new(attr.max_wr, attr.max_sge)?;
        let queue = SharedQueue {
            pd: pd.id,
            max_segments: receives.max_segments(),
            state: SpinLock::new(State { receives, limit: 0 }),
            notifier: Notifier::new(events)?,
        };
        Ok(Self {
            device,
            queue: Arc::try_new(TAG, queue).or_no_memory()?,
            modifying: Mutex::new(()),
        })
    }
}

impl Owned for SrqHandle {
    const FOREIGN: Status = Status::InvalidSrqHandle;

    fn device(&self) -> &Device {
        &self.device
    }
}

impl Resource for SrqHandle {
    fn destroy(&self, passive: Passive) {
        self.queue.notifier.close(passive);
    }
}

impl Srq for SrqHandle {
    fn query(&self, _: Passive, _: Vendor<'_>) -> Result<SrqAttr> {
        let max_sge = self.queue.max_segments;
        Ok(self.queue.state.with(|state| SrqAttr {
            max_wr: state.receives.depth(),
            max_sge,
            srq_limit: state.limit,
        }))
    }

    fn modify(&self, passive: Passive, change: &SrqModify, _: Vendor<'_>) -> Result<()> {
        let queue = &self.queue;
        // It stays outside the lock, so that a refusal does not free it at dispatch level.
        let mut resize = match change.max_wr {
            Some(0) => return Err(Status::InvalidMaxWrs),
            Some(depth) => {
                Some((depth, ReceiveQueue::room(queue_size(depth, 1)?.0, queue.max_segments)?))
            }
            None => None,
        };
        let _modifying = self.modifying.lock(passive);
        queue.state.with(|state| {
            let depth = change.max_wr.unwrap_or(state.receives.depth());
            let limit = change.srq_limit.unwrap_or(state.limit);
            if depth < state.receives.posted() {
                return Err(Status::InvalidSrqSize);
            }
            if limit > depth {
                return Err(Status::InvalidSetting);
            }
            state.limit = limit;
            if let Some((depth, room)) = resize.take() {
                state.receives.begin_resize(depth, room);
            }
            Ok(())
        })?;
        while change.max_wr.is_some()
            && queue.state.with(|state| state.receives.continue_resize()).is_none()
        {}
        Ok(())
    }

    fn post_recv(&self, wr_id: u64, segments: &[Segment]) -> Result<()> {
        self.queue.state.with(|state| state.receives.post(wr_id, segments))
    }
}
