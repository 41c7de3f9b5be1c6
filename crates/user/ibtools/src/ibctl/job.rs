//! What `pingpong` or `bw` is to measure, and the form in which a client asks a server for it.

use std::ops::RangeInclusive;

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 6] = *b"ibctl1";
/// Anyone who reaches a server chooses this, and so how much memory it takes.
const MAX_SIZE: usize = 16 << 20;
pub const ITERATIONS: RangeInclusive<u32> = 1..=100_000_000;
/// Each message in flight has its own slot, and the slots together are at most this large.
const MAX_IN_FLIGHT: usize = 16 << 20;
pub const DEPTHS: RangeInclusive<u32> = 1..=4096;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Operation {
    Write,
    Read,
    Send,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Pingpong,
    Bandwidth(Operation),
}

/// By their numbers on the wire.
const KINDS: [Kind; 4] = [
    Kind::Pingpong,
    Kind::Bandwidth(Operation::Write),
    Kind::Bandwidth(Operation::Read),
    Kind::Bandwidth(Operation::Send),
];

impl Kind {
    pub fn command(self) -> &'static str {
        if self == Self::Pingpong { "pingpong" } else { "bw" }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub kind: Kind,
    /// Each size is twice the one before.
    pub sizes: RangeInclusive<usize>,
    /// Messages of each size.
    pub iters: u32,
    /// Messages that are posted together.
    pub depth: u32,
}

/// The private data of the connection request.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    magic: [u8; 6],
    kind: u8,
    reserved: u8,
    numbers: [U32; 4],
}

/// How many messages of `size` bytes are posted together.
pub fn batch(depth: u32, size: usize) -> usize {
    (depth as usize).min(MAX_IN_FLIGHT / size).max(1)
}

impl Job {
    /// Smallest first.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        let all = std::iter::successors(Some(*self.sizes.start()), |size| Some(2 * size));
        all.take_while(|size| self.sizes.contains(size))
    }

    /// The most messages that a side holds at once, and the most bytes.
    pub fn room(&self) -> (usize, usize) {
        let slots = |size| match self.kind {
            // The server receives the next message while it echoes one.
            Kind::Pingpong => 2,
            Kind::Bandwidth(_) => batch(self.depth, size),
        };
        let bytes = self.sizes().map(|size| size * slots(size)).max();
        (slots(*self.sizes.start()), bytes.unwrap_or(0))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let kind = KINDS.iter().position(|&kind| kind == self.kind).expect("each kind is listed");
        let [first, last] = [self.sizes.start(), self.sizes.end()].map(|&size| size as u32);
        let numbers = [first, last, self.iters, self.depth].map(U32::new);
        Wire { magic: MAGIC, kind: kind as u8, reserved: 0, numbers }.as_bytes().into()
    }

    /// Reads a request to a server of `command`, or says why that refuses it.
    pub fn from_bytes(bytes: &[u8], command: &str) -> Result<Self, String> {
        let wire = Wire::read_from_prefix(bytes).ok().map(|(wire, _)| wire);
        let known = |wire: Wire| Some((*KINDS.get(usize::from(wire.kind))?, wire.numbers));
        let (kind, numbers) = (wire.filter(|wire| wire.magic == MAGIC).and_then(known))
            .ok_or("the request is not from this version of ibctl")?;
        if kind.command() != command {
            return Err(format!("the server runs {command}, and the client {}", kind.command()));
        }
        let [first, last, iters, depth] = numbers.map(U32::get);
        for (name, value, limits) in [
            ("size", last, 1..=MAX_SIZE as u32),
            ("first size", first, 1..=last),
            ("number of messages", iters, ITERATIONS),
            ("depth", depth, DEPTHS),
        ] {
            if !limits.contains(&value) {
                let (least, most) = limits.into_inner();
                return Err(format!("the {name} is {value}, and must be from {least} to {most}"));
            }
        }
        Ok(Self { kind, sizes: first as usize..=last as usize, iters, depth })
    }
}

#[test]
fn a_server_takes_only_a_job_within_its_limits() {
    let job = Job { kind: KINDS[2], sizes: 2..=MAX_SIZE, iters: 7, depth: 4096 };
    assert_eq!(Job::from_bytes(&job.to_bytes(), "bw").as_ref(), Ok(&job));
    assert_eq!(job.room(), (4096, MAX_SIZE));
    let refusal = |job: Job| Job::from_bytes(&job.to_bytes(), "bw").unwrap_err();
    assert!(refusal(Job { sizes: 0..=1, ..job }).contains("first size is 0"));
    assert!(refusal(Job { sizes: 1..=MAX_SIZE + 1, ..job }).contains("the size is"));
    assert!(refusal(Job { iters: 0, ..job.clone() }).contains("number of messages"));
    assert!(refusal(Job { depth: 4097, ..job.clone() }).contains("depth"));
    assert!(refusal(Job { kind: Kind::Pingpong, ..job }).contains("the client pingpong"));
    assert!(Job::from_bytes(&[0; 56], "bw").unwrap_err().contains("version"));
}
