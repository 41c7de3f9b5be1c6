//! Shared receive queues.

use access_layer::resource::{Pd, Srq};
use ibal_abi::request::*;
use verbs::{Result, Vendor};

use crate::call::Call;
use crate::callbacks::Callbacks;

pub(crate) fn create(
    call: &Call<'_>,
    input: &CreateSrqIn,
    output: &mut CreateSrqOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    let events =
        Callbacks::new(input.context, (input.ev_notify != 0).then_some(MiscRecordType::SrqError));
    let pd = call.lookup::<Pd>(input.h_pd)?;
    let srq =
        pd.create_srq(call.passive, &(&input.srq_attr).into(), events.sink(call.session), vendor)?;
    output.h_srq = srq.handle().to_raw();
    Ok(())
}

pub(crate) fn query(
    call: &Call<'_>,
    input: &QuerySrqIn,
    output: &mut QuerySrqOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    output.srq_attr = (&call.lookup::<Srq>(input.h_srq)?.query(call.passive, vendor)?).into();
    Ok(())
}

pub(crate) fn modify(
    call: &Call<'_>,
    input: &ModifySrqIn,
    _: &mut VendorStatusOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    call.lookup::<Srq>(input.h_srq)?.modify(
        call.passive,
        &input.srq_attr.with_mask(input.srq_attr_mask)?,
        vendor,
    )
}

pub(crate) fn destroy(call: &Call<'_>, input: &DestroySrqIn, _: &mut StatusOut) -> Result<()> {
    call.destroy::<Srq>(input.h_srq)
}
