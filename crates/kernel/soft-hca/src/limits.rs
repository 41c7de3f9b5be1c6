//! The limits of a fabric, and of each adapter in it.

pub use soft_transport::limits::*;

/// Adapters in a fabric.
pub const MAX_ADAPTERS: u8 = 16;
/// Ports on an adapter.
pub const MAX_PORTS: u8 = 4;
/// Multicast LIDs that the switch forwards, and groups that the built-in manager keeps.
///
/// Of this and the next two, one process can have half.
pub const MAX_GROUPS: usize = 2048;
/// Service records that the built-in manager keeps.
pub const MAX_SERVICES: usize = 8192;
/// Subscriptions to events that the built-in manager keeps.
pub const MAX_SUBSCRIPTIONS: usize = 2048;
