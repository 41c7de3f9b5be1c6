//! The ioctls that ibbus adds for programs on the software adapter: rings, type 2 windows, and the causes of failures.
//! A real adapter answers the first two kinds with `IB_UNSUPPORTED`.

use super::StatusOut;
use crate::{Bool32, has_status, layout, requests};

requests! {
    /// Moves a CQ, a QP's queues or an SRQ into the caller's memory, as the `ring-abi` crate describes.
    MapRing = 0x003B_2100, "MAP_RING", MapRingIn => StatusOut;
    /// Starts what has been posted to a QP's rings, or tells strict mode that a CQ has been found empty.
    Doorbell = 0x003B_2104, "DOORBELL", HandleIn => DoorbellOut;
    /// Makes a type 2 window in a protection domain.
    CreateType2Mw = 0x003B_2108, "CREATE_TYPE2_MW", HandleIn => CreateType2MwOut;
    /// Gives the cause of what last went wrong on a QP.
    QueryQpCause = 0x003B_210C, "QUERY_QP_CAUSE", HandleIn => CauseOut;
    /// Takes the cause of the last verb that was refused to the calling thread, if that gave this status.
    TakeRefusal = 0x003B_2110, "TAKE_REFUSAL", TakeRefusalIn => CauseOut;
}

layout! {
    /// Input of [`MapRing`].
    pub struct MapRingIn[24] {
        0 handle: u64,
        8 address: u64,
        16 length: u64,
    }

    /// Input of the requests that name one object.
    pub struct HandleIn[8] {
        0 handle: u64,
    }

    /// Output of [`Doorbell`].
    pub struct DoorbellOut[8] {
        0 status: u32,
        /// Strict mode holds requests back. The thread rings the doorbell of the next CQ that it finds empty.
        4 is_held: Bool32,
    }

    /// Output of [`CreateType2Mw`].
    pub struct CreateType2MwOut[16] {
        0 status: u32,
        4 rkey: u32,
        8 h_mw: u64,
    }

    /// Input of [`TakeRefusal`].
    pub struct TakeRefusalIn[4] {
        0 status: u32,
    }

    /// An [`iba::verbs::Cause`] in its raw form. Code 0 is none.
    pub struct CauseOut[32] {
        0 status: u32,
        4 code: u16,
        6 _pad6: [u8; 2],
        8 fields: [u64; 3],
    }
}

has_status!(DoorbellOut, CreateType2MwOut, CauseOut);
