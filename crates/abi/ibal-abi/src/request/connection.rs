//! Connection endpoints (CEPs).
//!
//! An endpoint is named by a small number, its `cid`, in the host's byte order. A pointer to data or to a path
//! is only a flag here: if it is not 0, the array in the request holds what it would point to.

use iba::mad::Mad;
use iba::mad::cm::RejectReason;
use iba::mad::sa::PathRecord;

use super::StatusOut;
use crate::{has_status, layout, raw, requests};

/// The `cid` that names no endpoint.
pub const INVALID_CID: u32 = u32::MAX;

requests! {
    /// Makes an idle endpoint.
    CreateCep = 0x003B_0140, "CREATE_CEP", () => CreateCepOut;
    /// Ends an endpoint in any state, without waiting for its peer.
    DestroyCep = 0x003B_0144, "DESTROY_CEP", Cid => ();
    /// Has an idle endpoint take the requests for a service.
    CepListen = 0x003B_0148, "CEP_LISTEN", CepListenIn => StatusOut;
    /// Prepares a REQ, and gives the QP's move to INIT.
    CepPreReq = 0x003B_014C, "CEP_PRE_REQ", CepPreReqIn => QpModOut;
    /// Sends the prepared REQ.
    CepSendReq = 0x003B_0150, "CEP_SEND_REQ", Cid => StatusOut;
    /// Prepares a REP, and gives the QP's move to INIT.
    CepPreRep = 0x003B_0154, "CEP_PRE_REP", CepPreRepIn => QpModOut;
    /// Sends the prepared REP.
    CepSendRep = 0x003B_0158, "CEP_SEND_REP", Cid => StatusOut;
    /// Gives the QP's move to RTR.
    CepGetRtr = 0x003B_015C, "CEP_GET_RTR", Cid => QpModOut;
    /// Gives the QP's move to RTS, which also loads the alternate path after an APR.
    CepGetRts = 0x003B_0160, "CEP_GET_RTS", Cid => QpModOut;
    /// Accepts a REP.
    CepRtu = 0x003B_0164, "CEP_RTU", CepDataIn => StatusOut;
    /// Rejects a REQ or REP.
    CepRej = 0x003B_0168, "CEP_REJ", CepRejIn => StatusOut;
    /// Asks for more time to answer a REQ, REP or LAP.
    CepMra = 0x003B_016C, "CEP_MRA", CepMraIn => StatusOut;
    /// Proposes an alternate path.
    CepLap = 0x003B_0170, "CEP_LAP", CepLapIn => StatusOut;
    /// Prepares the answer to a LAP, and gives the QP change that goes with it.
    CepPreApr = 0x003B_0174, "CEP_PRE_APR", CepPreAprIn => QpModOut;
    /// Sends the prepared APR.
    CepSendApr = 0x003B_0178, "CEP_SEND_APR", Cid => StatusOut;
    /// Asks the peer to disconnect.
    CepDreq = 0x003B_017C, "CEP_DREQ", CepDreqIn => StatusOut;
    /// Answers a DREQ.
    CepDrep = 0x003B_0180, "CEP_DREP", CepDataIn => StatusOut;
    /// Gives the time for which packets of the connection may outlive it.
    CepGetTimewait = 0x003B_0184, "CEP_GET_TIMEWAIT", Cid => CepGetTimewaitOut;
    /// Waits, on the CM file, until [`CepPoll`] has something. A second one cancels the first.
    CepGetEvent = 0x003B_0188, "CEP_GET_EVENT", Cid => ();
    /// Takes the oldest event, or gives `NotDone`.
    CepPoll = 0x003B_018C, "CEP_POLL", Cid => CepPollOut;
    /// Gives the private data of the peer's last REQ, REP or REJ.
    CepGetPdata = 0x003B_0190, "CEP_GET_PDATA", Cid => CepGetPdataOut;
    /// Waits, on the CM file, for any endpoint to get an event, and names it. This one is new in ibbus: it lets
    /// one thread serve all endpoints without a completion port.
    CepWaitAny = 0x003B_2080, "CEP_WAIT_ANY", () => Cid;
    /// Before [`CepPreRep`], says how many reads and atomics the REP offers to serve. This one is new in ibbus too:
    /// WinOFED's REP offers what the REQ has asked for.
    CepOfferReads = 0x003B_20A0, "CEP_OFFER_READS", CepOfferReadsIn => StatusOut;
}

layout! {
    /// An endpoint's number.
    pub struct Cid[4] {
        0 cid: u32,
    }

    /// Input of [`CepOfferReads`].
    pub struct CepOfferReadsIn[8] {
        0 cid: u32,
        4 resp_res: u8,
        5 _pad5: [u8; 3],
    }

    /// Output of [`CreateCep`].
    pub struct CreateCepOut[8] {
        0 status: u32,
        4 cid: u32,
    }

    /// Output of the requests that give a QP transition.
    pub struct QpModOut[168] {
        0 status: u32,
        4 qp_mod: raw::QpMod,
    }

    /// Input of [`CepListen`].
    pub struct CepListenIn[136] {
        0 cid: u32,
        4 _pad4: [u8; 4],
        8 cep_listen: raw::CepListen,
        40 compare: [u8; 92],
        132 _pad132: [u8; 4],
    }

    /// Input of [`CepPreReq`].
    pub struct CepPreReqIn[456] {
        0 cid: u32,
        4 _pad4: [u8; 4],
        8 cm_req: raw::CmReq,
        144 paths: [PathRecord; 2],
        272 pdata: [u8; 92],
        364 compare: [u8; 92],
    }

    /// Input of [`CepPreRep`].
    pub struct CepPreRepIn[416] {
        0 context: u64,
        8 cid: u32,
        12 _pad12: [u8; 4],
        16 cm_rep: raw::CmRep,
        216 pdata: [u8; 196],
        412 _pad412: [u8; 4],
    }

    /// Input of [`CepRtu`] and [`CepDrep`].
    pub struct CepDataIn[232] {
        0 cid: u32,
        4 pdata_len: u8,
        5 pdata: [u8; 224],
        229 _pad229: [u8; 3],
    }

    /// Input of [`CepRej`].
    pub struct CepRejIn[228] {
        0 cid: u32,
        4 rej_status: RejectReason,
        6 ari_len: u8,
        7 pdata_len: u8,
        8 ari: [u8; 72],
        80 pdata: [u8; 148],
    }

    /// Input of [`CepMra`]. `pdata` counts whatever the pointer is.
    pub struct CepMraIn[256] {
        0 cid: u32,
        4 _pad4: [u8; 4],
        8 cm_mra: raw::CmMra,
        32 pdata: [u8; 222],
        254 _pad254: [u8; 2],
    }

    /// Input of [`CepLap`].
    pub struct CepLapIn[296] {
        0 cid: u32,
        4 _pad4: [u8; 4],
        8 cm_lap: raw::CmLap,
        64 alt_path: PathRecord,
        128 pdata: [u8; 168],
    }

    /// Input of [`CepPreApr`].
    pub struct CepPreAprIn[272] {
        0 cid: u32,
        4 _pad4: [u8; 4],
        8 cm_apr: raw::CmApr,
        48 apr_info: [u8; 72],
        120 pdata: [u8; 148],
        268 _pad268: [u8; 4],
    }

    /// Input of [`CepDreq`].
    pub struct CepDreqIn[228] {
        0 cid: u32,
        4 pdata_len: u8,
        5 pdata: [u8; 220],
        225 _pad225: [u8; 3],
    }

    /// Output of [`CepGetTimewait`].
    pub struct CepGetTimewaitOut[16] {
        0 status: u32,
        4 _pad4: [u8; 4],
        8 timewait_us: u64,
    }

    /// Output of [`CepPoll`]. An element whose status is not success stands for a message that got no answer.
    pub struct CepPollOut[432] {
        0 status: u32,
        /// For a listen, the endpoint that has been made for the REQ. Otherwise [`INVALID_CID`].
        4 new_cid: u32,
        8 element: raw::MadElement,
        136 grh: raw::Grh,
        176 mad_buf: Mad,
    }

    /// Output of [`CepGetPdata`].
    pub struct CepGetPdataOut[156] {
        /// The size of the message's private data, which for a REP is more than fits.
        0 pdata_len: u32,
        4 pdata: [u8; 148],
        152 resp_res: u8,
        153 init_depth: u8,
        154 _pad154: [u8; 2],
    }
}

has_status!(CreateCepOut, QpModOut, CepGetTimewaitOut, CepPollOut);
