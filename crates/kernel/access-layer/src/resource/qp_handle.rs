//! The verbs on a QP's handle, which may also be that of an alias of QP0 or QP1.

use complib_kmode::Passive;
use verbs::{QpAttr, QpHandles, Result, Status, Vendor};

use super::{Qp, QpInfo};
use crate::mad::Alias;
use crate::object::{Handle, Held, Instance, Kind, Ref};

impl Ref<Instance> {
    /// What a client's query gives for the QP or the alias behind `handle`. An alias has no queues of its own.
    pub fn query_qp(
        &self,
        passive: Passive,
        handle: u64,
        vendor: Vendor<'_>,
    ) -> Result<(QpAttr, QpHandles)> {
        let qp = self.lookup::<Qp>(handle)?;
        if !qp.is_alias() {
            return qp.describe(passive, vendor);
        }
        let attr = self.lookup::<Alias>(handle)?.query(passive)?;
        let pd = qp.parent().ok_or(Qp::INVALID)?.to_raw();
        Ok((attr, QpHandles { pd, ..QpHandles::default() }))
    }
}

impl Ref<Qp> {
    /// Whether the handle is an alias's, which has a QP's type and another body.
    fn is_alias(&self) -> bool {
        self.hold().is_err() && self.is_usable()
    }

    /// Holds the QP for a verb that an alias does not take, and to which one is an invalid parameter.
    #[inline]
    pub fn hold_ordinary(&self) -> Result<Held<'_, Qp>> {
        self.hold().map_err(|gone| if self.is_alias() { Status::InvalidParameter } else { gone })
    }

    /// The present attributes, with the handles of the objects that it uses.
    pub fn describe(&self, passive: Passive, vendor: Vendor<'_>) -> Result<(QpAttr, QpHandles)> {
        let (attr, QpInfo { pd, queues, .. }) = self.query(passive, vendor)?;
        let handles = QpHandles {
            pd: pd.to_raw(),
            send_cq: queues.send_cq.to_raw(),
            recv_cq: queues.recv_cq.to_raw(),
            srq: queues.srq.map_or(0, Handle::to_raw),
        };
        Ok((attr, handles))
    }
}
