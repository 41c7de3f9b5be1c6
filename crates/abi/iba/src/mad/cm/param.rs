//! What the owner of an endpoint chooses for its REQ or REP.

use crate::mad::sa::PathRecord;

/// What the active side asks for. Times are exponents, as [`duration`](super::duration) reads them.
#[derive(Clone, Copy)]
pub struct ReqParam<'a> {
    /// The service to connect to.
    pub service_id: u64,
    /// The path, from a port of the QP's adapter.
    pub primary: &'a PathRecord,
    /// The path to migrate to, with the same adapter, MTU and partition.
    pub alternate: Option<&'a PathRecord>,
    /// Reads and atomics that this side can be serving. The adapter's limit caps it.
    pub responder_resources: u8,
    /// How soon the peer is to answer each message, up to 31.
    pub remote_response_timeout: u8,
    /// How soon this side will answer each message, up to 31.
    pub local_response_timeout: u8,
    /// How often either side repeats a message, up to 15.
    pub max_retries: u8,
    /// Retries of either QP after a timeout, up to 7.
    pub retry_count: u8,
    /// The rest, with up to 92 bytes of private data.
    pub common: ConnParam<'a>,
}

/// What the passive side answers.
#[derive(Clone, Copy)]
pub struct RepParam<'a> {
    /// One of [`failover`](super::failover). An alternate path that cannot be used is refused whatever this says.
    pub failover: u8,
    /// The rest, with up to 196 bytes of private data.
    pub common: ConnParam<'a>,
}

/// What each side says about itself. A count or time that is too large for its field becomes the largest.
#[derive(Clone, Copy, Default)]
pub struct ConnParam<'a> {
    /// Reads and atomics that it wants to have outstanding. The adapter's limit caps it, and the REP decides.
    pub initiator_depth: u8,
    /// Whether its QP gives end-to-end credits.
    pub flow_control: bool,
    /// The encoded time that the peer waits when no receive is posted here.
    pub rnr_nak_timeout: u8,
    /// How often the peer then tries again; 7 means no limit.
    pub rnr_retry_count: u8,
    /// For the peer's program.
    pub private_data: &'a [u8],
}
