//! One child device.

use core::fmt;

use iba::{Guid, PortNumber};

use crate::Partition;

/// How many partition children one bus can have.
pub const MAX_CHILDREN: usize = 256;

/// A child of a port. KMDF tells children apart by these bytes, so there is no padding.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Child {
    /// The port's GUID.
    pub port_guid: Guid,
    /// The P_Key and name.
    pub partition: Partition,
    /// The port's number on its adapter.
    pub port: PortNumber,
    /// The place of its subkey among the static children, or [`Self::PARTITION`].
    pub(crate) kind: u8,
    _zeros: [u8; 4],
}

const _: () = assert!(size_of::<Child>() == 8 + size_of::<Partition>() + 1 + 1 + 4);

impl Child {
    /// The kind of a child that comes from `PartitionKey` or from a request.
    pub(crate) const PARTITION: u8 = u8::MAX;

    pub(crate) fn new(port: (Guid, PortNumber), partition: Partition, kind: u8) -> Self {
        Self { port_guid: port.0, partition, port: port.1, kind, _zeros: [0; 4] }
    }

    /// The instance ID. As in the original, the GUID's bytes are in reverse order.
    pub fn instance_id(&self) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            let guid = self.port_guid.get().swap_bytes();
            write!(f, "{guid:016x}-{:04x}-{}", self.partition.pkey(), self.partition.name())
        })
    }

    pub(crate) fn is(&self, port_guid: Guid, partition: &Partition) -> bool {
        self.port_guid == port_guid && self.partition == *partition
    }
}
