//! What programs do with a [`RemoteAddress`]: send it to each other, and move within it.

use super::RemoteAddress;

impl RemoteAddress {
    /// The size of [`Self::to_bytes`].
    pub const SIZE: usize = 12;

    /// The place `bytes` further on, under the same key. Only the peer knows whether the key reaches that far.
    ///
    /// It wraps around, since a peer chooses the address and must not be able to cause a panic.
    #[must_use]
    pub const fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }

    /// The address and then the key, both big-endian, as at the start of a RETH.
    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let [_, _, _, _, bytes @ ..] =
            (u128::from(self.address) << 32 | u128::from(self.rkey)).to_be_bytes();
        bytes
    }

    /// Reads the form of [`Self::to_bytes`]. Any other length gives `None`.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (address, rkey) = bytes.split_first_chunk()?;
        Some(Self {
            address: u64::from_be_bytes(*address),
            rkey: u32::from_be_bytes(rkey.try_into().ok()?),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACE: RemoteAddress =
        RemoteAddress { address: 0x0102_0304_0506_0708, rkey: 0x090A_0B0C };

    #[test]
    fn the_byte_form_is_big_endian_and_has_one_length() {
        let bytes = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13];
        assert_eq!(PLACE.to_bytes(), bytes[..12]);
        for length in 0..=13 {
            assert_eq!(
                RemoteAddress::from_bytes(&bytes[..length]),
                (length == 12).then_some(PLACE)
            );
        }
    }

    #[test]
    fn an_offset_keeps_the_key_and_never_panics() {
        assert_eq!(PLACE.offset(0xF8), RemoteAddress { address: 0x0102_0304_0506_0800, ..PLACE });
        assert_eq!(PLACE.offset(u64::MAX).offset(1), PLACE);
    }
}
