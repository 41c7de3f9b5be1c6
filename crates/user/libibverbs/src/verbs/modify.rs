//! Modifying and querying a QP. Linux names attributes by a mask, where the driver has a structure for each state.

use std::sync::atomic::Ordering::Relaxed;

use iba::verbs::{Access, ApmState, AvAttr, QpModify, QpOptions, QpState, ToInit, ToRtr, ToRts};

use super::address::{ah_attr_of, route_of};
use super::context::port_number;
use super::memory::access_of;
use super::{Qp, transitions};
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::pointer::{Handle, Out};

/// PSNs have 24 bits, and Linux ignores the others.
const PSN_MASK: u32 = 0xff_ffff;

/// What the program has set since the last reset.
#[derive(Clone, Copy, Default)]
pub struct Settings {
    attr: ibv_qp_attr,
    /// What it has changed in SQD. The driver takes that with the move back to RTS.
    deferred: u32,
}

impl Settings {
    fn update(&mut self, new: &ibv_qp_attr, mask: u32) {
        macro_rules! copy {
            ($($bit:ident: $($field:ident),+;)*) => { $(if mask & $bit != 0 { $(self.attr.$field = new.$field;)+ })* };
        }
        copy! {
            IBV_QP_ACCESS_FLAGS: qp_access_flags; IBV_QP_PKEY_INDEX: pkey_index; IBV_QP_PORT: port_num; IBV_QP_QKEY: qkey;
            IBV_QP_AV: ah_attr; IBV_QP_PATH_MTU: path_mtu; IBV_QP_TIMEOUT: timeout; IBV_QP_RETRY_CNT: retry_cnt;
            IBV_QP_RNR_RETRY: rnr_retry; IBV_QP_RQ_PSN: rq_psn; IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic;
            IBV_QP_ALT_PATH: alt_ah_attr, alt_pkey_index, alt_port_num, alt_timeout; IBV_QP_MIN_RNR_TIMER: min_rnr_timer;
            IBV_QP_SQ_PSN: sq_psn; IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic; IBV_QP_PATH_MIG_STATE: path_mig_state;
            IBV_QP_DEST_QPN: dest_qp_num; IBV_QP_EN_SQD_ASYNC_NOTIFY: en_sqd_async_notify;
        }
    }
}

fn state_of(state: QpState) -> u32 {
    match state {
        QpState::Reset => IBV_QPS_RESET,
        QpState::Init => IBV_QPS_INIT,
        QpState::Rtr => IBV_QPS_RTR,
        QpState::Rts => IBV_QPS_RTS,
        QpState::Sqd | QpState::SqdDraining | QpState::SqdDrained => IBV_QPS_SQD,
        QpState::SqError => IBV_QPS_SQE,
        QpState::Error => IBV_QPS_ERR,
    }
}

const MIGRATION: [(u32, ApmState); 3] = [
    (IBV_MIG_MIGRATED, ApmState::Migrated),
    (IBV_MIG_REARM, ApmState::Rearm),
    (IBV_MIG_ARMED, ApmState::Armed),
];

/// On Linux a QP's rights are only the peer's.
fn rights(attr: &ibv_qp_attr) -> Result<Access> {
    Ok(access_of(attr.qp_access_flags)? | Access::LOCAL_WRITE | Access::MW_BIND)
}

impl Qp {
    fn path(
        &self,
        attr: &ibv_qp_attr,
        route: &ibv_ah_attr,
        local_ack_timeout: u8,
    ) -> Result<AvAttr> {
        Ok(AvAttr {
            path_mtu: attr.path_mtu.try_into().unwrap_or(u8::MAX),
            local_ack_timeout,
            seq_err_retry_cnt: attr.retry_cnt,
            rnr_retry_cnt: attr.rnr_retry,
            ..route_of(&self.pd.context, route)?
        })
    }

    fn options(&self, attr: &ibv_qp_attr, mask: u32) -> Result<QpOptions> {
        let has = |bit| mask & bit != 0;
        let migration = || {
            let known = MIGRATION.iter().find(|(theirs, _)| *theirs == attr.path_mig_state);
            known
                .map(|&(_, ours)| ours)
                .ok_or_else(|| Failure::invalid("path_mig_state is unknown"))
        };
        Ok(QpOptions {
            alternate_av: has(IBV_QP_ALT_PATH)
                .then(|| self.path(attr, &attr.alt_ah_attr, attr.alt_timeout))
                .transpose()?,
            pkey_index: has(IBV_QP_PKEY_INDEX).then_some(attr.pkey_index),
            apm_state: has(IBV_QP_PATH_MIG_STATE).then(migration).transpose()?,
            primary_av: has(IBV_QP_AV)
                .then(|| self.path(attr, &attr.ah_attr, attr.timeout))
                .transpose()?,
            rnr_nak_timeout: has(IBV_QP_MIN_RNR_TIMER).then_some(attr.min_rnr_timer),
            resp_res: has(IBV_QP_MAX_DEST_RD_ATOMIC).then_some(attr.max_dest_rd_atomic),
            init_depth: has(IBV_QP_MAX_QP_RD_ATOMIC).then_some(attr.max_rd_atomic),
            primary_port: has(IBV_QP_PORT).then(|| port_number(attr.port_num)).transpose()?,
            access: has(IBV_QP_ACCESS_FLAGS).then(|| rights(attr)).transpose()?,
            qkey: has(IBV_QP_QKEY).then_some(attr.qkey),
            retry_cnt: has(IBV_QP_RETRY_CNT).then_some(attr.retry_cnt),
            local_ack_timeout: has(IBV_QP_TIMEOUT).then_some(attr.timeout),
            rnr_retry_cnt: has(IBV_QP_RNR_RETRY).then_some(attr.rnr_retry),
            ..QpOptions::default()
        })
    }

    /// `attr` has all settings, of which `mask` names the new ones.
    fn change(&self, from: u32, to: u32, attr: &ibv_qp_attr, mask: u32) -> Result<QpModify> {
        let options = self.options(attr, mask)?;
        Ok(match to {
            IBV_QPS_RESET => QpModify::Reset,
            IBV_QPS_INIT => {
                let (port, access) = (port_number(attr.port_num)?, rights(attr)?);
                QpModify::Init(ToInit {
                    port,
                    qkey: attr.qkey,
                    pkey_index: attr.pkey_index,
                    access,
                })
            }
            IBV_QPS_RTR => QpModify::Rtr(ToRtr {
                rq_psn: attr.rq_psn & PSN_MASK,
                dest_qp: attr.dest_qp_num,
                primary_av: options.primary_av,
                resp_res: attr.max_dest_rd_atomic,
                rnr_nak_timeout: attr.min_rnr_timer,
                options: QpOptions {
                    primary_av: None,
                    resp_res: None,
                    rnr_nak_timeout: None,
                    ..options
                },
            }),
            IBV_QPS_RTS => QpModify::Rts(ToRts {
                sq_psn: attr.sq_psn & PSN_MASK,
                retry_cnt: attr.retry_cnt,
                rnr_retry_cnt: attr.rnr_retry,
                local_ack_timeout: attr.timeout,
                init_depth: attr.max_rd_atomic,
                options: match from {
                    IBV_QPS_RTR => QpOptions {
                        init_depth: None,
                        retry_cnt: None,
                        local_ack_timeout: None,
                        rnr_retry_cnt: None,
                        ..options
                    },
                    _ => options,
                },
            }),
            IBV_QPS_SQD => QpModify::Sqd {
                event: mask & IBV_QP_EN_SQD_ASYNC_NOTIFY != 0 && attr.en_sqd_async_notify != 0,
            },
            _ => QpModify::Error,
        })
    }

    pub fn modify(&self, new: &ibv_qp_attr, mask: u32) -> Result<()> {
        let (file, mut settings) = (self.file()?, self.settings.lock());
        let from = state_of(file.query_qp(self.queues.handle)?.state);
        let to = if mask & IBV_QP_STATE != 0 { new.qp_state } else { from };
        transitions::check(self.init.qp_type, from, to, mask)?;
        if mask & IBV_QP_CUR_STATE != 0 && new.cur_qp_state != from {
            return Err(Failure::invalid("the QP is not in cur_qp_state"));
        }
        let mut draft = *settings;
        draft.update(new, mask);
        let mask = mask | std::mem::take(&mut draft.deferred);
        file.modify_qp(&self.queues, &self.change(from, to, &draft.attr, mask)?)?;
        *settings = match to {
            IBV_QPS_RESET => Settings::default(),
            IBV_QPS_SQD => Settings { deferred: mask, ..draft },
            _ => draft,
        };
        if to == IBV_QPS_RESET {
            self.forget_tags();
        }
        self.c.qp_base.state.store(to, Relaxed);
        Ok(())
    }

    /// What the program has set, and what the adapter has changed since.
    fn query(&self) -> Result<ibv_qp_attr> {
        let Settings { mut attr, deferred } = *self.settings.lock();
        let actual = self.file()?.query_qp(self.queues.handle)?;
        let state = state_of(actual.state);
        self.c.qp_base.state.store(state, Relaxed);
        if let Some(path) = actual.primary_av.filter(|_| deferred & IBV_QP_AV == 0) {
            (attr.ah_attr, attr.port_num) = (ah_attr_of(&self.pd.context, &path)?, path.port.get());
        }
        let migration = MIGRATION.iter().find(|(_, ours)| *ours == actual.apm_state);
        Ok(ibv_qp_attr {
            qp_state: state,
            cur_qp_state: state,
            path_mig_state: migration.map_or(attr.path_mig_state, |&(theirs, _)| theirs),
            rq_psn: actual.rq_psn,
            sq_psn: actual.sq_psn,
            cap: self.init.cap,
            sq_draining: (actual.state == QpState::SqdDraining).into(),
            ..attr
        })
    }
}

pub extern "C" fn ibv_modify_qp(
    qp: Option<Handle<Qp>>,
    attr: Option<&ibv_qp_attr>,
    mask: u32,
) -> i32 {
    call::errno("ibv_modify_qp", || given(qp, "qp")?.modify(given(attr, "attr")?, mask))
}

/// It gives every attribute, whatever the mask.
pub extern "C" fn ibv_query_qp(
    qp: Option<Handle<Qp>>,
    attr: Out<ibv_qp_attr>,
    _: u32,
    init: Out<ibv_qp_init_attr>,
) -> i32 {
    call::errno("ibv_query_qp", || {
        let qp = given(qp, "qp")?;
        attr.set(qp.query()?)?;
        init.set(ibv_qp_init_attr { qp_context: qp.c.qp_base.qp_context.load(Relaxed), ..qp.init })
    })
}
