//! How a connection reacts to its peer's messages.

use std::sync::Arc;

use iba::mad::cm::{Message, PathStatus, RejectReason};
use iba::verbs::{Access, QpModify, QpState, Status};
use ibal_abi::request::*;
use ibal_abi::{Request, raw};

use super::End;
use super::endpoint::Cep;
use crate::{Error, QueuePair, Result};

/// How far a connection has come.
pub struct Progress {
    qp: Arc<QueuePair>,
    pub established: bool,
    /// The private data of the REP.
    pub greeting: Vec<u8>,
    /// The outcome of the last LAP.
    pub path_loaded: Option<Result<()>>,
    pub end: Option<End>,
    /// What this side ended the connection for.
    pub failure: Option<Error>,
}

impl Progress {
    pub fn new(qp: Arc<QueuePair>) -> Self {
        Self {
            qp,
            established: false,
            greeting: Vec::new(),
            path_loaded: None,
            end: None,
            failure: None,
        }
    }

    /// Makes the move to INIT that the driver has given, with the caller's rights.
    pub fn initialise(&self, output: &QpModOut, access: Access) -> Result<()> {
        let Ok(QpModify::Init(mut init)) = QpModify::try_from(&output.qp_mod) else {
            return Err(Error::BadAnswer(CepPreReq::NAME));
        };
        if self.qp.query()?.state == QpState::Error {
            self.qp.modify(&QpModify::Reset)?;
        }
        init.access = access;
        self.qp.modify(&QpModify::Init(init))
    }

    fn apply<R: Request>(&self, change: &raw::QpMod) -> Result<()> {
        self.qp.modify(&change.try_into().map_err(|_| Error::BadAnswer(R::NAME))?)
    }

    /// Takes the queue pair from INIT to RTS.
    pub fn start(&self, cep: &Cep) -> Result<()> {
        self.apply::<CepGetRtr>(&cep.call::<CepGetRtr>()?.qp_mod)?;
        self.apply::<CepGetRts>(&cep.call::<CepGetRts>()?.qp_mod)
    }

    /// Deals with every event that is waiting.
    pub fn advance(&mut self, cep: &Cep) -> Result<()> {
        while let Some(event) = cep.poll()? {
            let message = Message::of(&event.mad_buf).ok_or(Error::BadAnswer(CepPoll::NAME))?;
            match (message, event.element.status == 0) {
                (Message::Lap(_), false) => {
                    self.path_loaded = Some(Err(Error::Connection(End::TimedOut)))
                }
                (Message::Dreq(_), false) | (Message::Drep(_), _) => self.finish(End::Disconnected),
                (_, false) => self.finish(End::TimedOut),
                (Message::Rep(rep), _) => {
                    self.greeting = rep.private_data.to_vec();
                    self.confirm(cep);
                }
                (Message::Rtu(_), _) => self.established = true,
                (Message::Rej(rej), _) => {
                    let private_data = rej.private_data.to_vec();
                    self.finish(End::Rejected { reason: rej.reason, private_data });
                }
                (Message::Dreq(_), _) => {
                    self.established = true;
                    self.finish(End::Disconnected);
                    // This fails only if the connection has ended in another way meanwhile.
                    let _ = cep.verb::<CepDrep>(&CepDataIn { cid: cep.cid, ..Default::default() });
                }
                (Message::Lap(_), _) => {
                    self.established = true;
                    let answer = |status| self.answer_lap(cep, status);
                    let _ = answer(PathStatus::LOADED).or_else(|_| answer(PathStatus::UNSUPPORTED));
                }
                (Message::Apr(apr), _) => self.path_loaded = Some(self.load_path(cep, apr.status)),
                (Message::Req(_) | Message::Mra(_), _) => {}
            }
        }
        Ok(())
    }

    fn confirm(&mut self, cep: &Cep) {
        let rtu = CepDataIn { cid: cep.cid, ..Default::default() };
        match self.start(cep).and_then(|()| cep.verb::<CepRtu>(&rtu)) {
            Ok(_) => self.established = true,
            // The next event says why.
            Err(error) if error.status() == Some(Status::InvalidState) => {}
            Err(error) => {
                let reason = RejectReason::NO_QP;
                let _ = cep.verb::<CepRej>(&CepRejIn {
                    cid: cep.cid,
                    rej_status: reason,
                    ..Default::default()
                });
                self.failure = Some(error);
                self.finish(End::Rejected { reason, private_data: Vec::new() });
            }
        }
    }

    fn answer_lap(&self, cep: &Cep, apr_status: PathStatus) -> Result<()> {
        let cm_apr = raw::CmApr { h_qp: self.qp.object.handle, apr_status, ..Default::default() };
        let output =
            cep.verb::<CepPreApr>(&CepPreAprIn { cid: cep.cid, cm_apr, ..Default::default() })?;
        if apr_status == PathStatus::LOADED {
            self.apply::<CepPreApr>(&output.qp_mod)?;
        }
        cep.call::<CepSendApr>().map(drop)
    }

    fn load_path(&self, cep: &Cep, status: PathStatus) -> Result<()> {
        if status != PathStatus::LOADED {
            return Err(Error::PathRefused(status));
        }
        self.apply::<CepGetRts>(&cep.call::<CepGetRts>()?.qp_mod)
    }

    /// Records the first end, and flushes the queue pair so that nobody waits for its requests in vain.
    pub fn finish(&mut self, end: End) {
        // After that the queue pair may be in its next connection.
        if self.end.is_none() {
            self.end = Some(end);
            // It may have gone with its adapter.
            let _ = self.qp.modify(&QpModify::Error);
        }
    }
}
