//! Who may open the control device besides the system and administrators.
//!
//! The SDDL that KMDF takes knows only a few fixed trustees, so a group needs a descriptor in binary form. Its
//! layouts are those of MS-DTYP, section 2.4, and all are whole little-endian words.

use complib_kmode::mem::Vec;

use crate::TAG;
use crate::registry::{Problem, Registry, Text};

const VALUE: &str = "AllowedGroup";

/// `FILE_ALL_ACCESS`.
const ALL: u32 = 0x001F_01FF;
/// What an open with `GENERIC_READ | GENERIC_WRITE` asks for. It has no right to change the descriptor.
const READ_AND_WRITE: u32 = 0x0012_019F;

const MAX_SUBAUTHORITIES: usize = 15;
const NT_AUTHORITY: u32 = 5;
const LOCAL_SYSTEM: &[u32] = &[18];
const ADMINISTRATORS: &[u32] = &[32, 544];

/// Revision 1, with `SE_SELF_RELATIVE`, `SE_DACL_PROTECTED` and `SE_DACL_PRESENT`. It has no owner, group or SACL, and
/// the DACL follows.
const DESCRIPTOR_HEADER: [u32; 5] = [1 | 0x9004 << 16, 0, 0, 0, 20];
const ACL_REVISION: u32 = 2;

/// A self-relative security descriptor that admits the system, administrators and one group.
pub struct GroupAccess(Vec<u32>);

impl GroupAccess {
    /// `None` if the value is missing, blank or wrong.
    pub fn read(registry: &impl Registry) -> Option<Self> {
        let read = || match Text::read(registry, VALUE.into())? {
            Some(text) if !text.as_str().trim().is_empty() => {
                Self::admitting(text.as_str().trim()).map(Some)
            }
            _ => Ok(None),
        };
        read().inspect_err(|&problem| registry.report(VALUE.into(), "", problem)).ok()?
    }

    /// The `SECURITY_DESCRIPTOR_RELATIVE`.
    pub fn descriptor(&self) -> &[u32] {
        &self.0
    }

    fn admitting(sid: &str) -> Result<Self, Problem> {
        let mut numbers = Vec::new(TAG);
        let rest = sid.strip_prefix(['S', 's']).and_then(|rest| rest.strip_prefix("-1-"));
        for field in rest.ok_or(Problem::BadSid)?.split('-') {
            // `parse` would take a plus sign.
            let is_decimal = field.bytes().all(|byte| byte.is_ascii_digit());
            numbers.try_push(field.parse().ok().filter(|_| is_decimal).ok_or(Problem::BadSid)?)?;
        }
        let (&authority, group) = (numbers.split_first())
            .filter(|(_, group)| (1..=MAX_SUBAUTHORITIES).contains(&group.len()))
            .ok_or(Problem::BadSid)?;

        let entries = [
            (ALL, NT_AUTHORITY, LOCAL_SYSTEM),
            (ALL, NT_AUTHORITY, ADMINISTRATORS),
            (READ_AND_WRITE, authority, group),
        ];
        let acl_bytes = 8 + entries.iter().map(|(.., rest)| entry_bytes(rest)).sum::<u32>();
        let acl_header = [ACL_REVISION | acl_bytes << 16, entries.len() as u32];
        let entries = entries.into_iter().flat_map(|(rights, authority, rest)| {
            // Type 0 is ACCESS_ALLOWED_ACE_TYPE. A SID's authority is 48 bits, big-endian.
            let sid_header = [1 | (rest.len() as u32) << 8, authority.swap_bytes()];
            let head = [entry_bytes(rest) << 16, rights].into_iter().chain(sid_header);
            head.chain(rest.iter().copied())
        });
        let words = DESCRIPTOR_HEADER.into_iter().chain(acl_header).chain(entries);
        Ok(Self(Vec::try_from_iter(TAG, words)?))
    }
}

fn entry_bytes(subauthorities: &[u32]) -> u32 {
    16 + size_of_val(subauthorities) as u32
}
