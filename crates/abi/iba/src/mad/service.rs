//! What a MAD service is registered with.

use super::{Class, Header, Method};

named_enum! {
    /// How much the access layer does for a service: `ib_mad_svc_type_t`.
    pub enum Mode: u32 {
        /// Responses are matched, and RMPP serves subnet administration and the high vendor classes.
        Default = 0 => "IB_MAD_SVC_DEFAULT",
        /// As the default, and any datagram whose RMPP header is active is reassembled.
        Rmpp = 1 => "IB_MAD_SVC_RMPP",
        /// Every datagram is delivered as it is. A send that expects a response repeats until it is cancelled.
        Raw = 2 => "IB_MAD_SVC_RAW",
    }
}

/// The requests that one service on a port receives, like Linux's `ib_mad_reg_req`. The two subnet classes
/// count as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// The class.
    pub class: Class,
    /// The class version. Only the driver's own services can take all, with `None`.
    pub version: Option<u8>,
    /// A bit for each method.
    pub methods: u128,
}

impl Claim {
    /// The claim of these methods.
    pub fn new(class: Class, version: u8, methods: &[Method]) -> Self {
        let bit = |method: &Method| 1 << (method.0 & !Method::RESPONSE_BIT);
        let methods = methods.iter().fold(0, |bits, method| bits | bit(method));
        Self { class, version: Some(version), methods }
    }

    /// Whether some datagram falls under both.
    pub fn overlaps(&self, other: &Self) -> bool {
        (self.class == other.class || (self.class.is_subnet() && other.class.is_subnet()))
            && self.version.zip(other.version).is_none_or(|(ours, theirs)| ours == theirs)
            && self.methods & other.methods != 0
    }

    /// Whether a datagram falls under this.
    pub fn covers(&self, header: &Header) -> bool {
        self.overlaps(&Self::new(header.class, header.class_version, &[header.method]))
    }
}
