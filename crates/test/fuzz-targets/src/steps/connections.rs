//! Connection endpoints.

use host_rig::Process;
use iba::mad::cm::{PathStatus, RejectReason};
use iba::mad::sa::{PathRecord, Selected};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, Request, raw};
use verbs::{Access, QpType};
use zerocopy::FromBytes;

use super::Step;
use crate::client::Client;
use crate::input::Input;
use crate::seen::{Kind, Port, SERVICE_ID};
use crate::wait::soon;

pub const STEPS: &[Step] = &[
    |c, i| connect(c, i).map(drop),
    accept,
    accept,
    |c, i| confirm(c, endpoint(c, i)),
    converse,
    converse,
    converse_managed,
    converse_managed,
    resolve_service,
    |c, i| {
        let at_once = start_connect(c, i)?;
        finish_connect(c, at_once).map(drop)
    },
    |c, i| accept_managed(c, i).map(drop),
    |c, i| {
        let cid = endpoint(c, i);
        match i.below(8) {
            0 => load_path(c, i, cid),
            1 => c.call::<CepDisconnect>(Process::MAIN, &Cid { cid }).map(drop),
            2 => c.call::<CepWaitEnd>(c.files.cm, &Cid { cid }).map(drop),
            3 => c.call::<CepQuery>(Process::MAIN, &Cid { cid }).map(drop),
            4 => c.call::<CepHoldSends>(Process::MAIN, &Cid { cid }).map(drop),
            5 => c.call::<ReportCqEvents>(Process::MAIN, &()).map(drop),
            6 => {
                let offer = CepOfferReadsIn { cid, resp_res: i.byte(), ..Default::default() };
                c.call::<CepOfferReads>(Process::MAIN, &offer).map(drop)
            }
            _ => {
                let h_qp = c.seen.draw(Kind::Qp, i);
                c.call::<CepAccept>(Process::MAIN, &CepAcceptIn { h_qp, cid, ..Default::default() })
                    .map(drop)
            }
        }
    },
    |c, i| c.poll(endpoint(c, i)).map(drop),
    |c, i| {
        c.listen(SERVICE_ID + u64::from(i.below(3)), i.pick(&[0, c.seen.ports[1].guid]), i.below(3))
    },
    |c, i| {
        let cid = endpoint(c, i);
        if i.any() { offer_path(c, i, cid) } else { answer_path(c, i, cid) }
    },
    |c, i| {
        let (cid, pdata_len) = (endpoint(c, i), i.mostly(4) as u8);
        match i.below(5) {
            0 => verb!(c, CepDreq { cid, pdata_len }).map(drop),
            1 => verb!(c, CepDrep { cid, pdata_len }).map(drop),
            2 => {
                let (rej_status, ari_len) = (RejectReason::CONSUMER, i.mostly(0) as u8);
                verb!(c, CepRej { cid, rej_status, ari_len, pdata_len }).map(drop)
            }
            3 => {
                let cm_mra = raw::CmMra { svc_timeout: timeout(i), ..Default::default() };
                verb!(c, CepMra { cid, cm_mra }).map(drop)
            }
            _ => c.call::<DestroyCep>(Process::MAIN, &Cid { cid }),
        }
    },
    |c, i| {
        let kind = if i.one_in(4) { Kind::Listener } else { Kind::Endpoint };
        let cid = c.seen.draw(kind, i) as u32;
        match i.below(6) {
            0 => c.call::<CepGetEvent>(c.files.cm, &Cid { cid }),
            1 => c.call::<CepWaitAny>(c.files.cm, &()).map(drop),
            2 => c.call::<CepGetPdata>(Process::MAIN, &Cid { cid }).map(drop),
            3 => verb!(c, CepGetTimewait { cid }).map(drop),
            4 => verb!(c, CepSendRep { cid }).map(drop),
            _ => c.call::<DestroyCep>(Process::MAIN, &Cid { cid }),
        }
    },
];

impl Client {
    /// Listens, comparing `cmp_len` bytes of private data.
    pub(super) fn listen(&mut self, service_id: u64, port_guid: u64, cmp_len: u8) -> Option<()> {
        let cid = self.verb::<CreateCep>(&())?.cid;
        let cep_listen = raw::CepListen {
            svc_id: service_id.into(),
            port_guid: port_guid.into(),
            p_cmp_buf: cmp_len.into(),
            cmp_len,
            ..Default::default()
        };
        verb!(self, CepListen { cid, cep_listen })?;
        self.note(Kind::Listener, cid.into())
    }

    /// The next event, which may be on its way.
    fn poll(&mut self, cid: u32) -> Option<CepPollOut> {
        soon(|| verb!(self, CepPoll { cid }))
    }
}

/// A connection between the process's own ports, which may get a new path and may end.
fn converse(c: &mut Client, i: &mut Input) -> Option<()> {
    let active = connect(c, i)?;
    accept(c, i)?;
    let passive = c.seen.newest(Kind::Endpoint) as u32;
    confirm(c, active)?;
    c.poll(passive);
    if !i.one_in(3) && offer_path(c, i, active).is_some() {
        answer_path(c, i, passive);
    }
    if !i.one_in(2) {
        verb!(c, CepDreq { cid: active })?;
        c.poll(passive);
        verb!(c, CepDrep { cid: passive })?;
    }
    Some(())
}

fn endpoint(c: &Client, i: &mut Input) -> u32 {
    c.seen.draw(Kind::Endpoint, i) as u32
}

/// One that expires within a run, or one that does not.
pub fn timeout(i: &mut Input) -> u8 {
    i.pick(&[20, 20, 20, 20, 20, 0, 8, 31])
}

pub fn path(from: Port, to: Port) -> PathRecord {
    let mut path = PathRecord::default();
    (path.sgid, path.slid, path.dgid, path.dlid) =
        (from.gid, from.lid.into(), to.gid, to.lid.into());
    (path.pkey, path.mtu, path.rate) = (0xFFFF.into(), Selected(1), Selected(3));
    path
}

/// Its endpoints stay in any state, for the other steps to misuse.
fn resolve_service(c: &mut Client, i: &mut Input) -> Option<()> {
    let (from, to, svc_id) =
        (c.seen.ports[0], c.seen.ports[1], (SERVICE_ID + u64::from(i.byte())).into());
    let mut fresh = || {
        let cid = if i.one_in(8) { endpoint(c, i) } else { c.verb::<CreateCep>(&())?.cid };
        c.note(Kind::Endpoint, cid.into()).map(|()| cid)
    };
    let (listener, cid) = (fresh()?, fresh()?);
    let cep_listen = raw::CepListen { svc_id, ..Default::default() };
    let listen = CepListenIn { cid: listener, cep_listen, ..Default::default() };
    c.verb::<CepListenSidr>(&CepListenSidrIn { listen });
    let (ca_guid, path, resp_timeout) = (from.node_guid.into(), path(from, to), timeout(i));
    let pdata_len = i.mostly(4) as u8;
    c.verb::<CepSidrReq>(&CepSidrReqIn {
        cid,
        ca_guid,
        svc_id,
        path,
        resp_timeout,
        pdata_len,
        ..Default::default()
    })?;
    let cid = c.poll(listener).filter(|_| !i.one_in(4))?.new_cid;
    let (accepts, pdata_len) = (i.below(2).into(), i.mostly(4) as u8);
    c.verb::<CepSidrRep>(&CepSidrRepIn { cid, accepts, pdata_len, ..Default::default() }).map(drop)
}

fn connect(c: &mut Client, i: &mut Input) -> Option<u32> {
    let qp_type = if i.one_in(8) { QpType::UnreliableConnected } else { QpType::ReliableConnected };
    let (h_qp, _) = c.create_qp(qp_type, 0)?;
    let cid = if i.one_in(8) { endpoint(c, i) } else { c.verb::<CreateCep>(&())?.cid };
    c.seen.note(Kind::Endpoint, cid.into());
    let cm_req = raw::CmReq {
        svc_id: u64::from(i.mostly(SERVICE_ID as u32)).into(),
        max_cm_retries: i.below(3),
        qp_type: qp_type.to_raw(),
        h_qp,
        resp_res: 2,
        init_depth: 2,
        remote_resp_timeout: timeout(i),
        local_resp_timeout: timeout(i),
        p_primary_path: 1,
        p_alt_path: i.below(2).into(),
        ..Default::default()
    };
    // The second adapter has ports 2 and 3.
    let (ports, to) = (&c.seen.ports, i.pick(&[0, 1, 0, 1, 2]));
    let paths = [path(ports[0], ports[to]), path(ports[1], ports[to ^ 1])];
    let init = verb!(c, CepPreReq { cid, cm_req, paths })?.qp_mod;
    c.modify_qp(h_qp, init)?;
    verb!(c, CepSendReq { cid }).map(|_| cid)
}

fn accept(c: &mut Client, i: &mut Input) -> Option<()> {
    let cid = c.poll(c.seen.draw(Kind::Listener, i) as u32)?.new_cid;
    c.seen.note(Kind::Endpoint, cid.into());
    if i.one_in(6) {
        return Some(());
    }
    let (h_qp, _) = c.create_qp(QpType::ReliableConnected, 0)?;
    let cm_rep = raw::CmRep { h_qp, init_depth: 2, ..Default::default() };
    let init = verb!(c, CepPreRep { cid, cm_rep })?.qp_mod;
    c.modify_qp(h_qp, init)?;
    make_ready(c, cid, h_qp)?;
    verb!(c, CepSendRep { cid }).map(drop)
}

fn confirm(c: &mut Client, cid: u32) -> Option<()> {
    c.poll(cid);
    // The QP is another endpoint's as often as not, and then refuses the changes.
    make_ready(c, cid, c.seen.newest(Kind::Qp));
    verb!(c, CepRtu { cid }).map(drop)
}

fn make_ready(c: &mut Client, cid: u32, h_qp: u64) -> Option<()> {
    let (rtr, rts) = (verb!(c, CepGetRtr { cid })?, verb!(c, CepGetRts { cid })?);
    c.modify_qp(h_qp, rtr.qp_mod)?;
    c.modify_qp(h_qp, rts.qp_mod)
}

fn offer_path(c: &mut Client, i: &mut Input, cid: u32) -> Option<()> {
    let (h_qp, remote_resp_timeout) = (c.seen.newest(Kind::Qp), timeout(i));
    let cm_lap = raw::CmLap { h_qp, remote_resp_timeout, ..Default::default() };
    let alt_path = path(c.seen.own_port(i), c.seen.port(i));
    verb!(c, CepLap { cid, cm_lap, alt_path }).map(drop)
}

fn answer_path(c: &mut Client, i: &mut Input, cid: u32) -> Option<()> {
    c.poll(cid);
    let (h_qp, apr_status) = (c.seen.draw(Kind::Qp, i), PathStatus(i.mostly(0) as u8));
    let cm_apr = raw::CmApr { h_qp, apr_status, ..Default::default() };
    let change = verb!(c, CepPreApr { cid, cm_apr })?.qp_mod;
    c.modify_qp(h_qp, change);
    verb!(c, CepSendApr { cid }).map(drop)
}

/// Like [`converse`], with both ends managed by the driver.
fn converse_managed(c: &mut Client, i: &mut Input) -> Option<()> {
    let at_once = start_connect(c, i)?;
    let passive = accept_managed(c, i)?;
    let active = finish_connect(c, at_once)?;
    if !i.one_in(3) {
        load_path(c, i, active)?;
    }
    let waited = c.call::<CepWaitEnd>(Process::MAIN, &Cid { cid: passive });
    if !i.one_in(2) {
        let at_once = c.call::<CepDisconnect>(Process::MAIN, &Cid { cid: active });
        finish::<CepDisconnect>(c, at_once, CepOutcome::Disconnected)?;
        finish::<CepWaitEnd>(c, waited, CepOutcome::Disconnected)?;
    }
    Some(())
}

/// The output of the newest `R`, if that has come at once or comes soon, and has this outcome.
fn finish<R: Request>(
    c: &Client,
    at_once: Option<CepOutcomeOut>,
    outcome: CepOutcome,
) -> Option<CepOutcomeOut> {
    let output = at_once.or_else(|| CepOutcomeOut::read_from_bytes(&c.finish::<R>()?).ok())?;
    (output.status().is_ok() && output.outcome == outcome.to_raw()).then_some(output)
}

/// Sends `CEP_CONNECT`, and gives its output if that comes at once.
fn start_connect(c: &mut Client, i: &mut Input) -> Option<Option<CepOutcomeOut>> {
    let h_qp = managed_qp(c, i)?;
    let (ports, to) = (&c.seen.ports, i.pick(&[0, 1, 0, 1, 2]));
    let input = CepConnectIn {
        h_qp,
        svc_id: u64::from(i.mostly(SERVICE_ID as u32)).into(),
        primary_path: path(ports[0], ports[to]),
        alt_path: path(ports[1], ports[to ^ 1]),
        flags: u32::from(i.below(2)) | if i.one_in(8) { CepConnectIn::NO_WAIT } else { 0 },
        access_ctrl: i.mostly(Access::LOCAL_WRITE.bits()),
        resp_res: 2,
        init_depth: 2,
        remote_resp_timeout: timeout(i),
        local_resp_timeout: timeout(i),
        max_cm_retries: i.below(3),
        pdata_len: i.mostly(4) as u8,
        ..Default::default()
    };
    Some(c.call::<CepConnect>(Process::MAIN, &input))
}

fn finish_connect(c: &mut Client, at_once: Option<CepOutcomeOut>) -> Option<u32> {
    let cid = finish::<CepConnect>(c, at_once, CepOutcome::Done)?.cid;
    c.note(Kind::Endpoint, cid.into()).map(|()| cid)
}

/// A new QP, or one in any state that may be in another connection.
fn managed_qp(c: &mut Client, i: &mut Input) -> Option<u64> {
    if i.one_in(4) {
        return Some(c.seen.draw(Kind::Qp, i));
    }
    c.create_qp(QpType::ReliableConnected, 0).map(|(h_qp, _)| h_qp)
}

fn accept_managed(c: &mut Client, i: &mut Input) -> Option<u32> {
    let cid = c.poll(c.seen.draw(Kind::Listener, i) as u32)?.new_cid;
    c.seen.note(Kind::Endpoint, cid.into());
    let (h_qp, pdata_len) = (managed_qp(c, i)?, i.mostly(4) as u8);
    let input = CepAcceptIn { h_qp, cid, init_depth: 2, pdata_len, ..Default::default() };
    let at_once = c.call::<CepAccept>(Process::MAIN, &input);
    finish::<CepAccept>(c, at_once, CepOutcome::Done).map(|_| cid)
}

fn load_path(c: &mut Client, i: &mut Input, cid: u32) -> Option<()> {
    let (remote_resp_timeout, alt_path) = (timeout(i), path(c.seen.own_port(i), c.seen.port(i)));
    let input = CepLoadPathIn { cid, remote_resp_timeout, alt_path, ..Default::default() };
    let at_once = c.call::<CepLoadPath>(Process::MAIN, &input);
    finish::<CepLoadPath>(c, at_once, CepOutcome::Done).map(drop)
}

#[test]
fn undamaged_steps_take_a_managed_connection_through_its_whole_life() {
    host_rig::eventually("each message has come in time", || {
        let mut machine = crate::machine::Machine::furnished(crate::scale::Scale::Small);
        let lived = converse_managed(&mut machine.client, &mut Input::new(&[]));
        machine.client.collect();
        let reached = machine.finish();
        lived.is_some()
            && ["CEP_LOAD_PATH", "CEP_DISCONNECT"].iter().all(|name| reached.contains(name))
    });
}

#[test]
fn undamaged_steps_take_a_connection_through_its_whole_life() {
    host_rig::eventually("each message has come in time", || {
        let mut machine = crate::machine::Machine::furnished(crate::scale::Scale::Small);
        converse(&mut machine.client, &mut Input::new(&[]));
        let reached = machine.finish();
        ["CEP_RTU", "CEP_SEND_APR", "CEP_DREP"].iter().all(|name| reached.contains(name))
    });
}
