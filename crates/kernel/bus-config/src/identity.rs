//! The IDs by which Windows finds a driver for a child.

use crate::registry::{Text, entries};
use crate::{Key, Problem, Registry, ValueName};

/// With a backslash, the longest instance ID and a terminator, this makes `MAX_DEVICE_ID_LEN`.
const MAX_ID: usize = 160;
/// So many IDs of that length stay within `REGSTR_VAL_MAX_HCID_LEN`.
const MAX_IDS: usize = 6;
/// `LINE_LEN`, less the terminator.
const MAX_DESCRIPTION: usize = 255;

/// What a child's port belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum AdapterKind {
    /// A real adapter, under its own driver.
    Hardware,
    /// A software adapter.
    Software,
}

/// The IDs and description of one kind of child. The PnP manager accepts every one of them.
#[derive(Clone, Copy, Debug)]
pub struct Identity<'a> {
    /// The device ID.
    pub device_id: &'a str,
    hardware_ids: &'a str,
    compatible_ids: &'a str,
    /// What Device Manager shows until a driver is installed.
    pub description: &'a str,
}

impl<'a> Identity<'a> {
    pub(crate) const IPOIB: Self = Self {
        device_id: r"IBA\IPoIB",
        hardware_ids: r"IBA\IPoIB",
        compatible_ids: r"IBA\SID_1000066a00020000",
        description: "OpenIB IPoIB Adapter",
    };

    pub(crate) const PARTITION: Self = Self {
        device_id: r"IBA\IPoIBP",
        hardware_ids: r"IBA\IPoIBP",
        description: "Mellanox IPoIB Adapter",
        ..Self::IPOIB
    };

    /// Windows comes with Mellanox's IPoIB driver, which must not start on a software port.
    pub(crate) const SOFT_IPOIB: Self = Self {
        device_id: r"IBA\SoftIPoIB",
        hardware_ids: r"IBA\SoftIPoIB",
        compatible_ids: r"IBA\SoftPort",
        ..Self::IPOIB
    };

    pub(crate) const SOFT_PARTITION: Self = Self {
        device_id: r"IBA\SoftIPoIBP",
        hardware_ids: r"IBA\SoftIPoIBP",
        description: Self::PARTITION.description,
        ..Self::SOFT_IPOIB
    };

    /// The hardware IDs, most specific first.
    pub fn hardware_ids(&self) -> impl Iterator<Item = &'a str> {
        entries(self.hardware_ids)
    }

    /// The compatible IDs, most specific first.
    pub fn compatible_ids(&self) -> impl Iterator<Item = &'a str> {
        entries(self.compatible_ids)
    }
}

/// The values of a static child's subkey that make its [`Identity`].
pub(crate) struct StoredIdentity {
    device_id: Option<Text>,
    hardware_ids: Option<Text>,
    compatible_ids: Option<Text>,
    description: Option<Text>,
}

impl StoredIdentity {
    /// Reads a subkey. A wrong ID is reported and gives `None`, as a default one would attract
    /// the wrong driver.
    pub(crate) fn read(registry: &impl Registry, subkey: &str) -> Option<Self> {
        let read = |value, check: &dyn Fn(&str) -> Result<(), Problem>| {
            let name = ValueName { key: Key::Subkey(subkey), value };
            Text::read(registry, name)
                .and_then(|text| text.map(|text| check(text.as_str()).map(|()| text)).transpose())
                .inspect_err(|&problem| registry.report(name, "", problem))
                .ok()
        };
        Some(Self {
            device_id: read("DeviceId", &check_device_id)?,
            hardware_ids: read("HardwareId", &check_ids)?,
            compatible_ids: read("CompatibleId", &check_ids)?,
            description: read("Description", &|_| Ok(())).flatten(),
        })
    }

    pub(crate) fn has_device_id(&self) -> bool {
        self.device_id.is_some()
    }

    /// What the subkey states, and the rest from `default`.
    pub(crate) fn or<'a>(&'a self, default: Identity<'a>) -> Identity<'a> {
        let device_id = self.device_id.as_ref().and_then(|text| entries(text.as_str()).next());
        let device_id = device_id.unwrap_or(default.device_id);
        let description = self.description.as_ref().and_then(|text| text.as_str().lines().next());
        let description = description.map(str::trim).filter(|line| !line.is_empty());
        let description = description.unwrap_or(default.description);
        Identity {
            device_id,
            hardware_ids: self.hardware_ids.as_ref().map_or(device_id, Text::as_str),
            compatible_ids: (self.compatible_ids.as_ref())
                .map_or(default.compatible_ids, Text::as_str),
            description: (description.get(..description.floor_char_boundary(MAX_DESCRIPTION)))
                .unwrap_or_default(),
        }
    }
}

fn check_ids(list: &str) -> Result<(), Problem> {
    let is_id = |id: &str| id.len() <= MAX_ID && id.bytes().all(|byte| byte.is_ascii_graphic());
    if entries(list).count() > MAX_IDS {
        return Err(Problem::TooMany(MAX_IDS));
    }
    entries(list).all(is_id).then_some(()).ok_or(Problem::BadId)
}

/// A device ID is an enumerator, one backslash and a name.
fn check_device_id(text: &str) -> Result<(), Problem> {
    let mut ids = entries(text);
    match (ids.next().and_then(|id| id.split_once('\\')), ids.next()) {
        (Some((enumerator, name)), None)
            if !enumerator.is_empty() && !name.is_empty() && !name.contains('\\') =>
        {
            check_ids(text)
        }
        _ => Err(Problem::BadId),
    }
}
