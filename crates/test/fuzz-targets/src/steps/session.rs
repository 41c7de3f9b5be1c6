//! Files, PnP registrations and the administrator's requests.

use host_rig::Process;
use ibal_abi::diagnostics::*;
use ibal_abi::request::*;
use ibal_abi::{Request, VERSION, raw};
use zerocopy::IntoBytes;

use super::Step;
use crate::client::Client;
use crate::input::Input;
use crate::seen::Kind;

pub const STEPS: &[Step] = &[
    |c, i| {
        let flags = i.pick(&[0, PNP_REG_SYNC, PNP_REG_COMPLETE]);
        let input = RegPnpIn {
            pnp_class: flags | i.pick(&[1, 2]),
            sync_event: c.files.event,
            p_status: c.scratch + 8,
            p_hdl: c.scratch,
            ..Default::default()
        };
        c.call::<RegPnp>(c.files.pnp, &input);
        c.note(Kind::Pnp, c.read(c.scratch))
    },
    answer_pnp,
    answer_pnp,
    super::addresses::look_up,
    |c, i| c.call::<DeregPnp>(c.files.pnp, &DeregPnpIn { h_pnp: c.seen.draw(Kind::Pnp, i) }),
    |c, i| {
        let requests: Vec<_> = c.pended.iter().map(|(_, _, sent)| sent).collect();
        i.recent(&requests).map(|sent| sent.cancel())
    },
    |c, i| {
        let (h_file, main) = (c.process.open().ok()?, Process::MAIN);
        match i.below(4) {
            0 => c.call::<Bind>(h_file, &BindIn { version: VERSION }),
            1 => c.call::<BindNd>(main, &BindFileIn { h_file }),
            2 => c.call::<BindDestroy>(main, &BindFileIn { h_file }),
            _ => c.call::<BindMisc>(main, &BindFileIn { h_file }),
        }
    },
    bind_vendor,
    |c, i| verb!(c, GetVendorLibcfg { ca_guid: c.seen.port(i).node_guid.into() }).map(drop),
    |c, i| {
        let (port_guid, pkey_num) = (c.seen.port(i).guid.into(), i.mostly(1) as u16);
        let request = PkeyArray { port_guid, pkey_num, ..Default::default() };
        c.call::<ReqCreatePdo>(Process::MAIN, &request);
        c.call::<ReqRemovePdo>(Process::MAIN, &request)
    },
    |c, i| {
        i.pick::<Step>(&[
            list::<ListObjects>,
            list::<ListQps>,
            list::<ListRegions>,
            list::<ListDrops>,
            list::<ListUsage>,
            list::<ListSites>,
            list::<ListBudget>,
            list::<ListTrace>,
        ])(c, i)
    },
    |c, i| {
        let input = ControlTraceIn {
            set_level: 1,
            level: i.below(6).into(),
            set_flags: 1,
            flags: i.mostly(0),
        };
        c.call::<ControlTrace>(Process::MAIN, &input).map(drop)
    },
    |c, i| {
        let port_guid = c.seen.port(i).guid.into();
        i.pick::<&[u32]>(&[&[0, 1], &[1], &[0]])
            .iter()
            .try_for_each(|&up| verb!(c, SetLink { port_guid, up }).map(drop))
    },
    |c, i| {
        let [loss, duplication, reordering] = [(); 3].map(|()| i.pick(&[0, 200_000, 1_000_000]));
        let (ca_guid, seed) = (c.seen.ports[0].node_guid.into(), i.byte().into());
        let input = SetFaultsIn {
            ca_guid,
            seed,
            loss: loss / 2,
            duplication,
            reordering,
            // The line of a delay is 16 MiB to clear.
            delay_ns: if i.one_in(8) { i.pick(&[1, 100_000, u64::MAX]) } else { 0 },
            port_guid: if i.one_in(4) { c.seen.port(i).guid } else { 0 }.into(),
            nth: i.pick(&[0, 0, 1, 3]),
            has_qp: i.one_in(4).into(),
            qp: c.seen.draw(Kind::QpNumber, i) as u32,
            ..Default::default()
        };
        c.verb::<SetFaults>(&input).map(drop)
    },
    |c, i| {
        let (ca_guid, seed) = (c.seen.ports[0].node_guid.into(), i.byte().into());
        let (set, on) = (i.mostly(1), i.mostly(1));
        let hold_ns = i.pick(&[100_000, 100_000, 0, 60_000_000_000, u64::MAX]);
        verb!(c, ControlStrict { ca_guid, set, on, seed, hold_ns }).map(drop)
    },
    |c, i| {
        // A start clears 16 MiB.
        if i.one_in(4)
            && let Some(started) = verb!(c, StartCapture { h_ca: c.seen.draw(Kind::Ca, i) })
        {
            c.note(Kind::Capture, started.h_capture);
            super::work::send(c, i);
        }
        let input = CaptureIn { h_capture: c.seen.draw(Kind::Capture, i) };
        match i.below(4) {
            1 => c.verb::<StopCapture>(&input).map(drop),
            _ => c.long_verb::<ReadCapture>(input.as_bytes(), 32 * usize::from(i.byte())).map(drop),
        }
    },
];

/// As the vendor library: it is told a key and a CQ's handle, and names the CQ on a file of its own.
fn bind_vendor(c: &mut Client, i: &mut Input) -> Option<()> {
    let (command, p_inout_buf) = (VENDOR_COMMAND, c.scratch);
    let umv_buf =
        raw::UmvBuf { command, output_size: i.mostly(8), p_inout_buf, ..Default::default() };
    let h_ca = verb!(c, OpenCa { umv_buf, guid: c.seen.port(i).node_guid.into() })?.h_ca;
    c.note(Kind::Ca, h_ca);
    let file = c.process.open().ok()?;
    c.call::<BindVendor>(file, &BindVendorIn { key: c.read(c.scratch) })?;
    let h_cq = verb!(c, CreateCq { umv_buf, h_ca, size: 4 })?.h_cq;
    c.note(Kind::Cq, h_cq);
    c.call::<PeekCq>(file, &PeekCqIn { h_cq: c.seen.draw(Kind::Cq, i) }).map(drop)
}

fn answer_pnp(c: &mut Client, i: &mut Input) -> Option<()> {
    let evt_hdl = c.seen.draw(Kind::PnpEvent, i);
    c.send::<PollPnp>(Process::MAIN, evt_hdl.as_bytes(), 4096);
    let input = RearmPnpIn {
        pnp_hdl: c.seen.draw(Kind::Pnp, i),
        last_evt_hdl: evt_hdl,
        last_evt_status: i.one_in(8).into(),
        ..Default::default()
    };
    c.call::<RearmPnp>(c.files.pnp, &input).map(drop)
}

fn list<R: Request<Input = Cursor>>(c: &mut Client, i: &mut Input) -> Option<()> {
    let cursor = Cursor { group: i.mostly(0).into(), position: i.mostly(0).into() };
    c.send::<R>(Process::MAIN, cursor.as_bytes(), 8 * usize::from(i.byte())).map(drop)
}
