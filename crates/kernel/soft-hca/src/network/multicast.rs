//! Which QPs are attached to which multicast groups.

use complib_kmode::Passive;
use complib_kmode::map::{MapItem, map_adapter};
use complib_kmode::mem::{AllocError, Arc, Box, unsize};
use verbs::{Gid, OrNoMemory, Resource, Result, Status};

use super::MULTICAST_LIDS;
use crate::TAG;
use crate::adapter::{Claim, Hca, kind};
use crate::table::Table;

/// The bits of a QP number, and of the serial number that tells one QP's attachments apart.
const FIELD_BITS: u32 = 24;

/// Orders attachments by MLID and then by QP.
fn key_of(mlid: u16, qp: u32, serial: u32) -> u64 {
    u64::from(mlid) << (2 * FIELD_BITS)
        | u64::from(qp) << FIELD_BITS
        | u64::from(serial % (1 << FIELD_BITS))
}

pub struct Member {
    item: MapItem,
    mgid: Gid,
    mlid: u16,
    qp: u32,
}

map_adapter!(pub ByGroup = Member { item });

pub struct Groups(Table<ByGroup>);

impl Groups {
    pub fn new() -> Result<Self, AllocError> {
        Table::new().map(Self)
    }

    /// Looks at the first attachment to `mlid` at or after `from`. Gives its QP if it is attached to `mgid` too,
    /// and where to go on. A QP that is attached twice is given once.
    pub(super) fn next_member(
        &self,
        mlid: u16,
        mgid: Gid,
        from: u64,
    ) -> Option<(Option<u32>, u64)> {
        self.0.with(|members| {
            let member = members
                .at_or_after(from.max(key_of(mlid, 0, 0)))
                .filter(|member| member.mlid == mlid)?;
            Some(if member.mgid == mgid {
                (Some(member.qp), key_of(mlid, member.qp + 1, 0))
            } else {
                (None, members.key(&member)? + 1)
            })
        })
    }
}

struct Attachment {
    hca: Claim<{ kind::ATTACHMENT }>,
    key: u64,
}

pub fn attach(hca: &Arc<Hca>, qp: u32, mgid: Gid, mlid: u16) -> Result<Box<dyn Resource>> {
    if !mgid.is_multicast() {
        return Err(Status::InvalidGid);
    }
    if !MULTICAST_LIDS.contains(&mlid) {
        return Err(Status::InvalidLid);
    }
    let claim = Claim::new(hca).map_err(|_| Status::MaxMcastQpsReached)?;
    let members = &hca.subnet.groups.0;
    let key = members.fresh_key(|serial| key_of(mlid, qp, serial));
    let attachment = Box::try_new(TAG, Attachment { hca: claim, key }).or_no_memory()?;
    members.insert(
        key,
        &Arc::try_new(TAG, Member { item: MapItem::new(), mgid, mlid, qp }).or_no_memory()?,
    )?;
    Ok(unsize!(attachment => dyn Resource))
}

impl Resource for Attachment {
    fn destroy(&self, _: Passive) {
        self.hca.subnet.groups.0.remove(self.key);
        // Waits for a datagram that found the attachment just before.
        self.hca.subnet.engines.for_each(|_| ());
    }
}
