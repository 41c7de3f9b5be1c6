//! A message that waits for its process to fetch it.

use access_layer::mad::{Allotment, Incoming};
use access_layer::object::{Body, Charge, Held, Kind, ObjectType, Resource};
use complib_kmode::Passive;
use complib_kmode::sync::SpinLock;
use verbs::{Result, Status};

/// How many requests a service may leave unfetched. Any peer can send them, so the quota alone is too much.
pub(super) const MAX_UNSOLICITED: u32 = 16_384;
/// About what the kernel keeps besides the message, for the quota.
const RECORD_BYTES: u64 = 512;

pub(super) struct ReceivedMad(SpinLock<Option<Received>>);

pub(super) struct Received {
    pub(super) incoming: Incoming,
    /// The element of the send that it answers, and that element's second context.
    pub(super) send: (u64, u64),
    _slot: Option<Allotment>,
    _charge: Charge,
}

impl Body for ReceivedMad {
    fn release(&self, _: Passive) {}
}

impl Kind for ReceivedMad {
    const TYPE: ObjectType = ObjectType::Mad;
    const INVALID: Status = Status::InvalidHandle;
    const QUOTA: u32 = 262_144;
}

impl ReceivedMad {
    /// Keeps a message as a child of `parent`, and gives its handle and size. This works at dispatch level.
    pub(super) fn keep<P: Kind>(
        parent: &Held<'_, P>,
        incoming: Incoming,
        send: (u64, u64),
        slot: Option<Allotment>,
    ) -> Result<(u64, u32)> {
        let size = incoming.bytes().len();
        let bytes = incoming.memory() as u64 + RECORD_BYTES;
        let charge = Charge::new(parent.object().quotas(), Resource::QueueBytes, bytes)?;
        let received = Received { incoming, send, _slot: slot, _charge: charge };
        let kept = parent.create(|_| Ok(Self(SpinLock::new(Some(received)))))?;
        Ok((kept.handle().to_raw(), size as u32))
    }

    /// The message, for the first to ask.
    pub(super) fn take(&self) -> Option<Received> {
        self.0.with(Option::take)
    }
}
