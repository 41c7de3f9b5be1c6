//! One end of a connection: its QP, its callbacks, and the events that lead to them.

use core::sync::atomic::Ordering::Relaxed;

use access_layer::cm::{CmEvent, Connector, Endpoint, Event, Wake};
use access_layer::object::{Held, Instance, Ref};
use al_abi::*;
use complib_kmode::list::ListArc;
use complib_kmode::map::{MapItem, QMap};
use complib_kmode::mem::{Arc, Weak, unsize};
use complib_kmode::sync::{Once, SpinLock};
use complib_kmode::{Passive, Work, WorkItem, bug_on, map_adapter};
use iba::mad::cm::{Apr, Drep, Lap, PathStatus, Rej, RejectReason, Rep};
use iba::mad::sa::PathRecord;
use verbs::{OrNoMemory, Result, Status};

use crate::TAG;
use crate::client::{CallbackThread, Client};
use crate::edge::Edge;
use crate::foreign::{Callback, lend, try_passive};
use crate::node::Node;
use crate::proposals::path_back;

/// A client's connections, by the ID in their handles.
pub(crate) struct Connections(SpinLock<(QMap<ById>, u32)>);

impl Connections {
    pub(crate) fn try_new() -> Result<Self> {
        Ok(Self(SpinLock::new((QMap::try_new(TAG).or_no_memory()?, 0))))
    }

    fn get(&self, id: u32) -> Option<Arc<Connection>> {
        self.0.with(|(map, _)| map.get(id.into()).map(|connection| connection.to_arc()))
    }

    /// An ID that is not 0, and is not used again soon.
    fn next_id(&self) -> u32 {
        loop {
            let id = self.0.with(|(_, last)| {
                *last = last.wrapping_add(1);
                *last
            });
            if id != 0 && self.get(id).is_none() {
                return id;
            }
        }
    }

    pub(crate) fn clear(&self) {
        while self.0.with(|(map, _)| map.remove_head()).is_some() {}
    }
}

/// The callbacks that the client has named so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Callbacks {
    pub(super) rep: Option<Callback<CmRepRec>>,
    pub(super) rtu: Option<Callback<CmRtuRec>>,
    pub(super) rej: Option<Callback<CmRejRec>>,
    pub(super) mra: Option<Callback<CmMraRec>>,
    pub(super) lap: Option<Callback<CmLapRec>>,
    pub(super) apr: Option<Callback<CmAprRec>>,
    pub(super) dreq: Option<Callback<CmDreqRec>>,
    pub(super) drep: Option<Callback<CmDrepRec>>,
}

#[derive(Default)]
struct State {
    qp: Option<Arc<Node>>,
    callbacks: Callbacks,
    /// It was ended by a caller that could not wait, and the thread is to do the rest.
    ended: bool,
}

pub(super) struct Connection {
    this: Weak<Self>,
    id: u32,
    client: Arc<Client>,
    connector: Once<Connector>,
    /// The first path, whose MTU and partition a proposed one shares.
    path: PathRecord,
    state: SpinLock<State>,
    by_id: MapItem,
    item: WorkItem,
}

map_adapter!(ById = Connection { by_id });

impl Connection {
    /// A connection over the endpoint that `make` gives. [`dispose`](Self::dispose) or the instance ends it.
    pub(super) fn open(
        client: &Arc<Client>,
        path: &PathRecord,
        make: impl FnOnce(&Ref<Instance>, Arc<dyn Wake>) -> Result<Ref<Endpoint>>,
    ) -> Result<Arc<Self>> {
        let instance = client.instance()?;
        // Held to the end, so that closing the instance finds the connection.
        let _open = instance.hold()?;
        let this = Arc::try_new_cyclic(TAG, |this| Self {
            this: this.clone(),
            id: client.connections.next_id(),
            client: client.clone(),
            connector: Once::new(),
            path: *path,
            state: SpinLock::default(),
            by_id: MapItem::new(),
            item: WorkItem::new(),
        });
        let this = this.or_no_memory()?;
        let endpoint = make(&instance, unsize!(this.clone() => dyn Wake))?;
        let is_listed = this.connector.set(Connector::new(endpoint)).is_ok()
            && ListArc::claim(this.clone()).is_ok_and(|entry| {
                client.connections.0.with(|(map, _)| map.insert(this.id.into(), entry).is_ok())
            });
        if bug_on!(!is_listed, "connection {} exists already", this.id) {
            this.end_soon();
            return Err(Status::Error);
        }
        Ok(this)
    }

    pub(super) fn of_handle(edge: &Edge, handle: CmHandle) -> Result<Arc<Self>> {
        let (_, node) = edge.find::<Instance>(handle.h_al)?;
        node.client.connections.get(handle.cid).ok_or(Status::InvalidHandle)
    }

    pub(super) fn of_qp(qp: &Node) -> Result<Arc<Self>> {
        qp.client.connections.get(qp.connection.load(Relaxed)).ok_or(Status::InvalidHandle)
    }

    pub(super) fn handle(&self) -> CmHandle {
        let h_qp = self.qp().map_or(0, |node| node.handle());
        CmHandle { h_al: self.client.h_al, h_qp, cid: self.id, ..CmHandle::default() }
    }

    fn qp(&self) -> Option<Arc<Node>> {
        self.state.with(|state| state.qp.clone())
    }

    /// Makes `qp`, which is this client's, the one that the connection's handle and callbacks name.
    pub(super) fn set_qp(&self, qp: Arc<Node>) {
        qp.connection.store(self.id, Relaxed);
        self.state.with(|state| state.qp = Some(qp));
    }

    pub(super) fn is_of(&self, client: &Arc<Client>) -> bool {
        Arc::ptr_eq(&self.client, client)
    }

    pub(super) fn set_callbacks(&self, change: impl FnOnce(&mut Callbacks) + Send) {
        self.state.with(|state| change(&mut state.callbacks));
    }

    /// It is missing only for an event that overtakes [`open`](Self::open).
    pub(super) fn connector(&self) -> Result<&Connector> {
        self.connector.get().ok_or(Status::InvalidHandle)
    }

    pub(super) fn endpoint(&self) -> Result<Held<'_, Endpoint>> {
        self.connector()?.endpoint()
    }

    /// Destroys the endpoint, which tells the peer if need be, and leaves the QP as it is.
    pub(super) fn dispose(&self, passive: Passive) {
        self.client.connections.0.with(|(map, _)| map.remove_item(self));
        if let Ok(connector) = self.connector() {
            connector.destroy(passive);
        }
    }

    /// Flushes the QP, and disposes of the connection.
    pub(super) fn finish(&self, passive: Passive) {
        drop(self.state.with(|state| state.qp.take()));
        if let Ok(connector) = self.connector() {
            connector.flush(passive);
        }
        self.dispose(passive);
    }

    /// Finishes the connection now, or at dispatch level soon.
    pub(super) fn end(&self) {
        match try_passive() {
            Some(passive) => self.finish(passive),
            None => self.end_soon(),
        }
    }

    /// Has the client's thread finish the connection.
    pub(super) fn end_soon(&self) {
        self.state.with(|state| state.ended = true);
        self.wake();
    }

    fn serve(&self, passive: Passive, connector: &Connector, event: &Event) {
        let admitted = self
            .qp()
            .and_then(|node| Some((Node::begin_callback(&node, CallbackThread::Events)?, node)));
        // Before the client has answered a REQ, only its end can come. Nor can one go on without its QP.
        let Some((_pending, qp)) = admitted else { return self.dispose(passive) };
        let report = Report {
            passive,
            connection: self,
            connector,
            callbacks: self.state.with(|state| state.callbacks),
            h_qp: qp.handle(),
            qp_context: qp.context,
        };
        if let Some(event) = connector.apply(passive, event) {
            report.event(event);
        }
    }
}

impl Wake for Connection {
    fn wake(&self) {
        if let Some(this) = self.this.upgrade() {
            self.client.queue(CallbackThread::Events, &this);
        }
    }
}

impl Work for Connection {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        let Ok(connector) = this.connector() else { return };
        while !this.state.with(|state| state.ended) {
            let Ok(Some(event)) = connector.endpoint().map(|endpoint| endpoint.poll()) else {
                return;
            };
            this.serve(passive, connector, &event);
        }
        this.finish(passive);
    }
}

/// One event on its way to the client.
struct Report<'a> {
    passive: Passive,
    connection: &'a Connection,
    connector: &'a Connector,
    callbacks: Callbacks,
    h_qp: u64,
    qp_context: u64,
}

impl Report<'_> {
    fn call<T: zerocopy::FromBytes>(&self, callback: Option<Callback<T>>, mut record: T) {
        if let Some(callback) = callback {
            callback.report(self.passive, &mut record);
        }
    }

    #[inline(never)]
    fn event(&self, event: CmEvent<'_>) {
        let Self { passive, connection, connector, callbacks, h_qp, qp_context } = *self;
        match event {
            CmEvent::ConnectResponse(rep) => self.rep(rep),
            CmEvent::Established(rtu) => {
                let p_rtu_pdata = lend(&rtu.private_data);
                self.call(callbacks.rtu, CmRtuRec { p_rtu_pdata, h_qp, qp_context });
            }
            CmEvent::Delayed(mra) => {
                let p_mra_pdata = lend(&mra.private_data);
                self.call(callbacks.mra, CmMraRec { p_mra_pdata, h_qp, qp_context });
            }
            CmEvent::Rejected(rej) => self.rej(rej),
            CmEvent::Unreachable => {
                let mut rej = Rej::default();
                rej.reason = RejectReason::TIMEOUT;
                self.rej(&rej);
            }
            CmEvent::PathProposed(_) if callbacks.lap.is_none() => {
                // This fails if the connection has ended meanwhile, as the next event will say.
                _ = connector.answer_lap(passive, PathStatus::UNSUPPORTED, &[], &[]);
            }
            CmEvent::PathProposed(lap) => self.lap(lap),
            CmEvent::PathAccepted(apr, loaded) => self.apr(apr, loaded),
            CmEvent::PathRefused(apr) => self.apr(apr, Err(Status::Error)),
            CmEvent::PathTimedOut => {
                let apr = Apr { status: PathStatus::REJECTED, ..Apr::default() };
                self.apr(&apr, Err(Status::Timeout));
            }
            // With nobody to ask, destroying the endpoint sends the DREP.
            CmEvent::DisconnectRequested(_) if callbacks.dreq.is_none() => {
                connection.finish(passive)
            }
            CmEvent::DisconnectRequested(dreq) => {
                let (h_cm_dreq, p_dreq_pdata) = (connection.handle(), lend(&dreq.private_data));
                self.call(callbacks.dreq, CmDreqRec { h_cm_dreq, p_dreq_pdata, qp_context });
            }
            CmEvent::Disconnected(Some(drep)) => self.drep(drep, Ok(())),
            CmEvent::Disconnected(None) => self.drep(&Drep::default(), Err(Status::Timeout)),
        }
    }

    fn rep(&self, rep: &Rep) {
        // The QP can be gone by now, and the connection with it.
        let qp_type = self.connector.qp().and_then(|qp| Some(qp.hold().ok()?.info.qp_type));
        let record = CmRepRec {
            p_rep_pdata: lend(&rep.private_data),
            qp_type: qp_type.map_or(0, |qp_type| qp_type.to_raw()),
            h_cm_rep: self.connection.handle(),
            qp_context: self.qp_context,
            resp_res: rep.responder_resources,
            flow_ctrl: rep.flow_control().into(),
            apr_status: rep.failover(),
            ..CmRepRec::default()
        };
        self.call(self.callbacks.rep, record);
    }

    fn lap(&self, lap: &Lap) {
        let first = &self.connection.path;
        let record = CmLapRec {
            h_cm_lap: self.connection.handle(),
            alt_path: path_back(&lap.path(), first.pkey, first.mtu.value()),
            p_lap_pdata: lend(&lap.private_data),
            qp_context: self.qp_context,
        };
        self.call(self.callbacks.lap, record);
    }

    fn rej(&self, rej: &Rej) {
        self.connection.finish(self.passive);
        let record = CmRejRec {
            rej_status: rej.reason,
            p_ari: lend(&rej.info),
            ari_length: rej.info_length().min(rej.info.len() as u8),
            p_rej_pdata: lend(&rej.private_data),
            h_qp: self.h_qp,
            qp_context: self.qp_context,
            ..CmRejRec::default()
        };
        self.call(self.callbacks.rej, record);
    }

    fn apr(&self, apr: &Apr, result: Result<()>) {
        let record = CmAprRec {
            cm_status: Status::code_of(&result),
            apr_status: apr.status,
            p_info: lend(&apr.info),
            info_length: apr.info_length.min(apr.info.len() as u8),
            p_apr_pdata: lend(&apr.private_data),
            h_qp: self.h_qp,
            qp_context: self.qp_context,
            ..CmAprRec::default()
        };
        self.call(self.callbacks.apr, record);
    }

    fn drep(&self, drep: &Drep, result: Result<()>) {
        self.connection.finish(self.passive);
        let record = CmDrepRec {
            cm_status: Status::code_of(&result),
            p_drep_pdata: lend(&drep.private_data),
            h_qp: self.h_qp,
            qp_context: self.qp_context,
            ..CmDrepRec::default()
        };
        self.call(self.callbacks.drep, record);
    }
}
