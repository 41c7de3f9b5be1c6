//! Registry text and requests, against the children that they give.

use std::cell::RefCell;
use std::collections::HashSet;

use bus_config::AdapterKind::{Hardware, Software};
use bus_config::{ChildSettings, ChildTable, MAX_CHILDREN, Problem, Registry, Value, ValueName};
use complib_kmode::mem;
use iba::{Guid, PortNumber};
use ibal_abi::ntstatus;
use ibal_abi::request::{PORT_TYPE_EOIB, PkeyArray};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const GUID: u64 = 0x0002_C903_002E_8681;
const PORT: (Guid, PortNumber) = (Guid::new(GUID).unwrap(), PortNumber::FIRST);
const IPOIB: &str = r"IBA\IPoIB\81862e0003c90200-ffff-IPoIB";
const BLUE: &str = r"IBA\IPoIBP\81862e0003c90200-80ab-iBlue";

#[derive(Default)]
struct Values {
    values: Vec<(String, u32, Vec<u8>)>,
    reports: RefCell<Vec<(String, Problem)>>,
}

impl Values {
    fn raw(mut self, name: &str, kind: u32, data: &[u8]) -> Self {
        self.values.push((name.into(), kind, data.into()));
        self
    }

    fn text(self, name: &str, text: &str) -> Self {
        let kind = if text.contains('\0') { 7 } else { 1 };
        let data: Vec<u8> = text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect();
        self.raw(name, kind, &data)
    }

    fn bus(&self) -> (ChildSettings, ChildTable) {
        let settings = ChildSettings::read(self);
        let table = ChildTable::default().for_ports(&settings, &[PORT]).unwrap();
        (settings, table)
    }

    #[track_caller]
    fn gives(&self, children: &[&str], reports: &[(&str, Problem)]) {
        let (settings, table) = self.bus();
        assert_eq!(paths(&settings, &table), children);
        let made = self.reports.take();
        assert_eq!(made.iter().map(|(n, p)| (n.as_str(), *p)).collect::<Vec<_>>(), reports);
    }
}

impl Registry for Values {
    fn value(&self, name: ValueName<'_>) -> Result<Option<Value>, Problem> {
        let found =
            self.values.iter().find(|value| value.0.eq_ignore_ascii_case(&name.to_string()));
        Ok(found.map(|(_, kind, data)| Value {
            kind: *kind,
            data: mem::Vec::try_from_slice(mem::Tag::new(b"Test"), data).unwrap(),
        }))
    }

    fn report(&self, name: ValueName<'_>, _: &str, problem: Problem) {
        self.reports.borrow_mut().push((name.to_string(), problem));
    }
}

fn text(name: &str, text: &str) -> Values {
    Values::default().text(name, text)
}

fn paths(settings: &ChildSettings, table: &ChildTable) -> Vec<String> {
    let children = table.children().iter();
    children
        .map(|c| format!(r"{}\{}", settings.identity(c, Hardware).device_id, c.instance_id()))
        .collect()
}

fn request(partitions: &[(u16, &str)]) -> PkeyArray {
    let mut request = PkeyArray { port_guid: GUID.into(), ..Default::default() };
    request.pkey_num = partitions.len() as u16;
    for (index, (pkey, name)) in partitions.iter().enumerate() {
        request.pkey_array[index] = *pkey;
        request.name[index][..name.len()].copy_from_slice(name.as_bytes());
    }
    request
}

#[test]
fn a_number_of_the_wrong_type_length_or_size_is_reported() {
    for (kind, data, expected) in [
        (4, &[3, 0, 0, 0][..], Ok(3)),
        (4, &[9, 0, 0, 0], Err(Problem::OutOfRange(1, 8))),
        (4, &[3, 0], Err(Problem::NotDword)),
        (1, &[b'3', 0, 0, 0], Err(Problem::NotDword)),
    ] {
        let values = Values::default().raw("N", kind, data);
        assert_eq!(values.number("N", 1..=8), expected.ok());
        assert_eq!(values.reports.take().pop(), expected.err().map(|p| ("N".into(), p)));
    }
}

#[test]
fn a_partition_may_be_typed_in_many_ways() {
    for typed in [
        "0x0002C903002E8681:0x80AB-iBlue",
        "0X0002c903002e8681:0X80ab-iBlue;",
        "2c903002e8681:80aB-iBlue,;",
        " 0x0002C903002E8681 : 0x80AB - iBlue , ; \r\n",
        "0002:c903:002e:8681:80ab-iBlue",
        "2:c903:2e:8681:80ab-iBlue",
        "0:2:c9:3:0:2e:86:81:80ab-iBlue",
        "0002 c903 : 002e 8681:80ab-iBlue",
        "0x81862E0003C90200:0x80AB-iBlue;",
        "0x1:0x8001-iOther\0 0x0002C903002E8681:0x80AB-iBlue\0",
    ] {
        text("PartitionKey", typed).gives(&[IPOIB, BLUE], &[]);
    }
}

#[test]
fn a_wrong_partition_is_reported_and_the_others_stay() {
    for (wrong, problem) in [
        ("2c903002e8681:8000-iZero", Problem::BadPkey),
        ("2c903002e8681:18001-iWide", Problem::BadPkey),
        ("2c903002e8681:+801-iSign", Problem::BadPkey),
        ("2c903002e8681:", Problem::BadPkey),
        ("2c903002e8681:8001", Problem::BadName),
        ("2c903002e8681:8001-eth", Problem::BadName),
        ("2c903002e8681:8001-i two", Problem::BadName),
        (r"2c903002e8681:8001-i\x", Problem::BadName),
        ("2c903002e8681:8001-iß", Problem::BadName),
        ("2c903002e8681:8001-i2345678901234567", Problem::BadName),
        ("2c903002e8681:ffff-ipoib", Problem::Duplicate),
        ("2c903002e8681:80ab-IBLUE", Problem::Duplicate),
        ("10002c903002e8681:8001-iLong", Problem::BadGuid),
        ("0:8001-iZero", Problem::BadGuid),
        ("2c903:2e:8681:8001-iThree", Problem::BadGuid),
        ("8001-iNoPort", Problem::BadGuid),
    ] {
        text("PartitionKey", &format!("2c903002e8681:80ab-iBlue;{wrong}"))
            .gives(&[IPOIB, BLUE], &[("PartitionKey", problem)]);
    }
}

#[test]
fn the_originals_spellings_of_the_default_child_agree() {
    for key in ["FFFF", "0XFFFF-IPoIB", " 0xffff; ", ""] {
        text("StaticChild", "ipoib\0").text(r"IPoIB\PartitionKey", key).gives(&[IPOIB], &[]);
    }
}

#[test]
fn a_static_child_takes_its_ids_from_its_subkey() {
    let values = text("StaticChild", "IPoIB\0Xsigo\0")
        .text(r"Xsigo\DeviceId", r" IBA\XsigoBus ")
        .text(r"Xsigo\CompatibleId", "IBA\\A\0IBA\\B\0")
        .text(r"Xsigo\Description", "Bus für Xsigo, 100%");
    values.gives(&[IPOIB, r"IBA\XsigoBus\81862e0003c90200-ffff-Xsigo"], &[]);
    let (settings, table) = values.bus();
    let identity = settings.identity(&table.children()[1], Hardware);
    assert!(identity.hardware_ids().eq([r"IBA\XsigoBus"]));
    assert!(identity.compatible_ids().eq([r"IBA\A", r"IBA\B"]));
    assert_eq!(identity.description, "Bus für Xsigo, 100%");
}

#[test]
fn a_software_port_takes_the_ids_that_a_subkey_states_and_no_other_of_winofeds() {
    let ids = |values: Values| {
        let (settings, table) = values.bus();
        let identity = settings.identity(&table.children()[0], Software);
        let ids = identity.hardware_ids().chain(identity.compatible_ids());
        [identity.device_id].into_iter().chain(ids).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(ids(text(r"IPoIB\Description", "A")), r"IBA\SoftIPoIB IBA\SoftIPoIB IBA\SoftPort");
    assert_eq!(ids(text(r"IPoIB\DeviceId", r"IBA\IPoIB")), r"IBA\IPoIB IBA\IPoIB IBA\SoftPort");
    assert_eq!(ids(text(r"IPoIB\CompatibleId", r"A\B")), r"IBA\SoftIPoIB IBA\SoftIPoIB A\B");
}

#[test]
fn a_wrong_static_child_is_reported_and_left_out() {
    for id in ["NoBackslash", r"A\B\C", r"A\B C", r"A\B,A\C", r"\B", "", &r"A\B".repeat(60)] {
        text(r"IPoIB\DeviceId", id).gives(&[], &[(r"IPoIB\DeviceId", Problem::BadId)]);
    }
    text(r"IPoIB\PartitionKey", "blue").gives(&[], &[(r"IPoIB\PartitionKey", Problem::BadPkey)]);
    text("StaticChild", "IPoIB,Typo").gives(&[IPOIB], &[("StaticChild", Problem::NoSubkey)]);
    text("StaticChild", "IPoIB;IPOIB").gives(&[IPOIB], &[("StaticChild", Problem::Duplicate)]);
    (Values::default().raw("StaticChild", 4, &[1, 0, 0, 0]))
        .gives(&[IPOIB], &[("StaticChild", Problem::NotText)]);
}

#[test]
fn children_can_be_turned_off() {
    text("StaticChild", "\0").gives(&[], &[]);
    let off = text("PartitionKey", "2c903002e8681:80ab-iBlue").raw("ReportPortNIC", 4, &[0; 4]);
    off.gives(&[], &[]);
    assert_eq!(off.bus().1.with(&request(&[(1, "i")])).err(), Some(ntstatus::NO_SUCH_DEVICE));
}

#[test]
fn requested_children_last_until_they_or_their_port_are_removed() {
    let (settings, table) = Values::default().bus();
    let mut table = table.with(&request(&[(0x80AB, "iBlue")])).unwrap();
    table = table.for_ports(&settings, &[PORT]).unwrap();
    assert_eq!(paths(&settings, &table), [IPOIB, BLUE]);
    let fewer = table.without(&request(&[(0x80AB, "IBLUE")])).unwrap();
    assert_eq!(paths(&settings, &fewer), [IPOIB]);
    table = table.for_ports(&settings, &[]).unwrap();
    table = table.for_ports(&settings, &[PORT]).unwrap();
    assert_eq!(paths(&settings, &table), [IPOIB]);
}

#[test]
fn a_bad_request_has_a_status() {
    let (_, mut table) = Values::default().bus();
    let good = request(&[(1, "iOne")]);
    for (bad, status) in [
        (PkeyArray { pkey_num: 0, ..good }, ntstatus::INVALID_PARAMETER),
        (PkeyArray { pkey_num: 17, ..good }, ntstatus::INVALID_PARAMETER),
        (PkeyArray { port_guid: 0.into(), ..good }, ntstatus::NO_SUCH_DEVICE),
        (PkeyArray { port_type: [PORT_TYPE_EOIB; 16], ..good }, ntstatus::NOT_SUPPORTED),
        (request(&[(1, "iNoTerminatorHere")]), ntstatus::INVALID_PARAMETER),
        (request(&[(1, "iOne"), (0x8000, "iZero")]), ntstatus::INVALID_PARAMETER),
        (request(&[(1, "iOne"), (1, "IONE")]), ntstatus::OBJECT_NAME_COLLISION),
    ] {
        assert_eq!(table.with(&bad).err(), Some(status));
    }
    assert_eq!(table.without(&good).err(), Some(ntstatus::NOT_FOUND));
    for pkey in 1..=MAX_CHILDREN as u16 {
        table = table.with(&request(&[(pkey, "iMany")])).unwrap();
    }
    assert_eq!(table.with(&good).err(), Some(ntstatus::QUOTA_EXCEEDED));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..Default::default() })]

    /// These are the rules that Windows enforces with bug check 0xCA.
    #[test]
    fn no_text_gives_an_id_that_windows_would_refuse(
        partitions in r"((2c903002e8681|81862e0003c90200|\PC{0,3}):([12]-[iI][aAé \\]?[,\x00]?){0,4};?){0,4}",
        device_id in r"[A\\é ,]{0,2}\\[A\\é ,]{0,2}A{0,170}",
        key in r"[0-2]?(-[iI][aA ]?)?",
    ) {
        let values = text("PartitionKey", &partitions)
            .text(r"IPoIB\DeviceId", &device_id)
            .text(r"IPoIB\PartitionKey", &key);
        let (settings, table) = values.bus();
        let mut seen = HashSet::new();
        for path in paths(&settings, &table) {
            prop_assert!(path.len() < 200 && path.split('\\').count() == 3, "{path}");
            prop_assert!(path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b','), "{path}");
            prop_assert!(seen.insert(path.to_uppercase()), "{path}");
        }
    }
}
