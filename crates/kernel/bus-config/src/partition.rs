//! Partitions, and the text that names them.

use crate::Problem;
use complib_kmode::OrBug;

const MAX_NAME: usize = 16;

/// The P_Key and name that tell the children of one port apart.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Partition {
    pkey: u16,
    /// Padded with zeros.
    name: [u8; MAX_NAME],
}

impl Partition {
    /// The default partition, with full membership.
    pub(crate) const DEFAULT_PKEY: u16 = 0xFFFF;

    /// Checks a name for use in an instance ID, where a wrong character stops the machine.
    pub(crate) fn new(pkey: u16, name: &str) -> Result<Self, Problem> {
        const MEMBERSHIP: u16 = 0x8000;
        if pkey & !MEMBERSHIP == 0 {
            return Err(Problem::BadPkey);
        }
        let is_allowed = |byte: u8| byte.is_ascii_graphic() && !br"-:;,\".contains(&byte);
        let mut padded = [0; MAX_NAME];
        match padded.get_mut(..name.len()) {
            Some(room) if !name.is_empty() && name.bytes().all(is_allowed) => {
                room.copy_from_slice(name.as_bytes());
                Ok(Self { pkey, name: padded })
            }
            _ => Err(Problem::BadName),
        }
    }

    /// Parses `PKEY-NAME`, or `PKEY` alone with `default_name`.
    pub(crate) fn parse(text: &str, default_name: &str) -> Result<Self, Problem> {
        let (pkey, name) = text.split_once('-').unwrap_or((text, default_name));
        let pkey = hexadecimal(pkey, &[]).and_then(|pkey| u16::try_from(pkey).ok());
        Self::new(pkey.ok_or(Problem::BadPkey)?, name.trim())
    }

    /// Refuses a name that is not an IPoIB partition's. The first letter tells those from EoIB's.
    pub(crate) fn for_ipoib(self) -> Result<Self, Problem> {
        self.name().starts_with(['i', 'I']).then_some(self).ok_or(Problem::BadName)
    }

    /// The P_Key, in host order.
    pub fn pkey(&self) -> u16 {
        self.pkey
    }

    /// The name.
    pub fn name(&self) -> &str {
        str::from_utf8(&self.name)
            .or_bug("a partition's name is not ASCII")
            .unwrap_or_default()
            .trim_end_matches('\0')
    }
}

/// Windows compares IDs without regard to letter case, and two children with one ID stop it.
impl PartialEq for Partition {
    fn eq(&self, other: &Self) -> bool {
        self.pkey == other.pkey && self.name.eq_ignore_ascii_case(&other.name)
    }
}

/// Parses a number with or without `0x`, in either case, skipping blanks and `separators`.
pub(crate) fn hexadecimal(text: &str, separators: &[char]) -> Option<u64> {
    let text = text.trim();
    let digits = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")).unwrap_or(text);
    let mut digits = digits.chars().filter(|c| !c.is_whitespace() && !separators.contains(c));
    let first = u64::from(digits.next()?.to_digit(16)?);
    digits.try_fold(first, |number, digit| {
        Some(number.checked_mul(16)? | u64::from(digit.to_digit(16)?))
    })
}
