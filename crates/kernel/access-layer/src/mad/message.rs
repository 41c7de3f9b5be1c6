//! What clients hand in and get back.

use core::time::Duration;

use complib_kmode::mem::Vec;
use complib_kmode::{OrBug, bug_on};
use iba::mad::{Class, Header, MAD_SIZE, Mad, rmpp};
use iba::packet::Grh;
use verbs::{
    Cause, CompletionStatus, DatagramSource, Field, OrNoMemory, OrRefuse, Result, Status, refuse,
};
use zerocopy::{IntoBytes, transmute_mut, transmute_ref};

use super::{Address, TAG};

/// The longest message, in either direction. The node records of a subnet with every LID in use take a third.
pub const MAX_MESSAGE: usize = 16 << 20;
/// The largest message that a DPC frees. More than a page goes back to the memory manager, page by page.
const MAX_SHORT: usize = 4096;

/// A message of any length, padded with zeros so that it begins with a whole datagram.
pub(super) struct Message {
    padded: Vec<u8>,
    length: usize,
}

impl Message {
    pub(super) fn zeroed(length: usize) -> Result<Self> {
        Ok(Self { padded: Vec::try_filled(TAG, length.max(MAD_SIZE), 0).or_no_memory()?, length })
    }

    pub(super) fn copy_of(mad: &Mad) -> Result<Self> {
        let padded = Vec::try_from_slice(TAG, mad.as_bytes()).or_no_memory()?;
        Ok(Self { padded, length: MAD_SIZE })
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.padded.get(..self.length).or_bug("a message exceeds its memory").unwrap_or_default()
    }

    /// What follows the headers that each RMPP segment repeats. A client may leave out the end of those.
    pub(super) fn rmpp_data(&self) -> &[u8] {
        self.bytes().get(rmpp::header_size(self.mad().header.class)..).unwrap_or_default()
    }

    /// The memory that it holds.
    pub(super) fn capacity(&self) -> usize {
        self.padded.capacity()
    }

    /// Whether it must be freed at passive level.
    pub(super) fn is_long(&self) -> bool {
        self.capacity() > MAX_SHORT
    }

    /// Takes the memory of a message that is not used again.
    pub(super) fn take_memory(&mut self) -> Vec<u8> {
        self.padded.take()
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        self.padded
            .get_mut(..self.length)
            .or_bug("a message exceeds its memory")
            .unwrap_or_default()
    }

    /// The first datagram. After a bug it is all zeros, and is dropped for its base version.
    pub(super) fn mad(&self) -> &Mad {
        let first = self.padded.first_chunk().or_bug("a message is not padded");
        transmute_ref!(first.unwrap_or(&[0; MAD_SIZE]))
    }

    pub(super) fn mad_mut(&mut self) -> Result<&mut Mad> {
        let first = self.padded.first_chunk_mut::<MAD_SIZE>().or_bug("a message is not padded");
        Ok(transmute_mut!(first.ok_or(Status::Error)?))
    }

    pub(super) fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
        for byte in self.padded.iter_mut().skip(self.length) {
            *byte = 0;
        }
    }

    /// Lengthens a message that has no padding.
    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if bug_on!(self.length != self.padded.len(), "data is appended to a message's padding") {
            return Err(Status::Error);
        }
        self.padded.try_extend_from_slice(bytes).or_no_memory()?;
        self.length = self.padded.len();
        Ok(())
    }
}

/// How long to wait for an answer, and how often to ask again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    /// The wait after the first attempt. Zero is refused.
    pub timeout: Duration,
    /// Each further wait is twice as long, up to this.
    pub ceiling: Duration,
    /// Attempts after the first.
    pub retries: u32,
}

impl Retry {
    /// The same wait after each of `retries` + 1 attempts.
    pub const fn new(timeout: Duration, retries: u32) -> Self {
        Self { timeout, ceiling: timeout, retries }
    }

    /// From the original's two fields. A negative timeout, once negated, has the first wait in its low half
    /// and the ceiling in its high half.
    pub fn from_raw(timeout_ms: u32, retries: u32) -> Self {
        let millis = |count: u32| Duration::from_millis(count.into());
        if timeout_ms.cast_signed() >= 0 {
            return Self::new(millis(timeout_ms), retries);
        }
        let halves = timeout_ms.wrapping_neg();
        let ceiling = if halves >> 16 == 0 { 0x7FFF } else { halves >> 16 };
        Self { timeout: millis(halves & 0xFFFF), ceiling: millis(ceiling), retries }
    }

    /// Refuses a timeout of 0.
    pub(crate) fn check(&self) -> Result<()> {
        if self.timeout.is_zero() {
            let cause = Cause::TooLow { field: Field::TimeoutMs, value: 0, least: 1 };
            return Err(refuse(Status::InvalidSetting, cause));
        }
        Ok(())
    }

    /// Uses up one attempt, if any is left.
    pub(super) fn again(&mut self) -> Option<()> {
        self.retries = self.retries.checked_sub(1)?;
        self.timeout = self.timeout.saturating_mul(2).min(self.ceiling).max(self.timeout);
        Some(())
    }
}

/// Whom a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// A given port. The adapter is given an address vector for each packet, until that has left.
    Port(Address),
    /// The subnet manager, wherever it is at each attempt. An attempt while there is none is lost.
    Manager,
    /// The sending port's own agents, whatever route the datagram holds.
    Local,
}

/// A message to send.
pub struct Outgoing {
    pub(super) message: Message,
    /// Whom it is for.
    pub destination: Destination,
    /// Whether the send lasts until a response comes.
    pub expects_response: bool,
    /// For the response, and for RMPP's acknowledgements, where zeros stand for 5 s and 5 retries.
    pub retry: Retry,
    /// Whether to use RMPP even if the class and method do not call for it.
    pub rmpp: bool,
}

impl Outgoing {
    /// One datagram, whose send ends when it has left.
    pub fn new(mad: &Mad, destination: Destination) -> Result<Self> {
        Ok(Self::of(Message::copy_of(mad)?, destination))
    }

    /// A message of `length` zeros, to be filled through [`bytes_mut`](Self::bytes_mut).
    pub fn zeroed(length: usize, destination: Destination) -> Result<Self> {
        Self::check_length(length)?;
        Ok(Self::of(Message::zeroed(length)?, destination))
    }

    /// Refuses a length that has no room for a header, or exceeds [`MAX_MESSAGE`], with `InvalidSetting`.
    pub fn check_length(length: usize) -> Result<()> {
        let (field, value, least) = (Field::MadLength, length as u64, size_of::<Header>() as u64);
        if value < least {
            return Err(refuse(Status::InvalidSetting, Cause::TooLow { field, value, least }));
        }
        field.at_most(value, MAX_MESSAGE as u64, Status::InvalidSetting).or_refuse().map(drop)
    }

    fn of(message: Message, destination: Destination) -> Self {
        let retry = Retry::new(Duration::ZERO, 0);
        Self { message, destination, expects_response: false, retry, rmpp: false }
    }

    /// Makes the send last until a response comes.
    #[must_use]
    pub fn awaiting(self, retry: Retry) -> Self {
        Self { expects_response: true, retry, ..self }
    }

    /// The whole message, with its headers once.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.message.bytes_mut()
    }
}

/// A message that has arrived.
pub struct Incoming {
    pub(super) message: Message,
    /// Who sent it.
    pub source: DatagramSource,
    /// The global route header of its first packet.
    pub grh: Option<Grh>,
    /// The immediate data of that packet.
    pub immediate: Option<u32>,
}

impl Incoming {
    /// A response that the access layer gives in a peer's place.
    pub(crate) fn synthetic(mad: &Mad) -> Result<Self> {
        let (message, source) = (Message::copy_of(mad)?, DatagramSource::default());
        Ok(Self { message, source, grh: None, immediate: None })
    }

    /// The whole message, with its headers once. Only RMPP makes it longer or shorter than a datagram.
    pub fn bytes(&self) -> &[u8] {
        self.message.bytes()
    }

    /// The memory that it holds, which after reassembly can be twice its length.
    pub fn memory(&self) -> usize {
        self.message.capacity()
    }

    /// The start of the message, padded with zeros if need be.
    pub fn mad(&self) -> &Mad {
        self.message.mad()
    }

    /// Where an answer goes.
    pub fn reply_address(&self) -> Address {
        Address::back_to(&self.source, self.grh.as_ref())
    }

    /// Whether it comes from the port that `request` went to.
    pub(super) fn is_from(&self, sent_to: &Address, request: &Mad) -> bool {
        if request.header.class == Class::SUBNET_DIRECTED {
            return super::route::same_path(request.view(), self.mad().view());
        }
        let gid = sent_to.grh.map(|route| route.dest_gid).filter(|gid| !gid.is_multicast());
        sent_to.unicast_lid().is_none_or(|lid| lid == self.source.remote_lid)
            && gid.zip(self.grh).is_none_or(|(gid, grh)| gid == grh.sgid)
    }
}

/// Names a send to its agent. It is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendId(pub u64);

/// How a send has ended.
pub struct Finished {
    /// Which send.
    pub id: SendId,
    /// `Success`, `TimeoutRetryErr`, `Canceled` (also by the peer's RMPP), `LocalLenErr` for a response beyond
    /// the limit, `LocalOpErr` for an impossible route, or the adapter's error.
    pub status: CompletionStatus,
    /// The response, whose transaction ID has zeros in its high half.
    pub response: Option<Incoming>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waits(mut retry: Retry) -> [Option<u128>; 5] {
        let first = retry.timeout.as_millis();
        core::array::from_fn(|attempt| match attempt {
            0 => Some(first),
            _ => retry.again().map(|()| retry.timeout.as_millis()),
        })
    }

    #[test]
    fn only_a_negative_timeout_backs_off() {
        assert_eq!(waits(Retry::from_raw(70, 2)), [Some(70), Some(70), Some(70), None, None]);
        let capped = Retry::from_raw((500_u32 << 16 | 100).wrapping_neg(), 9);
        assert_eq!(waits(capped), [100, 200, 400, 500, 500].map(Some));
        let open = Retry::from_raw(10_000_u32.wrapping_neg(), 9);
        assert_eq!(waits(open), [10_000, 20_000, 32_767, 32_767, 32_767].map(Some));
    }
}
