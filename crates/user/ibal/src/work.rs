//! Work requests, and the lists that carry them to the driver.

use iba::verbs::{DatagramTarget, Operation, RemoteAddress, Segment, SendFlags, SendRequest};
use ibal_abi::request::{PostOut, PostSend, PostSendIn};
use ibal_abi::{HasStatus, Plain, Request, raw};
use zerocopy::IntoBytes;

use crate::object::Object;
use crate::session::address_of;
use crate::{AddressVector, Error, Result};

/// The local side of a work request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// One piece of registered memory.
    One(Segment),
    /// Pieces of registered memory, in order.
    List(&'a [Segment]),
    /// Bytes that need no registration, because they are copied when the request is posted. Only sends and
    /// RDMA writes can have them, up to the queue pair's [limit](crate::QpBuilder::inline).
    Inline(&'a [u8]),
}

impl From<Segment> for Payload<'_> {
    fn from(segment: Segment) -> Self {
        Self::One(segment)
    }
}

impl<'a> From<&'a [Segment]> for Payload<'a> {
    fn from(segments: &'a [Segment]) -> Self {
        Self::List(segments)
    }
}

impl<'a, const N: usize> From<&'a [Segment; N]> for Payload<'a> {
    fn from(segments: &'a [Segment; N]) -> Self {
        Self::List(segments)
    }
}

impl Payload<'_> {
    fn count(&self) -> usize {
        match self {
            Self::List(segments) => segments.len(),
            Self::One(_) | Self::Inline(_) => 1,
        }
    }

    fn append_to(&self, input: &mut Vec<u8>) {
        let mut append = |segment| input.extend_from_slice(raw::LocalDs::from(segment).as_bytes());
        match self {
            Self::One(segment) => append(segment),
            Self::List(segments) => segments.iter().for_each(append),
            Self::Inline(bytes) => {
                // The driver refuses anything near the largest length.
                let length = bytes.len().try_into().unwrap_or(u32::MAX);
                append(&Segment { address: address_of(*bytes), length, lkey: 0 });
            }
        }
    }
}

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

    /// Gives a completion only on failure. The request keeps its slot until a later one gives a completion.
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
}

/// A request for a receive queue.
#[derive(Clone, Copy, Debug)]
pub struct Receive<'a> {
    /// Returned in the completion.
    pub wr_id: u64,
    /// Where the message goes: registered memory. A datagram's first 40 bytes are for its route header.
    pub into: Payload<'a>,
}

pub(crate) fn post_sends(qp: &Object, list: &[Work<'_>]) -> Result<()> {
    post::<PostSend, _, _>(
        qp,
        list,
        |work| &work.payload,
        |work| {
            let mut raw =
                raw::SendWr { num_ds: work.payload.count() as u32, ..(&work.request).into() };
            if let Payload::Inline(_) = work.payload {
                raw.send_opt |= raw::SendWr::INLINE;
            }
            if let Some((av, target)) = &work.destination {
                if !matches!(work.request.operation, Operation::Send { .. }) {
                    return Err(Error::InvalidArgument(
                        "only a send can be addressed as a datagram",
                    ));
                }
                raw.set_datagram(qp.handle_of(&av.object)?, target);
            }
            Ok(raw)
        },
    )
}

pub(crate) fn post_receives<R: Request<Output = PostOut>>(
    queue: &Object,
    list: &[Receive<'_>],
) -> Result<()> {
    post::<R, _, _>(
        queue,
        list,
        |receive| &receive.into,
        |receive| match receive.into {
            Payload::Inline(_) => Err(Error::InvalidArgument("a receive needs registered memory")),
            into => Ok(raw::RecvWr {
                wr_id: receive.wr_id,
                num_ds: into.count() as u32,
                ..Default::default()
            }),
        },
    )
}

/// Lays out the head, then the requests, then all their segments. The three post requests share one head.
fn post<R: Request<Output = PostOut>, T, Raw: Plain>(
    queue: &Object,
    list: &[T],
    payload: impl Fn(&T) -> &Payload<'_>,
    to_raw: impl Fn(&T) -> Result<Raw>,
) -> Result<()> {
    if list.is_empty() {
        return Ok(());
    }
    let segments: usize = list.iter().map(|item| payload(item).count()).sum();
    let (Ok(num_wr), Ok(num_ds)) = (list.len().try_into(), segments.try_into()) else {
        return Err(Error::InvalidArgument("the list of work requests is too long"));
    };
    let head = PostSendIn { h_qp: queue.handle, num_wr, num_ds };
    let size =
        size_of_val(&head) + list.len() * size_of::<Raw>() + segments * size_of::<raw::LocalDs>();
    let mut input = Vec::with_capacity(size);
    input.extend_from_slice(head.as_bytes());
    for item in list {
        input.extend_from_slice(to_raw(item)?.as_bytes());
    }
    list.iter().for_each(|item| payload(item).append_to(&mut input));

    let output = queue.file().request_with::<R>(&input)?;
    let posted = list.len().saturating_sub(output.failed_cnt as usize);
    output.status().map_err(|status| Error::Post { posted, status })
}
