//! The two checksums that end a packet.

use super::{Bth, Grh, Lrh};
use crc::{Algorithm, CRC_32_ISO_HDLC, Crc};
use zerocopy::{FromBytes, IntoBytes};

/// The size of the invariant and the variant CRC together.
pub const CRC_BYTES: usize = 6;

static INVARIANT: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);
static VARIANT: Crc<u16> = Crc::<u16>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0,
    residue: 0,
});

/// Computes both checksums into the last [`CRC_BYTES`] of `packet`. A packet too short for its headers is left alone.
pub fn seal(packet: &mut [u8]) {
    let Some((covered, vcrc)) = packet.split_last_chunk_mut() else { return };
    let Some((body, icrc)) = covered.split_last_chunk_mut() else { return };
    let Some(invariant) = invariant_crc(body) else { return };
    *icrc = invariant.to_le_bytes();
    *vcrc = VARIANT.checksum(covered).to_le_bytes();
}

/// Fields that a switch or a router may rewrite count as all ones.
fn invariant_crc(body: &[u8]) -> Option<u32> {
    let mut digest = INVARIANT.digest();
    let (mut lrh, mut rest) = Lrh::read_from_prefix(body).ok()?;
    if lrh.is_global() {
        let mut grh;
        (grh, rest) = Grh::read_from_prefix(rest).ok()?;
        grh.set_traffic_class(u8::MAX);
        grh.set_flow_label(u32::MAX);
        grh.hop_limit = u8::MAX;
        digest.update(&[u8::MAX; size_of::<Lrh>()]);
        digest.update(grh.as_bytes());
    } else {
        lrh.set_lane(u8::MAX);
        digest.update(lrh.as_bytes());
    }
    let (mut bth, rest) = Bth::read_from_prefix(rest).ok()?;
    bth.set_variant_bits(u8::MAX);
    digest.update(bth.as_bytes());
    digest.update(rest);
    Some(digest.finalize())
}
