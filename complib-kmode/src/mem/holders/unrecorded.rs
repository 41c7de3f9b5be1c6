//! Release builds keep nothing, and spend no byte on it.

#[derive(Clone, Copy)]
pub(crate) struct Hold;

impl Hold {
    pub(crate) const NONE: Self = Self;
}

pub(crate) struct Holders;

impl Holders {
    pub(crate) const fn new() -> Self {
        Self
    }

    #[inline]
    pub(crate) fn add(&self) -> Hold {
        Hold
    }

    #[inline]
    pub(crate) fn remove(&self, _: Hold) {}
}
