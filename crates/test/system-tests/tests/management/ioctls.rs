//! The ioctls as the original library sends them, and as a careless program might.

mod values;

use ibal::diagnostics::ObjectType;
use ibal::mad::smp::{PortInfo, Smp};
use ibal::mad::{Attribute, overlay};
use ibal::{CompletionStatus, OutgoingMad, PdType, QpType, Query, Status};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, Request, ntstatus, raw};
use system_tests::{Bed, Client, eventually, leak_in};
use testbed::UserMemory;
use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::*;

/// Where things lie in [`Raw::memory`].
const ELEMENT: usize = 0;
const TOKEN: usize = 128;
const STATUS: usize = 136;
const FETCHED: usize = 256;
const BUFFER: usize = 512;
const CONTEXT: u64 = 0xC0DE;
/// An address that no process has.
const WILD: u64 = 8;

/// A process with a service on the first port's QP1.
struct Raw {
    client: Client,
    h_ca: u64,
    alias: GetSplQpAliasIn,
    h_qp: u64,
    send: MadSendIn,
    memory: UserMemory,
}

impl Raw {
    fn open(bed: &Bed, node: &Node) -> Self {
        let client = bed.client();
        let h_ca = client
            .verb::<OpenCa>(&OpenCaIn { guid: client.adapters[0], ..Default::default() })
            .unwrap()
            .h_ca;
        let pd_type = PdType::Alias.to_raw();
        let h_pd = client
            .verb::<AllocPd>(&AllocPdIn { h_ca, pd_type, ..Default::default() })
            .unwrap()
            .h_pd;
        let mut alias = GetSplQpAliasIn {
            h_pd,
            port_guid: node.port.attr.guid.get().into(),
            ..Default::default()
        };
        alias.qp_create.qp_type = QpType::Qp1Alias.to_raw();
        let h_qp = client.verb::<GetSplQpAlias>(&alias).unwrap().h_qp;
        let mad_svc = raw::MadSvc { mad_svc_context: CONTEXT, ..Default::default() };
        let memory = client.process.allocate(4096).unwrap();
        let send = MadSendIn {
            h_mad_svc: client.verb::<RegMadSvc>(&RegMadSvcIn { h_qp, mad_svc }).unwrap().h_mad_svc,
            pool_key: client.verb::<RegMadPool>(&RegMadPoolIn { h_pd }).unwrap().pool_key,
            p_mad_element: memory.address(),
            size: 256,
            ph_proxy: memory.address() + TOKEN as u64,
            ..Default::default()
        };
        memory.write(BUFFER, get(PLAIN, 1).as_bytes());
        Self { client, h_ca, alias, h_qp, send, memory }
    }

    fn at(&self, offset: usize) -> u64 {
        self.memory.address() + offset as u64
    }

    fn read<T: FromBytes>(&self, offset: usize) -> T {
        T::read_from_bytes(&self.memory.read(offset, size_of::<T>())).ok().unwrap()
    }

    /// The element of a request that waits for an hour.
    fn element(&self, to: &Node) -> raw::MadElement {
        let (p_mad_buf, timeout_ms) = (self.at(BUFFER), 3_600_000);
        raw::MadElement {
            p_mad_buf,
            timeout_ms,
            resp_expected: 1,
            ..raw::MadElement::addressed(&address(to))
        }
    }

    fn send(&self, element: &raw::MadElement, input: &MadSendIn) -> Result<(), Status> {
        self.memory.write(ELEMENT, element.as_bytes());
        self.client.verb::<MadSend>(input).map(drop)
    }

    fn record<T: ibal_abi::Plain>(&self, kind: MiscRecordType) -> T {
        // The driver ignores this input. It tells the leak check which addresses are the process's own.
        let next = || {
            self.client
                .send(self.client.misc, GetMiscCbInfo::CODE, self.send.as_bytes(), 88)
                .unwrap()
        };
        let record = std::iter::repeat_with(|| GetMiscCbInfoOut::read_from_bytes(&next()).unwrap())
            .find(|record| record.rec_type != MiscRecordType::Pnp.to_raw())
            .unwrap();
        assert_eq!(record.rec_type, kind.to_raw());
        record.record()
    }

    fn fetch(&self, h_mad: u64) -> MadRecvCompIn {
        MadRecvCompIn { h_mad, p_user_mad: self.at(FETCHED), p_mad_buf: self.at(BUFFER), p_grh: 0 }
    }

    fn query(&self, query: Query) -> SendSaReqIn {
        let request = query.request();
        let (ph_sa_req, p_status, port_guid) =
            (self.at(TOKEN), self.at(STATUS), self.alias.port_guid);
        let (sa_req, attr) = ((&request).into(), request.data);
        SendSaReqIn {
            port_guid,
            timeout_ms: 3_600_000,
            retry_cnt: 0,
            sa_req,
            attr,
            ph_sa_req,
            p_status,
        }
    }
}

#[test]
fn a_response_is_announced_before_its_send_and_gives_away_no_address() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let (raw, server) = (Raw::open(&bed, &a), server(&b, PLAIN));
    // The size in the element is not trusted, and neither are its other pointers.
    let element = raw::MadElement {
        size: u32::MAX,
        p_next: WILD,
        h_av: WILD,
        context2: 77,
        ..raw.element(&b)
    };
    raw.send(&element, &raw.send).unwrap();
    let request = received(&server);
    server.send(OutgoingMad::new(&response(&request), request.reply_address())).unwrap();

    let arrived: raw::MadRecvRec = raw.record(MiscRecordType::MadRecv);
    assert_eq!(
        (arrived.elem_size, arrived.mad_svc_context, arrived.p_send_mad),
        (256, CONTEXT, raw.at(ELEMENT))
    );
    let sent: raw::MadSendRec = raw.record(MiscRecordType::MadSend);
    assert_eq!(
        (sent.p_um_mad, sent.wc_status, sent.mad_svc_context),
        (raw.at(ELEMENT), 0, CONTEXT)
    );

    let fetch = raw.fetch(arrived.h_mad);
    raw.client.verb::<MadRecvComp>(&fetch).unwrap();
    let fetched: raw::MadElement = raw.read(FETCHED);
    assert_eq!(
        (fetched.size, fetched.remote_lid.get(), fetched.remote_qp.get()),
        (256, b.port.attr.lid, 1)
    );
    assert_eq!((fetched.send_context1, fetched.send_context2), (raw.at(ELEMENT), 77));
    assert_eq!(raw.read::<Mad>(BUFFER).header.method, Method::GET_RESPONSE);
    assert_eq!(
        leak_in(&[fetch.as_bytes(), raw.send.as_bytes()].concat(), fetched.as_bytes()),
        None
    );
    assert_eq!(raw.client.verb::<MadRecvComp>(&fetch).err(), Some(Status::InvalidHandle));
}

#[test]
fn a_send_outlives_its_address_vector_and_a_cancel_reports_it() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let (raw, server) = (Raw::open(&bed, &a), server(&b, PLAIN));
    let attr =
        raw::AvAttr { port_num: 1, dlid: b.port.attr.lid.into(), sl: 5, ..Default::default() };
    let create = CreateAvIn { h_pd: raw.alias.h_pd, attr, ..Default::default() };
    let h_av = raw.client.verb::<CreateAv>(&create).unwrap().h_av;
    let element = raw::MadElement {
        remote_lid: 0.into(),
        timeout_ms: 5,
        retry_cnt: u32::MAX,
        ..raw.element(&b)
    };
    raw.send(&element, &MadSendIn { h_av, ..raw.send }).unwrap();
    raw.client.end::<DestroyAv>(h_av).unwrap();
    while server.next(Duration::ZERO).unwrap().is_some() {}
    assert_eq!([(); 2].map(|()| received(&server).source.remote_sl), [5, 5]);

    let cancel = |h_proxy_element| {
        raw.client
            .verb::<CancelMad>(&CancelMadIn { h_mad_svc: raw.send.h_mad_svc, h_proxy_element })
    };
    let token = raw.read(TOKEN);
    assert_eq!(
        [0, token, token].map(|it| cancel(it).err()),
        [Some(Status::InvalidParameter), None, Some(Status::NotFound)]
    );
    assert_eq!(
        raw.record::<raw::MadSendRec>(MiscRecordType::MadSend).wc_status,
        CompletionStatus::Canceled.to_raw()
    );
}

#[test]
fn a_send_with_a_bad_handle_pointer_or_size_is_refused() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let (raw, foreign) = (Raw::open(&bed, &a), Raw::open(&bed, &a));
    let (element, send, other_domain) = (raw.element(&b), raw.send, raw.client.objects());
    for (input, status) in [
        (MadSendIn { h_mad_svc: foreign.send.h_mad_svc, ..send }, Status::InvalidHandle),
        (MadSendIn { pool_key: send.h_mad_svc, ..send }, Status::InvalidHandle),
        (MadSendIn { h_av: 1, ..send }, Status::InvalidAvHandle),
        (MadSendIn { h_av: other_domain.h_av, ..send }, Status::InvalidAvHandle),
        (MadSendIn { p_mad_element: WILD, ..send }, Status::InvalidPermission),
        (MadSendIn { ph_proxy: WILD, ..send }, Status::InvalidPermission),
        (MadSendIn { size: 0, ..send }, Status::InvalidParameter),
        (MadSendIn { size: 257, ..send }, Status::InvalidSetting),
        (MadSendIn { size: u32::MAX, ..send }, Status::InvalidSetting),
    ] {
        assert_eq!(raw.send(&element, &input), Err(status), "{input:?}");
    }
    for (element, status) in [
        (raw::MadElement { p_mad_buf: WILD, ..element }, Status::InvalidPermission),
        (raw::MadElement { grh_valid: 1, p_grh: WILD, ..element }, Status::InvalidPermission),
        (raw::MadElement { timeout_ms: 0, ..element }, Status::InvalidSetting),
        (raw::MadElement { timeout_ms: 0x8000_0000, ..element }, Status::InvalidSetting),
        (raw::MadElement { rmpp_version: 2, ..element }, Status::InvalidSetting),
        (raw::MadElement { remote_lid: 0.into(), ..element }, Status::InvalidLid),
    ] {
        assert_eq!(raw.send(&element, &send), Err(status), "{element:?}");
    }
    assert!(raw.client.start::<GetMiscCbInfo>(raw.client.misc, &()).stays_pending());
}

#[test]
fn only_an_alias_of_a_known_port_in_an_alias_domain_is_given_and_it_is_no_ordinary_qp() {
    let bed = Bed::with(|config| config.dword("SoftAdapters", 2));
    let (a, b) = bed.nodes();
    let raw = Raw::open(&bed, &a);
    let (client, ordinary) = (&raw.client, raw.client.objects());
    let refused = |input| client.verb::<GetSplQpAlias>(&input).err();
    for qp_type in [QpType::Qp0, QpType::Qp1, QpType::RawEther, QpType::Mad] {
        let qp_create =
            raw::QpCreate { qp_type: qp_type.to_raw(), h_sq_cq: WILD, ..Default::default() };
        assert_eq!(
            refused(GetSplQpAliasIn { qp_create, ..raw.alias }),
            Some(Status::InvalidSetting)
        );
    }
    for guid in [0, 0xBAD, b.port.attr.guid.get()] {
        assert_eq!(
            refused(GetSplQpAliasIn { port_guid: guid.into(), ..raw.alias }),
            Some(Status::InvalidGuid)
        );
    }
    assert_eq!(
        refused(GetSplQpAliasIn { h_pd: ordinary.h_pd, ..raw.alias }),
        Some(Status::InvalidPdHandle)
    );

    let register = |h_qp, svc_type| {
        client
            .verb::<RegMadSvc>(&RegMadSvcIn {
                h_qp,
                mad_svc: raw::MadSvc { svc_type, ..Default::default() },
            })
            .err()
    };
    assert_eq!(register(ordinary.h_qp, 0), Some(Status::InvalidParameter));
    assert_eq!(register(raw.h_qp, 3), Some(Status::InvalidSetting));
    let mut reset = ModifyQpIn { h_qp: raw.h_qp, ..Default::default() };
    reset.modify_attr = (&ibal::QpModify::Reset).into();
    assert_eq!(client.verb::<ModifyQp>(&reset).err(), Some(Status::InvalidParameter));

    raw.send(&raw.element(&b), &raw.send).unwrap();
    client.end::<DestroyQp>(raw.h_qp).unwrap();
    assert_eq!(client.end::<DeregMadSvc>(raw.send.h_mad_svc), Err(Status::InvalidHandle));
    assert_eq!(client.end::<DeregMadPool>(raw.send.pool_key), Ok(()));
}

#[test]
fn an_sa_request_reports_through_its_pointers_and_a_failed_fetch_uses_up_the_response() {
    let bed = Bed::boot();
    let raw = Raw::open(&bed, &Node::first(bed.instance()));
    let (client, good) = (&raw.client, raw.query(Query::PathByLids(2, 999)));
    let sa_req = |change: fn(&mut raw::UserQuery)| {
        let mut input = good;
        change(&mut input.sa_req);
        input
    };
    for (input, status) in [
        (SendSaReqIn { port_guid: 0.into(), ..good }, Status::InvalidGuid),
        (SendSaReqIn { port_guid: 0xBAD.into(), ..good }, Status::InvalidGuid),
        (SendSaReqIn { timeout_ms: 0, ..good }, Status::InvalidSetting),
        (sa_req(|it| it.attr_size = 201), Status::InvalidSetting),
        (sa_req(|it| it.method = 0), Status::InvalidSetting),
        (sa_req(|it| it.method = 0x81), Status::InvalidSetting),
    ] {
        assert_eq!(client.call::<SendSaReq>(&input).err(), Some(ntstatus::INVALID_PARAMETER));
        assert_eq!(Status::result_of(raw.read(STATUS)), Err(status));
    }
    let wild = SendSaReqIn { p_status: WILD, ..good };
    assert_eq!(client.call::<SendSaReq>(&wild).err(), Some(ntstatus::INVALID_PARAMETER));
    assert_eq!(
        client.start::<SendSaReq>(client.cq, &good).finish().err(),
        Some(ntstatus::INVALID_PARAMETER)
    );

    for file in [client.main, client.sa] {
        let output =
            client.start::<SendSaReq>(file, &sa_req(|it| it.p_attr = WILD)).finish().unwrap();
        assert_eq!(
            (output.status(), output.resp_size, raw.read::<u32>(STATUS)),
            (Err(Status::RemoteError), 256, 0)
        );
        let fetch = raw.fetch(output.h_resp);
        let results = [MadRecvCompIn { p_user_mad: 0, ..fetch }, fetch]
            .map(|it| client.verb::<MadRecvComp>(&it).err());
        assert_eq!(results, [Some(Status::InvalidPermission), Some(Status::InvalidHandle)]);
    }
}

#[test]
fn an_sa_request_whose_ioctl_is_cancelled_keeps_no_response() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let raw = Raw::open(&bed, &node);
    bed.set_link(&node, false);
    let input = SendSaReqIn { timeout_ms: 10, retry_cnt: 3000, ..raw.query(Query::ClassPortInfo) };
    let waiting = raw.client.start::<SendSaReq>(raw.client.sa, &input);
    waiting.pending.cancel();
    assert_eq!(waiting.finish().err(), Some(ntstatus::CANCELLED));
    bed.set_link(&node, true);
    eventually("the request is gone", || bed.count(ObjectType::SaRequest) == 0);
    assert_eq!(bed.count(ObjectType::Mad), 0);
    for h_sa_req in [raw.read(TOKEN), 0, raw.h_qp] {
        raw.client.call::<CancelSaReq>(&CancelSaReqIn { h_sa_req }).unwrap();
    }
}

#[test]
fn local_mad_serves_only_get() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let raw = Raw::open(&bed, &node);
    let input = |method, port_num| {
        let mad_in = transmute!(Smp::new(method, PortInfo::ID, 0));
        LocalMadIn { h_ca: raw.h_ca, port_num, mad_in, ..Default::default() }
    };
    let answer: Smp =
        transmute!(raw.client.verb::<LocalMad>(&input(Method::GET, 1)).unwrap().mad_out);
    assert_eq!(overlay::<PortInfo, _>(&answer.data).lid, node.port.attr.lid);
    for port in [0, 3] {
        assert_eq!(
            raw.client.verb::<LocalMad>(&input(Method::GET, port)).err(),
            Some(Status::InvalidPort)
        );
    }
    for refused in [input(Method::SET, 1), LocalMadIn { h_ca: raw.h_qp, ..input(Method::GET, 1) }] {
        assert_eq!(
            raw.client.send(raw.client.main, LocalMad::CODE, refused.as_bytes(), 264),
            Ok(Vec::new())
        );
    }
}

#[test]
fn a_claim_that_overlaps_another_gets_winofeds_status() {
    let bed = Bed::boot();
    let raw = Raw::open(&bed, &Node::first(bed.instance()));
    let mut input = RegMadSvcIn { h_qp: raw.h_qp, ..Default::default() };
    input.mad_svc.set_claim(&Claim::new(PLAIN, 1, &[Method::GET]));
    let outcomes = [(); 2].map(|()| raw.client.verb::<RegMadSvc>(&input).err());
    assert_eq!(outcomes, [None, Some(Status::InsufficientMemory)]);
}
