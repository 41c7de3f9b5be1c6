//! The calls of the CM interface.

use std::ptr::{null, with_exposed_provenance};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;

use al_abi::{IbaCmApr, IbaCmEvent, IbaCmLap, IbaCmRep, IbaCmReq};
use ibal_abi::raw::QpMod;
use verbs::{QpState, QpType};

use super::callbacks::{self, Reaction, on_message};
use super::{BYTES, Filter, Step, address};
use crate::input::Input;
use crate::seen::{Kind, SERVICE_ID};
use crate::steps::{PSN, path, timeout};
use crate::wait::soon;

pub const STEPS: &[Step] = &[
    converse,
    converse,
    |f, i| connect(f, i).map(drop),
    |f, i| accept(f, i).map(drop),
    |f, i| fetch(f, i).map(drop),
    listen,
    |f, i| {
        let id = any_id(f, i);
        f.destroy_id(id)
    },
    out_of_turn,
    out_of_turn,
    out_of_turn,
    out_of_turn,
    out_of_turn,
];

impl Filter {
    fn destroy_id(&mut self, id: u64) -> Option<()> {
        call!(self, cm.destroy_id(id));
        // At dispatch level it does not wait for a callback that has begun.
        self.ids.remove(&id).filter(|_| !self.is_raised).map(callbacks::forbid)
    }

    pub fn destroy_ids(&mut self) {
        while let Some((&id, _)) = self.ids.first_key_value() {
            self.destroy_id(id);
        }
    }

    /// It may have the address of one that its callback has destroyed.
    fn adopt(&mut self, kind: Kind, id: u64, context: u64) -> u64 {
        self.ids.insert(id, context);
        self.seen.note(kind, id)
    }
}

fn new_context(i: &mut Input) -> u64 {
    use Reaction::*;
    callbacks::new_context(
        i.pick(&[Nothing, Nothing, Nothing, Nothing, Answer, Answer, Fail, Destroy]),
    )
}

fn any_id(f: &Filter, i: &mut Input) -> u64 {
    f.draw(if i.one_in(5) { Kind::Listener } else { Kind::Endpoint }, i)
}

/// A new ID, or seldom one in any state.
fn create(f: &mut Filter, i: &mut Input, kind: Kind) -> Option<u64> {
    if i.one_in(8) {
        return Some(any_id(f, i));
    }
    let (context, mut id) = (new_context(i), 0);
    call!(f, cm.create_id(on_message(), context, &mut id))?;
    Some(f.adopt(kind, id, context))
}

fn data(i: &mut Input) -> *const u8 {
    if i.one_in(8) { null() } else { BYTES.as_ptr() }
}

fn length(i: &mut Input) -> u8 {
    if i.one_in(4) { i.byte() } else { 4 }
}

pub fn listen(f: &mut Filter, i: &mut Input) -> Option<()> {
    let (id, service) = (create(f, i, Kind::Listener)?, SERVICE_ID + u64::from(i.below(3)));
    let (length, offset) = if i.one_in(3) { (length(i), length(i)) } else { (0, 0) };
    call!(f, cm.listen(id, service.to_be(), data(i), length, offset))
}

/// A connection between the filter's own ports, which may get a new path and may end.
pub fn converse(f: &mut Filter, i: &mut Input) -> Option<()> {
    let (active, h_qp) = connect(f, i)?;
    let passive = accept(f, i)?;
    soon(|| move_qp(f, active, h_qp, QpState::Rtr))?;
    move_qp(f, active, h_qp, QpState::Rts)?;
    call!(f, cm.send_rtu(active, data(i), length(i)));
    if !i.one_in(3) && offer_path(f, i, active).is_some() {
        soon(|| answer_path(f, i, passive));
    }
    (!i.one_in(2)).then(|| call!(f, cm.send_dreq(active, data(i), length(i))))??;
    soon(|| call!(f, cm.send_drep(passive, data(i), length(i))))
}

fn move_qp(f: &mut Filter, id: u64, h_qp: u64, state: QpState) -> Option<()> {
    let mut change = QpMod::default();
    call!(f, cm.get_qp_attr(id, state.to_raw(), &mut change))?;
    f.modify_qp(h_qp, change)
}

/// Gives the ID and its QP.
pub fn connect(f: &mut Filter, i: &mut Input) -> Option<(u64, u64)> {
    let qp_type = if i.one_in(8) { QpType::UnreliableConnected } else { QpType::ReliableConnected };
    let ((h_qp, number), id) = (f.create_qp(qp_type, i)?, create(f, i, Kind::Endpoint)?);
    // The peer has ports 2 and 3.
    let (ports, to) = (&f.seen.ports, i.pick(&[0, 1, 2, 2]));
    let paths = [path(ports[0], ports[to]), path(ports[1], ports[to ^ 1])];
    let paths = f.damaged(paths);
    let req = IbaCmReq {
        service_id: (SERVICE_ID + u64::from(i.pick(&[0_u8, 0, 0, 1, 2]))).into(),
        qpn: number.into(),
        qp_type: qp_type.to_raw(),
        starting_psn: PSN.into(),
        pdata_len: length(i),
        max_cm_retries: i.below(3),
        resp_res: 2,
        init_depth: 2,
        remote_resp_timeout: timeout(i),
        local_resp_timeout: timeout(i),
        ..Default::default()
    };
    let req = IbaCmReq {
        p_primary_path: address(&paths[0]),
        p_alt_path: if i.any() { address(&paths[1]) } else { 0 },
        p_pdata: address(data(i)),
        ..f.damaged(req)
    };
    call!(f, cm.send_req(id, &req))?;
    move_qp(f, id, h_qp, QpState::Init).map(|()| (id, h_qp))
}

/// Gives the ID of a request, which may be on its way.
fn fetch(f: &mut Filter, i: &mut Input) -> Option<u64> {
    let (listen, context) = (f.draw(Kind::Listener, i), new_context(i));
    let (mut id, mut event) = (0, IbaCmEvent::default());
    if i.any() {
        soon(|| call!(f, cm.get_request_ex(listen, on_message(), context, &mut id, &mut event)))?;
    } else {
        soon(|| call!(f, cm.get_request(listen, &mut id, &mut event)))?;
        // SAFETY: an ID begins with its context. No callback can have destroyed it, since its events wait for this.
        unsafe { &*with_exposed_provenance::<AtomicU64>(id as usize) }.store(context, Release);
    }
    Some(f.adopt(Kind::Endpoint, id, context))
}

fn accept(f: &mut Filter, i: &mut Input) -> Option<u64> {
    let id = fetch(f, i)?;
    reply(f, i, id).map(|()| id)
}

fn reply(f: &mut Filter, i: &mut Input, id: u64) -> Option<()> {
    let (h_qp, number) = f.create_qp(QpType::ReliableConnected, i)?;
    let (qpn, pdata_len, resp_res) = (number.into(), length(i), i.mostly(0) as u8);
    let rep = f.damaged(IbaCmRep { qpn, pdata_len, resp_res, init_depth: 2, ..Default::default() });
    let (rep, mut init) = (IbaCmRep { p_pdata: address(data(i)), ..rep }, QpMod::default());
    if i.any() {
        call!(f, cm.format_rep(id, &rep, &mut init))?;
        (!i.one_in(4)).then(|| call!(f, cm.send_formatted_rep(id)))??;
    } else {
        call!(f, cm.send_rep(id, &rep))?;
    }
    [QpState::Init, QpState::Rtr, QpState::Rts].iter().try_for_each(|&it| move_qp(f, id, h_qp, it))
}

fn offer_path(f: &mut Filter, i: &mut Input, id: u64) -> Option<()> {
    let path = f.damaged(path(f.seen.own_port(i), f.seen.port(i)));
    let lap = IbaCmLap {
        p_alt_path: address(&path),
        p_pdata: address(data(i)),
        pdata_len: length(i),
        remote_resp_timeout: if i.one_in(8) { i.byte() } else { timeout(i) },
        ..Default::default()
    };
    call!(f, cm.send_lap(id, &lap))
}

fn answer_path(f: &mut Filter, i: &mut Input, id: u64) -> Option<()> {
    let apr = IbaCmApr {
        p_pdata: address(data(i)),
        p_info: address(data(i)),
        pdata_len: length(i),
        info_length: length(i),
        status: i.mostly(0) as u8,
        ..Default::default()
    };
    call!(f, cm.send_apr(id, &apr))
}

/// A call on any ID, in whichever state that is.
fn out_of_turn(f: &mut Filter, i: &mut Input) -> Option<()> {
    let id = any_id(f, i);
    match i.below(13) {
        0 => call!(f, cm.send_rtu(id, data(i), length(i))),
        1 => call!(f, cm.send_dreq(id, data(i), length(i))),
        2 => call!(f, cm.send_drep(id, data(i), length(i))),
        3 => call!(f, cm.send_rej(id, i.any(), data(i), length(i), data(i), length(i))),
        4 => call!(f, cm.send_mra(id, i.byte(), data(i), length(i))),
        5 => offer_path(f, i, id),
        6 => answer_path(f, i, id),
        7 => reply(f, i, id),
        8 => call!(f, cm.send_formatted_rep(id)),
        9 => call!(f, cm.get_qp_attr(id, i.below(8).into(), &mut QpMod::default())),
        10 => call!(f, cm.migrate(id)),
        11 => call!(f, cm.established(id)),
        _ => call!(f, cm.cancel_listen(id)),
    }
}
