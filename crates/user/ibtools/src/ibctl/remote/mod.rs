//! `pingpong` and `bw` between two programs, which find each other by IP address.

mod meeting;
mod peer;

pub use self::meeting::{accept, connect, listen_address, peer_address};
pub use self::peer::{Peer, Signal};
