//! Posting work and collecting its completions.

use super::StatusOut;
use crate::{Bool32, has_status, layout, requests};

requests! {
    /// Posts sends. `num_wr` [`crate::raw::SendWr`] follow the input, then `num_ds` [`crate::raw::LocalDs`].
    PostSend = 0x003B_00B4, "POST_SEND", PostSendIn => PostOut;
    /// Posts receives. `num_wr` [`crate::raw::RecvWr`] follow the input, then `num_ds` [`crate::raw::LocalDs`].
    PostRecv = 0x003B_00B8, "POST_RECV", PostRecvIn => PostOut;
    /// Posts receives to a shared queue, laid out as for [`PostRecv`].
    PostSrqRecv = 0x003B_00BC, "POST_SRQ_RECV", PostSrqRecvIn => PostOut;
    /// Counts the completions that are waiting.
    PeekCq = 0x003B_00C0, "PEEK_CQ", PeekCqIn => PeekCqOut;
    /// Takes completions. The output has room for `num_wc` [`crate::raw::Wc`] after it, and only the
    /// filled ones are returned.
    PollCq = 0x003B_00C4, "POLL_CQ", PollCqIn => PollCqOut;
    /// Asks for one notification at the next completion.
    RearmCq = 0x003B_00C8, "REARM_CQ", RearmCqIn => StatusOut;
    /// Asks for one notification when `n_cqes` completions are waiting.
    RearmNCq = 0x003B_00CC, "REARM_N_CQ", RearmNCqIn => StatusOut;
}

layout! {
    /// Input of [`PostSend`].
    pub struct PostSendIn[16] {
        0 h_qp: u64,
        8 num_wr: u32,
        12 num_ds: u32,
    }

    /// Input of [`PostRecv`].
    pub struct PostRecvIn[16] {
        0 h_qp: u64,
        8 num_wr: u32,
        12 num_ds: u32,
    }

    /// Input of [`PostSrqRecv`].
    pub struct PostSrqRecvIn[16] {
        0 h_srq: u64,
        8 num_wr: u32,
        12 num_ds: u32,
    }

    /// Input of [`PeekCq`].
    pub struct PeekCqIn[8] {
        0 h_cq: u64,
    }

    /// Output of [`PeekCq`].
    pub struct PeekCqOut[8] {
        0 status: u32,
        4 n_cqes: u32,
    }

    /// Input of [`PollCq`].
    pub struct PollCqIn[16] {
        0 h_cq: u64,
        8 num_wc: u32,
        12 _pad12: [u8; 4],
    }

    /// Output of [`PollCq`].
    pub struct PollCqOut[8] {
        0 status: u32,
        4 num_wc: u32,
    }

    /// Input of [`RearmCq`].
    pub struct RearmCqIn[16] {
        0 h_cq: u64,
        8 solicited: Bool32,
        12 _pad12: [u8; 4],
    }

    /// Input of [`RearmNCq`].
    pub struct RearmNCqIn[16] {
        0 h_cq: u64,
        8 n_cqes: u32,
        12 _pad12: [u8; 4],
    }

    /// Output of the post requests. `failed_cnt` requests at the end of the list were not posted.
    pub struct PostOut[8] {
        0 status: u32,
        4 failed_cnt: u32,
    }
}

has_status!(PostOut, PeekCqOut, PollCqOut,);
