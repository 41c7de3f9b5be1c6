//! Packet sequence numbers.

/// A 24-bit packet sequence number. Sums and differences wrap around.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    const MASK: u32 = 0x00ff_ffff;
    /// Half the number space: the most packets that may be unacknowledged.
    pub const WINDOW: u32 = 1 << 23;

    /// Takes the low 24 bits of `value`.
    pub const fn new(value: u32) -> Self {
        Self(value & Self::MASK)
    }

    /// The number, below 2^24.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The number `count` packets later.
    #[must_use]
    pub const fn plus(self, count: u32) -> Self {
        Self::new(self.0.wrapping_add(count))
    }

    /// The number of the packet before this one.
    #[must_use]
    pub const fn previous(self) -> Self {
        self.plus(Self::MASK)
    }

    /// How many packets lie from `earlier` up to, but not including, this one.
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & Self::MASK
    }

    /// Whether this number is in the half of the space that precedes `other`.
    pub const fn is_before(self, other: Self) -> bool {
        self.since(other) >= Self::WINDOW
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_and_distance_hold_across_the_wrap() {
        let last = Psn::new(0xff_ffff);
        assert_eq!(last.plus(3), Psn::new(2));
        assert_eq!(Psn::new(0).previous(), last);
        assert_eq!(Psn::new(2).since(last), 3);
        assert!(
            last.is_before(Psn::new(2)) && !Psn::new(2).is_before(last) && !last.is_before(last)
        );
        assert!(
            last.is_before(last.plus(Psn::WINDOW)) && !last.is_before(last.plus(Psn::WINDOW + 1))
        );
    }
}
