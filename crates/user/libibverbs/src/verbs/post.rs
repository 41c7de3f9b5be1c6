//! Posting lists of work requests.

use iba::verbs::{
    DatagramTarget, MAX_INLINE, Operation, RemoteAddress, Segment, SendFlags, SendRequest,
};
use ibal_sys::{Error, File, Payload, Receive, SendWr};

use super::memory::type_2_binding;
use super::{Ah, Qp, Srq};
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::pointer::{Array, Handle, Out, chosen, linked};

/// How many receives go to a queue at a time.
const RECEIVE_BATCH: usize = 16;

#[inline]
pub fn send_flags(flags: u32) -> Result<SendFlags> {
    if flags & IBV_SEND_IP_CSUM != 0 {
        return Err(Failure::not_offered("checksum offload"));
    }
    let table = [
        (IBV_SEND_FENCE, SendFlags::FENCE),
        (IBV_SEND_SIGNALED, SendFlags::SIGNALED),
        (IBV_SEND_SOLICITED, SendFlags::SOLICITED),
    ];
    Ok(table.into_iter().filter(|(theirs, _)| flags & theirs != 0).map(|(_, ours)| ours).collect())
}

#[inline]
fn operation(wr: &ibv_send_wr) -> Result<Operation> {
    let [address, second, third, fourth] = &wr.wr;
    let remote = |key| RemoteAddress { address: chosen(address), rkey: chosen(key) };
    let immediate = || Some(u32::from_be(chosen(&wr.imm_data)));
    Ok(match wr.opcode {
        IBV_WR_SEND => Operation::Send { immediate: None },
        IBV_WR_SEND_WITH_IMM => Operation::Send { immediate: immediate() },
        IBV_WR_RDMA_WRITE => Operation::RdmaWrite { remote: remote(second), immediate: None },
        IBV_WR_RDMA_WRITE_WITH_IMM => {
            Operation::RdmaWrite { remote: remote(second), immediate: immediate() }
        }
        IBV_WR_RDMA_READ => Operation::RdmaRead { remote: remote(second) },
        IBV_WR_ATOMIC_CMP_AND_SWP => Operation::CompareSwap {
            remote: remote(fourth),
            compare: chosen(second),
            swap: chosen(third),
        },
        IBV_WR_ATOMIC_FETCH_AND_ADD => {
            Operation::FetchAdd { remote: remote(fourth), add: chosen(second) }
        }
        IBV_WR_LOCAL_INV => Operation::LocalInvalidate { rkey: chosen(&wr.imm_data) },
        IBV_WR_SEND_WITH_INV => Operation::SendWithInvalidate { rkey: chosen(&wr.imm_data) },
        IBV_WR_BIND_MW => Operation::Bind(type_2_binding(
            chosen(&wr.mw),
            chosen(&wr.mw_rkey),
            &chosen(&wr.bind_info),
        )?),
        opcode => {
            return Err(Failure::invalid(format_args!(
                "the opcode {opcode} is unknown or not offered"
            )));
        }
    })
}

#[inline]
fn inline_bytes(segment: &Segment) -> Result<&[u8]> {
    Array::at(segment.address).first(segment.length)
}

/// The request, and whether its payload is inline data that has yet to be gathered from its segments.
#[inline]
fn convert<'a>(qp: &Qp, wr: &'a ibv_send_wr) -> Result<(SendWr<'a>, bool)> {
    let request = SendRequest {
        wr_id: wr.wr_id,
        operation: operation(wr)?,
        flags: send_flags(wr.send_flags)?,
    };
    let has_payload = request.operation.has_source() || request.operation.is_rd_atomic();
    let segments = wr.sg_list.first(if has_payload { wr.num_sge } else { 0 })?;
    // As on Linux's adapters, the flag means nothing to a read or an atomic.
    let is_inline = wr.send_flags & IBV_SEND_INLINE != 0 && request.operation.has_source();
    let payload = match segments {
        [segment] if is_inline => Payload::Inline(inline_bytes(segment)?),
        _ => Payload::List(segments),
    };
    let destination =
        if qp.init.qp_type == IBV_QPT_UD && matches!(request.operation, Operation::Send { .. }) {
            let (ah, [remote_qp, remote_qkey]) =
                (given(chosen::<Option<Handle<Ah>>, _>(&wr.wr[0]), "wr.ud.ah")?, chosen(&wr.wr[1]));
            Some((&ah.get().av, DatagramTarget { remote_qp, remote_qkey, pkey_index: 0 }))
        } else {
            None
        };
    Ok((SendWr { request, payload, destination }, is_inline && segments.len() > 1))
}

/// How many of `all` requests are in their queue.
#[inline]
fn posted_of(outcome: &ibal_sys::Result<()>, all: usize) -> usize {
    match *outcome {
        Ok(()) => all,
        Err(Error::Post { posted, .. }) => posted,
        Err(_) => 0,
    }
}

impl Qp {
    /// Whether a send that succeeds has a completion.
    pub fn signals(&self, flags: SendFlags) -> bool {
        self.queues.sizes.sq_signaled || flags.contains(SendFlags::SIGNALED)
    }

    #[inline]
    pub fn post_sends<'a>(
        &self,
        file: &File,
        list: impl Iterator<Item = SendWr<'a>> + Clone,
        all_or_none: bool,
    ) -> ibal_sys::Result<()> {
        let Some((mut tags, queue)) = self.tags(false) else {
            return match all_or_none {
                true => file.post_all_or_none(&self.queues, list),
                false => file.post_send(&self.queues, list),
            };
        };
        let tagged = list
            .clone()
            .zip(tags.next()..)
            .map(|(work, wr_id)| SendWr { request: SendRequest { wr_id, ..work.request }, ..work });
        let outcome = file.post_send(&self.queues, tagged);
        for SendWr { request, .. } in list.take(posted_of(&outcome, usize::MAX)) {
            tags.record(queue, request.wr_id, self.signals(request.flags));
        }
        outcome
    }

    #[inline]
    fn post_receives(&self, file: &File, list: &[Receive<'_>]) -> ibal_sys::Result<()> {
        let Some((mut tags, queue)) = self.tags(true) else {
            return file.post_recv(&self.queues, list);
        };
        let tagged = list.iter().zip(tags.next()..).map(|(&it, wr_id)| Receive { wr_id, ..it });
        let outcome = file.post_recv(&self.queues, &Vec::from_iter(tagged));
        let posted = list.iter().take(posted_of(&outcome, list.len()));
        posted.for_each(|receive| tags.record(queue, receive.wr_id, true));
        outcome
    }
}

#[cold]
fn post_gathered(qp: &Qp, wr: &ibv_send_wr) -> Result<()> {
    let ((work, _), mut bytes, mut length) = (convert(qp, wr)?, [0; MAX_INLINE], 0);
    for segment in wr.sg_list.first(wr.num_sge)? {
        let room = bytes.get_mut(length..length + segment.length as usize);
        let room =
            room.ok_or_else(|| Failure::invalid("the inline data is longer than max_inline_data"))?;
        room.copy_from_slice(inline_bytes(segment)?);
        length += room.len();
    }
    let payload = Payload::Inline(bytes.get(..length).ok_or_else(Failure::bug)?);
    Ok(qp.post_sends(qp.file()?, [SendWr { payload, ..work }].into_iter(), false)?)
}

/// Has `post_some` take the list piece by piece. That counts the requests that it has posted, also when it fails.
#[inline]
fn post_list<W>(
    function: &str,
    (mut rest, bad): (Option<&W>, Out<*const W>),
    next: fn(&W) -> *const W,
    post_some: impl Fn(&W, &mut usize) -> Result<()>,
) -> i32 {
    call::errno(function, || {
        while let Some(first) = rest {
            let mut posted = 0;
            let outcome = post_some(first, &mut posted);
            rest = linked(rest, next).nth(posted);
            // A program that passes no place for it still gets the error.
            outcome.inspect_err(|_| _ = bad.set(rest.unwrap_or(first)))?;
        }
        Ok(())
    })
}

#[inline]
fn counted(outcome: ibal_sys::Result<()>, all: usize, posted: &mut usize) -> Result<()> {
    *posted = posted_of(&outcome, all);
    Ok(outcome?)
}

pub extern "C" fn post_send(
    qp: Handle<Qp>,
    list: Option<&ibv_send_wr>,
    bad: Out<*const ibv_send_wr>,
) -> i32 {
    let next = |wr: &ibv_send_wr| wr.next;
    post_list("ibv_post_send", (list, bad), next, |first, posted| {
        // A longer list is converted each time that it is walked.
        if first.next.is_null()
            && let (work, false) = convert(&qp, first)?
        {
            return counted(qp.post_sends(qp.file()?, [work].into_iter(), false), 1, posted);
        }
        let plain = |wr| {
            convert(&qp, wr).ok().filter(|(_, must_gather)| !must_gather).map(|(work, _)| work)
        };
        let run = linked(Some(first), next).map_while(plain);
        match run.clone().count() {
            // This also gives the error of a request that is wrong.
            0 => post_gathered(&qp, first).map(|()| *posted = 1),
            count => counted(qp.post_sends(qp.file()?, run, false), count, posted),
        }
    })
}

#[inline]
fn post_receives(
    function: &str,
    list: (Option<&ibv_recv_wr>, Out<*const ibv_recv_wr>),
    post: impl Fn(&[Receive<'_>]) -> Result<ibal_sys::Result<()>>,
) -> i32 {
    let next = |wr: &ibv_recv_wr| wr.next;
    let convert = |wr: &ibv_recv_wr| {
        wr.sg_list.first(wr.num_sge).map(|it| Receive { wr_id: wr.wr_id, into: Payload::List(it) })
    };
    post_list(function, list, next, |first, posted| {
        if first.next.is_null() {
            return counted(post(&[convert(first)?])?, 1, posted);
        }
        let (mut batch, mut count) = ([convert(first)?; RECEIVE_BATCH], 0);
        for (place, receive) in
            batch.iter_mut().zip(linked(Some(first), next).map_while(|wr| convert(wr).ok()))
        {
            (*place, count) = (receive, count + 1);
        }
        counted(post(batch.get(..count).ok_or_else(Failure::bug)?)?, count, posted)
    })
}

pub extern "C" fn post_recv(
    qp: Handle<Qp>,
    list: Option<&ibv_recv_wr>,
    bad: Out<*const ibv_recv_wr>,
) -> i32 {
    post_receives("ibv_post_recv", (list, bad), |batch| Ok(qp.post_receives(qp.file()?, batch)))
}

pub extern "C" fn post_srq_recv(
    srq: Handle<Srq>,
    list: Option<&ibv_recv_wr>,
    bad: Out<*const ibv_recv_wr>,
) -> i32 {
    post_receives("ibv_post_srq_recv", (list, bad), |batch| {
        Ok(srq.pd.context.file()?.post_srq_recv(&srq.queue, batch))
    })
}
