//! How a client and a server come to be connected.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use ibal::cm::{self, Connection, End, Listener, RejectReason, Request};
use ibal::diagnostics::text;
use ibal::{Error, Instance, RemoteAddress};
use serde_json::json;

use super::Peer;
use crate::exit::Stderr;
use crate::ibctl::Context;
use crate::ibctl::job::Job;
use crate::ibctl::side::Side;
use crate::parse::{self, Parsed};
use crate::port::{FoundPort, PortName};
use crate::stop;

/// perftest's.
const DEFAULT_PORT: u16 = 18515;
/// A server that has been started together with its client may not listen yet.
const GRACE: Duration = Duration::from_secs(2);
/// What a rejection holds.
const MAX_REASON: usize = 148;

/// `[ADDRESS][:PORT]`.
pub fn listen_address(text: &str) -> Parsed<SocketAddr> {
    let (text, any) = (text.trim(), IpAddr::from(Ipv4Addr::UNSPECIFIED));
    let with_port = || Some((any, parse::number(text.strip_prefix(':')?).ok()?).into());
    let address = if text.is_empty() { Some(any) } else { text.parse().ok() };
    let address = address.map(|address| (address, DEFAULT_PORT).into());
    (address.or_else(|| text.parse().ok()).or_else(with_port)).ok_or(
        "expected an IP address, a port after a colon, or both, as in 127.0.0.1:18515".into(),
    )
}

/// `ADDRESS[:PORT]`.
pub fn peer_address(text: &str) -> Parsed<SocketAddr> {
    let address =
        listen_address(text).ok().filter(|it| !it.ip().is_unspecified() && it.port() != 0);
    address.ok_or("expected the server's IP address, as in 127.0.0.1 or 127.0.0.1:18515".into())
}

fn options(private_data: &[u8]) -> cm::Options<'_> {
    // A quarter of a second, so that a client soon learns that nobody is there.
    cm::Options { private_data, response_timeout: 16, ..Default::default() }
}

fn port_of(instance: &Instance, address: IpAddr) -> Result<FoundPort> {
    PortName::Guid(instance.port_of(address)?.port).find(instance)
}

fn side_for(instance: &Instance, address: IpAddr, job: &Job) -> Result<Side> {
    let (slots, bytes) = job.room();
    Side::new(instance, port_of(instance, address)?, *job.sizes.end(), slots, bytes)
}

/// Has a server agree to `job`. Also gives its source and its inbox.
pub fn connect(
    instance: &Instance,
    server: SocketAddr,
    job: &Job,
) -> Result<(Peer, [RemoteAddress; 2])> {
    let route = instance.route(None, server.ip())?;
    let side = side_for(instance, route.local, job)?;
    let (request, start) = (job.to_bytes(), Instant::now());
    let connection = loop {
        stop::check()?;
        let qp = side.qp.clone();
        match Connection::connect_route(qp, &route, server.port(), &options(&request)) {
            Err(Error::Connection(End::Rejected { reason, private_data })) => match reason {
                RejectReason::INVALID_SERVICE_ID if start.elapsed() < GRACE => {
                    stop::sleep(stop::STEP)
                }
                RejectReason::INVALID_SERVICE_ID => bail!("nothing listens on {server}"),
                // The text is the peer's, and may not drive the terminal.
                RejectReason::CONSUMER => bail!(
                    "{server} refuses: {}",
                    text(&private_data).replace(char::is_control, "?")
                ),
                _ => {
                    bail!("cannot connect to {server}: {}", End::Rejected { reason, private_data })
                }
            },
            result => break result.with_context(|| format!("cannot connect to {server}"))?,
        }
    };
    let mut regions = connection.private_data().chunks(RemoteAddress::SIZE);
    let mut region = || regions.next().and_then(RemoteAddress::from_bytes);
    let regions = region().zip(region()).context("the server has not named its memory")?;
    Ok((Peer::new(side, connection, server), regions.into()))
}

/// Waits for a client whose job a server of `command` can do. Others are refused, and reported.
pub fn accept(
    context: &mut Context<'_>,
    address: SocketAddr,
    command: &str,
) -> Result<(Peer, Job)> {
    let instance = context.instance;
    let listener = Listener::bind_address(instance, address)?;
    let own = match address.ip() {
        any if any.is_unspecified() => instance.addresses()?,
        named => vec![named],
    };
    let is_active = |&own: &IpAddr| port_of(instance, own).is_ok_and(|port| port.is_active());
    let first = *own.first().context("no port has an IP address; see `ibctl roce`")?;
    let own = own.into_iter().find(is_active).ok_or(Error::AddressDown(first))?;
    let own = SocketAddr::new(own, listener.local_addr().unwrap_or(address).port());
    context.line(format_args!("listening on {own}"), json!({"listening": own.to_string()}))?;
    loop {
        stop::check()?;
        let Some(request) = listener.next(stop::STEP)? else { continue };
        let client = request.peer_addr().context("a request has no address")?;
        match answer(instance, request, client, command) {
            Ok(accepted) => return Ok(accepted),
            Err(error) => writeln!(Stderr, "{client} is not served: {error:#}")?,
        }
    }
}

fn answer(
    instance: &Instance,
    request: Request,
    client: SocketAddr,
    command: &str,
) -> Result<(Peer, Job)> {
    let prepare = || {
        let job = Job::from_bytes(request.private_data(), command).map_err(anyhow::Error::msg)?;
        let own = request.local_addr().context("the request has no address")?;
        anyhow::Ok((side_for(instance, own.ip(), &job)?, job))
    };
    let (side, job) = match prepare() {
        Ok(prepared) => prepared,
        Err(error) => {
            let reason = error.to_string();
            request.reject(&reason.as_bytes()[..reason.len().min(MAX_REASON)])?;
            return Err(error);
        }
    };
    let regions = side.regions().map(RemoteAddress::to_bytes);
    let connection = request.accept(side.qp.clone(), &options(regions.as_flattened()))?;
    ensure!(connection.confirmed(Duration::MAX)?, "it has not confirmed the connection");
    Ok((Peer::new(side, connection, client), job))
}
