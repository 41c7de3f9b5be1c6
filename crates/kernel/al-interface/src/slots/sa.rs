//! Queries of the subnet administrator, and service registrations.

use access_layer::mad::{Incoming, Retry};
use access_layer::object::{Instance, Kind};
use access_layer::sa::{Answer, SaRequest, Unsent};
use al_abi::{FLAGS_SYNC, QueryRec, QueryReq, RegSvcRec, RegSvcReq};
use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use complib_kmode::sync::Event;
use iba::mad::sa::requests::Query;
use iba::mad::sa::{DATA_SIZE, SaMad};
use iba::mad::{MAD_SIZE, Method};
use ibal_abi::{Be16, Be64};
use verbs::{Guid, LinkState, OrNoMemory, Result, Status};
use zerocopy::FromBytes;

use super::guid;
use crate::TAG;
use crate::edge::Edge;
use crate::foreign::{In, Out, QueryInput, Snapshot, try_passive};
use crate::node::Node;

/// Lets a caller that has asked for `IB_FLAGS_SYNC` wait for its callback.
pub(super) struct Waiter(Option<(Passive, Arc<Event>)>);

/// Travels with the callback, and releases the waiter when it is dropped.
pub(super) struct Release(Option<Arc<Event>>);

impl Drop for Release {
    fn drop(&mut self) {
        if let Some(event) = &self.0 {
            event.set();
        }
    }
}

impl Waiter {
    /// A caller that asks to wait and cannot gets `refusal`, which in the original varies by call.
    pub(super) fn new(flags: u32, refusal: Status) -> Result<(Self, Release)> {
        if flags & FLAGS_SYNC == 0 {
            return Ok((Self(None), Release(None)));
        }
        let passive = try_passive().ok_or(refusal)?;
        let event = Arc::try_new(TAG, Event::new()).or_no_memory()?;
        Ok((Self(Some((passive, event.clone()))), Release(Some(event))))
    }

    /// Sends a request, whose handle the client has before any answer. Its timeout ends the wait.
    pub(super) fn send<K: Kind>(self, unsent: Unsent<K>, handle: Out<u64>) -> Result<()> {
        handle.write(unsent.object.handle().to_raw());
        unsent.start().inspect_err(|_| handle.write(0))?;
        if let Some((passive, event)) = self.0 {
            event.wait(passive);
        }
        Ok(())
    }
}

/// The port that a request is to leave by. As in the original, one that is not active counts as unknown.
pub(super) fn active_port(edge: &Edge, port_guid: Be64) -> Result<Guid> {
    let port = edge.layer.mad_port(guid(port_guid.get())?).ok_or(Status::InvalidGuid)?;
    let state = port.device.attributes().port(port.number)?.attr.link_state;
    match state {
        LinkState::Active | LinkState::ActiveDefer => Ok(port.guid),
        LinkState::Down | LinkState::Init | LinkState::Armed => Err(Status::InvalidGuid),
    }
}

/// The handle in the record of a join or a registration. One that has failed destroys itself, and has none.
pub(super) fn handle_after(answer: &Answer, node: &Node) -> u64 {
    if answer.result.is_ok() { node.handle() } else { 0 }
}

/// The status in the administrator's response, or 0.
pub(super) fn remote_status(answer: &Answer) -> Be16 {
    answer.response.as_ref().map(|response| response.mad().header.status).unwrap_or_default()
}

fn request_mad(request: &Snapshot<QueryReq>) -> Result<SaMad> {
    fn read<T: FromBytes>(input: In<T>) -> Result<T> {
        input.get().ok_or(Status::InvalidSetting)
    }
    let query = match request.p_query_input().ok_or(Status::Error)? {
        QueryInput::UserDefined(input) => {
            let user = input.snapshot().or(Err(Status::InvalidSetting))?;
            // Most requests without components need no attribute, and then the pointer means nothing.
            if user.comp_mask == 0 && user.method != Method::SET.0 {
                return user.request(&[0; DATA_SIZE]);
            }
            return user.request(user.p_attr());
        }
        QueryInput::AllServices => Query::AllServices,
        QueryInput::ServicesByName(name) => Query::ServicesByName(read(name)?),
        QueryInput::ServicesById(id) => Query::ServicesById(read(id)?.get()),
        QueryInput::ClassPortInfo => Query::ClassPortInfo,
        QueryInput::NodeByGuid(guid) => Query::NodeByGuid(read(guid)?.get()),
        QueryInput::PortByLid(lid) => Query::PortByLid(read(lid)?.get()),
        QueryInput::PathByGuids(pair) => {
            read(pair).map(|[from, to]| Query::PathByGuids(from.get(), to.get()))?
        }
        QueryInput::PathByGids(pair) => read(pair).map(|[from, to]| Query::PathByGids(from, to))?,
        QueryInput::PathByLids(pair) => {
            read(pair).map(|[from, to]| Query::PathByLids(from.get(), to.get()))?
        }
    };
    Ok(query.request())
}

/// The response to anything but a request for a table has one record, and need not give its size.
fn record_count(response: &Incoming) -> u32 {
    let mad: &SaMad = response.mad().view();
    if !matches!(mad.header.method, Method::GET_TABLE_RESPONSE | Method::GET_MULTI_RESPONSE) {
        return 1;
    }
    let data = response.bytes().len().saturating_sub(MAD_SIZE - DATA_SIZE);
    data.checked_div(8 * usize::from(mad.sa.attribute_offset.get())).unwrap_or(0) as u32
}

pub(crate) fn query(
    edge: &Edge,
    h_al: u64,
    request: In<QueryReq>,
    h_query: Out<u64>,
) -> Result<()> {
    let ((instance, node), request) = (edge.find::<Instance>(h_al)?, request.snapshot()?);
    let (callback, elements) =
        (request.pfn_query_cb().ok_or(Status::InvalidSetting)?, edge.elements.clone());
    let (waiter, release) = Waiter::new(request.flags, Status::Unsupported)?;
    let QueryReq { query_context, query_type, .. } = *request;
    let done = move |Answer { mut result, response }| {
        let mut record = QueryRec { query_context, query_type, ..QueryRec::default() };
        if let Some(response) = response {
            match elements.receive(&node.client, &response, (0, 0)) {
                Ok(element) => record.p_result_mad = element,
                Err(status) => result = Err(status),
            }
            record.result_cnt = result.map_or(0, |()| record_count(&response));
        }
        record.status = Status::code_of(&result);
        callback.report_at_dispatch(&mut record);
        drop(release);
    };
    let retry = Retry::from_raw(request.timeout_ms, request.retry_cnt);
    let (mad, port) = (request_mad(&request)?, active_port(edge, request.port_guid)?);
    waiter.send(instance.sa_request(port, &mad, retry, done)?, h_query)
}

pub(crate) fn cancel(edge: &Edge, _h_al: u64, h_query: u64) {
    if let Ok(request) = edge.lookup::<SaRequest>(h_query) {
        request.cancel();
    }
}

pub(crate) fn register(
    edge: &Edge,
    h_al: u64,
    request: In<RegSvcReq>,
    h_service: Out<u64>,
) -> Result<()> {
    let ((instance, parent), request) = (edge.find::<Instance>(h_al)?, request.snapshot()?);
    h_service.required()?;
    let callback = request.pfn_reg_svc_cb().ok_or(Status::InvalidSetting)?;
    let (waiter, release) = Waiter::new(request.flags, Status::InvalidSetting)?;
    let node = Node::under(&parent, request.svc_context)?;
    let (own, asked) = (node.clone(), request.svc_rec);
    let done = move |answer: Answer| {
        callback.report_at_dispatch(&mut RegSvcRec {
            svc_context: own.context,
            h_reg_svc: handle_after(&answer, &own),
            req_status: Status::code_of(&answer.result),
            resp_status: remote_status(&answer),
            svc_rec: answer.records().next().unwrap_or(asked),
            ..RegSvcRec::default()
        });
        drop(release);
    };
    let retry = Retry::from_raw(request.timeout_ms, request.retry_cnt);
    let (port, mask) = (active_port(edge, request.port_guid)?, request.svc_data_mask.get());
    let unsent = instance.register_service(port, &asked, mask, retry, done)?;
    Node::bind(&node, &unsent.object);
    waiter.send(unsent, h_service)
}
