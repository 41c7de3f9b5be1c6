//! Reads and checks the attribute block that the lower driver fills in.

use complib_kmode::mem::Vec;
use ibal_abi::attr_block::View;
use verbs::{Attributes, Guid, MAX_SEGMENTS, OrNoMemory, Port, PortInfo, Result, Status};

use crate::TAG;

/// The attributes of the adapter `guid`, from a block that lies at `base`.
pub fn parse(block: &[u8], base: u64, guid: Guid) -> Result<Attributes> {
    let view = View::new(block, base)?;
    let mut ca = view.ca()?;
    if ca.guid != guid {
        return Err(Status::InvalidGuid);
    }
    ca.max_sges = ca.max_sges.min(MAX_SEGMENTS as u32);
    ca.max_srq_sges = ca.max_srq_sges.min(MAX_SEGMENTS as u32);
    Ok(Attributes {
        ca,
        page_sizes: Vec::try_from_iter(TAG, view.page_sizes()?).or_no_memory()?,
        ports: ports(&view)?,
        vendor_data: Vec::try_from_slice(TAG, view.vendor_data()?).or_no_memory()?,
    })
}

/// At least one port, numbered from 1, each with a GUID of its own and a GID and a P_Key.
fn ports(view: &View<'_>) -> Result<Vec<PortInfo>> {
    let mut ports: Vec<PortInfo> = Vec::new(TAG);
    for port in view.ports()? {
        let Port { attr, gids, pkeys } = port?;
        if attr.number.index() != ports.len() {
            return Err(Status::InvalidPort);
        }
        if ports.iter().any(|earlier| earlier.attr.guid == attr.guid) {
            return Err(Status::InvalidGuid);
        }
        if gids.is_empty() || pkeys.is_empty() {
            return Err(Status::InvalidSetting);
        }
        let gids = Vec::try_from_slice(TAG, gids).or_no_memory()?;
        let pkeys = Vec::try_from_iter(TAG, pkeys.iter().map(|pkey| pkey.get())).or_no_memory()?;
        ports.try_push(Port { attr, gids, pkeys }).or_no_memory()?;
    }
    if ports.is_empty() { Err(Status::InvalidPort) } else { Ok(ports) }
}
