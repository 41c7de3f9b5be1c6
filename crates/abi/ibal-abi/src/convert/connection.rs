//! The arguments of a REQ and a REP.

use iba::mad::cm::{ConnParam, RepParam, ReqParam};
use iba::mad::sa::PathRecord;

use crate::raw::{CmRep, CmReq};

impl CmReq {
    /// What it asks for, given what its pointers lead to.
    pub fn to_param<'a>(
        &self,
        primary: &'a PathRecord,
        alternate: Option<&'a PathRecord>,
        private_data: &'a [u8],
    ) -> ReqParam<'a> {
        ReqParam {
            service_id: self.svc_id.get(),
            primary,
            alternate,
            responder_resources: self.resp_res,
            remote_response_timeout: self.remote_resp_timeout,
            local_response_timeout: self.local_resp_timeout,
            max_retries: self.max_cm_retries,
            retry_count: self.retry_cnt,
            common: ConnParam {
                initiator_depth: self.init_depth,
                flow_control: self.flow_ctrl != 0,
                rnr_nak_timeout: self.rnr_nak_timeout,
                rnr_retry_count: self.rnr_retry_cnt,
                private_data,
            },
        }
    }
}

impl CmRep {
    /// What it answers, given what its pointer leads to.
    pub fn to_param<'a>(&self, private_data: &'a [u8]) -> RepParam<'a> {
        RepParam {
            failover: self.failover_accepted,
            common: ConnParam {
                initiator_depth: self.init_depth,
                flow_control: self.flow_ctrl != 0,
                rnr_nak_timeout: self.rnr_nak_timeout,
                rnr_retry_count: self.rnr_retry_cnt,
                private_data,
            },
        }
    }
}
