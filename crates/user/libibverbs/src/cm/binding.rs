//! An ID's addresses: binding, listening, and resolving a peer's.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use iba::ibat::LookupError;
use iba::mad::cm::ip::IpHeader;
use iba::mad::sa::{Selected, Selector};
use iba::verbs::Status;
use ibal_abi::request::{CepListen, CepListenIn, CepListenSidr, CepListenSidrIn, lookup_status};
use ibal_abi::{copy_prefix, raw};
use ibal_sys::{Error, File};
use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::address::{decode, wildcard_like};
use super::channel::{Notice, finish};
use super::event::Report;
use super::id::{Id, Stage, State};
use super::inbox;
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::pointer::{Array, Handle};

const DYNAMIC_PORTS: RangeInclusive<u16> = 32768..=60999;
/// The driver's own, and Linux's default.
const MAX_BACKLOG: usize = 1024;
/// What Linux gives a RoCE path, so that its programs get the timeouts that they were written for.
const PACKET_LIFE: u8 = 16;

/// Who has each port of each port space in this process. Between processes only listens meet, in the driver.
static HOLDERS: Mutex<BTreeMap<(u32, u16), Vec<Holder>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, PartialEq)]
struct Holder {
    address: IpAddr,
    is_shared: bool,
    has_one_family: bool,
}

impl Holder {
    fn covers(&self, other: &Self) -> bool {
        let is_dual = self.address.is_ipv6() && !self.has_one_family;
        self.address == other.address
            || self.address.is_unspecified()
                && (is_dual || self.address.is_ipv4() == other.address.is_ipv4())
    }

    fn clashes(&self, other: &Self) -> bool {
        !(self.is_shared && other.is_shared) && (self.covers(other) || other.covers(self))
    }
}

pub struct Reservation((u32, u16), Holder);

impl Reservation {
    /// Port 0 stands for any that nobody has.
    fn take(space: u32, port: u16, holder: Holder) -> Result<Self> {
        let (mut holders, count) = (HOLDERS.lock(), DYNAMIC_PORTS.len());
        let mut dynamic =
            DYNAMIC_PORTS.cycle().skip(RandomState::new().hash_one(0) as usize % count).take(count);
        let port = if port != 0 {
            Some(port)
        } else {
            dynamic.find(|&port| !holders.contains_key(&(space, port)))
        };
        let key = (
            space,
            port.ok_or_else(|| Failure::new(libc::EADDRNOTAVAIL, "every dynamic port is taken"))?,
        );
        let others = holders.entry(key).or_default();
        if others.iter().any(|other| other.clashes(&holder)) {
            return Err(Failure::new(
                libc::EADDRINUSE,
                format_args!("another ID has port {}", key.1),
            ));
        }
        others.push(holder);
        Ok(Self(key, holder))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut holders = HOLDERS.lock();
        let others = holders.entry(self.0).or_default();
        others.iter().position(|other| *other == self.1).map(|own| others.swap_remove(own));
        if others.is_empty() {
            holders.remove(&self.0);
        }
    }
}

fn not_own(file: &File, ip: IpAddr) -> Failure {
    let known = Vec::from_iter(file.ip_addresses(None).iter().flatten().map(IpAddr::to_string));
    Failure::new(
        libc::EADDRNOTAVAIL,
        format_args!("no port has the address {ip}; they have: {}", known.join(", ")),
    )
}

pub fn bind(id: &Id, state: &mut State, address: SocketAddr) -> Result<()> {
    if state.local.is_some() {
        return Err(Failure::invalid("the ID is bound already"));
    }
    let (file, ip) = (id.file()?, address.ip());
    let port = if ip.is_unspecified() { None } else { file.ip_to_port(ip)? };
    // Linux binds to any loopback address, with no device. libfabric lists no connected endpoints otherwise.
    if port.is_none() && !ip.is_unspecified() && !ip.is_loopback() {
        return Err(not_own(file, ip));
    }
    let holder = Holder {
        address: ip,
        is_shared: state.options.reuses_address,
        has_one_family: state.options.has_one_family,
    };
    let reservation = Reservation::take(id.c.ps, address.port(), holder)?;
    port.map(|port| id.set_port(state, port)).transpose()?;
    id.set_addresses(state, SocketAddr::new(ip, reservation.0.1), None);
    state.reservation = Some(reservation);
    Ok(())
}

pub extern "C" fn rdma_bind_addr(id: Option<Handle<Id>>, address: Array<u8>) -> i32 {
    call::minus_one("rdma_bind_addr", || {
        let id = given(id, "id")?;
        bind(&id, &mut id.state.lock(), given(decode(&address)?, "addr")?)
    })
}

fn start_listen(id: Handle<Id>, state: &mut State, local: SocketAddr) -> Result<()> {
    /// In a listen's offset, asks for the header's destination to be compared, besides its versions.
    const COMPARE_DESTINATION: u8 = 4;
    let (file, ip) = (id.file()?, local.ip());
    // Linux would take requests for every address, which a program that names a loopback one cannot want.
    if state.port.is_none() && !ip.is_unspecified() {
        return Err(not_own(file, ip));
    }
    let mut listen = CepListenIn { cid: inbox::open(id, state)?, ..Default::default() };
    let takes_all = ip.is_unspecified() && ip.is_ipv6() && !state.options.has_one_family;
    let header = IpHeader::new(local, ip).filter(|_| !takes_all);
    let compared = header.as_ref().map_or(&[][..], IntoBytes::as_bytes);
    copy_prefix(&mut listen.compare, compared);
    listen.cep_listen = raw::CepListen {
        svc_id: id.service_id(local.port()).into(),
        port_guid: state.port.map_or(0, |port| port.port.get()).into(),
        p_cmp_buf: header.is_some().into(),
        cmp_len: compared.len() as u8,
        cmp_offset: if ip.is_unspecified() { 0 } else { COMPARE_DESTINATION },
        ..Default::default()
    };
    match if id.is_datagram() {
        file.verb::<CepListenSidr>(&CepListenSidrIn { listen })
    } else {
        file.verb::<CepListen>(&listen)
    } {
        Err(error) if error.status() == Some(Status::InvalidSetting) => Err(Failure::new(
            libc::EADDRINUSE,
            format_args!("something else listens on port {}", local.port()),
        )),
        started => Ok(started.map(drop)?),
    }
}

pub extern "C" fn rdma_listen(id: Option<Handle<Id>>, backlog: i32) -> i32 {
    call::minus_one("rdma_listen", || {
        let id = given(id, "id")?;
        let state = &mut *id.state.lock();
        state.expect(&[Stage::Idle], "is new or only bound")?;
        if state.local.is_none() {
            bind(&id, state, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        start_listen(id, state, given(state.local, "the address")?)?;
        let backlog =
            usize::try_from(backlog).ok().filter(|backlog| (1..MAX_BACKLOG).contains(backlog));
        (state.stage, state.backlog) = (Stage::Listening, backlog.unwrap_or(MAX_BACKLOG));
        Ok(())
    })
}

/// The error of an address that cannot be reached.
fn unreachable(error: Error, peer: IpAddr) -> Result<i32> {
    let causes = [
        (LookupError::NoPort, libc::ENODEV, "no port has the source address"),
        (
            LookupError::NoRoute,
            libc::ENETUNREACH,
            "no port leads there; only a RoCE port reaches other machines, by IPv4",
        ),
        (LookupError::NoNeighbour, libc::EHOSTUNREACH, "nobody on the link answers for it"),
        (LookupError::NoPath, libc::EHOSTUNREACH, "the subnet has no path to it"),
        (LookupError::PortDown, libc::ENETDOWN, "the port is not active"),
        (LookupError::Timeout, libc::ETIMEDOUT, "the subnet administrator does not answer"),
    ];
    let is_it = |cause| matches!(error, Error::Request { ntstatus, .. } if ntstatus == lookup_status(cause));
    let Some((_, errno, why)) = causes.into_iter().find(|&(cause, ..)| is_it(cause)) else {
        return Err(error.into());
    };
    call::report("rdma_resolve_addr", format_args!("{peer} cannot be reached: {why}"));
    Ok(errno)
}

fn resolve(
    id: &Id,
    state: &mut State,
    source: Option<SocketAddr>,
    peer: SocketAddr,
    timeout: Duration,
) -> Result<Report> {
    state.expect(&[Stage::Idle], "is new or only bound")?;
    if state.local.is_none() {
        bind(id, state, source.unwrap_or((wildcard_like(peer.ip()), 0).into()))?;
    }
    let local = given(state.local, "the address")?;
    // As for a socket, no address means this machine.
    let remote = if peer.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { peer.ip() };
    let source = if state.port.is_some() { local.ip() } else { wildcard_like(local.ip()) };
    let file = id.file()?;
    // Only a path that the subnet administrator has to give takes time, and then the driver keeps it for the route.
    if let Ok(None) = file.query_path(source, remote).and_then(|mut path| path.wait(timeout)) {
        let why = format_args!("the subnet administrator gives no path to {remote} in {timeout:?}");
        call::report("rdma_resolve_addr", why);
        return Ok(Report::new(RDMA_CM_EVENT_ADDR_ERROR, -libc::ETIMEDOUT));
    }
    let route = match file.route(Some(source), remote) {
        Ok(route) => route,
        Err(error) => {
            return Ok(Report::new(RDMA_CM_EVENT_ADDR_ERROR, -unreachable(error, remote)?));
        }
    };
    id.set_port(state, route.port)?;
    id.set_addresses(
        state,
        (route.local, local.port()).into(),
        Some((route.remote, peer.port()).into()),
    );
    id.c.gids.set(rdma_ib_addr { dgid: ibv_gid(route.path.dgid.0), ..id.c.gids.get() });
    (state.stage, state.path) = (Stage::AddressResolved, route.path);
    Ok(Report::new(RDMA_CM_EVENT_ADDR_RESOLVED, 0))
}

pub extern "C-unwind" fn rdma_resolve_addr(
    id: Option<Handle<Id>>,
    source: Array<u8>,
    peer: Array<u8>,
    timeout_ms: i32,
) -> i32 {
    finish("rdma_resolve_addr", id, |id| {
        let state = &mut *id.state.lock();
        let (source, peer) = (decode(&source)?, given(decode(&peer)?, "dst_addr")?);
        // As on Linux, a negative one is a very long one.
        let timeout = Duration::from_millis(timeout_ms.cast_unsigned().into());
        let report = resolve(&id, state, source, peer, timeout)?;
        Id::notify(id, state, Notice::Report(report));
        Ok(true)
    })
}

/// The path has come with the address, so nothing here waits.
pub extern "C-unwind" fn rdma_resolve_route(id: Option<Handle<Id>>, _: i32) -> i32 {
    finish("rdma_resolve_route", id, |id| {
        let state = &mut *id.state.lock();
        state.expect(&[Stage::AddressResolved], "has just resolved its address")?;
        if state.path.dgid.ipv4().is_some() {
            state.path.packet_life = Selected::new(Selector::Exactly, PACKET_LIFE);
            state.path.traffic_class = state.options.type_of_service.unwrap_or(0);
        }
        id.publish_path(&state.path);
        state.stage = Stage::RouteResolved;
        Id::notify(id, state, Notice::Report(Report::new(RDMA_CM_EVENT_ROUTE_RESOLVED, 0)));
        Ok(true)
    })
}
