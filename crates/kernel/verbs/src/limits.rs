//! Limits that hold for every adapter, whatever it would allow itself.

/// The most segments in one work request. They are converted on the stack, and this is ConnectX's limit too.
pub const MAX_SEGMENTS: usize = 32;

/// What a process's quota is charged for the entries of a queue, in bytes.
///
/// The prices are the same on every adapter, so that a program which fits its quota on one fits it on all. An
/// adapter that keeps its queues in the driver's own memory must need no more, and checks that when it is built.
pub mod queue_bytes {
    use crate::Segment;

    const _: () = assert!(size_of::<Segment>() <= SEND_SEGMENT);

    /// A completion.
    pub const COMPLETION: usize = 58;
    /// A send, apart from its segments and inline bytes.
    pub const SEND: usize = 256;
    /// Each segment that a send may have.
    pub const SEND_SEGMENT: usize = 16;
    /// A receive, apart from its segments.
    pub const RECEIVE: usize = 32;
    /// Each segment that a receive may have.
    pub const RECEIVE_SEGMENT: usize = 32;

    /// A completion queue.
    pub fn completions(entries: u32) -> u64 {
        u64::from(entries) * COMPLETION as u64
    }

    /// A send queue, each of whose entries has room for `segments` and for `inline` bytes.
    pub fn sends(depth: u32, segments: u32, inline: u32) -> u64 {
        let entry = SEND as u64 + SEND_SEGMENT as u64 * u64::from(segments) + u64::from(inline);
        u64::from(depth).saturating_mul(entry)
    }

    /// A receive queue, shared or not.
    pub fn receives(depth: u32, segments: u32) -> u64 {
        let entry = RECEIVE as u64 + RECEIVE_SEGMENT as u64 * u64::from(segments);
        u64::from(depth).saturating_mul(entry)
    }
}
