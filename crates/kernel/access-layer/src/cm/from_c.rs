//! Requests and replies as processes and kernel clients write them, once their pointers have been followed.

use iba::mad::sa::PathRecord;
use ibal_abi::raw::{CmRep, CmReq};

use super::{Offer, Reply, Request};

impl<'a> Request<'a> {
    /// What `req` asks for.
    pub fn from_c(
        req: &CmReq,
        primary: &'a PathRecord,
        alternate: Option<&'a PathRecord>,
        private_data: &'a [u8],
    ) -> Self {
        Self {
            service_id: req.svc_id.get(),
            primary,
            alternate,
            responder_resources: req.resp_res,
            remote_response_timeout: req.remote_resp_timeout,
            local_response_timeout: req.local_resp_timeout,
            max_retries: req.max_cm_retries,
            retry_count: req.retry_cnt,
            offer: Offer {
                initiator_depth: req.init_depth,
                flow_control: req.flow_ctrl != 0,
                rnr_nak_timeout: req.rnr_nak_timeout,
                rnr_retry_count: req.rnr_retry_cnt,
                private_data,
            },
        }
    }
}

impl<'a> Reply<'a> {
    /// What `rep` answers.
    pub fn from_c(rep: &CmRep, private_data: &'a [u8]) -> Self {
        Self {
            failover: rep.failover_accepted,
            offer: Offer {
                initiator_depth: rep.init_depth,
                flow_control: rep.flow_ctrl != 0,
                rnr_nak_timeout: rep.rnr_nak_timeout,
                rnr_retry_count: rep.rnr_retry_cnt,
                private_data,
            },
        }
    }
}
