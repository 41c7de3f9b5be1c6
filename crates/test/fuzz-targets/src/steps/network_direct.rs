//! The requests of WinOFED's NetworkDirect provider.

use std::net::{IpAddr, Ipv4Addr};

use host_rig::Process;
use iba::mad::cm::ip::{IpHeader, PortSpace};
use ibal_abi::request::*;
use ibal_abi::{Request, raw};
use verbs::{Access, QpModify, QpType, ToInit};
use zerocopy::{FromBytes, IntoBytes};

use super::Step;
use crate::client::Client;
use crate::input::Input;
use crate::machine::{NEIGHBOURS, OWN_ADDRESS};
use crate::seen::Kind;

pub const STEPS: &[Step] = &[converse, converse, wait_for_cq, out_of_turn, out_of_turn];

fn wait_for_cq(c: &mut Client, i: &mut Input) -> Option<()> {
    if !i.one_in(2) {
        let (h_ca, size) = (c.seen.newest(Kind::Ca), i.mostly(4));
        let h_cq = verb!(c, NdiCreateCq { h_ca, size })?.h_cq;
        c.seen.note(Kind::Cq, h_cq);
    }
    let (h_cq, notify_comps) = (c.seen.draw(Kind::Cq, i), i.below(3).into());
    let input = NdiNotifyCqIn { h_cq, notify_comps, ..Default::default() };
    c.call::<NdiNotifyCq>(Process::MAIN, &input);
    verb!(c, RearmCq { h_cq })?;
    i.one_in(3).then(|| c.call::<NdiCancelCq>(Process::MAIN, &DestroyCqIn { h_cq }))?
}

/// A request on any endpoint, in whichever state that is.
fn out_of_turn(c: &mut Client, i: &mut Input) -> Option<()> {
    let kind = i.pick(&[Kind::Endpoint, Kind::Endpoint, Kind::Listener]);
    let (cid, file) = (c.seen.draw(kind, i) as u32, Process::MAIN);
    let (id, pdata_size) = (&Cid { cid }, i.mostly(4) as u8);
    match i.below(10) {
        0 => c.call::<NdiRejCm>(file, &NdiRejCmIn { cid, pdata_size, ..Default::default() }),
        1 => c.call::<NdiCancelCmIrps>(file, id),
        2 => c.call::<NdiNotifyDreq>(file, id),
        3 => c.call::<NdiGetReqCm>(file, id).map(drop),
        4 => moving::<NdiRtuCm>(c, i, id).map(drop),
        5 => moving::<NdiDreqCm>(c, i, id).map(drop),
        6 => accept(c, i, cid),
        7 => connect(c, i, cid, 1),
        8 => c.send::<NdiNoop>(file, i.bytes(2), 0).map(drop),
        _ => c.call::<GetCaAttrInfo>(file, &GetCaAttrInfoIn { h_ca_attr: i.edge() }),
    }
}

fn converse(c: &mut Client, i: &mut Input) -> Option<()> {
    let (file, port) = (Process::MAIN, i.pick(&[0, 0, 1]));
    let svc_id = PortSpace::Tcp.service_id(port).into();
    let cep_listen = raw::CepListen { svc_id, ..Default::default() };
    let listen = c.call::<NdiListenCm>(file, &CepListenIn { cep_listen, ..Default::default() })?;
    c.seen.note(Kind::Listener, listen.cid.into());
    let active = Cid { cid: c.verb::<CreateCep>(&())?.cid };
    c.seen.note(Kind::Endpoint, active.cid.into());
    connect(c, i, active.cid, if port == 0 { port_of_listen(listen.cid) } else { port })?;
    let request = c.send::<NdiGetReqCm>(file, listen.as_bytes(), 4);
    let passive = Cid::read_from_bytes(&request.or_else(|| c.finish::<NdiGetReqCm>())?).ok()?;
    c.seen.note(Kind::Endpoint, passive.cid.into());
    c.call::<NdiNotifyDreq>(file, &passive);
    (!i.one_in(6)).then(|| accept(c, i, passive.cid))??;
    c.finish::<NdiReqCm>();
    c.call::<CepGetPdata>(file, &active)?;
    (!i.one_in(6)).then(|| moving::<NdiRtuCm>(c, i, &active))??;
    (!i.one_in(3)).then(|| moving::<NdiDreqCm>(c, i, &active))?;
    c.finish::<NdiNotifyDreq>();
    moving::<NdiDreqCm>(c, i, &passive).map(drop)
}

/// Sends a request that moves a QP, with or without a place for its state.
pub fn moving<R: Request>(c: &mut Client, i: &mut Input, input: &R::Input) -> Option<Vec<u8>> {
    let output = c.send::<R>(Process::MAIN, input.as_bytes(), i.pick(&[4, 0]))?;
    c.reached.insert(R::NAME);
    Some(output)
}

/// A new QP in INIT, or one in any state that may be in another connection.
fn qp(c: &mut Client, i: &mut Input) -> Option<u64> {
    if i.one_in(6) {
        return Some(c.seen.draw(Kind::Qp, i));
    }
    let (h_qp, _) = c.create_qp(QpType::ReliableConnected, 0)?;
    let (port, access) = (c.seen.ports[0].number, Access::LOCAL_WRITE);
    let qp_mod = (&QpModify::Init(ToInit { port, qkey: 0, pkey_index: 0, access })).into();
    moving::<NdiModifyQp>(c, i, &NdiModifyQpIn { h_qp, qp_mod, ..Default::default() }).map(|_| h_qp)
}

fn connect(c: &mut Client, i: &mut Input, cid: u32, port: u16) -> Option<()> {
    let input = req(c, i, cid, port)?;
    c.call::<NdiReqCm>(Process::MAIN, &input);
    Some(())
}

pub fn req(c: &mut Client, i: &mut Input, cid: u32, port: u16) -> Option<NdiReqCmIn> {
    let own = Ipv4Addr::LOCALHOST;
    let ends = [(own, own), (own, own), (OWN_ADDRESS, NEIGHBOURS[0]), (OWN_ADDRESS, NEIGHBOURS[1])];
    let (from, to) = i.pick(&ends);
    Some(NdiReqCmIn {
        h_qp: qp(c, i)?,
        cid,
        dst_port: port.into(),
        resp_res: i.byte(),
        init_depth: i.byte(),
        prot: 6,
        pdata_size: i.mostly(92) as u8,
        header: IpHeader::new((from, 1).into(), IpAddr::V4(to))?,
        ..Default::default()
    })
}

fn accept(c: &mut Client, i: &mut Input, cid: u32) -> Option<()> {
    let input = rep(c, i, cid)?;
    moving::<NdiRepCm>(c, i, &input).map(drop)
}

pub fn rep(c: &mut Client, i: &mut Input, cid: u32) -> Option<NdiRepCmIn> {
    let (h_qp, resp_res, pdata_size) = (qp(c, i)?, i.byte(), i.mostly(148) as u8);
    Some(NdiRepCmIn { h_qp, cid, init_depth: 2, resp_res, pdata_size, ..Default::default() })
}

#[test]
fn undamaged_steps_take_a_connection_of_the_provider_through_its_whole_life() {
    host_rig::eventually("each message has come in time", || {
        let mut machine = crate::machine::Machine::furnished(crate::scale::Scale::Small);
        converse(&mut machine.client, &mut Input::new(&[]));
        machine.client.collect();
        let reached = machine.finish();
        let names = ["NDI_REQ_CM", "NDI_REP_CM", "NDI_RTU_CM", "NDI_NOTIFY_DREQ", "NDI_DREQ_CM"];
        names.iter().all(|name| reached.contains(name))
    });
}
