//! The requests of the provider for NetworkDirect 2. Those of version 1 meet its endpoints too.

use std::net::{IpAddr, Ipv4Addr};

use host_rig::Process;
use ibal_abi::request::*;

use super::Step;
use super::network_direct::{moving, rep, req};
use crate::client::Client;
use crate::input::Input;
use crate::seen::Kind;

pub const STEPS: &[Step] = &[converse, out_of_turn, wait_for_srq, secure];

fn secure(c: &mut Client, i: &mut Input) -> Option<()> {
    let handle = c.seen.draw(Kind::Mr, i);
    c.verb::<SecureMr>(&HandleIn { handle }).map(drop)
}

fn wait_for_srq(c: &mut Client, i: &mut Input) -> Option<()> {
    if !i.one_in(2) {
        let input = Nd2CreateSrqIn {
            h_pd: c.seen.newest(Kind::Pd),
            max_wr: i.mostly(4),
            max_sge: i.mostly(1),
        };
        let h_srq = c.verb::<Nd2CreateSrq>(&input)?.h_srq;
        c.seen.note(Kind::Srq, h_srq);
    }
    let (h_srq, threshold) = (c.seen.draw(Kind::Srq, i), i.mostly(1));
    c.call::<Nd2NotifySrq>(
        Process::MAIN,
        &Nd2NotifySrqIn { h_srq, threshold, only_checks: i.below(2).into() },
    );
    i.one_in(3).then(|| c.call::<Nd2CancelSrq>(Process::MAIN, &HandleIn { handle: h_srq }))?
}

fn out_of_turn(c: &mut Client, i: &mut Input) -> Option<()> {
    let [listen, connector] =
        [Kind::Listener, Kind::Endpoint].map(|kind| c.seen.draw(kind, i) as u32);
    let (file, pair) = (Process::MAIN, &Nd2RequestIn { listen, connector });
    match i.below(5) {
        0 => c.call::<Nd2Listen>(file, &Nd2ListenIn { cid: listen, backlog: i.mostly(1) }),
        1 => c.call::<Nd2GetRequest>(file, pair),
        2 => c.call::<Nd2CancelRequest>(file, pair),
        3 => req(c, i, connector, 1)
            .and_then(|req| c.call::<Nd2Connect>(file, &Nd2ConnectIn { req })),
        _ => rep(c, i, connector).and_then(|rep| c.call::<Nd2Accept>(file, &Nd2AcceptIn { rep })),
    }
}

fn converse(c: &mut Client, i: &mut Input) -> Option<()> {
    let (file, port) = (Process::MAIN, u16::from(i.byte()) + 1);
    let address = IpAddr::V4(i.pick(&[Ipv4Addr::LOCALHOST, Ipv4Addr::UNSPECIFIED]));
    let query =
        IbatIpToPortIn { version: IBAT_VERSION, address: IpAddr::V4(Ipv4Addr::LOCALHOST).into() };
    let IbatPortRecord { ca_guid, port_guid, .. } = c.call::<IbatIpToPort>(file, &query)?;
    let address = SockaddrInet { port: port.into(), ..address.into() };
    let listen = c
        .call::<Nd2Bind>(file, &Nd2BindIn { ca_guid, port_guid, address, ..Default::default() })?
        .cid;
    c.seen.note(Kind::Listener, listen.into());
    (!i.one_in(6))
        .then(|| c.call::<Nd2Listen>(file, &Nd2ListenIn { cid: listen, backlog: i.mostly(1) }));
    let (active, connector) = (c.verb::<CreateCep>(&())?.cid, c.verb::<CreateCep>(&())?.cid);
    [active, connector].into_iter().for_each(|cid| _ = c.seen.note(Kind::Endpoint, cid.into()));
    c.call::<Nd2GetRequest>(file, &Nd2RequestIn { listen, connector });
    let req = req(c, i, active, port)?;
    c.call::<Nd2Connect>(file, &Nd2ConnectIn { req });
    c.finish::<Nd2GetRequest>()?;
    let rep = rep(c, i, connector).filter(|_| !i.one_in(6))?;
    c.call::<Nd2Accept>(file, &Nd2AcceptIn { rep });
    c.finish::<Nd2Connect>()?;
    (!i.one_in(6)).then(|| moving::<NdiRtuCm>(c, i, &Cid { cid: active }))??;
    c.finish::<Nd2Accept>().map(drop)
}

#[test]
fn undamaged_steps_make_a_connection() {
    host_rig::eventually("each message has come in time", || {
        let mut machine = crate::machine::Machine::furnished(crate::scale::Scale::Small);
        converse(&mut machine.client, &mut Input::new(&[]));
        machine.client.collect();
        let reached = machine.finish();
        ["ND2_GET_REQUEST", "ND2_CONNECT", "ND2_ACCEPT"].iter().all(|name| reached.contains(name))
    });
}
