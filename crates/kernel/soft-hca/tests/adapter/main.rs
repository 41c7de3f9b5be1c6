//! The software adapter, driven through the `verbs` traits: its management agents and administrator, and whatever
//! no program can reach or see. The transport's own tests are in `system-tests/tests/verbs`.

mod administrator;
mod agents;
mod counters;
mod data_path;
mod mads;
mod memory;
mod objects;

/// What nearly every test here needs.
mod prelude {
    pub use complib_kmode::host::{eventually, passive};
    pub use host_rig::direct::*;
    pub use soft_hca::{Config, limits};
    pub use verbs::CompletionStatus::*;
    pub use verbs::*;
}
