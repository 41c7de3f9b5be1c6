//! An entry of a CQ's ring.

use iba::verbs::{Cause, CompletionStatus, CompletionType, DatagramSource, WorkCompletion};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

const HAS_IMMEDIATE: u8 = 1 << 0;
const HAS_INVALIDATED: u8 = 1 << 1;
const HAS_GRH: u8 = 1 << 2;

/// A completion. In its ring it fills one cache line, with its stamp as the last word.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Completion {
    /// The request's identifier.
    pub wr_id: u64,
    /// The requests of its queue up to this one, whose slots are free once it is polled.
    pub count: u32,
    /// The number of its QP.
    pub qp: u32,
    kind: u8,
    status: u8,
    flags: u8,
    remote_sl: u8,
    cause: u16,
    path_bits: u8,
    zero: u8,
    /// A [`Transfer`], or the fields of the cause.
    body: [u64; 3],
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Transfer {
    length: u32,
    /// The immediate data, or the key that was invalidated.
    value: u32,
    remote_qp: u32,
    remote_lid: u16,
    pkey_index: u16,
    zero: u64,
}

impl Completion {
    /// Its size.
    pub const WORDS: usize = 6;
    /// The word of an entry that the driver writes last.
    pub const STAMP: usize = 7;

    /// The stamp of the entry that follows `count` others. It is never 0.
    #[inline]
    pub const fn stamp(count: u32) -> u64 {
        1 << 32 | count as u64
    }

    /// The success of a request that has moved `length` bytes.
    #[inline]
    pub fn success(kind: CompletionType, length: u32) -> Self {
        let body = transmute!(Transfer { length, ..Transfer::default() });
        Self { kind: kind.to_raw() as u8, body, ..Self::default() }
    }

    /// The failure of a request.
    pub fn failure(kind: CompletionType, status: CompletionStatus, cause: Option<Cause>) -> Self {
        let (cause, body) = cause.map_or((0, [0; 3]), Cause::to_raw);
        Self {
            kind: kind.to_raw() as u8,
            status: status.to_raw() as u8,
            cause,
            body,
            ..Self::default()
        }
    }

    /// Adds immediate data to a success.
    #[inline]
    pub fn with_immediate(self, immediate: Option<u32>) -> Self {
        self.with_value(HAS_IMMEDIATE, immediate)
    }

    /// Adds an invalidated key to a success.
    #[inline]
    pub fn with_invalidated(self, rkey: Option<u32>) -> Self {
        self.with_value(HAS_INVALIDATED, rkey)
    }

    #[inline]
    fn with_value(self, flag: u8, value: Option<u32>) -> Self {
        let Some(value) = value else { return self };
        let body = transmute!(Transfer { value, ..transmute!(self.body) });
        Self { flags: self.flags | flag, body, ..self }
    }

    /// Adds the sender of a datagram to a success.
    #[inline]
    pub fn with_source(self, source: &DatagramSource) -> Self {
        let DatagramSource { remote_qp, remote_lid, pkey_index, remote_sl, path_bits, .. } =
            *source;
        let body =
            transmute!(Transfer { remote_qp, remote_lid, pkey_index, ..transmute!(self.body) });
        let flags = self.flags | if source.grh_valid { HAS_GRH } else { 0 };
        Self { flags, remote_sl, path_bits, body, ..self }
    }

    /// Whether the request has succeeded.
    #[inline]
    pub const fn is_success(&self) -> bool {
        self.status == 0
    }

    /// Whether the request was a receive.
    #[inline]
    pub fn is_receive(&self) -> bool {
        matches!(self.kind(), CompletionType::Recv | CompletionType::RecvRdmaWrite)
    }

    #[inline]
    fn kind(&self) -> CompletionType {
        CompletionType::from_raw(self.kind.into()).unwrap_or(CompletionType::Unknown)
    }

    /// Its words.
    #[inline]
    pub fn to_words(self) -> [u64; Self::WORDS] {
        transmute!(self)
    }

    /// The completion in these words.
    #[inline]
    pub fn from_words(words: [u64; Self::WORDS]) -> Self {
        transmute!(words)
    }
}

impl From<&Completion> for WorkCompletion {
    #[inline]
    fn from(entry: &Completion) -> Self {
        let transfer: Transfer =
            if entry.is_success() { transmute!(entry.body) } else { Transfer::default() };
        let value_if = |flag| (entry.flags & flag != 0).then_some(transfer.value);
        Self {
            wr_id: entry.wr_id,
            kind: entry.kind(),
            status: CompletionStatus::from_raw(entry.status.into())
                .unwrap_or(CompletionStatus::Unknown),
            length: transfer.length,
            immediate: value_if(HAS_IMMEDIATE),
            checksum_flags: 0,
            source: DatagramSource {
                remote_qp: transfer.remote_qp,
                remote_lid: transfer.remote_lid,
                pkey_index: transfer.pkey_index,
                remote_sl: entry.remote_sl,
                path_bits: entry.path_bits,
                grh_valid: entry.flags & HAS_GRH != 0,
                forward: false,
            },
            vendor_specific: entry.cause.into(),
            qp: Some(entry.qp),
            invalidated: value_if(HAS_INVALIDATED),
            cause: if entry.is_success() { None } else { Cause::from_raw(entry.cause, entry.body) },
        }
    }
}
