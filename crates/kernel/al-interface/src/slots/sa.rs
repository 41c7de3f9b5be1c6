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
use ibal_abi::raw::UserQuery;
use ibal_abi::{Be16, Be64};
use verbs::{Gid, Guid, LinkState, OrNoMemory, Result, Status};
use zerocopy::FromBytes;

use super::guid;
use crate::TAG;
use crate::edge::Edge;
use crate::foreign::{Callback, Ptr, bytes, try_passive};
use crate::node::Node;

/// Lets a caller that has asked for `IB_FLAGS_SYNC` wait for its callback.
pub(super) struct Waiter(Option<(Passive, Arc<Event>)>);

/// Travels with the callback, and releases the waiter when it is dropped.
pub(super) struct Release(Option<Arc<Event>>);

impl Drop for Release {
    fn drop(&mut self) {
        self.0.take().inspect(|event| event.set());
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
    pub(super) fn send<K: Kind>(self, unsent: Unsent<K>, handle: Ptr<u64>) -> Result<()> {
        handle.write(unsent.object.handle().to_raw());
        unsent.start().inspect_err(|_| handle.write(0))?;
        self.0.inspect(|(passive, event)| event.wait(*passive));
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

fn question(request: &QueryReq) -> Result<SaMad> {
    fn input<T: FromBytes>(request: &QueryReq) -> Result<T> {
        Ptr::at(request.p_query_input).get().ok_or(Status::InvalidSetting)
    }
    let query =
        match request.query_type {
            0 => {
                let user: UserQuery = input(request)?;
                // Most requests without components need no attribute, and then the pointer means nothing.
                if user.comp_mask == 0 && user.method != Method::SET.0 {
                    return user.request(&[0; DATA_SIZE]);
                }
                return user.request(bytes(&user.p_attr, user.attr_size));
            }
            1 => Query::AllServices,
            2 => Query::ServicesByName(input(request)?),
            3 => Query::ServicesById(input::<Be64>(request)?.get()),
            4 => Query::ClassPortInfo,
            5 => Query::NodeByGuid(input::<Be64>(request)?.get()),
            6 => Query::PortByLid(input::<Be16>(request)?.get()),
            9 => input(request)
                .map(|[from, to]: [Be64; 2]| Query::PathByGuids(from.get(), to.get()))?,
            10 => input(request).map(|[from, to]: [Gid; 2]| Query::PathByGids(from, to))?,
            11 => input(request)
                .map(|[from, to]: [Be16; 2]| Query::PathByLids(from.get(), to.get()))?,
            // Types 7 and 8 have names in the original, which does not serve them either.
            _ => return Err(Status::Error),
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
    request: Ptr<QueryReq>,
    h_query: Ptr<u64>,
) -> Result<()> {
    let ((instance, node), request) = (edge.find::<Instance>(h_al)?, request.read()?);
    let (callback, elements) = (Callback::required(request.pfn_query_cb)?, edge.elements.clone());
    let (waiter, release) = Waiter::new(request.flags, Status::Unsupported)?;
    let QueryReq { query_context, query_type, .. } = request;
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
    let (question, port) = (question(&request)?, active_port(edge, request.port_guid)?);
    waiter.send(instance.sa_request(port, &question, retry, done)?, h_query)
}

pub(crate) fn cancel(edge: &Edge, _h_al: u64, h_query: u64) {
    if let Ok(request) = edge.lookup::<SaRequest>(h_query) {
        request.cancel();
    }
}

pub(crate) fn register(
    edge: &Edge,
    h_al: u64,
    request: Ptr<RegSvcReq>,
    h_service: Ptr<u64>,
) -> Result<()> {
    let ((instance, parent), request) = (edge.find::<Instance>(h_al)?, request.read()?);
    h_service.required()?;
    let callback = Callback::required(request.pfn_reg_svc_cb)?;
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
