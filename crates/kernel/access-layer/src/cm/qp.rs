//! The tie between a QP and the endpoint that connects it.

use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Weak};
use complib_kmode::sync::SpinLock;
use iba::mad::cm::RejectReason;
use verbs::{AsyncEvent, EventCode, EventSink, Guid, OrNoMemory, QpType, Result, Status};

use super::TAG;
use super::machine::Input;
use super::turn::{Cep, Turn};
use crate::object::Ref;
use crate::resource::Qp;

/// Sits between a QP and its owner's sink, and lets the QP's endpoint know what concerns it.
pub(crate) struct Tap {
    sink: Arc<dyn EventSink>,
    /// Changed under the manager's lock.
    tie: SpinLock<Tie>,
}

#[derive(Default)]
struct Tie {
    /// The endpoint that was last given the QP, with the QP's adapter and number.
    endpoint: Option<(Weak<Cep>, Guid, u32)>,
    destroyed: bool,
}

impl Tap {
    pub(crate) fn try_new(sink: Arc<dyn EventSink>) -> Result<Arc<Self>> {
        Arc::try_new(TAG, Self { sink, tie: SpinLock::new(Tie::default()) }).or_no_memory()
    }

    fn endpoint(&self) -> Option<(Arc<Cep>, Guid, u32)> {
        self.tie.with(|tie| {
            let (cep, adapter, number) = tie.endpoint.as_ref()?;
            Some((cep.upgrade()?, *adapter, *number))
        })
    }

    /// Works on the QP's endpoint, unless that has gone on to another QP.
    fn with_endpoint(&self, work: impl FnOnce(&mut Turn<'_>) + Send) {
        if let Some((cep, adapter, number)) = self.endpoint() {
            Cep::step(&cep, |turn| turn.connects(adapter, number).then(|| work(turn)));
        }
    }

    /// Ends the connection of a QP that is being destroyed.
    pub(crate) fn close(&self) {
        self.tie.with(|tie| tie.destroyed = true);
        self.with_endpoint(|turn| turn.end(RejectReason::NO_QP));
    }
}

impl EventSink for Tap {
    fn event(&self, event: AsyncEvent) {
        match event.code {
            EventCode::QpComm => self.with_endpoint(|turn| _ = turn.fire(Input::FirstPacket, None)),
            EventCode::QpApm => self.with_endpoint(|turn| {
                if let Ok(link) = turn.link() {
                    link.primary = link.alternate.take().unwrap_or(link.primary);
                }
            }),
            _ => {}
        }
        self.sink.event(event);
    }
}

impl Turn<'_> {
    fn connects(&mut self, adapter: Guid, qp: u32) -> bool {
        self.inner.state.holds_qps() && self.link().is_ok_and(|link| link.uses(adapter, qp))
    }
}

/// An RC or UC queue pair, as an endpoint needs to know it.
pub struct LocalQp {
    pub(super) adapter: Guid,
    pub(super) number: u32,
    pub(super) qp_type: QpType,
    pub(super) has_srq: bool,
    pub(super) tap: Arc<Tap>,
}

impl LocalQp {
    /// Describes `qp`. One that makes no connections gives `InvalidQpHandle`.
    pub fn of(passive: Passive, qp: &Ref<Qp>) -> Result<Self> {
        let (attr, info) = qp.query(passive, None)?;
        if !matches!(info.qp_type, QpType::ReliableConnected | QpType::UnreliableConnected) {
            return Err(Status::InvalidQpHandle);
        }
        let qp = qp.hold()?;
        Ok(Self {
            adapter: qp.device.guid(),
            number: attr.number,
            qp_type: info.qp_type,
            has_srq: info.queues.srq.is_some(),
            tap: qp.tap.clone(),
        })
    }

    /// Its type.
    pub fn qp_type(&self) -> QpType {
        self.qp_type
    }

    /// Ties the QP to `cep` if it is free and `prepare` succeeds.
    pub(super) fn bind<R: Send>(
        &self,
        cep: &Arc<Cep>,
        prepare: impl FnOnce(&mut Turn<'_>) -> Result<R> + Send,
    ) -> Result<R> {
        cep.manager.step(|tables, sequel| {
            if let Some((other, ..)) = self.tap.endpoint()
                && !Arc::ptr_eq(&other, cep)
                && Cep::turn(&other, tables, sequel, |turn| {
                    turn.connects(self.adapter, self.number)
                })
            {
                return Err(Status::ResourceBusy);
            }
            self.tap.tie.with(|tie| {
                if tie.destroyed {
                    return Err(Status::InvalidQpHandle);
                }
                tie.endpoint = Some((Arc::downgrade(cep), self.adapter, self.number));
                Ok(())
            })?;
            Cep::turn(cep, tables, sequel, prepare)
        })
    }
}
