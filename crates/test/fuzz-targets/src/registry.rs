//! Registry values of any type and content, and requests for children.

use std::cell::RefCell;
use std::collections::BTreeSet;

use bus_config::{AdapterKind, ChildSettings, ChildTable, Problem, Registry, Value, ValueName};
use complib_kmode::host::fail_allocation;
use complib_kmode::mem;
use iba::{Guid, PortNumber};
use ibal_abi::request::PkeyArray;
use zerocopy::IntoBytes;

use crate::TAG;
use crate::input::Input;

const REG_SZ: u32 = 1;
const REG_DWORD: u32 = 4;
const REG_MULTI_SZ: u32 = 7;
const GUIDS: [u64; 2] = [0x021b_0000_0000_0101, 0x021b_0000_0000_0102];
/// What values are made of, besides any characters.
const PHRASES: &[&str] = &[
    "IPoIB",
    "ipoib",
    "Other",
    r"IBA\Name",
    "021b000000000101:",
    "02:1b:00:00:00:00:01:02:",
    "0x0101000000001b02:",
    "8001-ipoib",
    "FFFF-IPoIB",
    "ffff",
    "0x",
    "8000",
    "-",
    "i",
    ":",
    ",",
    ";",
    "\0",
    "\r\n",
    " ",
    "\\",
    "\u{a0}",
    "é",
    "\u{1F600}",
    "%s",
];

/// Makes up each value when it is asked for.
struct Invented<'a>(RefCell<Input<'a>>);

impl Registry for Invented<'_> {
    fn value(&self, name: ValueName<'_>) -> Result<Option<Value>, Problem> {
        let input = &mut *self.0.borrow_mut();
        let (kind, bytes) = match input.below(16) {
            0..4 => return Ok(None),
            4 => return Err(Problem::Unreadable),
            5 => (input.below(12).into(), any_bytes(input).to_vec()),
            _ if ["ReportPortNIC", "SoftWinOfedIds"].contains(&name.value) => {
                (REG_DWORD, input.mostly(1).as_bytes().to_vec())
            }
            _ => (input.pick(&[REG_SZ, REG_MULTI_SZ]), text(input).as_bytes().to_vec()),
        };
        let mut data = mem::Vec::new(TAG);
        data.try_extend_from_slice(&bytes)?;
        Ok(Some(Value { kind, data }))
    }

    fn report(&self, name: ValueName<'_>, entry: &str, problem: Problem) {
        std::hint::black_box(format!("{name} {entry} {problem}"));
    }
}

fn any_bytes<'a>(input: &mut Input<'a>) -> &'a [u8] {
    let length = input.below(24);
    input.bytes(length.into())
}

fn text(input: &mut Input) -> Vec<u16> {
    let mut units = Vec::new();
    for _ in 0..=input.below(8) {
        match input.below(16) {
            12 => units.push(input.any()),
            13 => units.extend(any_bytes(input).iter().map(|&byte| u16::from(byte))),
            14 => units.extend(input.pick(PHRASES).repeat(input.byte().into()).encode_utf16()),
            15 => {
                let list = (0..2 * u16::from(input.byte())).map(|pkey| format!("{pkey:x}-i,"));
                units.extend(list.collect::<String>().encode_utf16());
            }
            _ => units.extend(input.pick(PHRASES).encode_utf16()),
        }
    }
    units
}

fn request(input: &mut Input) -> PkeyArray {
    let (port_guid, count) = (input.pick(&GUIDS).into(), 1 + input.below(16));
    let pkey_num = input.mostly(count.into()) as u16;
    let mut request = PkeyArray { port_guid, pkey_num, ..Default::default() };
    let (first, name) = (input.any::<u16>(), input.pick(&[&b"ipoib"[..], b"IPoIB", b"i"]));
    for index in 0..count {
        request.pkey_array[usize::from(index)] = first.wrapping_add(index.into());
        request.name[usize::from(index)][..name.len()].copy_from_slice(name);
    }
    input.edits(&[]).iter().for_each(|edit| edit.apply(request.as_mut_bytes()));
    request
}

/// Reads the settings, changes the children, and checks their IDs. It gives the most children there were.
pub fn registry(data: &[u8]) -> usize {
    let mut input = Input::new(data);
    let _failure = input.one_in(4).then(|| fail_allocation(input.byte().into()));
    let registry = Invented(RefCell::new(input));
    let settings = ChildSettings::read(&registry);
    let mut input = registry.0.into_inner();
    let ports: Vec<_> = (GUIDS.into_iter().zip(1..))
        .filter_map(|(guid, number)| Guid::new(guid).zip(PortNumber::new(number)))
        .collect();
    let mut table = ChildTable::default().for_ports(&settings, &ports).unwrap_or_default();
    let mut most = 0;
    for _ in 0..24 {
        check(&settings, &table);
        most = most.max(table.children().len());
        let changed = match input.below(4) {
            _ if input.is_empty() => break,
            0 => table.for_ports(&settings, &ports[input.pick(&[0, 1, 2])..]).ok(),
            1 => table.without(&request(&mut input)).ok(),
            _ => table.with(&request(&mut input)).ok(),
        };
        table = changed.unwrap_or(table);
    }
    most
}

fn check(settings: &ChildSettings, table: &ChildTable) {
    let mut paths = BTreeSet::new();
    for child in table.children() {
        let identity = settings.identity(child, AdapterKind::Software);
        check_path(&mut paths, identity.device_id, &child.instance_id().to_string());
        for list in [Vec::from_iter(identity.hardware_ids()), identity.compatible_ids().collect()] {
            assert!(list.iter().all(|id| is_id(id)), "a bad ID in {list:?}");
            // REGSTR_VAL_MAX_HCID_LEN
            assert!(list.iter().map(|id| id.len() + 1).sum::<usize>() < 1024, "too many IDs");
        }
        let text = identity.description;
        assert!(text.encode_utf16().count() < 256 && !text.contains('\0'), "a bad description");
    }
}

/// The rules of `IRP_MN_QUERY_ID`. The PnP manager stops the machine if one is broken.
pub(crate) fn check_path(paths: &mut BTreeSet<String>, device_id: &str, instance_id: &str) {
    let path = format!("{device_id}\\{instance_id}");
    assert!(is_id(&path) && path.matches('\\').count() == 2, "a bad ID: {path:?}");
    assert!(paths.insert(path.to_ascii_uppercase()), "a repeated ID: {path}");
}

fn is_id(id: &str) -> bool {
    const MAX_DEVICE_ID_LEN: usize = 200;
    (1..MAX_DEVICE_ID_LEN).contains(&id.len())
        && id.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',')
}
