//! The verbs through the `ibal` library, judged by the InfiniBand specification.

mod completions;
mod datagrams;
mod errors;
mod faults;
mod lifetimes;
mod memory;
mod ports;
mod reliable;
mod shared_queues;
mod states;
