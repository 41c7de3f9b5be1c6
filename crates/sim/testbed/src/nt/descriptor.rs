//! A device's DACL: from SDDL, from a binary descriptor, and the access check.

use super::security::{ADMINISTRATORS, Account};
use crate::Status;
use crate::flow::{Flow, Ptr, bug_check, require};

const FILE_GENERIC_READ: u32 = 0x0012_0089;
const FILE_GENERIC_WRITE: u32 = 0x0012_0116;
const FILE_GENERIC_EXECUTE: u32 = 0x0012_00A0;
const FILE_ALL_ACCESS: u32 = 0x001F_01FF;
pub(super) const WRITE_DAC: u32 = 0x0004_0000;

const RIGHTS: [(&[u8], u32); 8] = [
    (b"GA", FILE_ALL_ACCESS),
    (b"GR", FILE_GENERIC_READ),
    (b"GW", FILE_GENERIC_WRITE),
    (b"GX", FILE_GENERIC_EXECUTE),
    (b"SD", 0x0001_0000),
    (b"RC", 0x0002_0000),
    (b"WD", WRITE_DAC),
    (b"WO", 0x0008_0000),
];

/// All that "SDDL for Device Objects" lists. A SID cannot be written out.
const TRUSTEES: [(&str, &str); 13] = [
    ("SY", "S-1-5-18"),
    ("LS", "S-1-5-19"),
    ("NS", "S-1-5-20"),
    ("BA", ADMINISTRATORS),
    ("BU", "S-1-5-32-545"),
    ("BG", "S-1-5-32-546"),
    ("AU", "S-1-5-11"),
    ("AN", "S-1-5-7"),
    ("IU", "S-1-5-4"),
    ("NU", "S-1-5-2"),
    ("WD", "S-1-1-0"),
    ("RC", "S-1-5-12"),
    ("UD", "S-1-5-84-0-0-0-0-0"),
];

const SE_DACL_PRESENT: u16 = 0x0004;
const SE_SELF_RELATIVE: u16 = 0x8000;
const GENERIC_RIGHTS: u32 = 0xF000_0000;

/// The entries, each of which allows a SID some rights.
pub(crate) struct Dacl(Vec<(String, u32)>);

impl Dacl {
    /// From the subset of SDDL that `IoCreateDeviceSecure` accepts.
    pub fn parse(sddl: &str) -> Result<Self, Status> {
        let entry = |entry: &str| {
            let fields = entry.strip_prefix("(A;;")?.strip_suffix(')')?;
            let (rights, trustee) = fields.split_once(";;;")?;
            let mask = rights.as_bytes().chunks(2).try_fold(0, |mask, code| {
                RIGHTS.iter().find(|(known, _)| *known == code).map(|(_, right)| mask | right)
            })?;
            let (_, sid) = TRUSTEES.iter().find(|(known, _)| *known == trustee)?;
            Some((sid.to_string(), mask))
        };
        let entries = sddl.strip_prefix("D:P").map(|rest| rest.split_inclusive(')').map(entry));
        entries.and_then(Iterator::collect).map(Self).ok_or(Status::INVALID_PARAMETER)
    }

    /// From a `SECURITY_DESCRIPTOR`, by the layouts of MS-DTYP, section 2.4.
    pub fn read(descriptor: Ptr) -> Flow<Self> {
        require(!descriptor.is_null(), Status::ACCESS_VIOLATION)?;
        require(descriptor.read()? == 1, Status::UNKNOWN_REVISION)?;
        let control: u16 = descriptor.field(2).read()?;
        if control & SE_SELF_RELATIVE == 0 {
            bug_check!(Unmodelled, "the testbed models only self-relative descriptors")
        }
        let offset: u32 = descriptor.field(16).read()?;
        if control & SE_DACL_PRESENT == 0 || offset == 0 {
            bug_check!(Parameter, "a descriptor without a DACL gives everyone every right")
        }
        require(offset.is_multiple_of(4), Status::INVALID_SECURITY_DESCR)?;
        let acl: Ptr = descriptor.field(offset.into());
        let [_, size, count, _] = acl.field::<[u16; 4]>(0).read()?.map(u64::from);
        require(matches!(acl.read()?, 2 | 4) && size >= 8, Status::INVALID_ACL)?;
        let (mut entries, mut at) = (Vec::new(), 8);
        for _ in 0..count {
            require(at + 16 <= size, Status::INVALID_ACL)?;
            let [kind, length] = acl.field::<[u16; 2]>(at).read()?.map(u64::from);
            require(length >= 16 && length % 4 == 0 && at + length <= size, Status::INVALID_ACL)?;
            let mask: u32 = acl.field(at + 4).read()?;
            if kind != 0 || mask & GENERIC_RIGHTS != 0 {
                bug_check!(Unmodelled, "the testbed models only entries that allow specific rights")
            }
            entries.push((read_sid(acl.field(at + 8), length - 8)?, mask));
            at += length;
        }
        Ok(Self(entries))
    }

    fn granted(&self, account: Account) -> u32 {
        let entries = self.0.iter().filter(|(sid, _)| account.has_enabled(sid));
        entries.fold(0, |granted, (_, mask)| granted | mask)
    }

    /// Whether `account` may open the device with `GENERIC_READ | GENERIC_WRITE`.
    pub fn admits(&self, account: Account) -> bool {
        (FILE_GENERIC_READ | FILE_GENERIC_WRITE) & !self.granted(account) == 0
    }
}

/// The text of a SID that must fit in `room` bytes.
fn read_sid(sid: Ptr<[u8; 8]>, room: u64) -> Flow<String> {
    let [revision, count, authority @ ..] = sid.read()?;
    let fits = count <= 15 && 8 + 4 * u64::from(count) <= room;
    require(revision == 1 && fits, Status::INVALID_SID)?;
    let authority = authority.into_iter().fold(0, |high, byte| high << 8 | u64::from(byte));
    (0..u64::from(count)).try_fold(format!("S-1-{authority}"), |text, index| {
        Ok(format!("{text}-{}", sid.field::<u32>(8 + 4 * index).read()?))
    })
}
