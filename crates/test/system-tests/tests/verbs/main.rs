//! The transport suite: the verbs, judged by the InfiniBand specification, on every back end.
//!
//! A packet may still be on its way when its post returns. So a test waits for what must happen, and shows that
//! something did not arrive with a marker that is sent after it, or with a counter.

mod atomics;
mod completion_queues;
mod connection;
mod delay;
mod fault_targets;
mod faults;
mod lifetimes;
mod like_hardware;
mod links;
mod local_errors;
mod loopback;
mod memory_regions;
mod memory_windows;
mod migration;
mod multicast;
mod ordering;
mod packets;
mod partitions;
mod ports;
mod posting;
mod remote_errors;
mod retries;
mod shared_receive_queues;
mod short_receives;
mod slots;
mod states;
mod transfers;
mod type2_windows;
mod unreliable_connected;
mod unreliable_datagram;
