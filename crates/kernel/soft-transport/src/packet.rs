//! A packet between a QP and a port.

use core::ops::Range;

use complib_kmode::OrBug;
use complib_kmode::mem::SharedBytes;
use iba::packet::{CRC_BYTES, Headers, MANAGEMENT_LANE, MULTICAST_LIDS};

/// Parsed headers, and a payload that is still in its sender's memory.
pub struct Packet<'a> {
    /// Those of the first packet, in a burst.
    pub headers: &'a Headers,
    /// Without padding.
    pub payload: SharedBytes<'a>,
    /// Above 1 for a burst, as in Linux's GSO: that many full middle packets of one message, alike but for their PSNs.
    pub count: u32,
}

impl<'a> Packet<'a> {
    /// One packet.
    pub fn single(headers: &'a Headers, payload: SharedBytes<'a>) -> Self {
        Self { headers, payload, count: 1 }
    }

    /// Whether it goes from a requester to a responder.
    pub fn is_request(&self) -> bool {
        !self.headers.bth.opcode.operation().is_response()
    }

    /// Whether its destination is a multicast LID.
    pub fn is_multicast(&self) -> bool {
        MULTICAST_LIDS.contains(&self.headers.lrh.dlid.get())
    }

    /// Whether it is on the virtual lane of subnet management, which works before a port is active.
    pub fn is_management(&self) -> bool {
        self.headers.lrh.lane() == MANAGEMENT_LANE
    }

    /// Calls `visit` with some packets of a burst, counted from 0. An empty range gives no call.
    pub fn with_part(&self, packets: Range<u32>, visit: impl FnOnce(&Packet<'_>)) {
        let count = packets.len() as u32;
        if count == 0 {
            return;
        }
        let size = self.payload.len() / self.count.max(1) as usize;
        let payload = self.payload.slice(packets.start as usize * size, count as usize * size);
        if let Some(payload) = payload.or_bug("a part reaches beyond its burst") {
            let mut headers = *self.headers;
            headers.bth.set_psn(headers.bth.psn().plus(packets.start));
            visit(&Packet { headers: &headers, payload, count });
        }
    }

    /// The bytes that a single packet has on the wire.
    pub fn wire_size(&self) -> usize {
        self.headers.wire_size() + self.payload.len().next_multiple_of(4) + CRC_BYTES
    }

    /// Copies a single packet into [`Self::wire_size`] bytes, with zeros for the padding and the checksums.
    /// `None` if they are too few.
    #[must_use]
    pub fn copy_to(&self, bytes: &mut [u8]) -> Option<()> {
        let (headers, rest) = bytes.split_at_mut_checked(self.headers.wire_size())?;
        let (payload, trailer) = rest.split_at_mut_checked(self.payload.len())?;
        let mut places = headers.iter_mut();
        self.headers.for_each(|header| {
            for (byte, place) in header.iter().zip(&mut places) {
                *place = *byte;
            }
        });
        trailer.fill(0);
        self.payload.read(payload)
    }
}
