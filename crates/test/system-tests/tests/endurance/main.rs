//! The driver under stress: with each fallible call failing in turn, and with everything at once.

mod kernel_client;
mod network_direct2;
#[path = "../network_direct/provider.rs"]
#[expect(dead_code, reason = "the sweep plays only the whole life")]
mod provider;
mod roce;
mod shared;
mod soak;
mod sources;
mod strict;
mod sweep;
mod upper_filters;
mod verbs_library;
mod workloads;
