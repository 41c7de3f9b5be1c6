//! A packet capture on any back end.

use iba::verbs::CaptureHeader;
use zerocopy::FromBytes;

/// A running capture, from [`Bed::capture`](crate::Bed::capture).
pub enum Capture {
    /// Made by the driver under test, of its software adapters.
    Driver(ibal::Capture),
    /// Made by the lower driver's adapter.
    Lower(lower_hca::Capture),
}

/// A packet as its sender sent it.
pub struct Packet {
    /// How many packets just before this one found the capture's buffer full.
    pub lost: u32,
    /// From the LRH to the VCRC.
    pub bytes: Vec<u8>,
}

impl Capture {
    /// Takes every packet that has been recorded, without waiting for more.
    pub fn drain(&mut self) -> Vec<Packet> {
        let batches = std::iter::repeat_with(|| self.read());
        batches.take_while(|batch| !batch.is_empty()).flatten().collect()
    }

    /// How many packets had found the buffer full by the last [`Self::drain`].
    pub fn lost(&self) -> u64 {
        match self {
            Self::Driver(capture) => capture.lost(),
            Self::Lower(capture) => capture.lost(),
        }
    }

    fn read(&mut self) -> Vec<Packet> {
        let mut packets = Vec::new();
        match self {
            Self::Driver(capture) => {
                for packet in capture.read().unwrap() {
                    packets.push(Packet { lost: packet.lost, bytes: packet.bytes.to_vec() });
                }
            }
            Self::Lower(capture) => {
                // Not zeros, so that padding which the capture leaves unwritten shows.
                let mut buffer = vec![0xEE; 10_000];
                let size = capture.read(&mut buffer);
                let mut records = &buffer[..size];
                while let Ok((header, rest)) = CaptureHeader::read_from_prefix(records) {
                    let bytes;
                    (bytes, records) = rest.split_at(header.length.get().into());
                    packets.push(Packet { lost: header.lost.get(), bytes: bytes.to_vec() });
                }
            }
        }
        packets
    }
}
