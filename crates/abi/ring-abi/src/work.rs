//! The entries of send and receive rings. Each is a head, and then its segments or its inline bytes.

use iba::verbs::{
    Access, AvAttr, Binding, DatagramTarget, GlobalRoute, Operation, PayloadSize, RemoteAddress,
    Segment, SendFlags, SendRequest,
};
use iba::{Gid, PortNumber};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

pub(crate) const SEGMENT_WORDS: usize = 2;

// The opcodes. Zeroed memory is no request.
const SEND: u8 = 1;
const SEND_IMMEDIATE: u8 = 2;
const SEND_INVALIDATE: u8 = 3;
const WRITE: u8 = 4;
const WRITE_IMMEDIATE: u8 = 5;
const READ: u8 = 6;
const COMPARE_SWAP: u8 = 7;
const FETCH_ADD: u8 = 8;
const LOCAL_INVALIDATE: u8 = 9;
const BIND: u8 = 10;

/// The words of a segment: its address, and then its length below its key.
#[inline]
pub fn segment_to_words(segment: &Segment) -> [u64; SEGMENT_WORDS] {
    [segment.address, u64::from(segment.lkey) << 32 | u64::from(segment.length)]
}

/// The segment in these words.
#[inline]
pub fn segment_from_words([address, rest]: [u64; SEGMENT_WORDS]) -> Segment {
    Segment { address, length: rest as u32, lkey: (rest >> 32) as u32 }
}

/// The head of a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReceiveHead {
    /// Returned in the completion.
    pub wr_id: u64,
    /// How many segments follow.
    pub segments: u64,
}

impl ReceiveHead {
    /// Its size.
    pub const WORDS: usize = 2;

    /// Its words.
    #[inline]
    pub fn to_words(self) -> [u64; Self::WORDS] {
        [self.wr_id, self.segments]
    }

    /// The head in these words.
    #[inline]
    pub fn from_words([wr_id, segments]: [u64; Self::WORDS]) -> Self {
        Self { wr_id, segments }
    }
}

/// The head of a request on a send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendEntry {
    /// What it does.
    pub request: SendRequest,
    /// What follows the head.
    pub payload: PayloadSize,
    /// Where a datagram goes. As on hardware, the entry has a copy of the address vector.
    pub destination: Option<(AvAttr, DatagramTarget)>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawSend {
    wr_id: u64,
    opcode: u8,
    flags: u8,
    is_inline: u8,
    is_datagram: u8,
    /// Of segments, or of inline bytes.
    count: u32,
    immediate: u32,
    rkey: u32,
    /// A [`RawDestination`]; or the remote address and the atomic operands; or a bind's segment and rights.
    rest: [u64; 5],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawDestination {
    remote_qp: u32,
    remote_qkey: u32,
    dlid: u16,
    port: u8,
    sl: u8,
    path_bits: u8,
    is_global: u8,
    traffic_class: u8,
    hop_limit: u8,
    flow_label: u32,
    zero: u32,
    dest_gid: [u8; 16],
}

impl SendEntry {
    /// Its size.
    pub const WORDS: usize = 8;

    /// Its words. Only a send may have a destination.
    #[inline]
    pub fn to_words(&self) -> [u64; Self::WORDS] {
        let at = |remote: RemoteAddress, first, second| {
            (remote.rkey, [remote.address, first, second, 0, 0])
        };
        let (opcode, immediate, (rkey, rest)) = match self.request.operation {
            Operation::Send { immediate: None } => (SEND, 0, (0, [0; 5])),
            Operation::Send { immediate: Some(value) } => (SEND_IMMEDIATE, value, (0, [0; 5])),
            Operation::SendWithInvalidate { rkey } => (SEND_INVALIDATE, 0, (rkey, [0; 5])),
            Operation::RdmaWrite { remote, immediate: None } => (WRITE, 0, at(remote, 0, 0)),
            Operation::RdmaWrite { remote, immediate: Some(value) } => {
                (WRITE_IMMEDIATE, value, at(remote, 0, 0))
            }
            Operation::RdmaRead { remote } => (READ, 0, at(remote, 0, 0)),
            Operation::CompareSwap { remote, compare, swap } => {
                (COMPARE_SWAP, 0, at(remote, compare, swap))
            }
            Operation::FetchAdd { remote, add } => (FETCH_ADD, 0, at(remote, add, 0)),
            Operation::LocalInvalidate { rkey } => (LOCAL_INVALIDATE, 0, (rkey, [0; 5])),
            Operation::Bind(Binding { rkey, segment, access }) => {
                let [address, length_and_key] = segment_to_words(&segment);
                (BIND, 0, (rkey, [address, length_and_key, access.bits().into(), 0, 0]))
            }
        };
        let (PayloadSize::Segments(count) | PayloadSize::Inline(count)) = self.payload;
        transmute!(RawSend {
            wr_id: self.request.wr_id,
            opcode,
            flags: self.request.flags.bits() as u8,
            is_inline: matches!(self.payload, PayloadSize::Inline(_)).into(),
            is_datagram: self.destination.is_some().into(),
            count,
            immediate,
            rkey,
            rest: self.destination.as_ref().map_or(rest, destination_to_words),
        })
    }

    /// `None` if the words are no request.
    #[inline]
    pub fn from_words(words: [u64; Self::WORDS]) -> Option<Self> {
        let raw: RawSend = transmute!(words);
        let (rkey, immediate, [address, first, second, ..]) =
            (raw.rkey, Some(raw.immediate), raw.rest);
        let remote = RemoteAddress { address, rkey };
        let operation = match raw.opcode {
            SEND => Operation::Send { immediate: None },
            SEND_IMMEDIATE => Operation::Send { immediate },
            SEND_INVALIDATE => Operation::SendWithInvalidate { rkey },
            WRITE => Operation::RdmaWrite { remote, immediate: None },
            WRITE_IMMEDIATE => Operation::RdmaWrite { remote, immediate },
            READ => Operation::RdmaRead { remote },
            COMPARE_SWAP => Operation::CompareSwap { remote, compare: first, swap: second },
            FETCH_ADD => Operation::FetchAdd { remote, add: first },
            LOCAL_INVALIDATE => Operation::LocalInvalidate { rkey },
            BIND => Operation::Bind(Binding {
                rkey,
                segment: segment_from_words([address, first]),
                access: Access::from_bits(second.try_into().ok()?)?,
            }),
            _ => return None,
        };
        let flags = SendFlags::from_bits(raw.flags.into())?;
        Some(Self {
            request: SendRequest { wr_id: raw.wr_id, operation, flags },
            payload: if raw.is_inline != 0 {
                PayloadSize::Inline(raw.count)
            } else {
                PayloadSize::Segments(raw.count)
            },
            destination: if raw.is_datagram != 0 {
                Some(destination_from_words(raw.rest)?)
            } else {
                None
            },
        })
    }
}

fn destination_to_words((route, target): &(AvAttr, DatagramTarget)) -> [u64; 5] {
    let grh = route.grh.unwrap_or_default();
    transmute!(RawDestination {
        remote_qp: target.remote_qp,
        remote_qkey: target.remote_qkey,
        dlid: route.dlid,
        port: route.port.get(),
        sl: route.sl,
        path_bits: route.path_bits,
        is_global: route.grh.is_some().into(),
        traffic_class: grh.traffic_class,
        hop_limit: grh.hop_limit,
        flow_label: grh.flow_label,
        zero: 0,
        dest_gid: grh.dest_gid.0,
    })
}

fn destination_from_words(words: [u64; 5]) -> Option<(AvAttr, DatagramTarget)> {
    let raw: RawDestination = transmute!(words);
    let grh = (raw.is_global != 0).then_some(GlobalRoute {
        traffic_class: raw.traffic_class,
        flow_label: raw.flow_label,
        hop_limit: raw.hop_limit,
        src_gid: Gid::default(),
        dest_gid: Gid(raw.dest_gid),
    });
    let plain = AvAttr::new(PortNumber::new(raw.port)?, raw.dlid);
    let target =
        DatagramTarget { remote_qp: raw.remote_qp, remote_qkey: raw.remote_qkey, pkey_index: 0 };
    Some((AvAttr { sl: raw.sl, path_bits: raw.path_bits, grh, ..plain }, target))
}
