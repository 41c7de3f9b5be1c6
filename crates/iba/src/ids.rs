//! Identifiers that cannot hold an impossible value.

use core::fmt;
use core::num::{NonZeroU8, NonZeroU64};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The EUI-64 of a node or port. It is never zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Guid(NonZeroU64);

impl Guid {
    /// The GUID with this value, in host order.
    pub const fn new(value: u64) -> Option<Self> {
        match NonZeroU64::new(value) {
            Some(value) => Some(Self(value)),
            None => None,
        }
    }

    /// The value, in host order.
    pub const fn get(self) -> u64 {
        self.0.get()
    }
}

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_groups(f, &self.get().to_be_bytes())
    }
}

impl fmt::Debug for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The number of a port on an adapter, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortNumber(NonZeroU8);

impl PortNumber {
    /// Port 1.
    pub const FIRST: Self = Self(NonZeroU8::MIN);

    /// The port with this number.
    pub const fn new(number: u8) -> Option<Self> {
        match NonZeroU8::new(number) {
            Some(number) => Some(Self(number)),
            None => None,
        }
    }

    /// The number.
    pub const fn get(self) -> u8 {
        self.0.get()
    }

    /// The port's place in a list of its adapter's ports.
    pub const fn index(self) -> usize {
        self.get() as usize - 1
    }
}

impl fmt::Display for PortNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The global address of a port or multicast group, in wire order.
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The link-local prefix, which a port has until a subnet manager sets another.
    pub const DEFAULT_PREFIX: u64 = 0xFE80 << 48;

    /// The GID of a port in a subnet.
    pub const fn new(prefix: u64, port: Guid) -> Self {
        Self(((prefix as u128) << 64 | port.get() as u128).to_be_bytes())
    }

    /// The subnet prefix.
    pub const fn prefix(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// The port that a unicast GID names.
    pub const fn guid(self) -> Option<Guid> {
        Guid::new(u128::from_be_bytes(self.0) as u64)
    }

    /// Whether this names a multicast group.
    pub const fn is_multicast(self) -> bool {
        self.0[0] == 0xFF
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_groups(f, &self.0)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn write_groups(f: &mut fmt::Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    for (index, group) in bytes.as_chunks().0.iter().enumerate() {
        write!(f, "{}{:04x}", if index == 0 { "" } else { ":" }, u16::from_be_bytes(*group))?;
    }
    Ok(())
}
