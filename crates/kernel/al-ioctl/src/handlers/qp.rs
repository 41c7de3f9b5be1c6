//! Queue pairs and multicast attachments.

use access_layer::resource::{Attachment, Pd, Qp, Queues};
use ibal_abi::request::*;
use verbs::{Gid, Result, Vendor};

use crate::call::Call;
use crate::callbacks::Callbacks;

pub(crate) fn create(
    call: &Call<'_>,
    input: &CreateQpIn,
    output: &mut CreateQpOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    let create = &input.qp_create;
    let srq = (create.h_srq != 0).then(|| call.lookup(create.h_srq)).transpose()?;
    let pd = call.lookup::<Pd>(input.h_pd)?;
    call.file.may_create_qp(&pd, vendor.is_some())?;
    let queues = Queues {
        send_cq: &call.lookup(create.h_sq_cq)?,
        recv_cq: &call.lookup(create.h_rq_cq)?,
        srq: srq.as_ref(),
    };
    let events =
        Callbacks::new(input.context, (input.ev_notify != 0).then_some(MiscRecordType::QpError));
    let qp =
        pd.create_qp(call.passive, &create.try_into()?, queues, events.sink(call.session), vendor)?;
    output.attr = call.describe(&qp, |qp| qp.describe(call.passive, None))?.into();
    output.h_qp = qp.handle().to_raw();
    Ok(())
}

pub(crate) fn query(
    call: &Call<'_>,
    input: &QueryQpIn,
    output: &mut QueryQpOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    output.attr = call.session.instance.query_qp(call.passive, input.h_qp, vendor)?.into();
    Ok(())
}

pub(crate) fn modify(
    call: &Call<'_>,
    input: &ModifyQpIn,
    _: &mut VendorStatusOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    let qp = call.lookup::<Qp>(input.h_qp)?;
    let qp_type = qp.hold_ordinary()?.info.qp_type;
    let own_port = || Ok(qp.query(call.passive, None)?.0.primary_port);
    let change = input.modify_attr.to_transition(qp_type, own_port)?;
    call.file.may_modify_qp(qp_type, &change)?;
    qp.modify(call.passive, &change, vendor)
}

pub(crate) fn destroy(call: &Call<'_>, input: &DestroyQpIn, _: &mut StatusOut) -> Result<()> {
    call.destroy::<Qp>(input.h_qp)
}

pub(crate) fn attach(
    call: &Call<'_>,
    input: &AttachMcastIn,
    output: &mut AttachMcastOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    let qp = call.lookup::<Qp>(input.h_qp)?;
    output.h_attach =
        qp.attach(call.passive, Gid(input.mgid), input.mlid.get(), vendor)?.handle().to_raw();
    Ok(())
}

pub(crate) fn detach(call: &Call<'_>, input: &DetachMcastIn, _: &mut StatusOut) -> Result<()> {
    call.destroy::<Attachment>(input.h_attach)
}
