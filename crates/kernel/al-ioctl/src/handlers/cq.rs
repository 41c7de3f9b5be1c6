//! Completion queues.

use access_layer::resource::{Ca, Cq};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, ntstatus, raw};
use verbs::{Notify, Result, Status, Vendor};
use zerocopy::IntoBytes;

use crate::Buffers;
use crate::call::Call;
use crate::callbacks::Callbacks;
use crate::shape::{Reply, refuse};

const ENTRY: usize = size_of::<raw::Wc>();

pub(crate) fn create(
    call: &Call<'_>,
    input: &CreateCqIn,
    output: &mut CreateCqOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    let ca = call.lookup::<Ca>(input.h_ca)?;
    let callbacks = Callbacks {
        context: input.context,
        events: (input.ev_notify != 0).then_some(MiscRecordType::CqError),
        wait_object: (input.h_wait_obj != 0)
            .then(|| call.caller.event(call.passive, input.h_wait_obj))
            .transpose()?,
    };
    let cq = ca.create_cq(call.passive, input.size, callbacks.sink(call.session), vendor)?;
    output.size = call.describe(&cq, |cq| cq.size(call.passive, None))?;
    output.h_cq = cq.handle().to_raw();
    Ok(())
}

pub(crate) fn query(
    call: &Call<'_>,
    input: &QueryCqIn,
    output: &mut QueryCqOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    output.size = call.lookup::<Cq>(input.h_cq)?.size(call.passive, vendor)?;
    Ok(())
}

pub(crate) fn resize(
    call: &Call<'_>,
    input: &ModifyCqIn,
    output: &mut ModifyCqOut,
    vendor: Vendor<'_>,
) -> Result<()> {
    output.size = call.lookup::<Cq>(input.h_cq)?.resize(call.passive, input.size, vendor)?;
    Ok(())
}

pub(crate) fn destroy(call: &Call<'_>, input: &DestroyCqIn, _: &mut StatusOut) -> Result<()> {
    call.destroy::<Cq>(input.h_cq)
}

pub(crate) fn peek(call: &Call<'_>, input: &PeekCqIn, output: &mut PeekCqOut) -> Result<()> {
    output.n_cqes = call.lookup::<Cq>(input.h_cq)?.hold()?.peek()?;
    Ok(())
}

pub(crate) fn arm(call: &Call<'_>, input: &RearmCqIn, _: &mut StatusOut) -> Result<()> {
    call.lookup::<Cq>(input.h_cq)?.hold()?.arm(if input.solicited != 0 {
        Notify::Solicited
    } else {
        Notify::Next
    })
}

pub(crate) fn arm_count(call: &Call<'_>, input: &RearmNCqIn, _: &mut StatusOut) -> Result<()> {
    call.lookup::<Cq>(input.h_cq)?.hold()?.arm(Notify::Count(input.n_cqes))
}

pub(crate) fn poll(call: &mut Call<'_>, input: &PollCqIn, mut buffers: Buffers<'_>) -> Reply {
    let room = buffers.after::<PollCqOut>();
    if input.num_wc == 0 || room.len() != input.num_wc as usize * ENTRY {
        return refuse(
            "POLL_CQ",
            "the output does not have the size of its entries",
            ntstatus::INVALID_PARAMETER,
        );
    }
    let mut output = PollCqOut::default();
    let result = call.lookup::<Cq>(input.h_cq).and_then(|cq| {
        let cq = cq.hold()?;
        for entry in room.as_chunks_mut::<ENTRY>().0 {
            entry.copy_from_slice(raw::Wc::from(&cq.poll()?.ok_or(Status::NotFound)?).as_bytes());
            output.num_wc += 1;
        }
        Ok(())
    });
    // Entries that have been taken are returned, whatever stopped the loop. An error comes again next time.
    output.set_status(if output.num_wc == 0 { result } else { Ok(()) });
    buffers.reply(&output, output.num_wc as usize * ENTRY)
}
