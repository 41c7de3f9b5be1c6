//! One end of a connection: its QP, its callbacks, and the events that lead to them.

use core::sync::atomic::Ordering::Relaxed;

use access_layer::cm::{Endpoint, Event, Wake};
use access_layer::object::{Instance, Ref};
use access_layer::resource::Qp;
use al_abi::*;
use complib_kmode::list::ListArc;
use complib_kmode::map::{MapItem, QMap};
use complib_kmode::mem::{Arc, Weak, unsize};
use complib_kmode::sync::{Once, SpinLock};
use complib_kmode::{Passive, Work, WorkItem, map_adapter};
use iba::mad::cm::{Apr, Drep, Message, PathStatus, Rej, RejectReason};
use iba::mad::sa::PathRecord;
use verbs::{OrNoMemory, QpModify, Result, Status};

use super::listen::path_back;
use crate::TAG;
use crate::client::{CallbackThread, Client};
use crate::edge::Edge;
use crate::foreign::{Callback, lend, try_passive};
use crate::node::Node;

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
    qp: Option<(Ref<Qp>, Arc<Node>)>,
    callbacks: Callbacks,
    /// It was ended by a caller that could not wait, and the thread is to do the rest.
    ended: bool,
}

pub(super) struct Connection {
    this: Weak<Self>,
    id: u32,
    client: Arc<Client>,
    endpoint: Once<Ref<Endpoint>>,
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
            endpoint: Once::new(),
            path: *path,
            state: SpinLock::default(),
            by_id: MapItem::new(),
            item: WorkItem::new(),
        });
        let this = this.or_no_memory()?;
        drop(this.endpoint.set(make(&instance, unsize!(this.clone() => dyn Wake))?));
        if let Ok(entry) = ListArc::claim(this.clone()) {
            client.connections.0.with(|(map, _)| map.insert(this.id.into(), entry).ok());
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
        let h_qp = self.qp().map_or(0, |(_, node)| node.handle());
        CmHandle { h_al: self.client.h_al, h_qp, cid: self.id, ..CmHandle::default() }
    }

    pub(super) fn qp(&self) -> Result<(Ref<Qp>, Arc<Node>)> {
        self.state.with(|state| state.qp.clone()).ok_or(Status::InvalidState)
    }

    /// Makes `qp`, which is this client's, the one that the connection is for.
    pub(super) fn set_qp(&self, qp: (Ref<Qp>, Arc<Node>)) {
        qp.1.connection.store(self.id, Relaxed);
        self.state.with(|state| state.qp = Some(qp));
    }

    pub(super) fn is_of(&self, client: &Arc<Client>) -> bool {
        Arc::ptr_eq(&self.client, client)
    }

    pub(super) fn name(&self, change: impl FnOnce(&mut Callbacks) + Send) {
        self.state.with(|state| change(&mut state.callbacks));
    }

    /// Makes a call on the endpoint.
    pub(super) fn with<R>(&self, call: impl FnOnce(&Endpoint) -> Result<R>) -> Result<R> {
        call(&*self.endpoint.get().ok_or(Status::InvalidHandle)?.hold()?)
    }

    /// Destroys the endpoint, which tells the peer if need be, and leaves the QP as it is.
    pub(super) fn dispose(&self, passive: Passive) {
        self.client.connections.0.with(|(map, _)| map.remove_item(self));
        self.endpoint.get().inspect(|endpoint| endpoint.discard(passive));
    }

    /// Flushes the QP, and disposes of the connection.
    fn finish(&self, passive: Passive) {
        if let Some((qp, node)) = self.state.with(|state| state.qp.take())
            && node.connection.load(Relaxed) == self.id
        {
            // It may have been destroyed, or have lost its adapter.
            qp.modify(passive, &QpModify::Error, None).ok();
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

    fn serve(&self, passive: Passive, event: &Event) {
        let Some(message) = Message::of(&event.mad) else { return };
        let admitted = self.qp().ok().and_then(|(_, node)| {
            Some((Node::begin_callback(&node, CallbackThread::Events)?, node))
        });
        // Before the client has answered a REQ, only its end can come. Nor can one go on without its QP.
        let Some((_pending, qp)) = admitted else { return self.dispose(passive) };
        let report = Report {
            passive,
            connection: self,
            callbacks: self.state.with(|state| state.callbacks),
            h_qp: qp.handle(),
            qp_context: qp.context,
        };
        if event.timed_out { report.silence(message) } else { report.message(message) }
    }
}

impl Wake for Connection {
    fn wake(&self) {
        self.this.upgrade().map(|this| self.client.queue(CallbackThread::Events, &this));
    }
}

impl Work for Connection {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        while !this.state.with(|state| state.ended) {
            let Ok(Some(event)) = this.with(|endpoint| Ok(endpoint.poll())) else { return };
            this.serve(passive, &event);
        }
        this.finish(passive);
    }
}

/// One event on its way to the client.
struct Report<'a> {
    passive: Passive,
    connection: &'a Connection,
    callbacks: Callbacks,
    h_qp: u64,
    qp_context: u64,
}

impl Report<'_> {
    fn call<T: zerocopy::FromBytes>(&self, callback: Option<Callback<T>>, mut record: T) {
        callback.map(|callback| callback.report(self.passive, &mut record));
    }

    /// Reports that the peer has not answered `question`.
    #[inline(never)]
    fn silence(&self, question: Message<'_>) {
        match question {
            Message::Lap(_) => self
                .apr(&Apr { status: PathStatus::REJECTED, ..Apr::default() }, Err(Status::Timeout)),
            Message::Dreq(_) => self.drep(&Drep::default(), Err(Status::Timeout)),
            _ => {
                let mut rej = Rej::default();
                rej.reason = RejectReason::TIMEOUT;
                self.rej(&rej);
            }
        }
    }

    #[inline(never)]
    fn message(&self, message: Message<'_>) {
        let Self { connection, callbacks, h_qp, qp_context, .. } = *self;
        let data = lend(message.private_data());
        match message {
            Message::Req(_) => {}
            Message::Rep(rep) => {
                let qp_type = connection.qp().and_then(|(qp, _)| Ok(qp.hold()?.info.qp_type));
                let record = CmRepRec {
                    p_rep_pdata: data,
                    qp_type: qp_type.map_or(0, |qp_type| qp_type.to_raw()),
                    h_cm_rep: connection.handle(),
                    qp_context,
                    resp_res: rep.responder_resources,
                    flow_ctrl: rep.flow_control().into(),
                    apr_status: rep.failover(),
                    ..CmRepRec::default()
                };
                self.call(callbacks.rep, record);
            }
            Message::Rtu(_) => {
                self.call(callbacks.rtu, CmRtuRec { p_rtu_pdata: data, h_qp, qp_context })
            }
            Message::Mra(_) => {
                self.call(callbacks.mra, CmMraRec { p_mra_pdata: data, h_qp, qp_context })
            }
            Message::Rej(rej) => self.rej(rej),
            Message::Lap(_) if callbacks.lap.is_none() => {
                let refuse = |endpoint: &Endpoint| {
                    endpoint.prepare_apr(PathStatus::UNSUPPORTED, &[], &[])?;
                    endpoint.send_apr()
                };
                connection.with(refuse).ok();
            }
            Message::Lap(lap) => {
                let first = &connection.path;
                let alt_path = path_back(&lap.path(), first.pkey, first.mtu.value());
                let h_cm_lap = connection.handle();
                self.call(
                    callbacks.lap,
                    CmLapRec { h_cm_lap, alt_path, p_lap_pdata: data, qp_context },
                );
            }
            Message::Apr(apr) if apr.status == PathStatus::LOADED => {
                self.apr(apr, self.load_path())
            }
            Message::Apr(apr) => self.apr(apr, Err(Status::Error)),
            // With nobody to ask, destroying the endpoint answers.
            Message::Dreq(_) if callbacks.dreq.is_none() => connection.finish(self.passive),
            Message::Dreq(_) => {
                let h_cm_dreq = connection.handle();
                self.call(callbacks.dreq, CmDreqRec { h_cm_dreq, p_dreq_pdata: data, qp_context });
            }
            Message::Drep(drep) => self.drep(drep, Ok(())),
        }
    }

    #[inline(never)]
    fn load_path(&self) -> Result<()> {
        let change = QpModify::Rts(self.connection.with(Endpoint::rts)?);
        self.connection.qp()?.0.modify(self.passive, &change, None)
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
