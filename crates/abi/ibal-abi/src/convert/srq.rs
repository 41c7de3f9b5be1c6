//! Shared receive queues.

use iba::verbs::{SrqAttr, SrqModify, Status};

use super::bit_if;
use crate::raw;

// The bits of `srq_attr_mask`.
const SRQ_MAX_WR: u32 = 1 << 0;
const SRQ_LIMIT: u32 = 1 << 1;

impl From<&SrqAttr> for raw::SrqAttr {
    fn from(attr: &SrqAttr) -> Self {
        Self { max_wr: attr.max_wr, max_sge: attr.max_sge, srq_limit: attr.srq_limit }
    }
}

impl From<&raw::SrqAttr> for SrqAttr {
    fn from(raw: &raw::SrqAttr) -> Self {
        Self { max_wr: raw.max_wr, max_sge: raw.max_sge, srq_limit: raw.srq_limit }
    }
}

impl raw::SrqAttr {
    /// The structure and the `srq_attr_mask` that describe a change.
    pub fn and_mask(change: &SrqModify) -> (Self, u32) {
        let attr = Self {
            max_wr: change.max_wr.unwrap_or(0),
            max_sge: 0,
            srq_limit: change.srq_limit.unwrap_or(0),
        };
        (attr, bit_if(&change.max_wr, SRQ_MAX_WR) | bit_if(&change.srq_limit, SRQ_LIMIT))
    }

    /// The change that this structure and a `srq_attr_mask` describe.
    pub fn with_mask(&self, mask: u32) -> Result<SrqModify, Status> {
        if mask & !(SRQ_MAX_WR | SRQ_LIMIT) != 0 {
            return Err(Status::InvalidSetting);
        }
        Ok(SrqModify {
            max_wr: (mask & SRQ_MAX_WR != 0).then_some(self.max_wr),
            srq_limit: (mask & SRQ_LIMIT != 0).then_some(self.srq_limit),
        })
    }
}
