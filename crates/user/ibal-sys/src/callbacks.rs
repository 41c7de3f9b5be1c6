//! The records of the driver's two callback queues.

use iba::verbs::{AsyncEvent, CompletionStatus};
use ibal_abi::raw;
use ibal_abi::request::{
    GetCompCbInfo, GetCompCbInfoOut, GetMiscCbInfo, MiscRecordType, READ_AHEAD,
};

use crate::ioctl::output_of;
use crate::{File, Pending, Result, UnfetchedMad};

/// What a record of the miscellaneous callback queue reports.
#[derive(Clone, Copy, Debug)]
pub enum MiscRecord {
    /// An asynchronous event of an adapter, CQ, QP or SRQ.
    Event(AsyncEvent),
    /// A completion queue has set its event, or has ended. The request `ReportCqEvents` turns these on.
    CqNotified,
    /// A MAD service's send has ended.
    MadSent {
        /// The address of the send's element.
        element: u64,
        /// How it ended.
        status: CompletionStatus,
    },
    /// A message has arrived for a MAD service.
    MadReceived {
        /// The address of the element of the send that it answers, or 0.
        element: u64,
        /// The message.
        message: UnfetchedMad,
    },
}

fn decode_misc(returned: &[u8]) -> Result<Option<(u64, MiscRecord)>> {
    use MiscRecordType::{CaError, CqError, CqNotified, MadRecv, MadSend, Pnp, QpError, SrqError};
    let output = output_of::<GetMiscCbInfo>(returned)?;
    Ok(match MiscRecordType::from_raw(output.rec_type) {
        Some(CaError | CqError | QpError | SrqError) => {
            let record: raw::AsyncEventRec = output.record();
            Some((record.context, MiscRecord::Event(AsyncEvent::from(&record))))
        }
        Some(CqNotified) => {
            Some((output.record::<GetCompCbInfoOut>().cq_context, MiscRecord::CqNotified))
        }
        Some(MadSend) => {
            let record: raw::MadSendRec = output.record();
            let status =
                CompletionStatus::from_raw(record.wc_status).unwrap_or(CompletionStatus::Unknown);
            Some((record.mad_svc_context, MiscRecord::MadSent { element: record.p_um_mad, status }))
        }
        Some(MadRecv) => {
            let record: raw::MadRecvRec = output.record();
            let message = UnfetchedMad { handle: record.h_mad, size: record.elem_size };
            Some((
                record.mad_svc_context,
                MiscRecord::MadReceived { element: record.p_send_mad, message },
            ))
        }
        Some(Pnp) | None => None,
    })
}

impl File {
    /// Waits, on a file that `BindMisc` has bound, for the next record, and gives it with the context of its object.
    /// One that names no object, such as an adapter's PnP record, gives `None`.
    ///
    /// No destroy waits for this reader, so a record may carry the context of an object that is gone.
    /// `STATUS_DATA_OVERRUN` means that the driver has dropped records here, and goes on with newer ones.
    pub fn next_misc_record(&self) -> Result<Pending<Option<(u64, MiscRecord)>>> {
        self.device.start_with::<GetMiscCbInfo, _>(READ_AHEAD, decode_misc)
    }

    /// Waits, on a file that `BindCq` has bound, for an armed completion queue to fire, and gives its context.
    /// Otherwise it is like [`Self::next_misc_record`].
    pub fn next_completion_record(&self) -> Result<Pending<u64>> {
        let decode = |returned: &[u8]| Ok(output_of::<GetCompCbInfo>(returned)?.cq_context);
        self.device.start_with::<GetCompCbInfo, _>(READ_AHEAD, decode)
    }
}
