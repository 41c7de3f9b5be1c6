//! Polling, into an array and through the extended CQ.

use std::sync::atomic::Ordering::Relaxed;

use iba::verbs::{CompletionStatus, CompletionType, WorkCompletion};

use super::Cq;
use crate::abi::*;
use crate::call::{self, Failure, Result};
use crate::pointer::{Handle, Out};

#[inline]
fn status_of(status: CompletionStatus) -> u32 {
    use CompletionStatus::*;
    match status {
        Success => IBV_WC_SUCCESS,
        LocalLenErr => IBV_WC_LOC_LEN_ERR,
        LocalOpErr => IBV_WC_LOC_QP_OP_ERR,
        LocalProtectionErr => IBV_WC_LOC_PROT_ERR,
        WrFlushedErr => IBV_WC_WR_FLUSH_ERR,
        MemWindowBindErr => IBV_WC_MW_BIND_ERR,
        RemAccessErr => IBV_WC_REM_ACCESS_ERR,
        RemOpErr => IBV_WC_REM_OP_ERR,
        RnrRetryErr => IBV_WC_RNR_RETRY_EXC_ERR,
        TimeoutRetryErr => IBV_WC_RETRY_EXC_ERR,
        RemInvalidReqErr => IBV_WC_REM_INV_REQ_ERR,
        BadRespErr => IBV_WC_BAD_RESP_ERR,
        LocalAccessErr => IBV_WC_LOC_ACCESS_ERR,
        RemAbortErr => IBV_WC_REM_ABORT_ERR,
        GeneralErr | UnmatchedResponse | Canceled | Unknown => IBV_WC_GENERAL_ERR,
    }
}

#[inline]
fn wc_of(done: WorkCompletion) -> ibv_wc {
    use CompletionType::*;
    if let Some(cause) = done.cause {
        call::report(
            "ibv_poll_cq",
            format_args!("the request {:#x} has failed: {cause}", done.wr_id),
        );
    }
    let (imm_data, extra) = match (done.immediate, done.invalidated) {
        (Some(immediate), _) => (immediate.to_be(), IBV_WC_WITH_IMM),
        (_, Some(rkey)) => (rkey, IBV_WC_WITH_INV),
        _ => (0, 0),
    };
    ibv_wc {
        wr_id: done.wr_id,
        status: status_of(done.status),
        opcode: match done.kind {
            // Only a request that has failed is of no kind, and then the opcode is undefined.
            Send | LargeSend | Unknown => IBV_WC_SEND,
            RdmaWrite => IBV_WC_RDMA_WRITE,
            RdmaRead => IBV_WC_RDMA_READ,
            CompareSwap => IBV_WC_COMP_SWAP,
            FetchAdd => IBV_WC_FETCH_ADD,
            MwBind => IBV_WC_BIND_MW,
            LocalInvalidate => IBV_WC_LOCAL_INV,
            Recv => IBV_WC_RECV,
            RecvRdmaWrite => IBV_WC_RECV_RDMA_WITH_IMM,
        },
        vendor_err: done.vendor_specific as u32,
        byte_len: done.length,
        imm_data,
        qp_num: done.qp.unwrap_or(0),
        src_qp: done.source.remote_qp,
        wc_flags: extra | if done.source.grh_valid { IBV_WC_GRH } else { 0 },
        pkey_index: done.source.pkey_index,
        slid: done.source.remote_lid,
        sl: done.source.remote_sl,
        dlid_path_bits: done.source.path_bits,
    }
}

/// It gives the count, or the error's negative.
pub extern "C" fn poll_cq(cq: Handle<Cq>, most: i32, completions: Out<ibv_wc>) -> i32 {
    let poll = || {
        let mut places = completions.places(most.max(0) as usize)?.iter_mut();
        let room = places.len();
        cq.poll(room, |wc| _ = places.next().map(|it| it.write(wc)))?;
        Ok((room - places.len()) as i32)
    };
    call::run("ibv_poll_cq", poll).unwrap_or_else(|errno| -errno)
}

impl Cq {
    #[inline]
    fn poll(&self, most: usize, mut each: impl FnMut(ibv_wc)) -> Result<()> {
        self.context.file()?.poll_cq_up_to(&self.queue, most, |done| {
            let done = if done.qp.is_some() { Some(done) } else { self.tags.lock().restore(done) };
            done.map(wc_of).into_iter().for_each(&mut each);
        })?;
        Ok(())
    }

    #[inline]
    fn advance(&self) -> Result<()> {
        let mut next = None;
        self.poll(1, |wc| next = Some(wc))?;
        let next = next.ok_or(Failure::quiet(libc::ENOENT))?;
        self.c.wr_id.store(next.wr_id, Relaxed);
        self.c.status.store(next.status, Relaxed);
        self.current.with(|current| *current = next);
        Ok(())
    }
}

/// After a failure the program does not call `ibv_end_poll`.
extern "C" fn start_poll(cq: Handle<Cq>, comp_mask: Option<&u32>) -> i32 {
    call::errno("ibv_start_poll", || {
        if comp_mask.is_some_and(|&mask| mask != 0) {
            return Err(Failure::invalid("comp_mask is not 0"));
        }
        cq.current.enter();
        cq.advance().inspect_err(|_| cq.current.leave())
    })
}

extern "C" fn next_poll(cq: Handle<Cq>) -> i32 {
    call::errno("ibv_next_poll", || cq.advance())
}

extern "C" fn end_poll(cq: Handle<Cq>) {
    cq.current.leave();
}

pub fn extended_table() -> ibv_cq_ex {
    macro_rules! read {
        ($field:ident as $type:ty) => {{
            extern "C" fn read(cq: Handle<Cq>) -> $type {
                cq.current.with(|current| current.$field.into())
            }
            slot!(read)
        }};
    }
    ibv_cq_ex {
        start_poll: slot!(start_poll),
        next_poll: slot!(next_poll),
        end_poll: slot!(end_poll),
        read_opcode: read!(opcode as u32),
        read_vendor_err: read!(vendor_err as u32),
        read_byte_len: read!(byte_len as u32),
        read_imm_data: read!(imm_data as u32),
        read_qp_num: read!(qp_num as u32),
        read_src_qp: read!(src_qp as u32),
        read_wc_flags: read!(wc_flags as u32),
        read_slid: read!(slid as u32),
        read_sl: read!(sl as u8),
        read_dlid_path_bits: read!(dlid_path_bits as u8),
        ..Default::default()
    }
}
