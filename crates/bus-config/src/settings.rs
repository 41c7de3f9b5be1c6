//! The registry values that say which children a port has.

use complib_kmode::mem::Vec;
use iba::{Guid, PortNumber};

use crate::identity::StoredIdentity;
use crate::partition::hexadecimal;
use crate::registry::{Text, entries, split};
use crate::{Child, Identity, MAX_CHILDREN, Partition, Problem, Registry, TAG, ValueName};

const STATIC_CHILD: &str = "StaticChild";
const PARTITION_KEY: &str = "PartitionKey";
/// The static child that needs no subkey.
const IPOIB: &str = "IPoIB";
const MAX_STATIC_CHILDREN: usize = 8;

struct StaticChild {
    identity: StoredIdentity,
    partition: Partition,
}

/// `ReportPortNIC`, `StaticChild` with its subkeys, and `PartitionKey`.
pub struct ChildSettings {
    pub(crate) enabled: bool,
    statics: Vec<StaticChild>,
    partitions: Vec<(u64, Partition)>,
}

impl ChildSettings {
    /// Reads the values. A wrong entry is reported, and costs no other entry its child.
    pub fn read(registry: &impl Registry) -> Self {
        let enabled = registry.number("ReportPortNIC", 0..=u32::MAX) != Some(0);
        let mut settings = Self { enabled, statics: Vec::new(TAG), partitions: Vec::new(TAG) };
        let text = |name: &'static str| {
            let text = Text::read(registry, name.into());
            text.inspect_err(|&problem| registry.report(name.into(), "", problem)).ok()?
        };
        for subkey in entries(text(STATIC_CHILD).as_ref().map_or(IPOIB, Text::as_str)) {
            if let Err(problem) = settings.add_static(registry, subkey) {
                registry.report(STATIC_CHILD.into(), subkey, problem);
            }
        }
        for port in split(text(PARTITION_KEY).as_ref().map_or("", Text::as_str), &['\n', ';']) {
            settings.add_partitions(registry, port);
        }
        settings
    }

    /// The IDs of a child that these settings, or a request, gave.
    pub fn identity(&self, child: &Child) -> Identity<'_> {
        let stored = self.statics.get(usize::from(child.kind));
        stored.map_or(Identity::PARTITION, |stored| stored.identity.get())
    }

    /// The children that a port begins with.
    pub(crate) fn children(&self, port: (Guid, PortNumber)) -> impl Iterator<Item = Child> {
        let statics = self.statics.iter().zip(0..).map(|(stored, kind)| (stored.partition, kind));
        // vstat shows a GUID in wire order; the original's part_man stored it reversed.
        let spellings = [port.0.get(), port.0.get().swap_bytes()];
        let partitions = (self.partitions.iter().filter(move |(guid, _)| spellings.contains(guid)))
            .map(|&(_, partition)| (partition, Child::PARTITION));
        statics.chain(partitions).map(move |(partition, kind)| Child::new(port, partition, kind))
    }

    /// Fails with what is wrong with the entry. What is wrong in its subkey is reported here.
    fn add_static(&mut self, registry: &impl Registry, subkey: &str) -> Result<(), Problem> {
        if self.statics.len() == MAX_STATIC_CHILDREN {
            return Err(Problem::TooMany(MAX_STATIC_CHILDREN));
        }
        let Some(identity) = StoredIdentity::read(registry, subkey) else { return Ok(()) };
        let is_ipoib = subkey.eq_ignore_ascii_case(IPOIB);
        if !identity.has_device_id() && !is_ipoib {
            return Err(Problem::NoSubkey);
        }

        let name = ValueName { subkey: Some(subkey), value: PARTITION_KEY };
        let default_name = if is_ipoib { IPOIB } else { subkey };
        let stated = Text::read(registry, name).and_then(|text| {
            let text = text.as_ref().map_or("", Text::as_str);
            let mut keys = entries(text);
            match (keys.next(), keys.next()) {
                (None, _) => Partition::new(Partition::DEFAULT_PKEY, default_name),
                (Some(key), None) => Partition::parse(key, default_name),
                _ => Err(Problem::TooMany(1)),
            }
        });
        match stated {
            Ok(partition) if self.is_static(&partition) => return Err(Problem::Duplicate),
            Ok(partition) => self.statics.try_push(StaticChild { identity, partition })?,
            // The default partition would put the child on a network that it was not meant for.
            Err(problem) => registry.report(name, "", problem),
        }
        Ok(())
    }

    /// Adds `GUID:PKEY-NAME,PKEY-NAME…`. The GUID may have colons of its own, as vstat shows it.
    fn add_partitions(&mut self, registry: &impl Registry, entry: &str) {
        let parts = entry.split('-').next().and_then(|head| head.rfind(':'));
        let parts = parts.and_then(|colon| {
            let guid = hexadecimal(entry.get(..colon)?, &[':']).filter(|&guid| guid != 0)?;
            Some((guid, entry.get(colon + 1..)?))
        });
        let Some((guid, list)) = parts else {
            return registry.report(PARTITION_KEY.into(), entry, Problem::BadGuid);
        };
        if entries(list).next().is_none() {
            registry.report(PARTITION_KEY.into(), entry, Problem::BadPkey);
        }
        for text in entries(list) {
            if let Err(problem) = self.add_partition(guid, text) {
                registry.report(PARTITION_KEY.into(), text, problem);
            }
        }
    }

    fn add_partition(&mut self, guid: u64, text: &str) -> Result<(), Problem> {
        let partition = Partition::parse(text, "")?.for_ipoib()?;
        if self.partitions.len() == MAX_CHILDREN {
            return Err(Problem::TooMany(MAX_CHILDREN));
        }
        if self.is_static(&partition) || self.partitions.contains(&(guid, partition)) {
            return Err(Problem::Duplicate);
        }
        Ok(self.partitions.try_push((guid, partition))?)
    }

    fn is_static(&self, partition: &Partition) -> bool {
        self.statics.iter().any(|stored| stored.partition == *partition)
    }
}
