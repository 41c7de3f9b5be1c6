//! Queue pairs.

use access_layer::mad::Alias;
use access_layer::object::{Kind, Object, Ref};
use access_layer::resource::{Cq, Pd, Qp, Queues, Srq};
use al_abi::DgrmInfo;
use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use ibal_abi::raw::{AsyncEventRec, QpAttr, QpCreate, QpMod};
use verbs::{Access, ApmState, QpModify, QpOptions, QpType, Result, Status, ToInit, ToRtr, ToRts};

use super::connection::Connection;
use super::events::{Events, QUEUE_BACKLOG};
use crate::edge::Edge;
use crate::foreign::{Callback, DestroyMode, In, Out, passive};
use crate::node::{self, Node};

pub(crate) fn create(
    edge: &Edge,
    h_pd: u64,
    create: In<QpCreate>,
    context: u64,
    event_cb: Option<Callback<AsyncEventRec>>,
    h_qp: Out<u64>,
) -> Result<()> {
    let (pd, parent) = edge.find::<Pd>(h_pd)?;
    let (passive, wanted) = (passive()?, create.read()?);
    h_qp.required()?;
    if wanted.qp_type == QpType::Mad.to_raw() {
        return create_for_mads(passive, &pd, &Node::under(&parent, context)?, &wanted, h_qp);
    }
    let QpCreate { h_sq_cq, h_rq_cq, h_srq, .. } = wanted;
    let srq = (h_srq != 0).then(|| edge.lookup(h_srq)).transpose()?;
    let ((send_cq, sends), (recv_cq, receives)) = (edge.find(h_sq_cq)?, edge.find(h_rq_cq)?);
    let queues = Queues { send_cq: &send_cq, recv_cq: &recv_cq, srq: srq.as_ref() };
    let node = Node::of_qp(&parent, [sends, receives], context)?;
    let events = Events::sink(&node, event_cb, QUEUE_BACKLOG, None);
    let qp = pd.create_qp(passive, &(&wanted).try_into()?, queues, events, None)?;
    h_qp.write(Node::bind(&node, &qp));
    Ok(())
}

/// The access layer has the queues of such a QP, and deals with its events.
fn create_for_mads(
    passive: Passive,
    pd: &Ref<Pd>,
    node: &Arc<Node>,
    wanted: &QpCreate,
    h_qp: Out<u64>,
) -> Result<()> {
    if wanted.h_sq_cq != 0 || wanted.h_rq_cq != 0 {
        return Err(Cq::INVALID);
    }
    if wanted.h_srq != 0 {
        return Err(Srq::INVALID);
    }
    h_qp.write(Node::bind(node, &pd.create_mad_qp(passive, &wanted.try_into()?)?));
    Ok(())
}

pub(crate) fn query(edge: &Edge, h_qp: u64, out: Out<QpAttr>) -> Result<()> {
    out.write(edge.root.query_qp(passive()?, h_qp, None)?.into());
    out.required()
}

pub(crate) fn modify(edge: &Edge, h_qp: u64, change: In<QpMod>) -> Result<()> {
    let (qp, passive) = (edge.lookup::<Qp>(h_qp)?, passive()?);
    let (change, qp_type) = (change.read()?, qp.hold_ordinary()?.info.qp_type);
    let own_port = || Ok(qp.query(passive, None)?.0.primary_port);
    qp.modify(passive, &change.to_transition(qp_type, own_port)?, None)
}

pub(crate) fn destroy(edge: &Edge, h_qp: u64, mode: DestroyMode) -> Result<()> {
    let (_, node) = edge.find::<Qp>(h_qp)?;
    node::destroy::<Qp>(edge, h_qp, mode)?;
    if let Ok(connection) = Connection::of_qp(&node) {
        connection.end();
    }
    Ok(())
}

pub(crate) fn migrate(edge: &Edge, h_qp: u64) -> Result<()> {
    let options = QpOptions { apm_state: Some(ApmState::Migrated), ..QpOptions::default() };
    let change = QpModify::Rts(ToRts { options, ..ToRts::default() });
    edge.lookup::<Qp>(h_qp)?.modify(passive()?, &change, None)
}

/// The QP behind a handle, for a call that any but a datagram QP refuses.
pub(super) fn datagram_qp(edge: &Edge, h_qp: u64) -> Result<(Ref<Qp>, Arc<Node>)> {
    let (qp, node) = edge.find::<Qp>(h_qp)?;
    if qp.hold_ordinary()?.info.qp_type != QpType::UnreliableDatagram {
        return Err(Status::InvalidParameter);
    }
    Ok((qp, node))
}

/// Takes a datagram QP from any state to RTS, or starts one of the MAD type.
pub(crate) fn start_datagrams(edge: &Edge, h_qp: u64, info: In<DgrmInfo>) -> Result<()> {
    let alias = edge.lookup::<Alias>(h_qp)?;
    if alias.hold().is_ok() {
        return alias.start_mad_qp(passive()?, &edge.layer, datagram_init(&alias, info)?);
    }
    let (qp, _) = datagram_qp(edge, h_qp)?;
    walk_to_rts(passive()?, &qp, datagram_init(&qp, info)?)
}

fn datagram_init(qp: &Object, info: In<DgrmInfo>) -> Result<ToInit> {
    let pd = qp.parent_as::<Pd>().ok_or(Qp::INVALID)?;
    let adapter = pd.hold().or(Err(Qp::INVALID))?.device.attributes();
    let info = info.read()?;
    let port = adapter.ports.iter().find(|port| port.attr.guid.get() == info.port_guid.get());
    Ok(ToInit {
        port: port.ok_or(Status::InvalidGuid)?.attr.number,
        qkey: info.qkey.get(),
        pkey_index: info.pkey_index,
        access: Access::LOCAL_WRITE,
    })
}

fn walk_to_rts(passive: Passive, qp: &Ref<Qp>, init: ToInit) -> Result<()> {
    let (rtr, rts) = (QpModify::Rtr(ToRtr::default()), QpModify::Rts(ToRts::default()));
    [QpModify::Reset, QpModify::Init(init), rtr, rts]
        .iter()
        .try_for_each(|change| qp.modify(passive, change, None))
}
