//! Address vectors.

use access_layer::resource::{Av, Pd};
use ibal_abi::request::*;
use verbs::{Result, Vendor};

use crate::call::Call;

pub(crate) fn create(
    call: &Call<'_>,
    input: &CreateAvIn,
    output: &mut CreateAvOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    let pd = call.lookup::<Pd>(input.h_pd)?;
    output.h_av = pd.create_av(&(&input.attr).try_into()?, vendor)?.handle().to_raw();
    Ok(())
}

pub(crate) fn query(
    call: &Call<'_>,
    input: &QueryAvIn,
    output: &mut QueryAvOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    output.attr = (&call.lookup::<Av>(input.h_av)?.query(vendor)?).into();
    Ok(())
}

pub(crate) fn modify(
    call: &Call<'_>,
    input: &ModifyAvIn,
    _: &mut VendorStatusOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    call.lookup::<Av>(input.h_av)?.modify(&(&input.attr).try_into()?, vendor)
}

pub(crate) fn destroy(call: &Call<'_>, input: &DestroyAvIn, _: &mut StatusOut) -> Result<()> {
    call.destroy::<Av>(input.h_av)
}
