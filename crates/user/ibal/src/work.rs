//! Requests for send queues.

use iba::verbs::{DatagramTarget, Operation, RemoteAddress, Segment, SendFlags, SendRequest};
use ibal_sys::SendWr;

use crate::{AddressVector, Payload};

/// A request for a send queue. It gives a completion with its `wr_id` unless it is made
/// [unsignaled](Self::unsignaled).
#[derive(Clone, Copy)]
#[must_use = "a work request does nothing until it is posted"]
pub struct Work<'a> {
    request: SendRequest,
    payload: Payload<'a>,
    destination: Option<(&'a AddressVector, DatagramTarget)>,
}

impl<'a> Work<'a> {
    fn new(wr_id: u64, operation: Operation, payload: impl Into<Payload<'a>>) -> Self {
        let request = SendRequest { wr_id, operation, flags: SendFlags::SIGNALED };
        Self { request, payload: payload.into(), destination: None }
    }

    /// Sends `from` to the peer's next receive.
    pub fn send(wr_id: u64, from: impl Into<Payload<'a>>) -> Self {
        Self::new(wr_id, Operation::Send { immediate: None }, from)
    }

    /// Like [`Self::send`], with a value for the peer's completion.
    pub fn send_with_immediate(wr_id: u64, from: impl Into<Payload<'a>>, immediate: u32) -> Self {
        Self::new(wr_id, Operation::Send { immediate: Some(immediate) }, from)
    }

    /// Like [`Self::send`], and the peer unbinds the type 2 window with this key. Only for RC.
    pub fn send_with_invalidate(wr_id: u64, from: impl Into<Payload<'a>>, rkey: u32) -> Self {
        Self::new(wr_id, Operation::SendWithInvalidate { rkey }, from)
    }

    /// Unbinds the type 2 window with this key, which the queue pair has bound.
    pub fn invalidate(wr_id: u64, rkey: u32) -> Self {
        Self::new(wr_id, Operation::LocalInvalidate { rkey }, &[])
    }

    /// Writes `from` to the peer's memory.
    pub fn write(wr_id: u64, from: impl Into<Payload<'a>>, to: RemoteAddress) -> Self {
        Self::new(wr_id, Operation::RdmaWrite { remote: to, immediate: None }, from)
    }

    /// Like [`Self::write`], and completes one of the peer's receives with a value.
    pub fn write_with_immediate(
        wr_id: u64,
        from: impl Into<Payload<'a>>,
        to: RemoteAddress,
        immediate: u32,
    ) -> Self {
        Self::new(wr_id, Operation::RdmaWrite { remote: to, immediate: Some(immediate) }, from)
    }

    /// Reads the peer's memory into `into`.
    pub fn read(wr_id: u64, into: impl Into<Payload<'a>>, from: RemoteAddress) -> Self {
        Self::new(wr_id, Operation::RdmaRead { remote: from }, into)
    }

    /// Stores `swap` in 8 aligned bytes of the peer's memory if they hold `compare`. `old` gets what they held.
    pub fn compare_swap(
        wr_id: u64,
        old: Segment,
        remote: RemoteAddress,
        compare: u64,
        swap: u64,
    ) -> Self {
        Self::new(wr_id, Operation::CompareSwap { remote, compare, swap }, old)
    }

    /// Adds to 8 aligned bytes of the peer's memory. `old` gets what they held.
    pub fn fetch_add(wr_id: u64, old: Segment, remote: RemoteAddress, add: u64) -> Self {
        Self::new(wr_id, Operation::FetchAdd { remote, add }, old)
    }

    /// Gives a completion only on failure. The request keeps its slot until a later one's completion has been polled.
    pub fn unsignaled(mut self) -> Self {
        self.request.flags.remove(SendFlags::SIGNALED);
        self
    }

    /// Starts only after all earlier reads and atomic operations have ended.
    pub fn fenced(mut self) -> Self {
        self.request.flags.insert(SendFlags::FENCE);
        self
    }

    /// Notifies a peer whose queue is armed with [`Notify::Solicited`](crate::Notify::Solicited).
    pub fn solicited(mut self) -> Self {
        self.request.flags.insert(SendFlags::SOLICITED);
        self
    }

    /// Addresses a datagram to a queue pair behind `av`. A multicast group's queue pair is 0xFFFFFF.
    pub fn to(mut self, av: &'a AddressVector, remote_qp: u32, remote_qkey: u32) -> Self {
        self.destination = Some((av, DatagramTarget { remote_qp, remote_qkey, pkey_index: 0 }));
        self
    }

    /// The address vector of a datagram.
    pub(crate) fn av(&self) -> Option<&'a AddressVector> {
        self.destination.map(|(av, _)| av)
    }

    #[inline]
    pub(crate) fn to_send_wr(self) -> SendWr<'a> {
        let destination = self.destination.map(|(av, target)| (&av.route, target));
        SendWr { request: self.request, payload: self.payload, destination }
    }
}
