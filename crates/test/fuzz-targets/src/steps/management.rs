//! MAD services and requests to the subnet administrator.

use host_rig::Process;
use iba::mad::sa::{McMemberRecord, SaMad, requests};
use iba::mad::{Address, Claim, Class, Mad, Mode};
use ibal_abi::raw;
use ibal_abi::request::*;
use verbs::{PdType, QpType};
use zerocopy::{IntoBytes, transmute};

use super::Step;
use crate::client::Client;
use crate::input::Input;
use crate::mads;
use crate::seen::{BROADCAST, Kind, Port};
use crate::wait::pause;

// Places in the process's scratch memory.
const TOKEN: u64 = 0;
const STATUS: u64 = 8;
const GRH: u64 = 16;
const ELEMENT: u64 = 64;
const MESSAGE: u64 = 256;

pub const STEPS: &[Step] = &[
    send,
    send,
    send,
    fetch,
    fetch,
    ask_administrator,
    ask_administrator,
    |c, i| {
        let (h_mad_svc, h_proxy_element) =
            (c.seen.draw(Kind::Service, i), c.seen.draw(Kind::Send, i));
        verb!(c, CancelMad { h_mad_svc, h_proxy_element }).map(drop)
    },
    |c, i| {
        let h_sa_req = c.seen.draw(Kind::SaRequest, i);
        c.call::<CancelSaReq>(Process::MAIN, &CancelSaReqIn { h_sa_req })
    },
    |c, i| {
        let port = c.seen.own_port(i);
        let mad_in = transmute!(mads::compose(&mut c.seen, i, port).0);
        let h_ca = c.seen.draw(Kind::Ca, i);
        verb!(c, LocalMad { h_ca, mad_in, port_num: port.number.get() }).map(drop)
    },
    |c, i| {
        if i.one_in(4) {
            c.open_pool()?;
        }
        c.create_alias(c.seen.own_port(i), i.pick(&[QpType::Qp1Alias, QpType::Qp0Alias]))?;
        let class = Class(i.pick(&[0x03, 0x01, 0x81, 0x04, 0x06, 0x07, 0x0C, 0x30]));
        c.serve(class, Mode::from_raw(i.below(3).into())?, i.pick(&[0, 0x7E, 1 << 0x12]))
    },
];

impl Client {
    /// Lets the group's packets reach `port`. It does not wait, since the link may be down or losing packets.
    pub(super) fn join_broadcast_group(&mut self, port: Port) {
        let mut member = McMemberRecord::default();
        (member.mgid, member.port_gid) = (BROADCAST, port.gid);
        member.set_join_state(McMemberRecord::FULL_MEMBER);
        self.send_sa_request(port, &requests::join(&member, false), 1000, 3);
    }

    fn send_sa_request(&mut self, port: Port, request: &SaMad, timeout_ms: u32, retry_cnt: u32) {
        let input = SendSaReqIn {
            port_guid: port.guid.into(),
            timeout_ms,
            retry_cnt,
            sa_req: request.into(),
            attr: request.data,
            ph_sa_req: self.scratch + TOKEN,
            p_status: self.scratch + STATUS,
        };
        self.call::<SendSaReq>(self.files.sa, &input);
    }

    pub(super) fn open_pool(&mut self) -> Option<()> {
        let (h_ca, pd_type) = (self.seen.newest(Kind::Ca), PdType::Alias.to_raw());
        let h_pd = verb!(self, AllocPd { h_ca, pd_type })?.h_pd;
        self.seen.note(Kind::AliasPd, h_pd);
        let pool_key = verb!(self, RegMadPool { h_pd })?.pool_key;
        self.note(Kind::Pool, pool_key)
    }

    pub(super) fn create_alias(&mut self, port: Port, qp_type: QpType) -> Option<()> {
        let qp_create = raw::QpCreate { qp_type: qp_type.to_raw(), ..Default::default() };
        let (h_pd, port_guid) = (self.seen.newest(Kind::AliasPd), port.guid.into());
        let h_qp = verb!(self, GetSplQpAlias { h_pd, port_guid, qp_create })?.h_qp;
        self.note(Kind::Alias, h_qp)
    }

    /// Registers a service on the newest alias, for the methods whose bits are set.
    pub(super) fn serve(&mut self, class: Class, mode: Mode, methods: u128) -> Option<()> {
        let mut mad_svc = raw::MadSvc { svc_type: mode.to_raw(), ..Default::default() };
        if methods != 0 {
            mad_svc.set_claim(&Claim { class, version: Some(1), methods });
        }
        let service = verb!(self, RegMadSvc { h_qp: self.seen.newest(Kind::Alias), mad_svc })?;
        self.note(Kind::Service, service.h_mad_svc)
    }
}

fn send(c: &mut Client, i: &mut Input) -> Option<()> {
    let from = c.seen.ports[0];
    let (mad, lid) = mads::compose(&mut c.seen, i, from);
    let (h_mad_svc, to) = if mad.header.class.is_subnet() {
        (c.seen.all(Kind::Service)[0], Address::subnet(lid))
    } else {
        (c.seen.draw(Kind::Service, i), Address::general(lid))
    };
    let size = if i.one_in(3) { i.pick(&[0, 24, 40, 57, 257, 472, 1000, 15_000]) } else { 256 };
    let mut element = raw::MadElement {
        p_mad_buf: c.scratch + MESSAGE,
        p_grh: c.scratch + GRH,
        resp_expected: (!mad.header.method.is_response() && !i.one_in(4)).into(),
        timeout_ms: i.mostly(2),
        retry_cnt: i.below(4).into(),
        rmpp_version: (size != 256).into(),
        send_opt: if i.one_in(8) { raw::SEND_OPT_LOCAL } else { 0 },
        ..raw::MadElement::addressed(&to)
    };
    i.edits(&c.seen.words).iter().for_each(|edit| edit.apply(element.as_mut_bytes()));
    c.process.write(c.scratch + MESSAGE, mad.as_bytes());
    c.process.write(c.scratch + ELEMENT, element.as_bytes());
    verb!(
        c,
        MadSend {
            h_mad_svc,
            pool_key: c.seen.newest(Kind::Pool),
            h_av: if i.one_in(8) { c.seen.draw(Kind::Av, i) } else { 0 },
            p_mad_element: c.scratch + ELEMENT,
            size,
            ph_proxy: c.scratch + TOKEN,
        }
    )?;
    c.note(Kind::Send, c.read(c.scratch + TOKEN))
}

/// Reads the callback records, and fetches a message that one of them named.
fn fetch(c: &mut Client, i: &mut Input) -> Option<()> {
    pause();
    (0..16).try_for_each(|_| c.call::<GetMiscCbInfo>(c.files.misc, &()).map(drop));
    let [p_user_mad, p_mad_buf, p_grh] = [ELEMENT, MESSAGE, GRH].map(|place| c.scratch + place);
    verb!(c, MadRecvComp { h_mad: c.seen.draw(Kind::Message, i), p_user_mad, p_mad_buf, p_grh })?;
    let sender = c.read::<raw::MadElement>(p_user_mad).remote_lid.get();
    c.seen.heard.push((c.read::<Mad>(p_mad_buf), sender));
    Some(())
}

fn ask_administrator(c: &mut Client, i: &mut Input) -> Option<()> {
    let port = c.seen.own_port(i);
    let request: SaMad = transmute!(mads::administration(&c.seen, i, port));
    c.send_sa_request(port, &request, i.mostly(5), i.below(3).into());
    c.note(Kind::SaRequest, c.read(c.scratch + TOKEN))
}
