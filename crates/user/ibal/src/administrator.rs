//! The subnet administrator: paths, nodes, services and multicast groups.

use std::sync::Arc;
use std::time::Duration;

use iba::mad::sa::requests::{self as sa, Query};
use iba::mad::sa::{McMemberRecord, NodeRecord, PathRecord, SaMad, ServiceRecord};
use iba::mad::{Attribute, Method};
use iba::{Gid, Guid, PortNumber};
use ibal_abi::Request;
use ibal_abi::request::SendSaReq;
use ibal_sys::{File, Pending, UnfetchedMad};

use crate::management::millis;
use crate::monitor::Monitor;
use crate::session::Session;
use crate::{Adapter, Error, IncomingMad, Result, lock};

/// A request's handle, and the wait for its response.
type Started = (u64, Pending<UnfetchedMad>);

/// A port's way to its subnet administrator, wherever that is at the time.
///
/// A response with a status of its own gives [`Error::MadStatus`].
#[derive(Clone)]
pub struct SubnetAdministrator {
    session: Arc<Session>,
    port: Guid,
    gid: Gid,
    timeout: Duration,
    retries: u32,
}

impl Adapter {
    /// The administrator of a port's subnet. Each request is tried five times, a second apart.
    pub fn subnet_administrator(&self, port: PortNumber) -> Result<SubnetAdministrator> {
        let info = self.port(port)?;
        // A port has no prefix until a manager has set one.
        let prefix = info.gids.first().map(|gid| gid.prefix()).filter(|&prefix| prefix != 0);
        Ok(SubnetAdministrator {
            session: self.object.session.clone(),
            port: info.attr.guid,
            gid: Gid::new(prefix.unwrap_or(Gid::DEFAULT_PREFIX), info.attr.guid),
            timeout: Duration::from_secs(1),
            retries: 4,
        })
    }
}

impl SubnetAdministrator {
    /// Gives each request `retries` + 1 attempts of `timeout` each.
    #[must_use]
    pub fn patience(self, timeout: Duration, retries: u32) -> Self {
        Self { timeout, retries, ..self }
    }

    /// The GID of the asking port.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// Sends any request. Only its method, attribute, component mask and record are used.
    pub fn start(&self, request: &SaMad) -> Result<PendingQuery> {
        Ok(self.pending_query(self.session.start_detached(self.send(request))?))
    }

    /// Sends a request and waits for the response, which needs no other thread.
    fn exchange(&self, request: &SaMad) -> Result<IncomingMad> {
        self.pending_query(self.send(request)(&self.session.main)?).wait()
    }

    /// The call that sends `request`, for any thread to make.
    fn send(&self, request: &SaMad) -> impl FnOnce(&File) -> ibal_sys::Result<Started> + use<> {
        let (port, request, timeout_ms, retries) =
            (self.port, *request, millis(self.timeout), self.retries);
        move |file| file.send_sa_request(port, &request, timeout_ms, retries)
    }

    fn pending_query(&self, (handle, pending): Started) -> PendingQuery {
        PendingQuery { session: self.session.clone(), handle, pending: Some(pending) }
    }

    /// Sends any request, and gives the records of the response.
    pub fn request<R: Attribute>(&self, request: &SaMad) -> Result<Vec<R>> {
        Ok(sa::records(self.exchange(request)?.bytes()).collect())
    }

    /// Asks one of the usual questions. `R` is the record that [`Query`] names for it.
    pub fn query<R: Attribute>(&self, query: Query) -> Result<Vec<R>> {
        let request = query.request();
        if request.header.attribute_id != R::ID {
            return Err(Error::InvalidArgument("the query is about another kind of record"));
        }
        self.request(&request)
    }

    /// Every record of one kind.
    pub fn table<R: Attribute>(&self) -> Result<Vec<R>> {
        self.request(&SaMad::request(Method::GET_TABLE, 0, &R::new_zeroed()))
    }

    /// Every port of every node.
    pub fn nodes(&self) -> Result<Vec<NodeRecord>> {
        self.table()
    }

    /// The path from this port to another, or `None` if the administrator knows none.
    pub fn path_to(&self, destination: Gid) -> Result<Option<PathRecord>> {
        Ok(self.query(Query::PathByGids(self.gid, destination))?.first().copied())
    }

    /// As [`Self::path_to`], for a port in this subnet.
    pub fn path_to_port(&self, destination: Guid) -> Result<Option<PathRecord>> {
        self.path_to(Gid::new(self.gid.prefix(), destination))
    }

    /// Like [`Self::path_to_port`], as a future. Dropping that cancels the request.
    pub async fn path_to_port_async(&self, destination: Guid) -> Result<Option<PathRecord>> {
        let query = Query::PathByGids(self.gid, Gid::new(self.gid.prefix(), destination));
        let response = self.start(&query.request())?.wait_async().await?;
        Ok(sa::records(response.bytes()).next())
    }

    /// Joins a group that exists. `join_state` holds bits such as [`McMemberRecord::FULL_MEMBER`].
    ///
    /// To receive, [attach](crate::QueuePair::attach) a queue pair to the membership's MGID and MLID.
    pub fn join(&self, mgid: Gid, join_state: u8) -> Result<Membership> {
        let mut member = McMemberRecord::default();
        member.mgid = mgid;
        member.set_join_state(join_state);
        self.set_member(member, false)
    }

    /// Joins a group as a full member, and creates it as `group` defines it if it does not exist.
    ///
    /// The administrator chooses an MGID, MTU, rate or lifetime that is 0.
    pub fn create_group(&self, group: &McMemberRecord) -> Result<Membership> {
        let mut member = *group;
        member.set_join_state(McMemberRecord::FULL_MEMBER);
        self.set_member(member, true)
    }

    fn set_member(&self, mut member: McMemberRecord, create: bool) -> Result<Membership> {
        member.port_gid = self.gid;
        let record: McMemberRecord = self.set(&sa::join(&member, create))?;
        // The answer has the join state of all the port's clients.
        member.mgid = record.mgid;
        Ok(Enrolment { record, administrator: self.clone(), delete: Some(sa::leave(&member)) })
    }

    /// Offers a service at this port, whose GID is filled in. A lease of 0, the default, stands for one with no end.
    pub fn register_service(&self, service: &ServiceRecord) -> Result<ServiceRegistration> {
        let mut service = ServiceRecord { gid: self.gid, ..*service };
        // The administrator would take the record, and let it expire at once.
        if service.lease_seconds == 0 {
            service.lease_seconds.set(u32::MAX);
        }
        let record = self.set(&sa::register(&service, ServiceRecord::DATA))?;
        Ok(Enrolment {
            record,
            administrator: self.clone(),
            delete: Some(sa::unregister(&service)),
        })
    }

    fn set<R: Attribute>(&self, request: &SaMad) -> Result<R> {
        self.request(request)?.first().copied().ok_or(Error::BadAnswer(SendSaReq::NAME))
    }
}

/// A request that the administrator may not have answered yet. Dropping it cancels it.
pub struct PendingQuery {
    session: Arc<Session>,
    handle: u64,
    /// Taken by `wait` or by the drop.
    pending: Option<Pending<UnfetchedMad>>,
}

impl PendingQuery {
    /// Makes [`Self::wait`] fail with [`Status::Canceled`](crate::Status::Canceled), unless the answer has come.
    pub fn cancel(&self) -> Result<()> {
        Ok(self.session.main.cancel_sa_request(self.handle)?)
    }

    /// The response. The driver ends the wait after the last attempt.
    pub fn wait(mut self) -> Result<IncomingMad> {
        self.finish()
    }

    /// Like [`Self::wait`], as a future. One thread waits for all of an instance's, in the order of their first polls.
    pub async fn wait_async(mut self) -> Result<IncomingMad> {
        let answer = Arc::new(Monitor::new(None));
        let (mut pending, slot) = (self.take_pending(), answer.clone());
        // The thread must not keep the instance open.
        let session = Arc::downgrade(&self.session);
        let _unless_answered = CancelOnDrop(&self);
        lock(&self.session.query_thread).submit(move || {
            let response = pending.wait(Duration::MAX);
            let response = session.upgrade().map(|session| fetch(&session, response));
            slot.update(|slot| *slot = response);
        })?;
        answer.until(Option::take).await
    }

    fn take_pending(&mut self) -> Pending<UnfetchedMad> {
        self.pending.take().expect("a query is finished only once")
    }

    fn finish(&mut self) -> Result<IncomingMad> {
        let response = self.take_pending().wait(Duration::MAX);
        fetch(&self.session, response)
    }
}

fn fetch(
    session: &Session,
    response: ibal_sys::Result<Option<UnfetchedMad>>,
) -> Result<IncomingMad> {
    let response = session.main.fetch_mad(response?.expect("the wait has no time limit"))?;
    match response.mad().header.status.get() {
        0 => Ok(response),
        status => Err(Error::MadStatus(status)),
    }
}

struct CancelOnDrop<'a>(&'a PendingQuery);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        // If this fails, the request ends with its last attempt.
        let _ = self.0.cancel();
    }
}

impl Drop for PendingQuery {
    fn drop(&mut self) {
        // A response that has come is fetched, since the driver would keep it until the instance ends.
        if self.pending.is_some() && self.cancel().is_ok() {
            let _ = self.finish();
        }
    }
}

/// A port's place in a multicast group. The port stays in the group until its last client has left.
pub type Membership = Enrolment<McMemberRecord>;
/// A service that a port offers.
pub type ServiceRegistration = Enrolment<ServiceRecord>;

/// A record that has been set at the administrator.
#[must_use = "dropping it deletes the record"]
pub struct Enrolment<R> {
    /// The record, as the administrator has completed it.
    pub record: R,
    administrator: SubnetAdministrator,
    delete: Option<SaMad>,
}

impl<R> Enrolment<R> {
    /// Deletes the record, and says how that went.
    pub fn end(mut self) -> Result<()> {
        self.delete()
    }

    fn delete(&mut self) -> Result<()> {
        self.delete.take().map_or(Ok(()), |delete| self.administrator.exchange(&delete).map(drop))
    }
}

impl<R> Drop for Enrolment<R> {
    fn drop(&mut self) {
        // Nobody is left to hear of a failure, so a missing administrator is not waited for.
        self.administrator.retries = 0;
        let _ = self.delete();
    }
}
