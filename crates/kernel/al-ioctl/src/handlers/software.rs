//! What only the software adapter gives a program: rings, type 2 windows, and the causes of failures.

use access_layer::resource::{Pd, Qp, Range};
use complib_kmode::Passive;
use ibal_abi::request::*;
use verbs::{Cause, Result, Status, WindowType};

use crate::call::Call;
use crate::shape::Reply;
use crate::{Buffers, File};

pub(crate) fn map_ring(call: &Call<'_>, input: &MapRingIn, _: &mut StatusOut) -> Result<()> {
    let lock = |address, length, writable| call.lock(address, length, writable);
    let range = Range { address: input.address, length: input.length };
    call.session.instance.map_ring(call.passive, input.handle, &lock, range)
}

pub(crate) fn doorbell(call: &Call<'_>, input: &HandleIn, output: &mut DoorbellOut) -> Result<()> {
    output.is_held = call.session.instance.ring_doorbell(input.handle)?.into();
    Ok(())
}

pub(crate) fn create_type2_window(
    call: &Call<'_>,
    input: &HandleIn,
    output: &mut CreateType2MwOut,
) -> Result<()> {
    let mw = call.lookup::<Pd>(input.handle)?.create_mw(call.passive, WindowType::Type2, None)?;
    output.rkey = call.describe(&mw, |mw| mw.rkey(call.passive, None))?;
    output.h_mw = mw.handle().to_raw();
    Ok(())
}

fn encode(cause: Option<Cause>, output: &mut CauseOut) {
    (output.code, output.fields) = cause.map(Cause::to_raw).unwrap_or_default();
}

pub(crate) fn qp_cause(call: &Call<'_>, input: &HandleIn, output: &mut CauseOut) -> Result<()> {
    encode(call.lookup::<Qp>(input.handle)?.cause()?, output);
    Ok(())
}

/// It needs no bound file, so that it can explain a BIND.
pub(crate) fn take_refusal(
    _: Passive,
    _: &File,
    input: &TakeRefusalIn,
    mut buffers: Buffers<'_>,
) -> Reply {
    let mut output = CauseOut::default();
    encode(Status::from_raw(input.status).and_then(verbs::take_cause), &mut output);
    buffers.reply(&output, 0)
}
