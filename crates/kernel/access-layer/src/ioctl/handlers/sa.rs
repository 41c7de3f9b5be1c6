//! Requests to the subnet administrator.

use complib_kmode::mem::{Arc, Box};
use complib_kmode::sync::SpinLock;
use iba::mad::sa::McMemberRecord;
use iba::mad::{Method, overlay_mut, status};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, ntstatus};
use verbs::{OrNoMemory, Result, Status};
use zerocopy::{IntoBytes, transmute_ref};

use crate::ioctl::call::{Call, guid};
use crate::ioctl::shape::{Reply, Results, done};
use crate::ioctl::unfetched::Unfetched;
use crate::ioctl::{Buffers, Outcome, PendedRequest, TAG};
use crate::mad::{Incoming, Retry};
use crate::object::{Instance, Ref};
use crate::sa::{Answer, Client, Lease, Member, SaRequest, Unsent};

/// The ioctl that waits for an answer.
struct Waiter {
    instance: Ref<Instance>,
    request: SpinLock<Option<Box<dyn PendedRequest>>>,
}

impl Waiter {
    fn answer(&self, Answer { mut result, response }: Answer) {
        let Some(mut request) = self.request.with(Option::take) else { return };
        // A process that has cancelled the ioctl would never fetch the response.
        if !request.claim() {
            return;
        }
        let mut output = SendSaReqOut::default();
        let keep = |response| Unfetched::keep(&self.instance.hold()?, response, (0, 0), None);
        match response.map(keep) {
            Some(Ok(kept)) => (output.h_resp, output.resp_size) = kept,
            Some(Err(status)) => result = Err(status),
            None => {}
        }
        output.set_status(result);
        request.complete(ntstatus::SUCCESS, output.as_bytes());
    }
}

/// The lease of a join that has no answer yet. It is released if the join is never sent.
struct Unsettled(Option<Arc<Lease>>);

impl Unsettled {
    fn settle(mut self, answer: &Answer) {
        self.0.take().inspect(|lease| Lease::settle(lease, answer));
    }
}

impl Drop for Unsettled {
    fn drop(&mut self) {
        self.0.take().inspect(|lease| lease.release());
    }
}

enum Plan {
    Ask(Unsent<SaRequest>),
    /// A leave of what others on the port still hold.
    Confirm(Incoming),
}

fn plan(call: &Call<'_>, input: &SendSaReqIn, waiter: &Arc<Waiter>) -> Result<Plan> {
    let (port, retry) =
        (guid(input.port_guid)?, Retry::from_raw(input.timeout_ms, input.retry_cnt));
    let client = Client::of(&call.file.layer, port)?;
    let mut request = input.sa_req.request(&input.attr)?;
    if retry.timeout.is_zero() {
        return Err(Status::InvalidSetting);
    }
    let mut lease = None;
    match (Member::of(&client, &request), request.header.method) {
        (Some(_), Method::SET) => {
            let quotas = call.session.instance.quotas();
            lease = Some(call.session.joins.add(call.passive, quotas, &client, &request)?)
        }
        (Some(member), Method::DELETE) if member.join_state != 0 => {
            call.session.joins.remove(call.passive, &member);
            let unheld = client.unheld(&member);
            if unheld == 0 {
                request.header.respond(status::SUCCESS);
                return Incoming::made_up(transmute_ref!(&request)).map(Plan::Confirm);
            }
            overlay_mut::<McMemberRecord, _>(&mut request.data).set_join_state(unheld);
        }
        _ => {}
    }
    let (waiter, lease) = (waiter.clone(), Unsettled(lease));
    let unsent = call.session.instance.sa_request(port, &request, retry, move |answer| {
        lease.settle(&answer);
        waiter.answer(answer);
    });
    unsent.map(Plan::Ask)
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
        .and_then(|()| call.caller.pend(call.passive))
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
