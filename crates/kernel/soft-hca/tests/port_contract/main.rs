//! What the transport promises to a port, and what it must bear from one.

mod bursts;
mod busy;
mod locks;
mod scripted;

use host_rig::direct::{Buffer, Host};
use verbs::RemoteAddress;

/// Bytes that differ from those at any nearby offset.
fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index.wrapping_mul(0x9e37_79b1) >> 13) as u8).collect()
}

fn filled(host: &Host, bytes: &[u8]) -> Buffer {
    let buffer = host.buffer(bytes.len());
    buffer.write(0, bytes);
    buffer
}

fn remote(buffer: &Buffer) -> RemoteAddress {
    RemoteAddress { address: buffer.region.address, rkey: buffer.rkey }
}
