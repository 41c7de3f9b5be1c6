//! The QP state machine (section 10.3.1).

use iba::mad::GSI_QKEY;
use iba::packet::{MULTICAST_QP, Psn, Transport};
use verbs::{
    ApmState, AvAttr, Mtu, PortNumber, QpAttr, QpModify, QpOptions, QpState, QpType, Result, Status,
};

use super::FIRST_ORDINARY_QP;
use super::context::{Context, Receives, Settings};
use super::path::{PathMtu, Paths};
use super::requester::Requester;
use super::responder::Responder;
use crate::limits::{MAX_PKEYS, MAX_READS};
use crate::pd::check_route;
use crate::{Device, PkeyTable};

/// The largest code of a timeout.
const MAX_TIMEOUT: u8 = 31;
/// The largest retry count.
const MAX_RETRIES: u8 = 7;

/// Whether a modify may ask for this transition.
fn may_move(from: QpState, target: QpState) -> bool {
    use QpState::*;
    match target {
        Reset | Error => true,
        Init => matches!(from, Reset | Init),
        Rtr => from == Init,
        Rts => matches!(from, Rtr | Rts | SqdDrained | SqError),
        Sqd => matches!(from, Rts | SqdDraining | SqdDrained),
        SqdDraining | SqdDrained | SqError => false,
    }
}

fn at_most<T: PartialOrd>(value: T, most: T) -> Result<T> {
    if value <= most { Ok(value) } else { Err(Status::InvalidSetting) }
}

/// The attributes after a transition, which replace the QP's only once all of them have been checked.
struct Draft<'a> {
    device: &'a Device,
    qp_type: QpType,
    connected: bool,
    settings: Settings,
    paths: Paths,
}

impl Draft<'_> {
    fn is_special(&self) -> bool {
        matches!(self.qp_type, QpType::Qp0 | QpType::Qp1)
    }

    /// A special QP stays on the port that it was made for.
    fn set_port(&mut self, port: PortNumber) -> Result<()> {
        let id = self.device.ports.id(port)?;
        if !self.is_special() {
            self.paths.port = Some((port, id));
            self.paths.primary = self.paths.primary.map(|path| AvAttr { port, ..path });
        }
        Ok(())
    }

    fn set_qkey(&mut self, qkey: u32) {
        self.settings.qkey = if self.qp_type == QpType::Qp1 { GSI_QKEY } else { qkey };
    }

    fn check_path(&self, path: &AvAttr) -> Result<()> {
        check_route(self.device, path)?;
        at_most(path.local_ack_timeout, MAX_TIMEOUT)?;
        at_most(path.seq_err_retry_cnt.max(path.rnr_retry_cnt), MAX_RETRIES).map(drop)
    }

    fn set_primary(&mut self, path: AvAttr) -> Result<()> {
        self.check_path(&path)?;
        let mtu = PathMtu(Mtu::from_raw(path.path_mtu).ok_or(Status::InvalidSetting)?);
        // The peer may be in the middle of a message.
        if self.paths.primary.is_some() && mtu != self.settings.mtu {
            return Err(Status::InvalidSetting);
        }
        (self.settings.mtu, self.paths.primary) = (mtu, Some(path));
        self.set_port(path.port)
    }

    fn check_pkey(&self) -> Result<()> {
        let index = self.settings.pkey_index;
        let port = self.paths.port.and_then(|(_, id)| self.device.transport.port(id));
        let pkey = port.map_or(0, |entry| entry.port.pkeys().get(index));
        let valid = usize::from(index) < MAX_PKEYS
            && (self.is_special() || pkey & !PkeyTable::FULL_MEMBER != 0);
        valid.then_some(()).ok_or(Status::InvalidPkey)
    }

    /// Options that mean nothing to the QP's transport are ignored, as the original's adapters do.
    fn apply(&mut self, options: &QpOptions) -> Result<()> {
        if let Some(qkey) = options.qkey {
            self.set_qkey(qkey);
        }
        if let Some(path) = options.primary_av.filter(|_| self.connected) {
            self.set_primary(path)?;
        }
        if let Some(port) = options.primary_port {
            self.set_port(port)?;
        }
        if let Some(index) = options.pkey_index {
            self.settings.pkey_index = index;
            self.check_pkey()?;
        }
        if !self.connected {
            return Ok(());
        }
        if let Some(path) = options.alternate_av {
            self.check_path(&path)?;
            self.paths.alternate = Some(path);
        }
        let settings = &mut self.settings;
        settings.access = options.access.unwrap_or(settings.access);
        if self.qp_type == QpType::ReliableConnected
            && let Some(path) = &mut self.paths.primary
        {
            settings.rnr_nak_timeout =
                at_most(options.rnr_nak_timeout.unwrap_or(settings.rnr_nak_timeout), MAX_TIMEOUT)?;
            settings.resp_res = at_most(options.resp_res.unwrap_or(settings.resp_res), MAX_READS)?;
            settings.init_depth =
                at_most(options.init_depth.unwrap_or(settings.init_depth), MAX_READS)?;
            path.local_ack_timeout =
                at_most(options.local_ack_timeout.unwrap_or(path.local_ack_timeout), MAX_TIMEOUT)?;
            path.seq_err_retry_cnt =
                at_most(options.retry_cnt.unwrap_or(path.seq_err_retry_cnt), MAX_RETRIES)?;
            path.rnr_retry_cnt =
                at_most(options.rnr_retry_cnt.unwrap_or(path.rnr_retry_cnt), MAX_RETRIES)?;
        }
        if let Some(state) = options.apm_state.filter(|&state| state != ApmState::Migrated) {
            self.paths.alternate.ok_or(Status::InvalidApmState)?;
            self.paths.migration = state;
        }
        Ok(())
    }
}

impl Context {
    fn refined_state(&self) -> QpState {
        match self.state {
            QpState::Sqd if self.requester.started == 0 => QpState::SqdDrained,
            QpState::Sqd => QpState::SqdDraining,
            state => state,
        }
    }

    pub(super) fn query(&self) -> QpAttr {
        QpAttr {
            create: self.create,
            state: self.refined_state(),
            number: self.number,
            dest_number: self.settings.dest_qp,
            access: self.settings.access,
            pkey_index: self.settings.pkey_index,
            qkey: self.settings.qkey,
            sq_psn: self.requester.unsent.get(),
            rq_psn: self.responder.expected.get(),
            init_depth: self.settings.init_depth,
            resp_res: self.settings.resp_res,
            primary_port: self.paths.port.map(|(port, _)| port),
            primary_av: self.paths.primary,
            alternate_av: self.paths.alternate,
            apm_state: self.paths.migration,
        }
    }

    /// Makes a transition, or changes nothing. A packet may be in flight.
    pub(super) fn modify(&mut self, device: &Device, change: &QpModify) -> Result<()> {
        if !may_move(self.refined_state(), change.target()) {
            return Err(Status::InvalidQpState);
        }
        let (qp_type, connected) = (self.create.qp_type, self.service() != Transport::UD);
        let mut draft =
            Draft { device, qp_type, connected, settings: self.settings, paths: self.paths };
        match change {
            QpModify::Reset => {
                self.reset();
                return Ok(());
            }
            QpModify::Error => {
                self.responses.clear();
                self.enter_error();
                return Ok(());
            }
            QpModify::Sqd { event } => draft.settings.report_drained |= *event,
            QpModify::Init(init) => {
                draft.set_port(init.port)?;
                draft.set_qkey(init.qkey);
                draft.apply(&QpOptions {
                    pkey_index: Some(init.pkey_index),
                    access: Some(init.access),
                    ..QpOptions::default()
                })?;
            }
            QpModify::Rtr(rtr) => {
                self.check_options(&rtr.options)?;
                if connected {
                    draft.settings.dest_qp = at_most(rtr.dest_qp, MULTICAST_QP)?;
                    draft.set_primary(rtr.primary_av.ok_or(Status::InvalidPort)?)?;
                }
                let (resp_res, rnr_nak_timeout) = (Some(rtr.resp_res), Some(rtr.rnr_nak_timeout));
                draft.apply(&QpOptions { resp_res, rnr_nak_timeout, ..rtr.options })?;
                self.responder.expected = Psn::new(if connected { rtr.rq_psn } else { 0 });
            }
            QpModify::Rts(rts) if self.state == QpState::Rtr => {
                self.check_options(&rts.options)?;
                draft.apply(&QpOptions {
                    retry_cnt: Some(rts.retry_cnt),
                    rnr_retry_cnt: Some(rts.rnr_retry_cnt),
                    local_ack_timeout: Some(rts.local_ack_timeout),
                    init_depth: Some(rts.init_depth),
                    ..rts.options
                })?;
                self.requester = Requester::starting_at(Psn::new(rts.sq_psn));
            }
            QpModify::Rts(rts) => {
                self.check_options(&rts.options)?;
                draft.apply(&rts.options)?;
            }
        }
        (self.settings, self.paths, self.state) = (draft.settings, draft.paths, change.target());
        if let QpModify::Rts(rts) = change
            && rts.options.apm_state == Some(ApmState::Migrated)
        {
            let migrated = self.migrate();
            // An unreliable packet that is in flight must not be sent twice.
            if migrated && self.is_reliable() {
                self.requester.go_back();
            }
        }
        Ok(())
    }

    /// Refuses the options that the present state does not allow.
    fn check_options(&self, options: &QpOptions) -> Result<()> {
        let believed = [self.state, self.refined_state()];
        // Sends that wait to be flushed must not go out instead.
        let flushing = self.state == QpState::SqError && !self.sends.is_empty();
        if flushing || options.current_state.is_some_and(|state| !believed.contains(&state)) {
            return Err(Status::InvalidQpState);
        }
        let reroutes = options.primary_av.is_some()
            || options.primary_port.is_some()
            || options.pkey_index.is_some();
        if reroutes && self.state == QpState::Rts {
            return Err(Status::InvalidQpState);
        }
        let grows = |wanted: Option<u32>, depth| wanted.is_some_and(|wanted| wanted > depth);
        if grows(options.sq_depth, self.create.sq_depth)
            || grows(options.rq_depth, self.create.rq_depth)
        {
            return Err(Status::Unsupported);
        }
        Ok(())
    }

    /// Drops every request without a completion. A packet may still be in flight.
    pub(super) fn reset(&mut self) {
        self.state = QpState::Reset;
        self.settings = Settings::default();
        self.paths = Paths::on(self.paths.port.filter(|_| self.number < FIRST_ORDINARY_QP));
        self.requester = Requester::default();
        self.responder = Responder::default();
        self.recv_wqe.wr_id = None;
        self.sends.clear();
        self.responses.clear();
        if let Receives::Own(queue) = &mut self.receives {
            queue.clear();
        }
    }
}
