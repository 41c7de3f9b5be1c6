//! Aliases of the special QPs, and their MAD services.

use access_layer::mad::{
    Agent, Alias, Destination, DropCause, Finished, Interface, Mode, Outgoing, Retry, Service,
};
use access_layer::resource::{Ca, Pd};
use complib_kmode::OrBug;
use complib_kmode::mem::Arc;
use iba::mad::{Mad, rmpp};
use ibal_abi::raw::{AsyncEventRec, MadElement, MadSvc, QpCreate, SEND_OPT_LOCAL};
use verbs::{CompletionStatus, QpType, Result, Status};

use super::element::{Element, Elements, Holder};
use super::{guid, or_discard, pool, port};
use crate::edge::Edge;
use crate::foreign::{Callback, In, Out, Words, passive};
use crate::node::Node;

pub(crate) fn local(
    edge: &Edge,
    h_ca: u64,
    port_num: u8,
    request: In<Mad>,
    out: Out<Mad>,
) -> Result<()> {
    let (ca, mut response) = (edge.lookup::<Ca>(h_ca)?, Mad::default());
    out.required()?;
    ca.local_mad(passive()?, port(port_num)?, &request.read()?, &mut response)?;
    out.write(response);
    Ok(())
}

#[expect(clippy::too_many_arguments, reason = "they are the slot's")]
pub(crate) fn alias(
    edge: &Edge,
    h_pd: u64,
    port_guid: u64,
    create: In<QpCreate>,
    context: u64,
    _event_cb: Option<Callback<AsyncEventRec>>,
    pool_key: Out<u64>,
    h_qp: Out<u64>,
) -> Result<()> {
    let (passive, (pd, parent)) = (passive()?, edge.find::<Pd>(h_pd)?);
    h_qp.required()?;
    let interface = match QpType::from_raw(create.read()?.qp_type) {
        Some(QpType::Qp0Alias) => Interface::Subnet,
        Some(QpType::Qp1Alias) => Interface::General,
        // The access layer has both from the adapter's arrival on.
        Some(QpType::Qp0 | QpType::Qp1) => return Err(Status::ResourceBusy),
        Some(QpType::RawIpv6 | QpType::RawEther) => return Err(Status::Unsupported),
        _ => return Err(Status::InvalidSetting),
    };
    let port = edge.layer.mad_port(guid(u64::from_be(port_guid))?).ok_or(Status::InvalidGuid)?;
    let node = Node::under(&parent, context)?;
    let alias = pd.create_alias(port, interface)?;
    if !pool_key.is_null() {
        let key = alias.hold().and_then(|alias| pool::default_key(&alias, &node));
        pool_key.write(or_discard(passive, &alias, key)?);
    }
    h_qp.write(Node::bind(&node, &alias));
    Ok(())
}

pub(crate) fn register(
    edge: &Edge,
    h_qp: u64,
    wanted: In<MadSvc>,
    h_service: Out<u64>,
) -> Result<()> {
    let ((alias, parent), wanted) = (edge.find::<Alias>(h_qp)?, wanted.snapshot()?);
    h_service.required()?;
    let mode = Mode::from_raw(wanted.svc_type).ok_or(Status::InvalidSetting)?;
    let callbacks = MadCallbacks {
        sent: wanted.pfn_mad_send_cb().ok_or(Status::InvalidSetting)?,
        received: wanted.pfn_mad_recv_cb().ok_or(Status::InvalidSetting)?,
    };
    let (node, context) = (Node::under(&parent, wanted.mad_svc_context)?, wanted.mad_svc_context);
    node.mad_callbacks.set(callbacks).or_bug("a new node has callbacks").or(Err(Status::Error))?;
    let (elements, own) = (edge.elements.clone(), node.clone());
    let service =
        alias.register_service(mode, wanted.claim(), context, move |service, incoming| {
            // The first request can arrive before the registration has returned, and is answered by this handle.
            let handle = Node::bind(&own, service);
            let element =
                elements.receive(&own.client, &incoming, (0, 0)).map_err(DropCause::of)?;
            callbacks.received.call_at_dispatch([handle, context, element]);
            Ok(())
        });
    let service = service.map_err(MadSvc::reported_status)?;
    h_service.write(Node::bind(&node, &service));
    Ok(())
}

/// The two callbacks of a service.
#[derive(Clone, Copy)]
pub(crate) struct MadCallbacks {
    sent: Callback<Words<3>>,
    received: Callback<Words<3>>,
}

pub(crate) fn send(
    edge: &Edge,
    h_service: u64,
    list: In<MadElement>,
    failure: Out<u64>,
) -> Result<()> {
    let mut address = list.address();
    // The client could not otherwise tell which elements are still its own.
    if edge
        .elements
        .find(address)
        .and_then(|first| first.memory.head())
        .is_ok_and(|head| head.p_next != 0)
    {
        failure.required()?;
    }
    loop {
        address = send_one(edge, h_service, address).inspect_err(|_| failure.write(address))?;
        if address == 0 {
            return Ok(());
        }
    }
}

/// Sends an element, and gives the address of the next. One that fails stays the client's, with those behind it.
fn send_one(edge: &Edge, h_service: u64, address: u64) -> Result<u64> {
    let (service, node) = edge.find::<Service>(h_service)?;
    let (service, element) = (service.hold()?, edge.elements.find(address)?);
    let head = element.memory.head()?;
    let outgoing = outgoing(edge, &service, &element, &head)?;
    let (elements, own) = (edge.elements.clone(), element.clone());
    let prepared = Agent::prepare(&service.agent, outgoing, move |finished| {
        report(&elements, &node, own, finished)
    })?;
    let send = prepared.identify()?;
    element.holder.with(|holder| {
        if *holder != Holder::Client {
            return Err(Status::ResourceBusy);
        }
        *holder = Holder::Send(h_service, send.id);
        Ok(())
    })?;
    send.start().inspect_err(|_| element.holder.with(|holder| *holder = Holder::Client))?;
    Ok(head.p_next)
}

fn outgoing(
    edge: &Edge,
    service: &Service,
    element: &Element,
    head: &MadElement,
) -> Result<Outgoing> {
    if head.rmpp_version > rmpp::VERSION {
        return Err(Status::InvalidSetting);
    }
    let destination = match head.h_av {
        _ if head.send_opt & SEND_OPT_LOCAL != 0 => Destination::Local,
        0 if head.grh_valid == 0 => Destination::Port(head.address(None)),
        0 => Destination::Port(head.address(Some(&element.memory.grh()?))),
        h_av => {
            Destination::Port(service.address(&edge.lookup(h_av)?, head.address(None).target())?)
        }
    };
    let message = element.memory.message(head.size as usize).ok_or(Status::InvalidSetting)?;
    let mut outgoing = Outgoing::zeroed(message.len(), destination)?;
    message.read(outgoing.bytes_mut()).ok_or(Status::Error)?;
    outgoing.expects_response = head.resp_expected != 0;
    outgoing.retry = Retry::from_raw(head.timeout_ms, head.retry_cnt);
    outgoing.rmpp = head.rmpp_version != 0;
    Ok(outgoing)
}

/// Gives the client the response, if there is one, and then its own element back.
fn report(elements: &Elements, service: &Node, element: Arc<Element>, finished: Finished) {
    let Some(callbacks) = service.mad_callbacks.get().or_bug("a service has no callbacks") else {
        return;
    };
    let (address, mut status) = (element.memory.address(), finished.status);
    let call = |callback: Callback<Words<3>>, element| {
        callback.call_at_dispatch([service.handle(), service.context, element]);
    };
    if let Some(response) = finished.response {
        let contexts = element.memory.head().map(|head| (head.context1, head.context2));
        match contexts.and_then(|contexts| elements.receive(&service.client, &response, contexts)) {
            Ok(response) => call(callbacks.received, response),
            Err(_) => status = CompletionStatus::GeneralErr,
        }
    }
    // Only a bug, which has been reported, fails this. The client still needs its element back.
    _ = element.memory.edit_head(|head| (head.p_next, head.status) = (0, status.to_raw()));
    element.holder.with(|holder| *holder = Holder::Client);
    // Without this reference, putting the element back frees its place in the pool at once.
    drop(element);
    call(callbacks.sent, address);
}

pub(crate) fn cancel(edge: &Edge, h_service: u64, element: In<MadElement>) -> Result<()> {
    let service = edge.lookup::<Service>(h_service)?;
    element.required()?;
    match edge.elements.find(element.address()).map(|found| found.holder.with(|holder| *holder)) {
        Ok(Holder::Send(h_sender, id)) if h_sender == h_service => service.hold()?.agent.cancel(id),
        _ => Err(Status::NotFound),
    }
}
