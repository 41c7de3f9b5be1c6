//! The bounds that a query puts on the MTU, the rate and the packet lifetime.

use iba::mad::sa::{Selected, Selector, rate_mbps, status};

use crate::management::agent::MadStatus;
use crate::management::manager::PACKET_LIFE;
use crate::management::port::MTU;

/// The rate code of 40 Gb/s.
pub const RATE: u8 = 7;
/// The rate codes that a link of one or four lanes can have, up to [`RATE`].
const RATES: [u8; 5] = [2, 3, 5, 6, RATE];

#[derive(Clone, Copy)]
pub enum Property {
    Mtu,
    Rate,
    Life,
}

impl Property {
    /// Orders the codes. A reserved rate is below all others.
    fn rank(self, code: u8) -> u32 {
        match self {
            Self::Mtu | Self::Life => code.into(),
            Self::Rate => rate_mbps(code).unwrap_or(0),
        }
    }

    fn is_defined(self, code: u8) -> bool {
        match self {
            Self::Mtu => (1..=MTU).contains(&code),
            Self::Rate => rate_mbps(code).is_some(),
            Self::Life => true,
        }
    }

    /// Refuses a bound whose code is reserved.
    pub fn check(self, wanted: Option<Selected>) -> Result<(), MadStatus> {
        match wanted {
            Some(wanted) if !self.is_defined(wanted.value()) => Err(status::INVALID_REQUEST),
            _ => Ok(()),
        }
    }

    /// Whether `code` is as `wanted` asks.
    pub fn satisfies(self, code: u8, wanted: Option<Selected>) -> bool {
        wanted.is_none_or(|wanted| {
            let (ours, theirs) = (self.rank(code), self.rank(wanted.value()));
            match wanted.selector() {
                Selector::Best => true,
                Selector::GreaterThan => ours > theirs,
                Selector::LessThan => ours < theirs,
                Selector::Exactly => ours == theirs,
            }
        })
    }

    /// The highest value that the links allow and that is as `wanted` asks.
    pub fn choose(self, wanted: Option<Selected>) -> Option<Selected> {
        let highest = match self {
            Self::Mtu => MTU,
            Self::Rate => RATE,
            Self::Life => PACKET_LIFE,
        };
        let exact = wanted.filter(|it| it.selector() == Selector::Exactly).map(Selected::value);
        let offered = (0..=highest).filter(|code| match self {
            Self::Rate => RATES.contains(code),
            Self::Mtu | Self::Life => self.is_defined(*code),
        });
        let code = (offered.chain(exact))
            .filter(|&code| self.rank(code) <= self.rank(highest) && self.satisfies(code, wanted))
            .max_by_key(|&code| self.rank(code))?;
        Some(Selected::new(Selector::Exactly, code))
    }
}
