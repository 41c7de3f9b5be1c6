//! The software adapter, driven through the `verbs` traits.

mod administrator;
mod agents;
mod capture;
mod connection;
mod datagrams;
mod errors;
mod faults;
mod mads;
mod memory;
mod objects;
mod queues;
mod reliable;
mod rig;
