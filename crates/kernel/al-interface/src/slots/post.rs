//! Posting lists of work requests.

use access_layer::resource::{Qp, Srq};
use ibal_abi::raw::{LocalDs, RecvWr, SendWr};
use verbs::{Payload, QpType, Result, Segment, SendRequest, Status};
use zerocopy::FromBytes;

use crate::edge::Edge;
use crate::foreign::{Ptr, bytes};

/// The most segments in one request, whatever the adapter allows.
const MAX_SEGMENTS: usize = 32;

trait WorkRequest: FromBytes {
    /// The next request, the array of segments, and their number.
    fn links(&self) -> (u64, u64, u32);
}

impl WorkRequest for SendWr {
    fn links(&self) -> (u64, u64, u32) {
        (self.p_next, self.ds_array, self.num_ds)
    }
}

impl WorkRequest for RecvWr {
    fn links(&self) -> (u64, u64, u32) {
        (self.p_next, self.ds_array, self.num_ds)
    }
}

/// Posts the requests in order until one fails, whose address then goes to `failure`.
fn post_list<W: WorkRequest>(
    mut list: Ptr<W>,
    failure: Ptr<u64>,
    mut post: impl FnMut(&W, &[Segment]) -> Result<()>,
) -> Result<()> {
    list.required()?;
    let mut room = [Segment::default(); MAX_SEGMENTS];
    // A request may complete, and be used again, as soon as it is posted. So each is read once, before that.
    while let Some(request) = list.get() {
        let (next, array, count) = request.links();
        let segments = room.get_mut(..count as usize).ok_or(Status::InvalidMaxSge);
        let posted = segments.and_then(|segments| {
            for (index, segment) in segments.iter_mut().enumerate() {
                *segment = (&Ptr::<LocalDs>::at(array).element(index).read()?).into();
            }
            post(&request, segments)
        });
        posted.inspect_err(|_| failure.write(list.address()))?;
        list = Ptr::at(next);
    }
    Ok(())
}

/// Passes on a queue that is ready. Without one, the first request is the one that has failed.
fn or_first<T, W>(queue: Result<T>, list: Ptr<W>, failure: Ptr<u64>) -> Result<T> {
    queue.inspect_err(|_| failure.write(list.address()))
}

pub(crate) fn recv(edge: &Edge, h_qp: u64, list: Ptr<RecvWr>, failure: Ptr<u64>) -> Result<()> {
    let qp = or_first(edge.lookup::<Qp>(h_qp), list, failure)?;
    let qp = or_first(qp.hold_ordinary(), list, failure)?;
    post_list(list, failure, |request, segments| qp.post_recv(request.wr_id, segments))
}

pub(crate) fn srq_recv(
    edge: &Edge,
    h_srq: u64,
    list: Ptr<RecvWr>,
    failure: Ptr<u64>,
) -> Result<()> {
    let srq = or_first(edge.lookup::<Srq>(h_srq), list, failure)?;
    let srq = or_first(srq.hold(), list, failure)?;
    post_list(list, failure, |request, segments| srq.post_recv(request.wr_id, segments))
}

pub(crate) fn send(edge: &Edge, h_qp: u64, list: Ptr<SendWr>, failure: Ptr<u64>) -> Result<()> {
    let qp = or_first(edge.lookup::<Qp>(h_qp), list, failure)?;
    let qp = or_first(qp.hold_ordinary(), list, failure)?;
    let datagrams = qp.info.qp_type == QpType::UnreliableDatagram;
    post_list(list, failure, |raw, segments| {
        let (request, (h_av, target)) = (SendRequest::try_from(raw)?, raw.datagram());
        let av = datagrams.then(|| edge.lookup(h_av)).transpose()?;
        let post = |payload: Payload<'_>| {
            qp.post_send(&request, payload, av.as_ref().map(|av| (av, target)))
        };
        if raw.is_inline() {
            post_inline(segments, post)
        } else {
            post(Payload::Segments(segments))
        }
    })
}

/// Gathers a payload by virtual address. Its buffer stays out of the usual path's frame.
#[inline(never)]
fn post_inline(segments: &[Segment], post: impl FnOnce(Payload<'_>) -> Result<()>) -> Result<()> {
    let (mut buffer, mut length) = ([0; Qp::MAX_INLINE], 0);
    for segment in segments {
        let part = bytes(&segment.address, segment.length);
        let end = length + segment.length as usize;
        let place = buffer.get_mut(length..end).ok_or(Status::InvalidSetting)?;
        (part.len() == place.len())
            .then(|| place.copy_from_slice(part))
            .ok_or(Status::InvalidParameter)?;
        length = end;
    }
    post(Payload::Inline(buffer.get(..length).unwrap_or_default()))
}
