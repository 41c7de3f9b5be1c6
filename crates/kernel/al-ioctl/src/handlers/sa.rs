//! Requests to the subnet administrator.

use access_layer::mad::Retry;
use access_layer::object::{Instance, Ref};
use access_layer::sa::{Answer, Client, Plan, SaRequest};
use complib_kmode::mem::{Arc, Box};
use complib_kmode::sync::SpinLock;
use ibal_abi::request::*;
use ibal_abi::{HasStatus, ntstatus};
use verbs::{OrNoMemory, Result, Status};
use zerocopy::IntoBytes;

use crate::call::{Call, guid};
use crate::received_mad::ReceivedMad;
use crate::shape::{Reply, Results, done};
use crate::{Buffers, Outcome, PendedRequest, TAG};

/// The ioctl that waits for an answer.
struct Waiter {
    instance: Ref<Instance>,
    request: SpinLock<Option<Box<dyn PendedRequest>>>,
}

impl Waiter {
    fn answer(&self, Answer { mut result, response }: Answer) {
        let Some(mut request) = self.request.with(Option::take) else { return };
        // A process that has cancelled the ioctl would never fetch the response.
        if !request.unmark_cancelable() {
            return;
        }
        let mut output = SendSaReqOut::default();
        let keep = |response| ReceivedMad::keep(&self.instance.hold()?, response, (0, 0), None);
        match response.map(keep) {
            Some(Ok(kept)) => (output.h_resp, output.resp_size) = kept,
            Some(Err(status)) => result = Err(status),
            None => {}
        }
        output.set_status(result);
        request.complete(ntstatus::SUCCESS, output.as_bytes());
    }
}

fn plan(call: &Call<'_>, input: &SendSaReqIn, waiter: &Arc<Waiter>) -> Result<Plan> {
    let port = guid(input.port_guid)?;
    let client = Client::of(&call.file.server.layer, port)?;
    let mut request = input.sa_req.request(&input.attr)?;
    call.file.may_ask_administrator(port, &request)?;
    let requester = call.file.server.requesters.number(call.passive, call.session.process)?;
    request.header.transaction_id.set(u64::from(requester) << 32);
    let retry = Retry::from_raw(input.timeout_ms, input.retry_cnt);
    let (session, waiter) = (call.session, waiter.clone());
    let done = move |answer| waiter.answer(answer);
    session.joins.plan(call.passive, &session.instance, &client, request, retry, done)
}

/// Reports through the caller's two pointers, and then waits for the answer.
pub(crate) fn request(call: &mut Call<'_>, input: &SendSaReqIn, _: Buffers<'_>) -> Reply {
    let results = Results::clear::<SendSaReq>(call, input.p_status, input.ph_sa_req)?;
    let waiter = Waiter { instance: call.session.instance.clone(), request: SpinLock::new(None) };
    let (plan, waiter) = (Arc::try_new(TAG, waiter).or_no_memory())
        .and_then(|waiter| Ok((plan(call, input, &waiter)?, waiter)))
        .map_err(|reason| results.fail(call, reason, ntstatus::INVALID_PARAMETER))?;
    let cancel = if let Plan::Ask(unsent) = &plan { unsent.object.handle().to_raw() } else { 0 };
    let pended = (results.succeed(call, cancel))
        .and_then(|()| call.pend())
        .map_err(|error| results.fail(call, Status::InsufficientResources, error))?;
    waiter.request.with(|request| *request = Some(pended));
    match plan {
        Plan::Confirm(response) => {
            waiter.answer(Answer { result: Ok(()), response: Some(response) })
        }
        Plan::Ask(unsent) => {
            if let Err(reason) = unsent.start() {
                waiter.answer(Answer { result: Err(reason), response: None });
            }
        }
    }
    Ok(Outcome::Pended)
}

pub(crate) fn cancel(call: &mut Call<'_>, input: &CancelSaReqIn, _: Buffers<'_>) -> Reply {
    // One that has ended meanwhile is no error.
    if let Ok(request) = call.lookup::<SaRequest>(input.h_sa_req) {
        request.cancel();
    }
    done(0)
}
