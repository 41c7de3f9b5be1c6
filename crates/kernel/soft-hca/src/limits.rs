//! The limits of a fabric, and of each adapter in it.

/// Adapters in a fabric.
pub const MAX_ADAPTERS: u8 = 16;
/// Ports on an adapter.
pub const MAX_PORTS: u8 = 4;
/// Protection domains.
pub const MAX_PDS: u32 = 1 << 20;
/// Address vectors.
pub const MAX_AVS: u32 = 1 << 24;
/// Completion queues.
pub const MAX_CQS: u32 = 1 << 18;
/// Entries in a completion queue.
pub const MAX_CQ_ENTRIES: u32 = 1 << 20;
/// Queue pairs.
pub const MAX_QPS: u32 = 1 << 18;
/// Shared receive queues.
pub const MAX_SRQS: u32 = 1 << 16;
/// Work requests outstanding on one queue.
pub const MAX_WORK_REQUESTS: u32 = 1 << 14;
/// Segments in a work request.
pub const MAX_SEGMENTS: u32 = verbs::MAX_SEGMENTS as u32;
/// Bytes in an inline send.
pub const MAX_INLINE: u32 = verbs::MAX_INLINE as u32;
/// Bytes in a message.
pub const MAX_MESSAGE: u32 = 1 << 30;
/// RDMA reads and atomics outstanding in each direction of a QP.
pub const MAX_READS: u8 = 16;
/// Memory regions.
pub const MAX_REGIONS: u32 = 1 << 20;
/// Memory windows.
pub const MAX_WINDOWS: u32 = 1 << 18;
/// Attachments of a QP to a multicast group.
pub const MAX_ATTACHMENTS: u32 = 1 << 16;
/// Entries in a port's P_Key table.
pub const MAX_PKEYS: usize = 32;
/// Multicast LIDs that the switch forwards, and groups that the built-in manager keeps.
pub const MAX_GROUPS: usize = 1024;
/// Service records that the built-in manager keeps.
pub const MAX_SERVICES: usize = 4096;
/// Subscriptions to events that the built-in manager keeps.
pub const MAX_SUBSCRIPTIONS: usize = 1024;
