//! Connection endpoints.

use access_layer::cm::{Compare, Endpoint, Event, LocalQp, Service};
use access_layer::resource::Qp;
use ibal_abi::request::*;
use ibal_abi::{ntstatus, raw};
use verbs::{CompletionStatus, Guid, QpModify, Result, Status};
use zerocopy::transmute;

use crate::call::Call;
use crate::shape::{self, done};
use crate::{Buffers, Outcome};

/// Makes a call on the endpoint with this number.
pub(super) fn on<R>(
    call: &Call<'_>,
    cid: u32,
    work: impl FnOnce(&Endpoint) -> Result<R>,
) -> Result<R> {
    work(&*call.session.endpoints.find(call.passive, cid)?.endpoint()?.hold()?)
}

/// The start of a request's array.
pub(super) fn first(array: &[u8], length: u8) -> Result<&[u8]> {
    array.get(..length.into()).ok_or(Status::InvalidSetting)
}

/// What a pointer stands for. It is never followed.
fn pointed(pointer: u64, array: &[u8], length: u8) -> Result<&[u8]> {
    first(array, if pointer == 0 { 0 } else { length })
}

fn give(output: &mut QpModOut, change: &QpModify) -> Result<()> {
    output.qp_mod = change.into();
    Ok(())
}

pub(crate) fn create(call: &Call<'_>, _: &(), output: &mut CreateCepOut) -> Result<()> {
    let session = call.session;
    output.cid = INVALID_CID;
    output.cid =
        session.endpoints.add(call.passive, |owner| session.instance.create_endpoint(owner))?;
    Ok(())
}

pub(crate) fn destroy(call: &mut Call<'_>, input: &Cid, _: Buffers<'_>) -> shape::Reply {
    call.session.endpoints.destroy(call.passive, input.cid);
    done(0)
}

pub(super) fn service(input: &CepListenIn) -> Result<Service<'_>> {
    let raw::CepListen { svc_id, port_guid, p_cmp_buf, cmp_len, cmp_offset, .. } = input.cep_listen;
    let data = pointed(p_cmp_buf, &input.compare, cmp_len)?;
    let compare = (p_cmp_buf != 0).then_some(Compare { offset: cmp_offset, data });
    Ok(Service { id: svc_id.get(), port: Guid::new(port_guid.get()), compare })
}

pub(crate) fn listen(call: &Call<'_>, input: &CepListenIn, _: &mut StatusOut) -> Result<()> {
    let service = service(input)?;
    on(call, input.cid, |endpoint| endpoint.listen(&service))
}

pub(crate) fn prepare_req(
    call: &Call<'_>,
    input: &CepPreReqIn,
    output: &mut QpModOut,
) -> Result<()> {
    let (req, [primary, alternate]) = (&input.cm_req, &input.paths);
    let qp = LocalQp::of(call.passive, &call.lookup(req.h_qp)?)?;
    if qp.qp_type().to_raw() != req.qp_type {
        return Err(Status::InvalidQpHandle);
    }
    let request = req.to_param(
        primary,
        (req.p_alt_path != 0).then_some(alternate),
        pointed(req.p_req_pdata, &input.pdata, req.req_length)?,
    );
    give(
        output,
        &QpModify::Init(on(call, input.cid, |endpoint| endpoint.prepare_req(&qp, &request))?),
    )
}

pub(crate) fn send_req(call: &Call<'_>, input: &Cid, _: &mut StatusOut) -> Result<()> {
    on(call, input.cid, Endpoint::send_req)
}

pub(crate) fn prepare_rep(
    call: &Call<'_>,
    input: &CepPreRepIn,
    output: &mut QpModOut,
) -> Result<()> {
    let rep = &input.cm_rep;
    let qp = call.lookup(rep.h_qp)?;
    let local = LocalQp::of(call.passive, &qp)?;
    let reply = rep.to_param(pointed(rep.p_rep_pdata, &input.pdata, rep.rep_length)?);
    let init = on(call, input.cid, |endpoint| {
        endpoint.recheck_mtu(call.passive, &qp);
        endpoint.prepare_rep(&local, &reply)
    })?;
    give(output, &QpModify::Init(init))
}

pub(crate) fn offer_reads(
    call: &Call<'_>,
    input: &CepOfferReadsIn,
    _: &mut StatusOut,
) -> Result<()> {
    on(call, input.cid, |endpoint| endpoint.offer_responder_resources(input.resp_res))
}

pub(crate) fn send_rep(call: &Call<'_>, input: &Cid, _: &mut StatusOut) -> Result<()> {
    on(call, input.cid, Endpoint::send_rep)
}

pub(crate) fn rtr(call: &Call<'_>, input: &Cid, output: &mut QpModOut) -> Result<()> {
    give(output, &QpModify::Rtr(on(call, input.cid, Endpoint::rtr)?))
}

pub(crate) fn rts(call: &Call<'_>, input: &Cid, output: &mut QpModOut) -> Result<()> {
    give(output, &QpModify::Rts(on(call, input.cid, Endpoint::rts)?))
}

pub(crate) fn rtu(call: &Call<'_>, input: &CepDataIn, _: &mut StatusOut) -> Result<()> {
    on(call, input.cid, |endpoint| endpoint.send_rtu(first(&input.pdata, input.pdata_len)?))
}

pub(crate) fn rej(call: &Call<'_>, input: &CepRejIn, _: &mut StatusOut) -> Result<()> {
    let (info, data) = (first(&input.ari, input.ari_len)?, first(&input.pdata, input.pdata_len)?);
    on(call, input.cid, |endpoint| endpoint.send_rej(input.rej_status, info, data))
}

pub(crate) fn mra(call: &Call<'_>, input: &CepMraIn, _: &mut StatusOut) -> Result<()> {
    let data = first(&input.pdata, input.cm_mra.mra_length)?;
    on(call, input.cid, |endpoint| endpoint.send_mra(input.cm_mra.svc_timeout, data))
}

pub(crate) fn lap(call: &Call<'_>, input: &CepLapIn, _: &mut StatusOut) -> Result<()> {
    let lap = &input.cm_lap;
    call.lookup::<Qp>(lap.h_qp)?;
    let data = pointed(lap.p_lap_pdata, &input.pdata, lap.lap_length)?;
    on(call, input.cid, |endpoint| {
        endpoint.send_lap(&input.alt_path, lap.remote_resp_timeout, data)
    })
}

pub(crate) fn prepare_apr(
    call: &Call<'_>,
    input: &CepPreAprIn,
    output: &mut QpModOut,
) -> Result<()> {
    let apr = &input.cm_apr;
    call.lookup::<Qp>(apr.h_qp)?;
    let info = pointed(apr.p_info, &input.apr_info, apr.info_length)?;
    let data = pointed(apr.p_apr_pdata, &input.pdata, apr.apr_length)?;
    let change = on(call, input.cid, |endpoint| endpoint.prepare_apr(apr.apr_status, info, data))?;
    give(output, &QpModify::Rts(change))
}

pub(crate) fn send_apr(call: &Call<'_>, input: &Cid, _: &mut StatusOut) -> Result<()> {
    on(call, input.cid, Endpoint::send_apr)
}

pub(crate) fn dreq(call: &Call<'_>, input: &CepDreqIn, _: &mut StatusOut) -> Result<()> {
    on(call, input.cid, |endpoint| endpoint.send_dreq(first(&input.pdata, input.pdata_len)?))
}

pub(crate) fn drep(call: &Call<'_>, input: &CepDataIn, _: &mut StatusOut) -> Result<()> {
    on(call, input.cid, |endpoint| endpoint.send_drep(first(&input.pdata, input.pdata_len)?))
}

pub(crate) fn time_wait(
    call: &Call<'_>,
    input: &Cid,
    output: &mut CepGetTimewaitOut,
) -> Result<()> {
    output.timewait_us =
        on(call, input.cid, |endpoint| Ok(endpoint.time_wait()))?.as_micros() as u64;
    Ok(())
}

pub(crate) fn wait(call: &mut Call<'_>, input: &Cid, _: Buffers<'_>) -> shape::Reply {
    let entry = call.session.endpoints.find(call.passive, input.cid);
    entry.or(Err(ntstatus::INVALID_PARAMETER))?.wait(call.pend()?);
    Ok(Outcome::Pended)
}

pub(crate) fn wait_for_any(call: &mut Call<'_>, _: &(), _: Buffers<'_>) -> shape::Reply {
    call.session.endpoints.wait_for_any(call.pend()?);
    Ok(Outcome::Pended)
}

pub(crate) fn poll(call: &Call<'_>, input: &Cid, output: &mut CepPollOut) -> Result<()> {
    let session = call.session;
    output.new_cid = INVALID_CID;
    loop {
        let mut event = on(call, input.cid, |endpoint| endpoint.poll().ok_or(Status::NotDone))?;
        if let Some(request) = event.request.take() {
            let adopt = |owner| session.instance.adopt_endpoint(request, owner);
            // That REQ has been rejected. An error here would leave those behind it unnoticed.
            let Ok(cid) = session.endpoints.add(call.passive, adopt) else { continue };
            output.new_cid = cid;
        }
        describe(&event, output);
        return Ok(());
    }
}

fn describe(event: &Event, output: &mut CepPollOut) {
    output.mad_buf = event.mad;
    let size = size_of_val(&event.mad) as u32;
    output.element = match &event.source {
        Some(source) => raw::MadElement::received(size, source),
        None => raw::MadElement { size, ..raw::MadElement::default() },
    };
    output.grh = transmute!(event.grh.unwrap_or_default());
    if event.timed_out {
        output.element.status = CompletionStatus::TimeoutRetryErr.to_raw();
    }
}

pub(crate) fn private_data(
    call: &mut Call<'_>,
    input: &Cid,
    mut buffers: Buffers<'_>,
) -> shape::Reply {
    let mut output = CepGetPdataOut::default();
    let read = call.session.endpoints.find(call.passive, input.cid).and_then(|entry| {
        let endpoint = entry.readable_endpoint()?.hold()?;
        output.pdata_len = endpoint.private_data(&mut output.pdata) as u32;
        (output.resp_res, output.init_depth) = endpoint.read_limits();
        Ok(())
    });
    read.or(Err(ntstatus::CONNECTION_INVALID))?;
    buffers.reply(&output, 0)
}
