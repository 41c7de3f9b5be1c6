//! Aliases of the special QPs, MAD services and their messages.

use access_layer::mad::{
    Agent, Alias, Allotment, Allowance, Destination, DropCause, Finished, Incoming, Interface,
    Mode, Outgoing, PoolKey, Retry, SEND_BYTES, SendId, Service,
};
use access_layer::object::{Charge, Ref, Resource};
use access_layer::resource::{Ca, Pd};
use iba::mad::smp::{PortInfo, Smp};
use iba::mad::{Attribute, MAD_SIZE, Mad, Method, overlay_mut, rmpp};
use ibal_abi::request::*;
use ibal_abi::{Plain, raw};
use verbs::{Cause, CompletionStatus, PortNumber, QpType, Result, Status, Vendor, refuse};
use zerocopy::{IntoBytes, transmute_mut, transmute_ref};

use crate::Buffers;
use crate::call::{Call, guid};
use crate::received_mad::{MAX_UNSOLICITED, ReceivedMad};
use crate::session::Session;
use crate::shape::{Reply, conclude, done};

/// Only Get is served. As in the original, another method or a bad handle gets no output at all.
pub(crate) fn local(call: &mut Call<'_>, input: &LocalMadIn, mut buffers: Buffers<'_>) -> Reply {
    let request: &Mad = transmute_ref!(&input.mad_in);
    let ca = call.lookup::<Ca>(input.h_ca).ok().filter(|_| request.header.method == Method::GET);
    let Some(ca) = ca else { return done(0) };
    let mut output = LocalMadOut::default();
    let response: &mut Mad = transmute_mut!(&mut output.mad_out);
    let result = (call.file.may_get_locally(&request.header))
        .and_then(|()| PortNumber::new(input.port_num).ok_or(Status::InvalidPort))
        .and_then(|port| ca.local_mad(call.passive, port, request, response));
    // With the M_Key, a process could have the port changed from elsewhere.
    let header = &request.header;
    if !call.file.administrator && header.class.is_subnet() && header.attribute_id == PortInfo::ID {
        overlay_mut::<PortInfo, _>(&mut response.view_mut::<Smp>().data).m_key.set(0);
    }
    conclude::<LocalMad>(&mut output, result);
    buffers.reply(&output, 0)
}

pub(crate) fn alias(
    call: &Call<'_>,
    input: &GetSplQpAliasIn,
    output: &mut GetSplQpAliasOut,
    _: Vendor<'_>,
) -> Result<()> {
    let pd = call.lookup::<Pd>(input.h_pd)?;
    let interface = match QpType::from_raw(input.qp_create.qp_type) {
        Some(QpType::Qp0Alias) => Interface::Subnet,
        Some(QpType::Qp1Alias) => Interface::General,
        _ => return Err(Status::InvalidSetting),
    };
    let port =
        call.file.server.layer.mad_port(guid(input.port_guid)?).ok_or(Status::InvalidGuid)?;
    output.h_qp = pd.create_alias(port, interface)?.handle().to_raw();
    Ok(())
}

pub(crate) fn register_pool(
    call: &Call<'_>,
    input: &RegMadPoolIn,
    output: &mut RegMadPoolOut,
) -> Result<()> {
    output.pool_key = call.lookup::<Pd>(input.h_pd)?.register_pool()?.handle().to_raw();
    Ok(())
}

pub(crate) fn deregister_pool(
    call: &Call<'_>,
    input: &DeregMadPoolIn,
    _: &mut StatusOut,
) -> Result<()> {
    call.destroy::<PoolKey>(input.pool_key)
}

pub(crate) fn register(
    call: &Call<'_>,
    input: &RegMadSvcIn,
    output: &mut RegMadSvcOut,
) -> Result<()> {
    let (alias, wanted) = (call.lookup::<Alias>(input.h_qp)?, &input.mad_svc);
    let mode = Mode::from_raw(wanted.svc_type).ok_or(Status::InvalidSetting)?;
    let session = call.session.clone();
    let backlog = Allowance::try_new(MAX_UNSOLICITED)?;
    let service = alias.register_service(
        mode,
        wanted.claim(),
        wanted.mad_svc_context,
        move |service, incoming| {
            let slot = backlog.take(1).ok_or(DropCause::Backlog)?;
            announce(&session, service, incoming, (0, 0), Some(slot)).map_err(DropCause::of)
        },
    );
    let service = service.map_err(|status| match status {
        // Only the cause tells this from a lack of memory.
        Status::ResourceBusy => refuse(raw::MadSvc::reported_status(status), Cause::ClaimTaken),
        other => other,
    });
    output.h_mad_svc = service?.handle().to_raw();
    Ok(())
}

pub(crate) fn deregister(call: &Call<'_>, input: &DeregMadSvcIn, _: &mut StatusOut) -> Result<()> {
    call.destroy::<Service>(input.h_mad_svc)
}

/// Keeps a message for the process, and tells it so.
fn announce(
    session: &Session,
    service: &Ref<Service>,
    incoming: Incoming,
    send: (u64, u64),
    slot: Option<Allotment>,
) -> Result<()> {
    let held = service.hold()?;
    let (h_mad, elem_size) = ReceivedMad::keep(&held, incoming, send, slot)?;
    let (mad_svc_context, p_send_mad) = (held.context, send.0);
    let record =
        raw::MadRecvRec { h_mad, elem_size, mad_svc_context, p_send_mad, ..Default::default() };
    session
        .misc
        .post(Some(service.handle()), GetMiscCbInfoOut::new(MiscRecordType::MadRecv, &record));
    Ok(())
}

fn read<T: Plain>(call: &Call<'_>, address: u64) -> Result<T> {
    let mut value = T::default();
    call.read(address, value.as_mut_bytes())?;
    Ok(value)
}

fn destination(
    call: &Call<'_>,
    service: &Ref<Service>,
    h_av: u64,
    element: &raw::MadElement,
) -> Result<Destination> {
    if element.send_opt & raw::SEND_OPT_LOCAL != 0 {
        return Ok(Destination::Local);
    }
    if h_av != 0 {
        return service
            .hold()?
            .address(&call.lookup(h_av)?, element.address(None).target())
            .map(Destination::Port);
    }
    let grh =
        (element.grh_valid != 0).then(|| read::<raw::Grh>(call, element.p_grh)).transpose()?;
    Ok(Destination::Port(element.address(grh.as_ref())))
}

pub(crate) fn send(call: &Call<'_>, input: &MadSendIn, _: &mut StatusOut) -> Result<()> {
    let service = call.lookup::<Service>(input.h_mad_svc)?;
    let mad_svc_context = service.hold()?.context;
    call.lookup::<PoolKey>(input.pool_key)?.hold()?;
    let element: raw::MadElement = read(call, input.p_mad_element)?;
    let size = input.size as usize;
    if size == 0 {
        return Err(Status::InvalidParameter);
    }
    if element.rmpp_version > rmpp::VERSION {
        return Err(Status::InvalidSetting);
    }
    Outgoing::check_length(size)?;
    let bytes = size.max(MAD_SIZE) as u64 + SEND_BYTES;
    let charge = Charge::new(service.quotas(), Resource::QueueBytes, bytes)?;
    let mut outgoing = Outgoing::zeroed(size, destination(call, &service, input.h_av, &element)?)?;
    call.read(element.p_mad_buf, outgoing.bytes_mut())?;
    outgoing.expects_response = element.resp_expected != 0;
    outgoing.retry = Retry::from_raw(element.timeout_ms, element.retry_cnt);
    outgoing.rmpp = element.rmpp_version != 0;

    let agent = service.hold()?.agent.clone();
    let (session, service, send) =
        (call.session.clone(), service.clone(), (input.p_mad_element, element.context2));
    let mut record = raw::MadSendRec { p_um_mad: send.0, mad_svc_context, ..Default::default() };
    let prepared =
        Agent::prepare(&agent, outgoing, move |Finished { status, response, .. }| {
            drop(charge);
            let status =
                match response.map(|response| announce(&session, &service, response, send, None)) {
                    Some(Err(Status::InvalidHandle)) => CompletionStatus::Canceled,
                    Some(Err(_)) => CompletionStatus::GeneralErr,
                    _ => status,
                };
            record.wc_status = status.to_raw();
            session.misc.post(
                Some(service.handle()),
                GetMiscCbInfoOut::new(MiscRecordType::MadSend, &record),
            );
        })?;
    // The process may free the token's place as soon as the send is reported.
    let send = prepared.identify()?;
    call.write(input.ph_proxy, send.id.0.as_bytes())?;
    send.start().map(drop)
}

pub(crate) fn cancel(call: &Call<'_>, input: &CancelMadIn, _: &mut StatusOut) -> Result<()> {
    let service = call.lookup::<Service>(input.h_mad_svc)?;
    if input.h_proxy_element == 0 {
        return Err(Status::InvalidParameter);
    }
    service.hold()?.agent.cancel(SendId(input.h_proxy_element))
}

pub(crate) fn fetch(call: &Call<'_>, input: &MadRecvCompIn, _: &mut StatusOut) -> Result<()> {
    let message = call.lookup::<ReceivedMad>(input.h_mad)?;
    let copied = copy_out(call, input, &message);
    message.destroy(call.passive).and(copied)
}

fn copy_out(call: &Call<'_>, input: &MadRecvCompIn, message: &Ref<ReceivedMad>) -> Result<()> {
    // The copies may wait for pages, so the message leaves its object first.
    let received = message.hold()?.take().ok_or(Status::InvalidHandle)?;
    let (incoming, (send_context1, send_context2)) = (&received.incoming, received.send);
    if let Some(grh) = &incoming.grh {
        call.write(input.p_grh, grh.as_bytes())?;
    }
    call.write(input.p_mad_buf, incoming.bytes())?;
    let arrived = raw::MadElement::received(incoming.bytes().len() as u32, &incoming.source);
    let element = raw::MadElement {
        p_mad_buf: input.p_mad_buf,
        p_grh: input.p_grh,
        send_context1,
        send_context2,
        ..arrived.with_immediate(incoming.immediate)
    };
    call.write(input.p_user_mad, element.as_bytes())
}
