//! Posting lists of work requests.

use iba::verbs::{DatagramTarget, Operation, Segment, SendRequest};
use ibal_abi::request::{PostOut, PostRecv, PostSend, PostSendIn, PostSrqRecv};
use ibal_abi::{HasStatus, Plain, Request, raw};

use crate::{Av, Error, File, Qp, Result, Srq, address_of};

/// A list of up to this many bytes is encoded on the stack: 9 sends or 21 receives of one segment each.
const STACK_INPUT: usize = 1024;

/// The local side of a work request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// One piece of registered memory.
    One(Segment),
    /// Pieces of registered memory, in order.
    List(&'a [Segment]),
    /// Bytes that need no registration, because they are copied when the request is posted. Only sends and
    /// RDMA writes can have them, up to the limit that the queue pair was made with.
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
    /// Inline bytes have none.
    #[inline]
    pub(crate) fn segments(&self) -> &[Segment] {
        match self {
            Self::One(segment) => std::slice::from_ref(segment),
            Self::List(segments) => segments,
            Self::Inline(_) => &[],
        }
    }
}

/// A request for a send queue.
#[derive(Clone, Copy, Debug)]
pub struct SendWr<'a> {
    /// What it does.
    pub request: SendRequest,
    /// Its local side.
    pub payload: Payload<'a>,
    /// For a datagram, its address vector and the queue pair behind that.
    pub destination: Option<(&'a Av, DatagramTarget)>,
}

impl SendWr<'_> {
    /// Without the empty ones, which hardware takes for 2 GiB.
    #[inline]
    pub(crate) fn segments(&self) -> impl Iterator<Item = &Segment> + Clone {
        self.payload.segments().iter().filter(|segment| segment.length != 0)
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

/// A work request, as an entry of a list.
trait WorkRequest {
    type Raw: Plain;

    fn raw_segments(&self) -> impl Iterator<Item = raw::LocalDs>;

    fn to_raw(&self) -> Self::Raw;
}

impl WorkRequest for SendWr<'_> {
    type Raw = raw::SendWr;

    fn raw_segments(&self) -> impl Iterator<Item = raw::LocalDs> {
        let inline = match self.payload {
            // The driver refuses anything near the largest length.
            Payload::Inline(bytes) => Some(Segment {
                address: address_of(bytes),
                length: bytes.len().try_into().unwrap_or(u32::MAX),
                lkey: 0,
            }),
            _ => None,
        };
        self.segments().copied().chain(inline).map(|segment| (&segment).into())
    }

    fn to_raw(&self) -> raw::SendWr {
        let mut raw =
            raw::SendWr { num_ds: self.raw_segments().count() as u32, ..(&self.request).into() };
        if let Payload::Inline(_) = self.payload {
            raw.send_opt |= raw::SendWr::INLINE;
        }
        if let Some((av, target)) = &self.destination {
            raw.set_datagram(av.handle, target);
        }
        raw
    }
}

impl WorkRequest for Receive<'_> {
    type Raw = raw::RecvWr;

    fn raw_segments(&self) -> impl Iterator<Item = raw::LocalDs> {
        self.into.segments().iter().map(Into::into)
    }

    fn to_raw(&self) -> raw::RecvWr {
        raw::RecvWr {
            wr_id: self.wr_id,
            num_ds: self.into.segments().len() as u32,
            ..Default::default()
        }
    }
}

#[inline]
fn check_receives(list: &[Receive<'_>]) -> Result<()> {
    if list.iter().any(|receive| matches!(receive.into, Payload::Inline(_))) {
        return Err(Error::InvalidArgument("a receive needs registered memory"));
    }
    Ok(())
}

impl File {
    /// Posts sends, with at most one ioctl. [`Error::Post`] says how far it got.
    ///
    /// The list is walked several times, and must give the same requests each time.
    #[inline]
    pub fn post_send<'a>(
        &self,
        qp: &Qp,
        list: impl Iterator<Item = SendWr<'a>> + Clone,
    ) -> Result<()> {
        self.post_sends(qp, list, false)
    }

    /// Like [`Self::post_send`]. With a ring, none is posted if one is refused, and [`Error::Post`] counts none.
    #[inline]
    pub fn post_all_or_none<'a>(
        &self,
        qp: &Qp,
        list: impl Iterator<Item = SendWr<'a>> + Clone,
    ) -> Result<()> {
        self.post_sends(qp, list, true)
    }

    #[inline]
    fn post_sends<'a>(
        &self,
        qp: &Qp,
        list: impl Iterator<Item = SendWr<'a>> + Clone,
        all_or_none: bool,
    ) -> Result<()> {
        let is_misaddressed = |work: SendWr<'_>| {
            work.destination.is_some() && !matches!(work.request.operation, Operation::Send { .. })
        };
        if list.clone().any(is_misaddressed) {
            return Err(Error::InvalidArgument("only a send can be addressed as a datagram"));
        }
        match &qp.rings {
            Some((rings, _)) => rings.post_sends(self, qp.handle, list, all_or_none),
            None => self.post::<PostSend, _>(qp.handle, list),
        }
    }

    /// Posts receives: with a ring by no ioctl, and otherwise by one. [`Error::Post`] says how far it got.
    #[inline]
    pub fn post_recv(&self, qp: &Qp, list: &[Receive<'_>]) -> Result<()> {
        check_receives(list)?;
        match &qp.rings {
            Some((rings, _)) if !list.is_empty() => rings.post_receives(self, qp.handle, list),
            _ => self.post::<PostRecv, _>(qp.handle, list.iter().copied()),
        }
    }

    /// Like [`Self::post_recv`], for a shared receive queue.
    #[inline]
    pub fn post_srq_recv(&self, srq: &Srq, list: &[Receive<'_>]) -> Result<()> {
        check_receives(list)?;
        match &srq.ring {
            Some(ring) => ring.post(list),
            None => self.post::<PostSrqRecv, _>(srq.handle, list.iter().copied()),
        }
    }

    /// Lays out the head, then the requests, then all their segments. The three post ioctls share one head.
    #[inline(never)]
    #[expect(clippy::indexing_slicing, reason = "the size has been compared with the array's")]
    fn post<R: Request<Output = PostOut>, W: WorkRequest>(
        &self,
        queue: u64,
        list: impl Iterator<Item = W> + Clone,
    ) -> Result<()> {
        let (mut count, mut segments) = (0_usize, 0_usize);
        for work in list.clone() {
            count += 1;
            segments = segments.saturating_add(work.raw_segments().count());
        }
        if count == 0 {
            return Ok(());
        }
        let (Ok(num_wr), Ok(num_ds)) = (count.try_into(), segments.try_into()) else {
            return Err(Error::InvalidArgument("the list of work requests is too long"));
        };
        let head = PostSendIn { h_qp: queue, num_wr, num_ds };
        let first_segment = size_of_val(&head) + count * size_of::<W::Raw>();
        let size = first_segment + segments * size_of::<raw::LocalDs>();

        let (mut stack, mut heap);
        let input = if size <= STACK_INPUT {
            stack = [0; STACK_INPUT];
            &mut stack[..size]
        } else {
            heap = vec![0; size];
            &mut heap[..]
        };
        let (mut request_room, mut segment_room) = input.split_at_mut(first_segment);
        append(&mut request_room, &head);
        for work in list {
            append(&mut request_room, &work.to_raw());
            work.raw_segments().for_each(|segment| append(&mut segment_room, &segment));
        }
        assert!(request_room.is_empty() && segment_room.is_empty(), "{LIST_CHANGED}");

        let output = self.device.request_with::<R>(input)?;
        output.status().map_err(|status| match count.checked_sub(output.failed_cnt as usize) {
            Some(posted) => Error::Post { posted, status, cause: self.device.take_cause(status) },
            None => Error::BadAnswer(R::NAME),
        })
    }
}

const LIST_CHANGED: &str = "a list of work requests changed while it was being posted";

/// Writes `value` at the start of `room`, and leaves the rest in `room`.
#[expect(clippy::expect_used, reason = "the room is measured from the same list")]
fn append(room: &mut &mut [u8], value: &impl Plain) {
    let bytes = value.as_bytes();
    room.split_off_mut(..bytes.len()).expect(LIST_CHANGED).copy_from_slice(bytes);
}
