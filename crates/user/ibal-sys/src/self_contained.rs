//! The requests that safe code may send with any input.

use ibal_abi::Request;
use ibal_abi::diagnostics::*;
use ibal_abi::request::*;

/// A request that touches no memory of the process but its own two buffers.
///
/// The others carry addresses, if only in their `umv_buf`. [`File`](crate::File) has a method for each of those.
///
/// # Safety
///
/// No input makes the driver or an adapter write to any other memory of the process.
pub unsafe trait SelfContained: Request {}

macro_rules! self_contained {
    ($($request:ident)*) => {$(
        // SAFETY: its input holds handles and values, and no address that the driver follows.
        unsafe impl SelfContained for $request {}
    )*};
}

// Roles of files, and child devices.
self_contained!(BindMisc BindCq BindPnp BindCm BindNd ReportCqEvents ReqCreatePdo ReqRemovePdo);

// Destroys.
self_contained! {
    CloseCa DeallocPd DestroyAv DestroyCq DestroyQp DestroySrq DetachMcast DeregMr DestroyMw DeregMadSvc DeregMadPool
}

// The lookup of IP addresses.
self_contained!(IbatIpAddresses IbatIpToPort IbatQueryPath);

// Diagnostics.
self_contained! {
    ListObjects ListSites ListBudget ListTrace ControlTrace SetLink SetFaults StartCapture ReadCapture StopCapture
    ControlStrict ListQps ListRegions ListUsage ListDrops SetRoce QueryRoce
}

// Connections. Their pointer fields are only flags.
self_contained! {
    CreateCep DestroyCep CepListen CepRej CepMra CepPoll CepWaitAny
    CepConnect CepAccept CepLoadPath CepDisconnect CepWaitEnd CepQuery CepHoldSends
    CepPreReq CepSendReq CepPreRep CepSendRep CepGetRtr CepGetRts CepRtu CepPreApr CepSendApr CepDreq CepDrep
    CepOfferReads CepListenSidr CepSidrReq CepSidrRep
}

// NetworkDirect.
self_contained! {
    NdiNoop NdiNotifyCq NdiCancelCq NdiRtuCm NdiRejCm NdiDreqCm NdiNotifyDreq NdiCancelCmIrps CepGetPdata SecureMr
    Nd2NotifySrq Nd2CancelSrq Nd2Connect Nd2Accept Nd2Bind Nd2Listen Nd2GetRequest Nd2CancelRequest
}
