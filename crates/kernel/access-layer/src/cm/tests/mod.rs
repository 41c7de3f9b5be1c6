//! The protocol, against a scripted peer. No timer runs out by itself here unless a test says so.

extern crate std;

mod attributes;
mod details;
mod invariants;
mod listens;
mod stage;
mod transitions;
