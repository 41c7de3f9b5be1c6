//! Every ioctl that the driver serves.

use core::ops::Range;

use complib_kmode::Passive;
use ibal_abi::Request;
use ibal_abi::diagnostics::*;
use ibal_abi::extension::{Layout, is_own};
use ibal_abi::request::*;

use super::call::Call;
use super::destroys::destroy;
use super::file::Role;
use super::handlers::*;
use super::shape::{Reply, custom, vendor_verb, verb};
use super::{Buffers, Caller, File};

/// One ioctl.
pub(super) struct Row {
    pub(super) code: u32,
    pub(super) name: &'static str,
    pub(super) privilege: Privilege,
    pub(super) input: (Size, usize),
    /// The bytes of the input that must be zero. WinOFED's ioctls have none.
    pub(super) padding: &'static [Range<usize>],
    pub(super) output: (Size, usize),
    pub(super) handler: Handler,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Privilege {
    Anyone,
    Admin,
}

/// How a buffer's length must relate to that of the request's structure.
#[derive(Clone, Copy)]
pub(super) enum Size {
    /// Only for WinOFED's ioctls, whose layouts are frozen.
    Exact,
    /// More may follow the structure.
    AtLeast,
    /// Only for ibbus's own ioctls. The caller's structure may be older or newer, by the rule in [`ibal_abi`].
    Grows,
}

pub(super) enum Handler {
    /// Works on any file.
    Unbound(fn(Passive, &File, &mut dyn Caller, Buffers<'_>) -> Reply),
    /// Needs a bound file, with one of these roles if any are given.
    Bound(&'static [Role], fn(&mut Call<'_>, Buffers<'_>) -> Reply),
}

macro_rules! handler {
    ($request:ty, none, pending, $handler:path) => {
        Handler::Unbound(|passive, file, caller, buffers| $handler(passive, file, caller, &buffers.read(), buffers))
    };
    ($request:ty, none, $shape:ident, $handler:path) => {
        Handler::Unbound(|passive, file, _, buffers| $handler(passive, file, &buffers.read(), buffers))
    };
    ($request:ty, any, $shape:ident, $handler:path) => {
        handler!($request, (), $shape, $handler)
    };
    ($request:ty, ($($role:ident)|*), $shape:ident, $handler:path) => {
        Handler::Bound(&[$(Role::$role),*], |call, buffers| $shape::<$request>(call, buffers, $handler))
    };
}

macro_rules! table {
    ($($request:ident $file:tt $privilege:ident $input:ident $output:ident $shape:ident $handler:path;)*) => {
        const TABLE: &[Row] = &[$(Row {
            code: <$request>::CODE,
            name: <$request>::NAME,
            privilege: Privilege::$privilege,
            input: (Size::$input, size_of::<<$request as Request>::Input>()),
            padding: if is_own(<$request>::CODE) { <$request as Request>::Input::PADDING } else { &[] },
            output: (Size::$output, size_of::<<$request as Request>::Output>()),
            handler: handler!($request, $file, $shape, $handler),
        }),*];
    };
}

// In order of code. "Binding" is what the file must have been bound as, and "shape" a function in `shape.rs` or `destroys.rs`.
// A request that needs no binding has no shape, but its handler gets the caller if it is `pending`.
table! {
    // Request      Binding      Who    Input   Output  Shape       Handler
    IbatIpAddresses none         Anyone Exact   AtLeast custom      ibat::addresses;
    IbatIpToPort    none         Anyone Exact   Exact   custom      ibat::port;
    IbatQueryPath   none         Anyone Exact   Exact   pending     ibat::path;

    GetCompCbInfo   (Completion) Anyone AtLeast Exact   custom      binding::wait_for_completion;
    GetMiscCbInfo   (Misc)       Anyone AtLeast Exact   custom      binding::wait_for_misc;
    Bind            none         Anyone Exact   Exact   custom      binding::bind;
    BindSa          any          Anyone Exact   Exact   custom      binding::bind_sa;
    BindPnp         any          Anyone Exact   Exact   custom      binding::bind_pnp;
    BindMisc        any          Anyone Exact   Exact   custom      binding::bind_misc;
    BindCm          any          Anyone Exact   Exact   custom      binding::bind_cm;
    BindCq          any          Anyone Exact   Exact   custom      binding::bind_cq;
    BindDestroy     any          Anyone Exact   Exact   custom      binding::bind_pnp;
    BindNd          any          Anyone Exact   Exact   custom      binding::bind_nd;

    GetVendorLibcfg any          Anyone Exact   Exact   verb        ca::provider_library;
    OpenCa          any          Anyone Exact   Exact   vendor_verb ca::open;
    QueryCa         any          Anyone Exact   Exact   vendor_verb ca::query;
    ModifyCa        any          Admin  Exact   Exact   verb        ca::modify;
    CloseCa         any          Anyone Exact   Exact   destroy     ca::close;
    CiCall          any          Admin  AtLeast Exact   vendor_verb ca::vendor_call;
    AllocPd         any          Anyone Exact   Exact   vendor_verb ca::alloc_pd;
    DeallocPd       any          Anyone Exact   Exact   destroy     ca::dealloc_pd;
    CreateAv        any          Anyone Exact   Exact   vendor_verb av::create;
    QueryAv         any          Anyone Exact   Exact   vendor_verb av::query;
    ModifyAv        any          Anyone Exact   Exact   vendor_verb av::modify;
    DestroyAv       any          Anyone Exact   Exact   verb        av::destroy;
    CreateSrq       any          Anyone Exact   Exact   vendor_verb srq::create;
    QuerySrq        any          Anyone Exact   Exact   vendor_verb srq::query;
    ModifySrq       any          Anyone Exact   Exact   vendor_verb srq::modify;
    DestroySrq      any          Anyone Exact   Exact   destroy     srq::destroy;
    CreateQp        any          Anyone Exact   Exact   vendor_verb qp::create;
    QueryQp         any          Anyone Exact   Exact   vendor_verb qp::query;
    ModifyQp        any          Anyone Exact   Exact   vendor_verb qp::modify;
    DestroyQp       any          Anyone Exact   Exact   destroy     qp::destroy;
    CreateCq        any          Anyone Exact   Exact   vendor_verb cq::create;
    QueryCq         any          Anyone Exact   Exact   vendor_verb cq::query;
    ModifyCq        any          Anyone Exact   Exact   vendor_verb cq::resize;
    DestroyCq       any          Anyone Exact   Exact   destroy     cq::destroy;
    RegMr           any          Anyone Exact   Exact   verb        memory::register;
    QueryMr         any          Anyone Exact   Exact   verb        memory::query;
    ModifyMr        any          Anyone Exact   Exact   verb        memory::modify;
    RegShared       any          Anyone Exact   Exact   verb        memory::register_shared;
    DeregMr         any          Anyone Exact   Exact   verb        memory::deregister;
    CreateMw        any          Anyone Exact   Exact   vendor_verb memory::create_window;
    QueryMw         any          Anyone Exact   Exact   vendor_verb memory::query_window;
    BindMw          any          Anyone Exact   Exact   verb        memory::bind_window;
    DestroyMw       any          Anyone Exact   Exact   verb        memory::destroy_window;
    PostSend        any          Anyone AtLeast Exact   custom      post::send;
    PostRecv        any          Anyone AtLeast Exact   custom      post::recv;
    PostSrqRecv     any          Anyone AtLeast Exact   custom      post::srq_recv;
    PeekCq          any          Anyone Exact   Exact   verb        cq::peek;
    PollCq          any          Anyone Exact   AtLeast custom      cq::poll;
    RearmCq         any          Anyone Exact   Exact   verb        cq::arm;
    RearmNCq        any          Anyone Exact   Exact   verb        cq::arm_count;
    AttachMcast     any          Anyone Exact   Exact   vendor_verb qp::attach;
    DetachMcast     any          Anyone Exact   Exact   verb        qp::detach;
    GetSplQpAlias   any          Admin  Exact   Exact   vendor_verb mad::alias;

    SendSaReq       (Main | Sa)  Anyone Exact   Exact   custom      sa::request;
    CancelSaReq     any          Anyone Exact   Exact   custom      sa::cancel;
    MadSend         any          Anyone Exact   Exact   verb        mad::send;
    RegMadSvc       any          Anyone Exact   Exact   verb        mad::register;
    DeregMadSvc     any          Anyone Exact   Exact   destroy     mad::deregister;
    RegMadPool      any          Anyone Exact   Exact   verb        mad::register_pool;
    DeregMadPool    any          Anyone Exact   Exact   verb        mad::deregister_pool;
    CancelMad       any          Anyone Exact   Exact   verb        mad::cancel;
    MadRecvComp     any          Anyone Exact   Exact   verb        mad::fetch;
    LocalMad        any          Anyone Exact   Exact   custom      mad::local;

    ReqCreatePdo    none         Admin  AtLeast AtLeast custom      children::create;
    ReqRemovePdo    none         Admin  AtLeast AtLeast custom      children::remove;

    CreateCep       any          Anyone AtLeast Exact   verb        cep::create;
    DestroyCep      any          Anyone Exact   AtLeast custom      cep::destroy;
    CepListen       any          Anyone Exact   Exact   verb        cep::listen;
    CepPreReq       any          Anyone Exact   Exact   verb        cep::prepare_req;
    CepSendReq      any          Anyone Exact   Exact   verb        cep::send_req;
    CepPreRep       any          Anyone Exact   Exact   verb        cep::prepare_rep;
    CepSendRep      any          Anyone Exact   Exact   verb        cep::send_rep;
    CepGetRtr       any          Anyone Exact   Exact   verb        cep::rtr;
    CepGetRts       any          Anyone Exact   Exact   verb        cep::rts;
    CepRtu          any          Anyone Exact   Exact   verb        cep::rtu;
    CepRej          any          Anyone Exact   Exact   verb        cep::rej;
    CepMra          any          Anyone Exact   Exact   verb        cep::mra;
    CepLap          any          Anyone Exact   Exact   verb        cep::lap;
    CepPreApr       any          Anyone Exact   Exact   verb        cep::prepare_apr;
    CepSendApr      any          Anyone Exact   Exact   verb        cep::send_apr;
    CepDreq         any          Anyone Exact   Exact   verb        cep::dreq;
    CepDrep         any          Anyone Exact   Exact   verb        cep::drep;
    CepGetTimewait  any          Anyone Exact   Exact   verb        cep::time_wait;
    CepGetEvent     (Cm)         Anyone Exact   AtLeast custom      cep::wait;
    CepPoll         any          Anyone Exact   Exact   verb        cep::poll;
    CepGetPdata     any          Anyone Exact   Exact   custom      cep::private_data;

    RegShmid        any          Anyone AtLeast AtLeast verb        memory::register_named;
    GetCaAttrInfo   any          Anyone AtLeast AtLeast custom      ca::free_attributes;
    RegPnp          (Pnp)        Anyone AtLeast AtLeast custom      pnp::register;
    PollPnp         any          Anyone AtLeast AtLeast custom      pnp::poll;
    RearmPnp        (Pnp)        Anyone Exact   Exact   custom      pnp::rearm;
    DeregPnp        (Pnp)        Anyone AtLeast Exact   custom      pnp::deregister;

    NdiCreateCq     any          Anyone Exact   Exact   vendor_verb network_direct::create_cq;
    NdiNotifyCq     any          Anyone Exact   AtLeast custom      network_direct::notify_cq;
    NdiCancelCq     any          Anyone Exact   AtLeast custom      network_direct::cancel_cq;
    NdiModifyQp     any          Anyone AtLeast AtLeast custom      network_direct::modify_qp;
    NdiReqCm        any          Anyone AtLeast AtLeast custom      network_direct::connect;
    NdiRepCm        any          Anyone AtLeast AtLeast custom      network_direct::accept;
    NdiRtuCm        any          Anyone AtLeast AtLeast custom      network_direct::establish;
    NdiRejCm        any          Anyone AtLeast AtLeast custom      network_direct::reject;
    NdiDreqCm       any          Anyone AtLeast AtLeast custom      network_direct::disconnect;
    NdiNoop         any          Anyone AtLeast AtLeast custom      network_direct::complete;
    NdiNotifyDreq   any          Anyone AtLeast AtLeast custom      network_direct::watch;
    NdiCancelCmIrps any          Anyone AtLeast AtLeast custom      network_direct::cancel;
    NdiListenCm     any          Anyone AtLeast Exact   custom      network_direct::listen;
    NdiGetReqCm     any          Anyone Exact   Exact   custom      network_direct::next_request;

    ListObjects     any          Admin  Grows   AtLeast custom      inspect::objects;
    ListSites       any          Admin  Grows   AtLeast custom      inspect::sites;
    ListBudget      any          Admin  Grows   AtLeast custom      inspect::budget;
    ListTrace       any          Admin  Grows   AtLeast custom      inspect::trace;
    ControlTrace    any          Admin  Grows   Grows   custom      inspect::control_trace;
    ListQps         any          Admin  Grows   AtLeast custom      inspect::qps;
    ListRegions     any          Admin  Grows   AtLeast custom      inspect::regions;
    ListUsage       any          Admin  Grows   AtLeast custom      inspect::usage;
    ListDrops       any          Admin  Grows   AtLeast custom      inspect::drops;
    SetLink         any          Admin  Grows   Grows   verb        fabric::set_link;
    SetFaults       any          Admin  Grows   Grows   verb        fabric::set_faults;
    StartCapture    any          Admin  Grows   Grows   verb        fabric::start_capture;
    ReadCapture     any          Admin  Grows   AtLeast custom      fabric::read_capture;
    StopCapture     any          Admin  Grows   Grows   verb        fabric::stop_capture;
    ControlStrict   any          Admin  Grows   Grows   verb        fabric::control_strict;
    CepWaitAny      (Cm)         Anyone Grows   Grows   custom      cep::wait_for_any;
    CepConnect      any          Anyone Grows   Grows   custom      managed::connect;
    CepAccept       any          Anyone Grows   Grows   custom      managed::accept;
    CepLoadPath     any          Anyone Grows   Grows   custom      managed::load_path;
    CepDisconnect   any          Anyone Grows   Grows   custom      managed::disconnect;
    CepWaitEnd      any          Anyone Grows   Grows   custom      managed::wait_for_end;
    CepQuery        any          Anyone Grows   Grows   verb        managed::query;
    CepHoldSends    any          Anyone Grows   Grows   verb        managed::hold_sends;
    CepOfferReads   any          Anyone Grows   Grows   verb        cep::offer_reads;
    ReportCqEvents  any          Anyone Grows   Grows   verb        binding::report_cq_events;
    MapRing         any          Anyone Grows   Grows   verb        software::map_ring;
    Doorbell        any          Anyone Grows   Grows   verb        software::doorbell;
    CreateType2Mw   any          Anyone Grows   Grows   verb        software::create_type2_window;
    QueryQpCause    any          Anyone Grows   Grows   verb        software::qp_cause;
    TakeRefusal     none         Anyone Grows   Grows   custom      software::take_refusal;
    SetRoce         any          Admin  Grows   Grows   verb        roce::set;
    QueryRoce       any          Admin  Grows   Grows   verb        roce::query;
    CepListenSidr   any          Anyone Grows   Grows   verb        sidr::listen;
    CepSidrReq      any          Anyone Grows   Grows   verb        sidr::ask;
    CepSidrRep      any          Anyone Grows   Grows   verb        sidr::answer;
    BindVendor      none         Anyone Grows   Grows   custom      binding::bind_vendor;
    SecureMr        any          Anyone Grows   Grows   verb        memory::secure;
    Nd2CreateSrq    any          Anyone Grows   Grows   verb        network_direct2::create_srq;
    Nd2NotifySrq    any          Anyone Grows   Grows   custom      network_direct2::notify_srq;
    Nd2CancelSrq    any          Anyone Grows   Grows   custom      network_direct2::cancel_srq;
    Nd2Connect      any          Anyone Grows   Grows   custom      network_direct2::connect;
    Nd2Accept       any          Anyone Grows   Grows   custom      network_direct2::accept;
    Nd2Bind         any          Anyone Grows   Grows   custom      network_direct2::bind;
    Nd2Listen       any          Anyone Grows   Grows   custom      network_direct2::listen;
    Nd2GetRequest   any          Anyone Grows   Grows   custom      network_direct2::next_request;
    Nd2CancelRequest any         Anyone Grows   Grows   custom      network_direct2::cancel_request;
}

/// What the vendor library's file serves: the use of queues that exist.
pub(super) const FOR_VENDOR: [u32; 13] = [
    MapRing::CODE,
    Doorbell::CODE,
    PostSend::CODE,
    PostRecv::CODE,
    PostSrqRecv::CODE,
    PeekCq::CODE,
    PollCq::CODE,
    RearmCq::CODE,
    RearmNCq::CODE,
    QueryCq::CODE,
    QueryQp::CODE,
    QuerySrq::CODE,
    QueryQpCause::CODE,
];

const _: () = {
    let mut rows = TABLE;
    while let [row, rest @ ..] = rows {
        if let [next, ..] = rest {
            assert!(row.code < next.code, "the table is searched by code");
        }
        let is_exact = matches!(row.input.0, Size::Exact) || matches!(row.output.0, Size::Exact);
        let grows = matches!(row.input.0, Size::Grows) || matches!(row.output.0, Size::Grows);
        if is_own(row.code) {
            assert!(!is_exact, "a size of one of ibbus's own ioctls is `Grows`, not `Exact`");
        } else {
            assert!(!grows, "WinOFED's layouts are frozen");
        }
        rows = rest;
    }
};

pub(super) fn find(code: u32) -> Option<&'static Row> {
    TABLE.get(TABLE.binary_search_by_key(&code, |row| row.code).ok()?)
}

/// The code and name of each ioctl that is served.
pub fn served() -> impl Iterator<Item = (u32, &'static str)> {
    TABLE.iter().map(|row| (row.code, row.name))
}

/// Whether the original would have looked for a handler. It tells an unserved code from a foreign one.
pub(super) fn in_original_range(code: u32) -> bool {
    /// The function numbers that begin and end each of its groups of requests.
    const FENCES: [u32; 8] = [0, 11, 55, 70, 79, 101, 109, 124];
    let offset = code.wrapping_sub(0x003B_0000);
    FENCES.array_windows().any(|[start, end]| start * 4 < offset && offset < end * 4)
}
