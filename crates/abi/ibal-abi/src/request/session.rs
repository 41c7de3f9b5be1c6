//! Binding files to a process, the callback queues and PnP registration.

use super::StatusOut;
use crate::{Plain, layout, raw, read_member, requests, union_of};

/// The bits of [`RegPnpIn::pnp_class`] that hold the class.
pub const PNP_CLASS_MASK: u32 = 0xFF;
/// A flag of [`RegPnpIn::pnp_class`]: set `sync_event` once what exists has been reported.
pub const PNP_REG_SYNC: u32 = 0x4000_0000;
/// A flag of [`RegPnpIn::pnp_class`]: report `RegComplete` once what exists has been reported.
pub const PNP_REG_COMPLETE: u32 = 0x8000_0000;

/// An input of [`GetCompCbInfo`] and [`GetMiscCbInfo`], which the original ignores. It says that the request does
/// not mark the end of a callback, and that no destroy is to wait for this reader.
pub const READ_AHEAD: &[u8] = b"RAHD";

iba::named_enum! {
    /// What [`GetMiscCbInfoOut::ioctl_rec`] holds. The four errors hold a
    /// [`raw::AsyncEventRec`](crate::raw::AsyncEventRec).
    pub enum MiscRecordType: u32 {
        CaError = 0 => "CA_ERROR_REC",
        QpError = 1 => "QP_ERROR_REC",
        SrqError = 2 => "SRQ_ERROR_REC",
        CqError = 3 => "CQ_ERROR_REC",
        MadSend = 5 => "MAD_SEND_REC",
        MadRecv = 6 => "MAD_RECV_REC",
        Pnp = 9 => "PNP_REC",
        /// ibbus's own, after [`ReportCqEvents`]. It holds a [`GetCompCbInfoOut`].
        CqNotified = 0x100 => "CQ_NOTIFIED_REC",
    }
}

requests! {
    /// Waits, on the CQ file, for an armed completion queue to fire.
    GetCompCbInfo = 0x003B_0004, "GET_COMP_CB_INFO", () => GetCompCbInfoOut;
    /// Waits, on the MISC file, for an asynchronous event or an adapter's PnP record.
    GetMiscCbInfo = 0x003B_0008, "GET_MISC_CB_INFO", () => GetMiscCbInfoOut;
    /// Makes this file the first of a new instance. `version` must be [`VERSION`](crate::VERSION).
    Bind = 0x003B_000C, "BIND", BindIn => ();
    /// Gives another file the role of carrying subnet administration requests.
    BindSa = 0x003B_0010, "BIND_SA", BindFileIn => ();
    /// Gives another file the role of carrying PnP requests.
    BindPnp = 0x003B_0014, "BIND_PNP", BindFileIn => ();
    /// Gives another file the role of carrying [`GetMiscCbInfo`].
    BindMisc = 0x003B_0018, "BIND_MISC", BindFileIn => ();
    /// Gives another file the role of carrying connection events.
    BindCm = 0x003B_001C, "BIND_CM", BindFileIn => ();
    /// Gives another file the role of carrying [`GetCompCbInfo`].
    BindCq = 0x003B_0020, "BIND_CQ", BindFileIn => ();
    /// The same role as [`BindPnp`]; the original library sends [`DeregPnp`] on it.
    BindDestroy = 0x003B_0024, "BIND_DESTROY", BindFileIn => ();
    /// Gives another file the role of carrying NetworkDirect requests.
    BindNd = 0x003B_0028, "BIND_ND", BindFileIn => ();
    /// Registers for PnP events, writes the status and handle through the two pointers, and
    /// waits for the first event.
    RegPnp = 0x003B_01A0, "REG_PNP", RegPnpIn => PnpEventOut;
    /// Fetches an event's record, which is `evt_size` bytes long and starts with the output.
    PollPnp = 0x003B_01A4, "POLL_PNP", PollPnpIn => PollPnpOut;
    /// Answers the last event and waits for the next.
    RearmPnp = 0x003B_01A8, "REARM_PNP", RearmPnpIn => PnpEventOut;
    /// Ends a registration, and waits until it is gone.
    DeregPnp = 0x003B_01AC, "DEREG_PNP", DeregPnpIn => ();
    /// ibbus's own. From now on each of the instance's completion queues that has an event also queues a
    /// [`MiscRecordType::CqNotified`] when it sets that, and when it ends. One reader can then serve them all.
    ReportCqEvents = 0x003B_20C0, "REPORT_CQ_EVENTS", () => StatusOut;
}

layout! {
    /// Output of [`GetCompCbInfo`].
    pub struct GetCompCbInfoOut[8] {
        0 cq_context: u64,
    }

    /// Output of [`GetMiscCbInfo`].
    pub struct GetMiscCbInfoOut[88] {
        0 rec_type: u32,
        4 _pad4: [u8; 4],
        8 ioctl_rec: [u8; 80],
    }

    /// Input of [`Bind`].
    pub struct BindIn[4] {
        0 version: u32,
    }

    /// Input of [`RegPnp`].
    pub struct RegPnpIn[32] {
        0 pnp_class: u32,
        4 _pad4: [u8; 4],
        8 sync_event: u64,
        16 p_status: u64,
        24 p_hdl: u64,
    }

    /// Input of [`PollPnp`].
    pub struct PollPnpIn[8] {
        0 evt_hdl: u64,
    }

    /// Output of [`PollPnp`].
    pub struct PollPnpOut[56] {
        0 pnp_rec: raw::PnpRec,
    }

    /// Input of [`RearmPnp`].
    pub struct RearmPnpIn[32] {
        0 pnp_hdl: u64,
        8 last_evt_hdl: u64,
        16 last_evt_context: u64,
        24 last_evt_status: u32,
        28 _pad28: [u8; 4],
    }

    /// Input of [`DeregPnp`].
    pub struct DeregPnpIn[8] {
        0 h_pnp: u64,
    }

    /// Input of the requests that give another file a role.
    pub struct BindFileIn[8] {
        0 h_file: u64,
    }

    /// Output of [`RegPnp`] and [`RearmPnp`]: an event that [`PollPnp`] can fetch.
    pub struct PnpEventOut[16] {
        0 evt_hdl: u64,
        8 evt_size: u32,
        12 _pad12: [u8; 4],
    }
}

impl GetMiscCbInfoOut {
    /// The output that carries `record`.
    pub fn new<T: Plain>(kind: MiscRecordType, record: &T) -> Self {
        Self { rec_type: kind.to_raw(), _pad4: [0; 4], ioctl_rec: union_of(record) }
    }

    /// The record, as the type that `rec_type` calls for.
    pub fn record<T: Plain>(&self) -> T {
        read_member(&self.ioctl_rec)
    }
}
