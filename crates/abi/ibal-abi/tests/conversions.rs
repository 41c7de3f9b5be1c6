//! Conversions agree in both directions, and no bytes make them panic.

use std::fmt::Debug;

use iba::verbs::*;
use iba::{Gid, Guid, PortNumber};
use ibal_abi::attr_block::{Block, View, port_offset};
use ibal_abi::{Plain, raw};
use zerocopy::IntoBytes;

/// Seeded raw values whose 4-byte words are mostly small, so that many of them are valid.
fn samples<Raw: Plain>() -> impl Iterator<Item = Raw> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..4000).map(move |_| {
        let mut raw = Raw::default();
        for word in raw.as_mut_bytes().chunks_mut(4) {
            let any = random.u32(..);
            let value =
                random.choice([0, 1, 2, 4, 8, 0x0101_0101, any & 0x0303_0303, any]).unwrap();
            word.copy_from_slice(&value.to_le_bytes());
        }
        raw
    })
}

fn round_trips<Raw, Typed>()
where
    Raw: Plain + for<'a> From<&'a Typed>,
    Typed: Debug + PartialEq + for<'a> TryFrom<&'a Raw>,
{
    let valid: Vec<Typed> = samples::<Raw>().filter_map(|raw| Typed::try_from(&raw).ok()).collect();
    assert!(
        valid.len() >= 20,
        "only {} valid samples of {}",
        valid.len(),
        std::any::type_name::<Typed>()
    );
    for typed in valid {
        assert_eq!(Typed::try_from(&Raw::from(&typed)).ok(), Some(typed));
    }
}

#[test]
fn every_valid_value_survives_a_round_trip() {
    round_trips::<raw::AsyncEventRec, AsyncEvent>();
    round_trips::<raw::AvAttr, AvAttr>();
    round_trips::<raw::BindWr, BindRequest>();
    round_trips::<raw::CaAttr, CaAttr>();
    round_trips::<raw::MrAttr, MrAttr>();
    round_trips::<raw::PortAttr, PortAttr>();
    round_trips::<raw::QpAttr, QpAttr>();
    round_trips::<raw::QpCreate, QpCreate>();
    round_trips::<raw::QpMod, QpModify>();
    round_trips::<raw::QpModRts, ToRts>();
    round_trips::<raw::SendWr, SendRequest>();
    round_trips::<raw::Wc, WorkCompletion>();
}

#[test]
fn union_members_lie_where_the_c_headers_put_them() {
    let options = QpOptions {
        pkey_index: Some(0x0201),
        primary_port: PortNumber::new(2),
        ..Default::default()
    };
    let modify = raw::QpMod::from(&QpModify::Rts(ToRts {
        sq_psn: 0x12_3456,
        options,
        ..Default::default()
    }));
    assert_eq!(
        modify.as_bytes()[..16],
        [8, 0, 0, 0, 0, 0x12, 0x34, 0x56, 0, 0, 0, 0, 0x82, 0, 0, 0]
    );
    assert_eq!(modify.as_bytes()[160..], [2, 0, 1, 2]);

    let remote = RemoteAddress { address: 0x1000, rkey: 0x0102_0304 };
    let operation = Operation::CompareSwap { remote, compare: 5, swap: 6 };
    let send = raw::SendWr::from(&SendRequest { wr_id: 0, operation, flags: SendFlags::SIGNALED });
    let bytes = send.as_bytes();
    assert_eq!((bytes[28], bytes[32], bytes[41], bytes[63], bytes[71]), (3, 4, 0x10, 5, 6));
    assert_eq!(bytes[48..52], [1, 2, 3, 4]);
}

#[test]
fn a_completion_keeps_the_adapters_verdict_on_checksums() {
    // What mlx4 gives for a good IPv4 packet with a GRH: the TCP, UDP and IP checksums have succeeded.
    let received = raw::Wc { wc_type: 128, recv_opt: 0x3804, ..Default::default() };
    assert_eq!(raw::Wc::from(&WorkCompletion::from(&received)), received);
}

#[test]
fn requests_that_carry_pointers_of_their_own_are_refused() {
    for wr_type in 5..12 {
        let send = raw::SendWr { wr_type, ..Default::default() };
        assert_eq!(SendRequest::try_from(&send), Err(Status::InvalidWrType));
    }
}

const BASE: u64 = 0x7000_0000;

type OwnedPort = Port<Vec<Gid>, Vec<u16>>;

fn block() -> (CaAttr, Vec<OwnedPort>, Vec<u8>) {
    let ca = samples().find_map(|raw: raw::CaAttr| CaAttr::try_from(&raw).ok()).unwrap();
    let attrs = samples().filter_map(|raw: raw::PortAttr| PortAttr::try_from(&raw).ok());
    let gid = Gid::new(Gid::DEFAULT_PREFIX, Guid::new(9).unwrap());
    let ports: Vec<_> = attrs
        .take(2)
        .map(|attr| Port { attr, gids: vec![gid], pkeys: vec![0xFFFF, 0x8001, 0] })
        .collect();
    let block = Block { ca: &ca, page_sizes: &[4096], ports: &ports, vendor_data: b"board id" };
    let mut bytes = vec![0xAA; block.size()];
    assert_eq!(block.write(BASE, &mut bytes[1..]), Err(Status::InsufficientMemory));
    block.write(BASE, &mut bytes).unwrap();
    (ca, ports, bytes)
}

#[test]
fn an_attribute_block_reads_back() {
    let (ca, ports, bytes) = block();
    let view = View::new(&bytes, BASE).unwrap();
    assert_eq!(view.ca(), Ok(ca));
    assert!(view.page_sizes().unwrap().eq([4096]));
    assert_eq!(view.vendor_data(), Ok(&b"board id"[..]));
    assert_eq!(view.ports().unwrap().len(), 2);
    for (read, written) in view.ports().unwrap().map(Result::unwrap).zip(&ports) {
        assert_eq!((read.attr, read.gids), (written.attr, &written.gids[..]));
        assert_eq!(read.pkeys.as_bytes(), [0xFF, 0xFF, 0x80, 1, 0, 0]);
    }
}

#[test]
fn a_pointer_that_leaves_the_block_is_refused() {
    let (_, _, mut bytes) = block();
    assert!(View::new(&bytes[..bytes.len() - 1], BASE).is_err());
    assert!(View::new(&bytes, BASE + 0x1000).unwrap().ports().is_err());
    bytes[port_offset(1) + 152..][..8].fill(0xFF);
    let view = View::new(&bytes, BASE).unwrap();
    assert_eq!(view.ports().unwrap().map(|port| port.is_ok()).collect::<Vec<_>>(), [true, false]);
}
