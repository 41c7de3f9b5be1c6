//! The children of one bus.

use complib_kmode::mem::{AllocError, Vec};
use iba::verbs::{PortAttr, Transport};
use iba::{Guid, PortNumber};
use ibal_abi::ntstatus;
use ibal_abi::request::{PORT_TYPE_EOIB, PORT_TYPE_IPOIB, PkeyArray};

use crate::{Child, ChildSettings, MAX_CHILDREN, Partition, TAG};

/// The ports of a bus and their children, no two with the same instance ID.
///
/// A change gives a new table. A request that cannot be met in full gives an `NTSTATUS`.
pub struct ChildTable {
    ports: Vec<(Guid, PortNumber)>,
    children: Vec<Child>,
}

impl Default for ChildTable {
    fn default() -> Self {
        Self { ports: Vec::new(TAG), children: Vec::new(TAG) }
    }
}

/// A port as [`ChildTable::for_ports`] takes it, if it can have children. One that carries Ethernet cannot.
pub fn parent_port(port: &PortAttr) -> Option<(Guid, PortNumber)> {
    (port.transport == Transport::InfiniBand).then_some((port.guid, port.number))
}

impl ChildTable {
    /// The children that are present.
    pub fn children(&self) -> &[Child] {
        &self.children
    }

    /// Whether a request names a port of this bus.
    pub fn serves(&self, request: &PkeyArray) -> bool {
        self.port(request).is_ok()
    }

    /// The table for the InfiniBand ports found at a start or resume. One that was there before
    /// keeps its children, and a new one gets those of `settings`.
    pub fn for_ports(
        &self,
        settings: &ChildSettings,
        ports: &[(Guid, PortNumber)],
    ) -> Result<Self, AllocError> {
        let mut next = Self::default();
        for &port in ports.iter().filter(|_| settings.enabled) {
            next.ports.try_push(port)?;
            if self.ports.contains(&port) {
                let kept = self.children.iter().filter(|child| child.port_guid == port.0);
                kept.copied().try_for_each(|child| next.insert_new(child))?;
            } else {
                settings.children(port).try_for_each(|child| next.insert_new(child))?;
            }
        }
        Ok(next)
    }

    /// The table with a child for each partition of `request`.
    pub fn with(&self, request: &PkeyArray) -> Result<Self, i32> {
        let port = self.port(request)?;
        let mut next = self.copy().map_err(|_| ntstatus::INSUFFICIENT_RESOURCES)?;
        for (partition, &port_type) in partitions(request)?.zip(&request.port_type) {
            let partition = match port_type {
                PORT_TYPE_IPOIB => partition?.for_ipoib().or(Err(ntstatus::INVALID_PARAMETER))?,
                PORT_TYPE_EOIB => return Err(ntstatus::NOT_SUPPORTED),
                _ => return Err(ntstatus::INVALID_PARAMETER),
            };
            if next.position(port.0, &partition).is_some() {
                return Err(ntstatus::OBJECT_NAME_COLLISION);
            }
            let made = next.children.iter().filter(|child| child.kind == Child::PARTITION);
            if made.count() >= MAX_CHILDREN {
                return Err(ntstatus::QUOTA_EXCEEDED);
            }
            let child = Child::new(port, partition, Child::PARTITION);
            next.children.try_push(child).map_err(|_| ntstatus::INSUFFICIENT_RESOURCES)?;
        }
        Ok(next)
    }

    /// The table without the child of each partition of `request`.
    pub fn without(&self, request: &PkeyArray) -> Result<Self, i32> {
        let (port_guid, _) = self.port(request)?;
        let mut next = self.copy().map_err(|_| ntstatus::INSUFFICIENT_RESOURCES)?;
        for partition in partitions(request)? {
            let partition = partition?;
            next.position(port_guid, &partition).ok_or(ntstatus::NOT_FOUND)?;
            next.children.retain(|child| !child.is(port_guid, &partition));
        }
        Ok(next)
    }

    fn port(&self, request: &PkeyArray) -> Result<(Guid, PortNumber), i32> {
        let port = self.ports.iter().find(|(guid, _)| guid.get() == request.port_guid.get());
        port.copied().ok_or(ntstatus::NO_SUCH_DEVICE)
    }

    fn position(&self, port_guid: Guid, partition: &Partition) -> Option<usize> {
        self.children.iter().position(|child| child.is(port_guid, partition))
    }

    fn insert_new(&mut self, child: Child) -> Result<(), AllocError> {
        match self.position(child.port_guid, &child.partition) {
            Some(_) => Ok(()),
            None => self.children.try_push(child),
        }
    }

    fn copy(&self) -> Result<Self, AllocError> {
        Ok(Self { ports: self.ports.try_clone()?, children: self.children.try_clone()? })
    }
}

/// The partitions that a request counts.
fn partitions(request: &PkeyArray) -> Result<impl Iterator<Item = Result<Partition, i32>>, i32> {
    let pkeys = request.pkey_array.get(..usize::from(request.pkey_num));
    let pkeys = pkeys.filter(|pkeys| !pkeys.is_empty()).ok_or(ntstatus::INVALID_PARAMETER)?;
    Ok(pkeys.iter().zip(&request.name).map(|(&pkey, name)| {
        let name = core::ffi::CStr::from_bytes_until_nul(name).ok().and_then(|n| n.to_str().ok());
        name.and_then(|name| Partition::new(pkey, name).ok()).ok_or(ntstatus::INVALID_PARAMETER)
    }))
}
