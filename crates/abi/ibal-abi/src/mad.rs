//! The typed values of MAD services, which the driver and the library use alike.

use iba::PortNumber;
use iba::mad::smp::PERMISSIVE_LID;
use iba::mad::{Class, GSI_QKEY, Header, Method};
use iba::packet::Grh;
use iba::verbs::{AvAttr, DatagramSource, DatagramTarget, GlobalRoute};

use crate::raw::{self, RECV_OPT_GRH_VALID, RECV_OPT_IMMEDIATE};

/// The code of 10 Gb/s, the original's rate for a send that names none.
const DEFAULT_RATE: u8 = 3;
const FIRST_MULTICAST_LID: u16 = 0xC000;

/// One of a port's two special QPs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    /// QP0, the subnet management interface.
    Subnet,
    /// QP1, the general services interface.
    General,
}

impl Interface {
    /// The QP number.
    pub const fn qp(self) -> u32 {
        self as u32
    }

    /// The QP that a class travels on.
    pub const fn of(class: Class) -> Self {
        if class.is_subnet() { Self::Subnet } else { Self::General }
    }
}

iba::named_enum! {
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

/// The requests that one service on a port receives. The two subnet classes count as one.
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

impl raw::MadSvc {
    /// The requests that the service asks for.
    pub fn claim(&self) -> Option<Claim> {
        (self.support_unsol != 0).then(|| Claim {
            class: Class(self.mgmt_class),
            version: Some(self.mgmt_version),
            methods: self.method_array.iter().rfold(0, |bits, &on| bits << 1 | u128::from(on != 0)),
        })
    }

    /// Asks for these requests.
    pub fn set_claim(&mut self, claim: &Claim) {
        self.support_unsol = 1;
        (self.mgmt_class, self.mgmt_version) = (claim.class.0, claim.version.unwrap_or(1));
        self.method_array = core::array::from_fn(|method| (claim.methods >> method) as u32 & 1);
    }
}

/// A QP on some port, and the way there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The port's LID.
    pub lid: u16,
    /// The QP number.
    pub qp: u32,
    /// The Q_Key.
    pub qkey: u32,
    /// The partition, as an index into the sending port's table.
    pub pkey_index: u16,
    /// The service level.
    pub sl: u8,
    /// The low bits of the source LID.
    pub path_bits: u8,
    /// The rate limit, as a path record encodes it. A process can set it only through an address vector.
    pub static_rate: u8,
    /// The global route, if packets are to carry one.
    pub grh: Option<GlobalRoute>,
}

impl Address {
    /// Whichever port a directed route leads to.
    pub const DIRECTED: Self = Self::subnet(PERMISSIVE_LID);

    /// QP0 of the port with this LID.
    pub const fn subnet(lid: u16) -> Self {
        let static_rate = DEFAULT_RATE;
        Self { lid, qp: 0, qkey: 0, pkey_index: 0, sl: 0, path_bits: 0, static_rate, grh: None }
    }

    /// QP1 of the port with this LID.
    pub const fn general(lid: u16) -> Self {
        Self { qp: 1, qkey: GSI_QKEY, ..Self::subnet(lid) }
    }

    /// The address that an address vector and a datagram's own fields make up.
    pub const fn along(route: &AvAttr, target: DatagramTarget) -> Self {
        Self {
            lid: route.dlid,
            qp: target.remote_qp,
            qkey: target.remote_qkey,
            pkey_index: target.pkey_index,
            sl: route.sl,
            path_bits: route.path_bits,
            static_rate: route.static_rate,
            grh: route.grh,
        }
    }

    /// Where the answer to a datagram goes.
    pub fn back_to(source: &DatagramSource, grh: Option<&Grh>) -> Self {
        let DatagramSource { remote_lid, remote_qp, pkey_index, remote_sl, path_bits, .. } =
            *source;
        let grh = grh.map(|grh| GlobalRoute {
            traffic_class: grh.traffic_class(),
            flow_label: grh.flow_label(),
            hop_limit: u8::MAX,
            src_gid: grh.dgid,
            dest_gid: grh.sgid,
        });
        let base =
            if remote_qp == 0 { Self::subnet(remote_lid) } else { Self::general(remote_lid) };
        Self { qp: remote_qp, pkey_index, sl: remote_sl, path_bits, grh, ..base }
    }

    /// Whether it has neither a LID nor a GID, so that no packet can go there.
    pub const fn is_blank(&self) -> bool {
        self.lid == 0 && self.grh.is_none()
    }

    /// The LID that an answer must come from, if the address names one port.
    pub fn unicast_lid(&self) -> Option<u16> {
        (1..FIRST_MULTICAST_LID).contains(&self.lid).then_some(self.lid)
    }

    /// The address vector for a packet from `port`.
    pub const fn route(&self, port: PortNumber) -> AvAttr {
        let Self { sl, grh, static_rate, path_bits, .. } = *self;
        AvAttr { sl, grh, static_rate, path_bits, ..AvAttr::new(port, self.lid) }
    }

    /// What a work request adds to the address vector.
    pub const fn target(&self) -> DatagramTarget {
        DatagramTarget { remote_qp: self.qp, remote_qkey: self.qkey, pkey_index: self.pkey_index }
    }
}

impl raw::MadElement {
    /// The element of a send without an address vector. Its pointers are 0.
    pub fn addressed(to: &Address) -> Self {
        Self {
            remote_lid: to.lid.into(),
            remote_qp: to.qp.into(),
            remote_qkey: to.qkey.into(),
            pkey_index: to.pkey_index,
            remote_sl: to.sl,
            path_bits: to.path_bits,
            grh_valid: to.grh.is_some().into(),
            ..Self::default()
        }
    }

    /// Where a send without an address vector goes. `grh` is what `p_grh` points to, if that is valid.
    pub fn address(&self, grh: Option<&raw::Grh>) -> Address {
        Address {
            qp: self.remote_qp.get(),
            qkey: self.remote_qkey.get(),
            pkey_index: self.pkey_index,
            sl: self.remote_sl,
            path_bits: self.path_bits,
            grh: grh.map(Into::into),
            ..Address::general(self.remote_lid.get())
        }
    }

    /// The element of a message of `size` bytes that has arrived from `source`. Its pointers are 0.
    pub fn received(size: u32, source: &DatagramSource) -> Self {
        Self {
            size,
            grh_valid: source.grh_valid.into(),
            recv_opt: if source.grh_valid { RECV_OPT_GRH_VALID } else { 0 },
            // A completion has no Q_Key. The original gives QP1's on both QPs, and servers answer with it.
            remote_qkey: GSI_QKEY.into(),
            ..Self::addressed(&Address::back_to(source, None))
        }
    }

    /// Adds the immediate data of a message that has arrived.
    #[must_use]
    pub fn with_immediate(self, immediate: Option<u32>) -> Self {
        let Some(value) = immediate else { return self };
        Self { immediate_data: value.to_be(), recv_opt: self.recv_opt | RECV_OPT_IMMEDIATE, ..self }
    }

    /// The sender of a message that has arrived.
    pub fn source(&self) -> DatagramSource {
        DatagramSource {
            remote_qp: self.remote_qp.get(),
            remote_lid: self.remote_lid.get(),
            pkey_index: self.pkey_index,
            remote_sl: self.remote_sl,
            path_bits: self.path_bits,
            grh_valid: self.grh_valid != 0,
            forward: false,
        }
    }
}
