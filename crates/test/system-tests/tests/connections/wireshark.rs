//! The messages in a file from `ibctl capture`, judged by Wireshark's decoder.

use std::net::Ipv6Addr;
use std::path::Path;

use ibal::cm::RejectReason;
use ibal::mad::sa::PathRecord;
use ibal_abi::request::*;
use system_tests::wireshark::{capture, tshark};

use crate::raw_pair::{LIFE, Pair, Side, filled};
use crate::{SERVICE, two_adapters};

/// A field under `infiniband.`, and the value that it is meant to have.
type Field = (String, String);

fn number(name: &str, value: impl Into<u64>) -> Field {
    (name.into(), value.into().to_string())
}

fn bytes(name: &str, value: &[u8]) -> Field {
    (name.into(), value.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Wireshark 4.0 applies the right masks for the flow label and the rate to too few bytes, so those are left out.
fn path_fields(which: &str, path: &PathRecord) -> Vec<Field> {
    let name = |field: &str| format!("cm.req.{which}_{field}");
    vec![
        number(&name("locallid"), path.slid),
        number(&name("remotelid"), path.dlid),
        bytes(&name("localgid"), &path.sgid.0),
        bytes(&name("remotegid"), &path.dgid.0),
        number(&name("tfcclass"), path.traffic_class),
        number(&name("hoplim"), path.hop_limit()),
        number(&name("sl"), path.service_level()),
        number(&name("subnetlocal"), path.hop_limit() <= 1),
        number(&name("localacktout"), path.packet_life.value() + 2),
    ]
}

/// One line for each CM message, with the fields in the form that [`Field`] has.
fn decode(file: &Path, names: &[&str]) -> Vec<Vec<String>> {
    let fields = names.iter().map(|name| format!("infiniband.{name}"));
    let lines = tshark(file, "infiniband.mad.mgmtclass == 7 && !_ws.malformed", fields);
    let value = |text: &str| match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).unwrap().to_string(),
        None => {
            text.parse().map_or(text.to_owned(), |gid: Ipv6Addr| format!("{:032x}", gid.to_bits()))
        }
    };
    lines.lines().map(|line| line.split('\t').map(value).collect()).collect()
}

/// The fields that do not have their values.
fn differences(file: &Path, messages: &[Vec<Field>]) -> Vec<String> {
    let mut names = Vec::from_iter(messages.iter().flatten().map(|(name, _)| name.as_str()));
    names.sort_unstable();
    names.dedup();
    let decoded = decode(file, &names);
    assert_eq!(decoded.len(), messages.len());
    let mut differences = Vec::new();
    for (index, (fields, line)) in messages.iter().zip(&decoded).enumerate() {
        for (name, meant) in fields {
            let found = &line[names.binary_search(&name.as_str()).unwrap()];
            if found != meant {
                differences.push(format!("message {index}: {name} is {found}, not {meant}"));
            }
        }
    }
    differences
}

#[test]
#[ignore = "needs tshark"]
fn tshark_finds_in_each_message_the_fields_that_were_meant() {
    let bed = two_adapters();
    let (mut pair, mut refused) = (Pair::new(&bed), Pair::new(&bed));
    let alternate = &mut pair.paths[1];
    alternate.traffic_class = 0xC1;
    alternate.set_flow_label(0xA_BCDE);
    alternate.set_hop_limit(64);
    alternate.set_service_level(9);

    let file =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("cm-{}.pcap", std::process::id()));
    let traffic = || {
        LIFE.iter().for_each(|(_, step)| step(&mut pair));
        LIFE[..4].iter().for_each(|(_, step)| step(&mut refused));
        let (cid, rej_status) = (refused.passive.cid, RejectReason::CONSUMER);
        let input = CepRejIn {
            cid,
            rej_status,
            ari_len: 72,
            pdata_len: 148,
            ari: filled(b'i'),
            pdata: filled(b'j'),
        };
        refused.passive.verb::<CepRej>(&input).unwrap();
        refused.active.event();
    };
    capture(&bed.instance(), &file, traffic);

    // The IDs are the driver's choice, so each message must agree with the one that first had them.
    let firsts = decode(&file, &["cm.req", "cm.rep"]);
    let id = |message: usize, field: usize| firsts[message][field].parse::<u32>().unwrap();
    let (active, passive, second) = (id(0, 0), id(2, 1), id(10, 0));
    let query = |side: &Side| {
        side.verb::<QueryQp>(&QueryQpIn { h_qp: side.h_qp, ..Default::default() }).unwrap().attr
    };
    let (near, far, [primary, alternate]) = (query(&pair.active), query(&pair.passive), pair.paths);
    let limits = bed.instance().first_adapter().unwrap().query().unwrap().ca;
    let ca_guid = |side: &Side| side.client.adapters[0];

    let message = |attribute: u16, mut fields: Vec<Field>| {
        fields.extend([
            number("mad.attributeid", attribute),
            number("mad.baseversion", 1_u8),
            number("mad.classversion", 2_u8),
            number("mad.method", 3_u8),
            number("bth.destqp", 1_u8),
            number("deth.q_key", 0x8001_0000_u32),
        ]);
        fields
    };
    // Wireshark names an MRA, a LAP and an APR but has no fields for them, so their bytes stand in.
    let opaque = |attribute, [local, remote]: [u32; 2], head: &[u8], letter| {
        let mut data = [&local.to_be_bytes(), &remote.to_be_bytes(), head].concat();
        data.resize(232, letter);
        message(attribute, vec![bytes("mad.data", &data)])
    };
    let mra = |ids, subject: u8| opaque(0x11, ids, &[subject << 6, 24 << 3], b'm');
    let lap = [
        &[0; 4][..],
        &(pair.passive.qp << 8).to_be_bytes(),
        &[0; 4],
        &alternate.slid.to_bytes(),
        &alternate.dlid.to_bytes(),
        &alternate.sgid.0,
        &alternate.dgid.0,
        &[
            0xAB,
            0xCD,
            0xE0,
            0xC1,
            64,
            alternate.rate.value(),
            0x90,
            (alternate.packet_life.value() + 2) << 3,
        ],
    ];
    let req = vec![
        number("cm.req.serviceid", SERVICE),
        number("cm.req.localcaguid", ca_guid(&pair.active)),
        number("cm.req.localqpn", pair.active.qp),
        number("cm.req.responderres", 3_u8),
        number("cm.req.initdepth", 9_u8),
        number("cm.req.remoteresptout", 24_u8),
        number("cm.req.transpsvctype", 0_u8),
        number("cm.req.e2eflowctrl", 1_u8),
        number("cm.req.startpsn", far.sq_psn),
        number("cm.req.localresptout", 25_u8),
        number("cm.req.retrcount", 6_u8),
        number("cm.req.pkey", primary.pkey),
        number("cm.req.pppmtu", primary.mtu.value()),
        number("cm.req.rnrretrcount", 5_u8),
        number("cm.req.maxcmretr", 13_u8),
        number("cm.req.srq", 0_u8),
        bytes("cm.req.private", &[b'q'; 92]),
    ];
    let mut messages = vec![
        message(
            0x10,
            [req, path_fields("prim", &primary), path_fields("alt", &alternate)].concat(),
        ),
        mra([passive, active], 0),
        message(
            0x13,
            vec![
                number("cm.rep.remotecommid", active),
                number("cm.rep.localqpn", pair.passive.qp),
                number("cm.rep.startpsn", near.sq_psn),
                number("cm.rep.respres", 9_u8),
                number("cm.rep.initdepth", 2_u8),
                number("cm.rep.tgtackdelay", limits.local_ack_delay),
                number("cm.rep.failoveracc", 0_u8),
                number("cm.rep.e2eflowctrl", 1_u8),
                number("cm.rep.rnrretrcount", 4_u8),
                number("cm.rep.srq", 0_u8),
                number("cm.rep.localcaguid", ca_guid(&pair.passive)),
                bytes("cm.rep.private", &[b'p'; 196]),
            ],
        ),
        mra([active, passive], 1),
        message(
            0x14,
            vec![
                number("cm.rtu.localcommid", active),
                number("cm.rtu.remotecommid", passive),
                bytes("cm.rtu.private", &[b'u'; 224]),
            ],
        ),
        opaque(0x19, [active, passive], &lap.concat(), b'l'),
        mra([passive, active], 2),
        opaque(0x1A, [passive, active], &[0; 76], b'a'),
        message(
            0x15,
            vec![
                number("cm.dreq.localcommid", active),
                number("cm.dreq.remotecommid", passive),
                number("cm.req.remoteqpneecn", pair.passive.qp),
                bytes("cm.dreq.private", &[b'd'; 220]),
            ],
        ),
        message(
            0x16,
            vec![
                number("cm.drsp.localcommid", passive),
                number("cm.drsp.remotecommid", active),
                bytes("cm.drsp.private", &[b'e'; 224]),
            ],
        ),
        message(0x10, vec![number("cm.req.localqpn", refused.active.qp)]),
        message(
            0x12,
            vec![
                number("cm.rej.remotecommid", second),
                number("cm.rej.msgrej", 0_u8),
                number("cm.rej.rejinfolen", 72_u8),
                number("cm.rej.reason", 28_u8),
                bytes("cm.rej.ari", &[b'i'; 72]),
                bytes("cm.rej.private", &[b'j'; 148]),
            ],
        ),
    ];
    // One planted difference, which must be the only one.
    messages[2].push(number("cm.rep.respres", 10_u8));
    assert_eq!(differences(&file, &messages), ["message 2: cm.rep.respres is 9, not 10"]);
    std::fs::remove_file(file).unwrap();
}
