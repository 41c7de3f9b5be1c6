//! What the fuzzers in `fuzz/` do with an input. Each target panics if it finds a fault.
//!
//! An input is a list of choices. A step builds a well-formed request or datagram from the handles,
//! keys and addresses seen so far, and may then damage a few of its words.

#![warn(missing_docs)]

mod client;
#[allow(unsafe_code)]
mod filters;
mod input;
mod machine;
mod mads;
mod parsers;
mod peer;
mod registry;
mod rings;
mod roce_peer;
mod scale;
mod seen;
mod setup;
mod steps;
#[cfg(test)]
mod tests;
mod units;
mod wait;
mod wire;

use std::collections::BTreeSet;

use complib_kmode::mem::Tag;

use crate::client::Client;
pub use crate::filters::filters;
use crate::input::Input;
use crate::machine::{Machine, UPHEAVAL};
pub use crate::parsers::mad::mad_parser;
pub use crate::parsers::packet::packet_parser;
pub use crate::parsers::ring::ring_parser;
use crate::peer::Peer;
pub use crate::registry::registry;
pub use crate::rings::rings;
use crate::scale::Scale;
pub use crate::units::units;
pub use crate::wire::{roce, wire};

const TAG: Tag = Tag::new(b"Fuzz");

/// The names of the ioctls or the kinds of work that have succeeded, which show how deep an input went.
pub type Reached = BTreeSet<&'static str>;

/// A process sends ioctls, while allocations fail and adapters come and go.
pub fn ioctls(data: &[u8]) -> Reached {
    ioctls_on(Machine::furnished(Scale::of(data)), data)
}

fn ioctls_on(mut machine: Machine, data: &[u8]) -> Reached {
    let mut input = Input::new(data);
    while !input.is_empty() {
        match input.byte() {
            UPHEAVAL..252 => machine.upheaval(&mut input, Client::furnish),
            _ => machine.client.step(&mut input, steps::ALL),
        }
    }
    machine.finish()
}

/// Another adapter sends packets and MADs to the switch, and to an adapter that a process is using.
pub fn packets(data: &[u8]) -> Reached {
    let (mut machine, mut input) = (Machine::furnished(Scale::of(data)), Input::new(data));
    let mut peer = Peer::new(machine.take_spare_adapter(), &mut machine.client);
    while !input.is_empty() {
        match input.byte() {
            ..176 => peer.step(&mut input, &mut machine.client.seen, mads::compose),
            UPHEAVAL => machine.upheaval(&mut input, Client::furnish),
            _ => machine.client.step(&mut input, steps::NETWORK),
        }
    }
    peer.destroy();
    machine.finish()
}
