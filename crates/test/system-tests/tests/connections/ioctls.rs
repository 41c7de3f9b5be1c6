//! What the original's library relies on in the endpoint ioctls.

use ibal::mad::cm::{Rej, RejectReason, Rep, Req};
use ibal::mad::sa::Selected;
use ibal::mad::{Attribute, overlay};
use ibal::{Access, CompletionStatus, Faults, QpType, Status};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, Request, ntstatus, raw};
use system_tests::Bed;
use zerocopy::IntoBytes;

use crate::raw_pair::{LIFE, Pair, Side, filled};
use crate::two_adapters;

#[test]
fn codes_and_sizes_are_the_originals() {
    /// From the original's headers: the sizes of input and output, for the codes from 0x003B0140 on.
    #[rustfmt::skip]
    const SIZES: [(usize, usize); 21] = [
        (0, 8), (4, 0), (136, 4), (456, 168), (4, 4), (416, 168), (4, 4), (4, 168), (4, 168), (232, 4), (228, 4),
        (256, 4), (296, 4), (272, 168), (4, 4), (228, 4), (232, 4), (4, 16), (4, 0), (4, 432), (4, 156),
    ];
    let bed = Bed::boot();
    let client = bed.client();
    for (code, (input, output)) in (0x003B_0140..).step_by(4).zip(SIZES) {
        // No endpoint has the number 0.
        let send = |input, output| client.send(client.cm, code, &vec![0; input], output);
        match (code, send(input, output)) {
            (CepGetEvent::CODE, answer) => assert_eq!(answer, Err(ntstatus::INVALID_PARAMETER)),
            (CepGetPdata::CODE, answer) => assert_eq!(answer, Err(ntstatus::CONNECTION_INVALID)),
            (_, answer) => assert_eq!(answer.map(|bytes| bytes.len()), Ok(output), "{code:#x}"),
        }
        if input > 0 {
            assert_eq!(send(input + 1, output), Err(ntstatus::INVALID_PARAMETER), "{code:#x}");
        }
        if output > 0 {
            assert_eq!(send(input, output - 1), Err(ntstatus::INVALID_PARAMETER), "{code:#x}");
        }
    }
}

#[test]
fn a_whole_life_carries_full_private_data_and_the_endpoints_can_be_used_again() {
    let bed = two_adapters();
    let mut pair = Pair::at(&bed, "TIMEWAIT");
    assert!(
        (30_000..1_000_000).contains(&pair.active.call::<CepGetTimewait>().unwrap().timewait_us)
    );
    system_tests::eventually("time-wait is over", || pair.passive.listen().is_ok());
    system_tests::eventually("time-wait is over", || {
        pair.active.verb::<CepPreReq>(&pair.active.req(pair.paths)).err()
            != Some(Status::QpInTimewait)
    });
    for side in [&pair.active, &pair.passive] {
        side.modify(Ok(QpModOut { status: 0, qp_mod: (&ibal::QpModify::Reset).into() }));
    }
    LIFE[1..].iter().for_each(|(_, step)| step(&mut pair));
}

#[test]
fn a_polled_req_has_its_sender_and_no_address_of_the_kernels() {
    let bed = two_adapters();
    let Pair { active, passive, paths } = Pair::at(&bed, "REQ_SENT, in the backlog");
    let event = passive.expect::<Req>(b'q');
    let (remote_lid, remote_qp, remote_qkey) = (paths[0].slid, 1.into(), 0x8001_0000.into());
    assert_eq!(
        event.element,
        raw::MadElement { size: 256, remote_lid, remote_qp, remote_qkey, ..Default::default() }
    );
    assert_eq!((event.new_cid, event.grh), (passive.cid + 1, raw::Grh::default()));
    let nothing = CepPollOut { new_cid: INVALID_CID, ..CepPollOut::failed(Status::NotDone) };
    assert_eq!(passive.client.call::<CepPoll>(&Cid { cid: passive.cid }), Ok(nothing));

    let passive = Side { cid: event.new_cid, ..passive };
    let data = |side: &Side| side.client.call::<CepGetPdata>(&Cid { cid: side.cid }).unwrap();
    let asked = data(&passive);
    assert_eq!((asked.pdata_len, asked.resp_res, asked.init_depth), (92, 9, 3));
    assert_eq!(asked.pdata[91..93], [b'q', 0]);
    let init = passive.verb::<CepPreRep>(&passive.rep()).unwrap();
    let Ok(ibal::QpModify::Init(init)) = (&init.qp_mod).try_into() else { panic!("{init:?}") };
    assert_eq!(
        init.access,
        Access::LOCAL_WRITE | Access::RDMA_WRITE | Access::RDMA_READ | Access::ATOMIC
    );
    passive.call::<CepSendRep>().unwrap();
    assert_eq!(active.expect::<Rep>(b'p').new_cid, INVALID_CID);
    let answered = data(&active);
    assert_eq!((answered.pdata_len, answered.pdata), (196, filled(b'p')));
    assert_eq!((answered.resp_res, answered.init_depth), (2, 9));
}

#[test]
fn a_polled_message_has_the_route_header_that_it_came_with() {
    let bed = two_adapters();
    let Pair { active, passive, mut paths } = Pair::at(&bed, "IDLE, LISTEN");
    paths[0].set_hop_limit(7);
    active.verb::<CepPreReq>(&active.req(paths)).unwrap();
    active.call::<CepSendReq>().unwrap();
    let CepPollOut { element, grh, .. } = passive.expect::<Req>(b'q');
    // The second is IB_RECV_OPT_GRH_VALID.
    assert_eq!((element.grh_valid, element.recv_opt), (1, 4));
    assert_eq!((grh.src_gid, grh.dest_gid), (paths[0].sgid.0, paths[0].dgid.0));
    assert_eq!((grh.hop_limit, grh.resv2), (7, 0x1B));
}

#[test]
fn the_rep_alone_decides_the_read_limits() {
    let bed = two_adapters();
    let Pair { active, passive, paths } = Pair::at(&bed, "IDLE, LISTEN");
    let limits = |side: &Side| {
        let data = side.client.call::<CepGetPdata>(&Cid { cid: side.cid }).unwrap();
        (data.resp_res, data.init_depth)
    };
    let mut input = active.req(paths);
    input.cm_req.resp_res = 0;
    active.verb::<CepPreReq>(&input).unwrap();
    active.call::<CepSendReq>().unwrap();
    let before = limits(&active);
    let passive = Side { cid: passive.expect::<Req>(b'q').new_cid, ..passive };
    passive.verb::<CepPreRep>(&passive.rep()).unwrap();
    passive.call::<CepSendRep>().unwrap();
    active.expect::<Rep>(b'p');
    assert_eq!([before, limits(&active), limits(&passive)], [(0, 0), (2, 9), (9, 2)]);
}

#[test]
fn the_ack_timeout_exceeds_the_round_trip_and_the_delay_together() {
    let bed = two_adapters();
    let Pair { active, passive, mut paths } = Pair::at(&bed, "IDLE, LISTEN");
    let delay = bed.instance().first_adapter().unwrap().query().unwrap().ca.local_ack_delay;
    // The round trip then takes as long as the delay, so their sum is just the next power of two.
    paths[0].packet_life = Selected(delay - 1);
    active.verb::<CepPreReq>(&active.req(paths)).unwrap();
    active.call::<CepSendReq>().unwrap();
    let req = passive.expect::<Req>(b'q').mad_buf;
    assert_eq!(overlay::<Req, _>(&req.data).primary.ack_timeout(), delay + 2);
}

#[test]
fn a_prepared_apr_gives_nothing_but_the_path_to_load() {
    let bed = two_adapters();
    let Pair { passive, paths, .. } = Pair::at(&bed, "LAP_SENT, LAP_RCVD");
    let cm_apr = raw::CmApr { h_qp: passive.h_qp, ..Default::default() };
    let output =
        passive.verb::<CepPreApr>(&CepPreAprIn { cid: passive.cid, cm_apr, ..Default::default() });
    let Ok(ibal::QpModify::Rts(change)) = (&output.unwrap().qp_mod).try_into() else { panic!() };
    assert_eq!(change, ibal::ToRts { options: change.options, ..Default::default() });
    assert_eq!(change.options.alternate_av.unwrap().dlid, paths[1].slid.get());
}

#[test]
fn a_number_is_small_private_to_its_process_and_not_soon_reused() {
    let bed = two_adapters();
    let (side, other) = (Side::new(&bed, 0), bed.client());
    assert_eq!(other.verb::<CepPoll>(&Cid { cid: side.cid }).err(), Some(Status::InvalidHandle));
    other.call::<DestroyCep>(&Cid { cid: side.cid }).unwrap();
    assert_eq!(side.call::<CepPoll>().err(), Some(Status::NotDone));
    side.client.call::<DestroyCep>(&Cid { cid: side.cid }).unwrap();
    assert_eq!((side.cid, side.verb::<CreateCep>(&()).unwrap().cid), (1, 2));
    assert_eq!(side.call::<CepPoll>().err(), Some(Status::InvalidHandle));
}

#[test]
fn an_event_request_waits_on_the_cm_file_until_it_is_replaced_or_cancelled() {
    let bed = two_adapters();
    let Pair { active, passive, .. } = Pair::at(&bed, "PRE_REQ, LISTEN");
    let (client, cid) = (&passive.client, Cid { cid: passive.cid });
    assert_eq!(
        client.send(client.main, CepGetEvent::CODE, cid.as_bytes(), 0),
        Err(ntstatus::INVALID_PARAMETER)
    );
    let first = client.start::<CepGetEvent>(client.cm, &cid);
    assert!(first.stays_pending());
    let second = client.start::<CepGetEvent>(client.cm, &cid);
    assert_eq!(first.finish(), Err(ntstatus::CANCELLED));
    second.pending.cancel();
    assert_eq!(second.finish(), Err(ntstatus::CANCELLED));

    // The event is not spent on a cancelled request of either kind.
    let cancelled = client.start::<CepWaitAny>(client.cm, &());
    cancelled.pending.cancel();
    active.call::<CepSendReq>().unwrap();
    assert_eq!(client.start::<CepWaitAny>(client.cm, &()).finish(), Ok(cid));
    passive.expect::<Req>(b'q');

    let (last, any) =
        (client.start::<CepGetEvent>(client.cm, &cid), client.start::<CepWaitAny>(client.cm, &()));
    client.process.close(client.main);
    assert_eq!((last.finish(), any.finish()), (Err(ntstatus::CANCELLED), Err(ntstatus::CANCELLED)));
}

#[test]
fn a_length_beyond_its_array_or_an_unsuitable_qp_is_refused() {
    let bed = two_adapters();
    let Pair { active, passive, paths } = Pair::at(&bed, "REQ_SENT, REQ_RCVD");
    let spare = Side::new(&bed, 0);
    let datagram = spare.client.objects().qp_request(QpType::UnreliableDatagram);
    let datagram = spare.verb::<CreateQp>(&datagram).unwrap().h_qp;
    let good = spare.req(paths).cm_req;
    for (cm_req, status) in [
        (raw::CmReq { req_length: 93, ..good }, Status::InvalidSetting),
        (raw::CmReq { h_qp: active.h_qp, ..good }, Status::InvalidQpHandle),
        (raw::CmReq { qp_type: 1, ..good }, Status::InvalidQpHandle),
        (raw::CmReq { h_qp: datagram, qp_type: 3, ..good }, Status::InvalidQpHandle),
    ] {
        let input = CepPreReqIn { cm_req, ..spare.req(paths) };
        assert_eq!(spare.client.call::<CepPreReq>(&input), Ok(QpModOut::failed(status)));
    }
    let second = active.verb::<CreateCep>(&()).unwrap().cid;
    let busy = active.verb::<CepPreReq>(&CepPreReqIn { cid: second, ..active.req(paths) });
    assert_eq!(busy.err(), Some(Status::ResourceBusy));

    let rej =
        CepRejIn { cid: passive.cid, rej_status: RejectReason::CONSUMER, ..Default::default() };
    for input in [CepRejIn { ari_len: 73, ..rej }, CepRejIn { pdata_len: 149, ..rej }] {
        assert_eq!(passive.verb::<CepRej>(&input).err(), Some(Status::InvalidSetting));
    }
    passive.verb::<CepRej>(&CepRejIn { pdata_len: 148, pdata: filled(b'j'), ..rej }).unwrap();
    active.expect::<Rej>(b'j');
}

#[test]
fn a_req_that_gets_no_answer_is_polled_as_a_failed_send() {
    let bed = two_adapters();
    let Pair { active, paths, .. } = Pair::new(&bed);
    let faults = Faults { loss: Faults::ALWAYS, ..Faults::default() };
    bed.instance().first_adapter().unwrap().set_faults(faults).unwrap();
    let mut input = active.req(paths);
    (input.cm_req.remote_resp_timeout, input.cm_req.max_cm_retries) = (8, 2);
    active.verb::<CepPreReq>(&input).unwrap();
    active.call::<CepSendReq>().unwrap();
    let event = active.event();
    assert_eq!(event.mad_buf.header.attribute_id, Req::ID);
    assert_eq!(event.element.status, CompletionStatus::TimeoutRetryErr.to_raw());
}

#[test]
fn a_packet_that_overtakes_the_rtu_establishes_the_connection() {
    let bed = two_adapters();
    let Pair { active, passive, .. } = Pair::at(&bed, "REQ_SENT, REQ_RCVD");
    passive.modify(passive.verb::<CepPreRep>(&passive.rep()));
    passive.modify(passive.call::<CepGetRtr>());
    passive.call::<CepSendRep>().unwrap();
    active.expect::<Rep>(b'p');
    active.modify(active.call::<CepGetRtr>());
    active.modify(active.call::<CepGetRts>());
    let dreq = CepDreqIn { cid: passive.cid, ..Default::default() };
    assert_eq!(passive.verb::<CepDreq>(&dreq).err(), Some(Status::InvalidState));

    let write = raw::SendWr { wr_type: 1, ..Default::default() };
    let head = PostSendIn { h_qp: active.h_qp, num_wr: 1, num_ds: 0 };
    let input = [head.as_bytes(), write.as_bytes()].concat();
    active.client.call_with::<PostSend>(&input).unwrap().status().unwrap();
    system_tests::eventually("the passive side can disconnect", || {
        passive.verb::<CepDreq>(&dreq).is_ok()
    });
}

#[test]
fn a_failure_at_each_step_of_creating_listening_and_preparing_leaves_nothing_behind() {
    let bed = two_adapters();
    let Pair { active: side, paths, .. } = Pair::new(&bed);
    let cep_listen = raw::CepListen { svc_id: 1.into(), ..Default::default() };
    let attempt = || -> Option<()> {
        let client = &side.client;
        let cid = client.call::<CreateCep>(&()).ok().filter(|output| output.status().is_ok())?.cid;
        let prepared = client.call::<CepPreReq>(&CepPreReqIn { cid, ..side.req(paths) });
        let listening =
            client.call::<CepListen>(&CepListenIn { cid, cep_listen, ..Default::default() });
        system_tests::eventually("it is destroyed", || {
            client.call::<DestroyCep>(&Cid { cid }).is_ok()
        });
        prepared.ok()?.status().and(listening.ok()?.status()).ok()
    };
    let of_endpoints = || -> u64 {
        let sites = bed.instance().allocation_sites().unwrap();
        let is_theirs = |tag: [u8; 4]| tag == *b"IbCm" || tag == *b"IbCe";
        sites.iter().filter(|site| is_theirs(site.tag)).map(|site| site.blocks).sum()
    };
    let (before, mut refusals) = (of_endpoints(), 0);
    for nth in 1.. {
        bed.fail_call(nth);
        refusals += u32::from(attempt().is_none());
        let reached = bed.failed_call().is_some();
        bed.fail_call(0);
        // The queue pair keeps the memory of its last endpoint, but not what that has owned.
        assert!(of_endpoints() <= before + 1, "after failing call {nth}");
        assert_eq!(bed.count(ibal::diagnostics::ObjectType::Endpoint), 2);
        if !reached {
            break;
        }
    }
    assert!(refusals >= 10, "only {refusals} failures were felt");
}
