//! Queue pairs and shared receive queues.

use iba::Gid;
use iba::verbs::{QpAttr, QpCreate, QpModify, SrqAttr, SrqModify};
use ibal_abi::raw;
use ibal_abi::request::*;

use crate::{Error, File, Result};

/// The handles of the queues that a queue pair uses.
#[derive(Clone, Copy, Debug)]
pub struct QpQueues {
    /// Where sends complete.
    pub send_cq: u64,
    /// Where receives complete.
    pub recv_cq: u64,
    /// Where receives come from, if not from its own receive queue.
    pub srq: Option<u64>,
}

/// A new queue pair.
#[derive(Clone, Copy, Debug)]
pub struct Qp {
    /// Its handle.
    pub handle: u64,
    /// The number by which peers address it.
    pub number: u32,
}

impl File {
    /// Makes a queue pair, in the RESET state.
    pub fn create_qp(
        &self,
        h_pd: u64,
        create: &QpCreate,
        queues: QpQueues,
        context: u64,
    ) -> Result<Qp> {
        let qp_create = raw::QpCreate {
            h_sq_cq: queues.send_cq,
            h_rq_cq: queues.recv_cq,
            h_srq: queues.srq.unwrap_or(0),
            ..create.into()
        };
        let input = CreateQpIn { h_pd, qp_create, context, ev_notify: 1, ..Default::default() };
        let output = self.device.verb::<CreateQp>(&input)?;
        Ok(Qp { handle: output.h_qp, number: output.attr.num.get() })
    }

    /// A queue pair's present attributes.
    pub fn query_qp(&self, h_qp: u64) -> Result<QpAttr> {
        let output = self.device.verb::<QueryQp>(&QueryQpIn { h_qp, ..Default::default() })?;
        QpAttr::try_from(&output.attr).map_err(Error::verb::<QueryQp>)
    }

    /// Makes one state transition.
    pub fn modify_qp(&self, h_qp: u64, change: &QpModify) -> Result<()> {
        let modify_attr = raw::QpMod::from(change);
        // The layout of a move to RTR has no room for the other options, and would drop them silently.
        if matches!(change, QpModify::Rtr(_))
            && QpModify::try_from(&modify_attr).is_ok_and(|sent| sent != *change)
        {
            return Err(Error::InvalidArgument(
                "the only options of a move to RTR are the alternate path, P_Key, Q_Key, access and depths",
            ));
        }
        let input = ModifyQpIn { h_qp, modify_attr, ..Default::default() };
        self.device.verb::<ModifyQp>(&input).map(drop)
    }

    /// Attaches a datagram queue pair to a multicast group, and gives the handle of the attachment.
    pub fn attach_mcast(&self, h_qp: u64, mgid: Gid, mlid: u16) -> Result<u64> {
        let input = AttachMcastIn { h_qp, mgid: mgid.0, mlid: mlid.into(), ..Default::default() };
        Ok(self.device.verb::<AttachMcast>(&input)?.h_attach)
    }

    /// Makes a shared queue for `max_wr` receives of up to `max_sge` segments.
    pub fn create_srq(&self, h_pd: u64, max_wr: u32, max_sge: u32, context: u64) -> Result<u64> {
        let srq_attr = raw::SrqAttr { max_wr, max_sge, srq_limit: 0 };
        let input = CreateSrqIn { h_pd, srq_attr, context, ev_notify: 1, ..Default::default() };
        Ok(self.device.verb::<CreateSrq>(&input)?.h_srq)
    }

    /// A shared receive queue's present attributes.
    pub fn query_srq(&self, h_srq: u64) -> Result<SrqAttr> {
        let output = self.device.verb::<QuerySrq>(&QuerySrqIn { h_srq, ..Default::default() })?;
        Ok((&output.srq_attr).into())
    }

    /// Resizes a shared receive queue or arms its limit.
    pub fn modify_srq(&self, h_srq: u64, change: &SrqModify) -> Result<()> {
        let (srq_attr, srq_attr_mask) = raw::SrqAttr::and_mask(change);
        let input = ModifySrqIn { h_srq, srq_attr_mask, srq_attr, ..Default::default() };
        self.device.verb::<ModifySrq>(&input).map(drop)
    }
}
