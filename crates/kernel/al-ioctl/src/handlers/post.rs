//! Posting work requests. The input is a head, the requests, and then the segments of all of them.

use core::marker::PhantomData;

use access_layer::object::Ref;
use access_layer::resource::{Av, Qp, Srq};
use ibal_abi::request::*;
use ibal_abi::{Plain, Request, ntstatus, raw};
use verbs::{DatagramTarget, Payload, QpType, Result, Segment, SendRequest, Status};

use crate::Buffers;
use crate::call::Call;
use crate::shape::{Reply, conclude, refuse};

/// The most segments in one request, whatever the adapter allows.
const MAX_SEGMENTS: usize = 32;
const SEGMENT: usize = size_of::<raw::LocalDs>();

trait WorkRequest: Plain {
    fn num_ds(&self) -> u32;
}

impl WorkRequest for raw::SendWr {
    fn num_ds(&self) -> u32 {
        self.num_ds
    }
}

impl WorkRequest for raw::SendWr32 {
    fn num_ds(&self) -> u32 {
        self.num_ds
    }
}

impl WorkRequest for raw::RecvWr {
    fn num_ds(&self) -> u32 {
        self.num_ds
    }
}

/// A send request in the layout of a 64-bit or a 32-bit program.
trait SendLayout: WorkRequest {
    fn wide(&self) -> raw::SendWr;

    /// Where it goes, if it is a datagram.
    fn destination(&self, call: &Call<'_>) -> Result<(Ref<Av>, DatagramTarget)>;
}

impl SendLayout for raw::SendWr {
    fn wide(&self) -> raw::SendWr {
        *self
    }

    fn destination(&self, call: &Call<'_>) -> Result<(Ref<Av>, DatagramTarget)> {
        let (h_av, target) = self.datagram();
        Ok((call.lookup(h_av)?, target))
    }
}

impl SendLayout for raw::SendWr32 {
    fn wide(&self) -> raw::SendWr {
        self.widen()
    }

    fn destination(&self, call: &Call<'_>) -> Result<(Ref<Av>, DatagramTarget)> {
        let (h_av, target) = self.datagram();
        Ok((call.session.instance.lookup_truncated(h_av)?, target))
    }
}

/// The requests of one ioctl. Their own pointers are never followed.
struct Batch<'a, W> {
    requests: &'a [u8],
    segments: &'a [u8],
    unposted: u32,
    kind: PhantomData<W>,
}

impl<'a, W: WorkRequest> Batch<'a, W> {
    fn requests(&self) -> impl Iterator<Item = W> + use<'a, W> {
        values(self.requests)
    }

    /// Posts the requests in order until one fails. If they claim more segments than there are, it posts none.
    fn post(&mut self, mut post: impl FnMut(&W, &[Segment]) -> Result<()>) -> Result<()> {
        if self.requests().map(|request| u64::from(request.num_ds())).sum::<u64>()
            > (self.segments.len() / SEGMENT) as u64
        {
            return Err(Status::InvalidParameter);
        }
        let mut supply = values::<raw::LocalDs>(self.segments);
        let mut room = [Segment::default(); MAX_SEGMENTS];
        for request in self.requests() {
            let segments =
                room.get_mut(..request.num_ds() as usize).ok_or(Status::InvalidMaxSge)?;
            segments
                .iter_mut()
                .zip(&mut supply)
                .for_each(|(segment, raw)| *segment = (&raw).into());
            post(&request, segments)?;
            self.unposted -= 1;
        }
        Ok(())
    }
}

fn values<T: Plain>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes.chunks_exact(size_of::<T>()).filter_map(|value| T::read_from_bytes(value).ok())
}

fn serve<R: Request<Output = PostOut>, W: WorkRequest>(
    mut buffers: Buffers<'_>,
    (num_wr, num_ds): (u32, u32),
    post: impl FnOnce(&mut Batch<'_, W>) -> Result<()>,
) -> Reply {
    let parts = buffers
        .input()
        .get(size_of::<R::Input>()..)
        .and_then(|rest| rest.split_at_checked(num_wr as usize * size_of::<W>()));
    let Some((requests, segments)) =
        parts.filter(|(_, segments)| num_wr != 0 && segments.len() == num_ds as usize * SEGMENT)
    else {
        return refuse(
            R::NAME,
            "the input does not have the size of its requests and segments",
            ntstatus::INVALID_PARAMETER,
        );
    };
    let mut batch = Batch { requests, segments, unposted: num_wr, kind: PhantomData };
    let result = post(&mut batch);
    let mut output = PostOut { status: 0, failed_cnt: batch.unposted };
    conclude::<R>(&mut output, result);
    buffers.reply(&output, 0)
}

pub(crate) fn recv(call: &mut Call<'_>, input: &PostRecvIn, buffers: Buffers<'_>) -> Reply {
    serve::<PostRecv, raw::RecvWr>(buffers, (input.num_wr, input.num_ds), |batch| {
        let qp = call.lookup::<Qp>(input.h_qp)?;
        let qp = qp.hold_ordinary()?;
        batch.post(|request, segments| qp.post_recv(request.wr_id, segments))
    })
}

pub(crate) fn srq_recv(call: &mut Call<'_>, input: &PostSrqRecvIn, buffers: Buffers<'_>) -> Reply {
    serve::<PostSrqRecv, raw::RecvWr>(buffers, (input.num_wr, input.num_ds), |batch| {
        let srq = call.lookup::<Srq>(input.h_srq)?;
        let srq = srq.hold()?;
        batch.post(|request, segments| srq.post_recv(request.wr_id, segments))
    })
}

pub(crate) fn send(call: &mut Call<'_>, input: &PostSendIn, buffers: Buffers<'_>) -> Reply {
    if call.caller.is_32_bit() {
        send_as::<raw::SendWr32>(call, input, buffers)
    } else {
        send_as::<raw::SendWr>(call, input, buffers)
    }
}

/// The two layouts' frames stay apart.
#[inline(never)]
fn send_as<W: SendLayout>(call: &Call<'_>, input: &PostSendIn, buffers: Buffers<'_>) -> Reply {
    serve::<PostSend, W>(buffers, (input.num_wr, input.num_ds), |batch| {
        let qp = call.lookup::<Qp>(input.h_qp)?;
        let held = qp.hold_ordinary()?;
        let datagrams = held.info.qp_type == QpType::UnreliableDatagram;
        // As in the original, one bad address vector keeps the whole batch out.
        if datagrams && input.num_wr > 1 {
            batch
                .requests()
                .try_for_each(|request| held.route(&request.destination(call)?.0).map(drop))?;
        }
        let mut held = Some(held);
        batch.post(|raw, segments| {
            let wide = raw.wide();
            let request = SendRequest::try_from(&wide)?;
            let destination = datagrams.then(|| raw.destination(call)).transpose()?;
            let destination = destination.as_ref().map(|(av, target)| (av, *target));
            if wide.is_inline() {
                // Gathering may wait for pages.
                held = None;
                return post_inline(call, segments, |payload| {
                    qp.hold()?.post_send(&request, payload, destination)
                });
            }
            let held = match &mut held {
                Some(held) => held,
                none => none.insert(qp.hold()?),
            };
            held.post_send(&request, Payload::Segments(segments), destination)
        })
    })
}

/// Gathers a payload from memory that need not be registered. Its buffer stays out of the usual path's frame.
#[inline(never)]
fn post_inline(
    call: &Call<'_>,
    segments: &[Segment],
    post: impl FnOnce(Payload<'_>) -> Result<()>,
) -> Result<()> {
    let mut buffer = [0; Qp::MAX_INLINE];
    let mut length = 0;
    for segment in segments {
        let end = length + segment.length as usize;
        call.read(segment.address, buffer.get_mut(length..end).ok_or(Status::InvalidSetting)?)?;
        length = end;
    }
    post(Payload::Inline(buffer.get(..length).unwrap_or_default()))
}
