//! Memory regions and windows.

use iba::verbs::{BindRequest, MrAttr, MrKeys, Segment, SendFlags, Status};

use super::access;
use crate::raw;

impl From<&Segment> for raw::LocalDs {
    #[inline]
    fn from(segment: &Segment) -> Self {
        Self { vaddr: segment.address, length: segment.length, lkey: segment.lkey.into() }
    }
}

impl From<&raw::LocalDs> for Segment {
    #[inline]
    fn from(raw: &raw::LocalDs) -> Self {
        Self { address: raw.vaddr, length: raw.length, lkey: raw.lkey.get() }
    }
}

impl From<&MrAttr> for raw::MrAttr {
    /// The upper bounds are the first address after the region.
    fn from(attr: &MrAttr) -> Self {
        let end = attr.address.saturating_add(attr.length);
        Self {
            local_lb: attr.address,
            local_ub: end,
            remote_lb: attr.address,
            remote_ub: end,
            access_ctrl: attr.access.bits(),
            lkey: attr.keys.lkey.into(),
            rkey: attr.keys.rkey.into(),
            ..Self::default()
        }
    }
}

impl TryFrom<&raw::MrAttr> for MrAttr {
    type Error = Status;

    fn try_from(raw: &raw::MrAttr) -> Result<Self, Status> {
        Ok(Self {
            address: raw.local_lb,
            length: raw.local_ub.checked_sub(raw.local_lb).ok_or(Status::InvalidParameter)?,
            access: access(raw.access_ctrl)?,
            keys: MrKeys { lkey: raw.lkey.get(), rkey: raw.rkey.get() },
        })
    }
}

impl From<&BindRequest> for raw::BindWr {
    fn from(request: &BindRequest) -> Self {
        Self {
            wr_id: request.wr_id,
            send_opt: request.flags.bits(),
            access_ctrl: request.access.bits(),
            current_rkey: request.current_rkey.into(),
            local_ds: (&request.segment).into(),
            ..Self::default()
        }
    }
}

impl TryFrom<&raw::BindWr> for BindRequest {
    type Error = Status;

    fn try_from(raw: &raw::BindWr) -> Result<Self, Status> {
        Ok(Self {
            wr_id: raw.wr_id,
            flags: SendFlags::from_bits_truncate(raw.send_opt),
            access: access(raw.access_ctrl)?,
            current_rkey: raw.current_rkey.get(),
            segment: (&raw.local_ds).into(),
        })
    }
}
