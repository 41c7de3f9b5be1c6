//! Why a work request failed or a verb was refused, in more detail than a status has.

mod detail;
mod table;

pub use detail::{Detail, Field, KeyKind, Right};
pub use table::Cause;

use super::Status;

/// A verb's failure, with its cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// What the verb gives.
    pub status: Status,
    /// Why.
    pub cause: Cause,
}

impl Status {
    /// This status, for `cause`.
    pub const fn because(self, cause: Cause) -> Refusal {
        Refusal { status: self, cause }
    }
}

impl Field {
    /// `value`, unless it is above `most`. Then the verb is refused with `status`.
    #[inline]
    pub fn at_most<T: Copy + Into<u64>>(
        self,
        value: T,
        most: T,
        status: Status,
    ) -> Result<T, Refusal> {
        let (number, most) = (value.into(), most.into());
        if number > most {
            return Err(status.because(Cause::TooHigh { field: self, value: number, most }));
        }
        Ok(value)
    }

    /// As [`Self::at_most`], and 0 is refused too.
    pub fn from_one_to<T: Copy + Into<u64>>(
        self,
        value: T,
        most: T,
        status: Status,
    ) -> Result<T, Refusal> {
        if value.into() == 0 {
            return Err(status.because(Cause::TooLow { field: self, value: 0, least: 1 }));
        }
        self.at_most(value, most, status)
    }
}
