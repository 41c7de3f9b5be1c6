//! Posting lists of work requests.

use iba::verbs::{DatagramTarget, Operation, Segment, SendRequest};
use ibal_abi::request::{PostOut, PostRecv, PostSend, PostSendIn, PostSrqRecv};
use ibal_abi::{HasStatus, Plain, Request, raw};

use crate::{Error, File, Result, address_of};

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
    fn count(&self) -> usize {
        match self {
            Self::List(segments) => segments.len(),
            Self::One(_) | Self::Inline(_) => 1,
        }
    }

    fn append_to(&self, room: &mut &mut [u8]) {
        match self {
            Self::One(segment) => append(room, &raw::LocalDs::from(segment)),
            Self::List(segments) => {
                for segment in *segments {
                    append(room, &raw::LocalDs::from(segment));
                }
            }
            Self::Inline(bytes) => {
                // The driver refuses anything near the largest length.
                let length = bytes.len().try_into().unwrap_or(u32::MAX);
                let segment = Segment { address: address_of(*bytes), length, lkey: 0 };
                append(room, &raw::LocalDs::from(&segment));
            }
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
    /// For a datagram, the handle of its address vector and the queue pair behind that.
    pub destination: Option<(u64, DatagramTarget)>,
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

    fn payload(&self) -> &Payload<'_>;

    fn to_raw(&self) -> Result<Self::Raw>;
}

impl WorkRequest for SendWr<'_> {
    type Raw = raw::SendWr;

    fn payload(&self) -> &Payload<'_> {
        &self.payload
    }

    fn to_raw(&self) -> Result<raw::SendWr> {
        let mut raw = raw::SendWr { num_ds: self.payload.count() as u32, ..(&self.request).into() };
        if let Payload::Inline(_) = self.payload {
            raw.send_opt |= raw::SendWr::INLINE;
        }
        if let Some((h_av, target)) = &self.destination {
            if !matches!(self.request.operation, Operation::Send { .. }) {
                return Err(Error::InvalidArgument("only a send can be addressed as a datagram"));
            }
            raw.set_datagram(*h_av, target);
        }
        Ok(raw)
    }
}

impl WorkRequest for Receive<'_> {
    type Raw = raw::RecvWr;

    fn payload(&self) -> &Payload<'_> {
        &self.into
    }

    fn to_raw(&self) -> Result<raw::RecvWr> {
        if let Payload::Inline(_) = self.into {
            return Err(Error::InvalidArgument("a receive needs registered memory"));
        }
        let num_ds = self.into.count() as u32;
        Ok(raw::RecvWr { wr_id: self.wr_id, num_ds, ..Default::default() })
    }
}

impl File {
    /// Posts sends with one ioctl. [`Error::Post`] says how far it got.
    ///
    /// The list is walked twice, and must give the same requests both times.
    pub fn post_send<'a>(
        &self,
        h_qp: u64,
        list: impl Iterator<Item = SendWr<'a>> + Clone,
    ) -> Result<()> {
        self.post::<PostSend, _>(h_qp, list)
    }

    /// Posts receives with one ioctl. [`Error::Post`] says how far it got.
    pub fn post_recv(&self, h_qp: u64, list: &[Receive<'_>]) -> Result<()> {
        self.post::<PostRecv, _>(h_qp, list.iter().copied())
    }

    /// Like [`Self::post_recv`], for a shared receive queue.
    pub fn post_srq_recv(&self, h_srq: u64, list: &[Receive<'_>]) -> Result<()> {
        self.post::<PostSrqRecv, _>(h_srq, list.iter().copied())
    }

    /// Lays out the head, then the requests, then all their segments. The three post ioctls share one head.
    fn post<R: Request<Output = PostOut>, W: WorkRequest>(
        &self,
        queue: u64,
        list: impl Iterator<Item = W> + Clone,
    ) -> Result<()> {
        let (mut count, mut segments) = (0_usize, 0_usize);
        for work in list.clone() {
            count += 1;
            segments = segments.saturating_add(work.payload().count());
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
            append(&mut request_room, &work.to_raw()?);
            work.payload().append_to(&mut segment_room);
        }
        assert!(request_room.is_empty() && segment_room.is_empty(), "{LIST_CHANGED}");

        let output = self.device.request_with::<R>(input)?;
        output.status().map_err(|status| match count.checked_sub(output.failed_cnt as usize) {
            Some(posted) => Error::Post { posted, status },
            None => Error::BadAnswer(R::NAME),
        })
    }
}

const LIST_CHANGED: &str = "a list of work requests changed while it was being posted";

/// Writes `value` at the start of `room`, and leaves the rest in `room`.
fn append(room: &mut &mut [u8], value: &impl Plain) {
    let bytes = value.as_bytes();
    room.split_off_mut(..bytes.len()).expect(LIST_CHANGED).copy_from_slice(bytes);
}
