//! Address vectors.

use iba::verbs::{AvAttr, GlobalRoute, Status};
use iba::{Gid, PortNumber};

use crate::raw;

const IP_VERSION: u32 = 6 << 28;
const FLOW_LABEL_MASK: u32 = 0xF_FFFF;
const MAX_SERVICE_LEVEL: u8 = 15;

impl From<&GlobalRoute> for raw::Grh {
    fn from(route: &GlobalRoute) -> Self {
        let class_and_flow =
            u32::from(route.traffic_class) << 20 | route.flow_label & FLOW_LABEL_MASK;
        Self {
            ver_class_flow: (IP_VERSION | class_and_flow).into(),
            hop_limit: route.hop_limit,
            src_gid: route.src_gid.0,
            dest_gid: route.dest_gid.0,
            ..Self::default()
        }
    }
}

impl From<&raw::Grh> for GlobalRoute {
    fn from(raw: &raw::Grh) -> Self {
        Self {
            traffic_class: (raw.ver_class_flow.get() >> 20) as u8,
            flow_label: raw.ver_class_flow.get() & FLOW_LABEL_MASK,
            hop_limit: raw.hop_limit,
            src_gid: Gid(raw.src_gid),
            dest_gid: Gid(raw.dest_gid),
        }
    }
}

impl From<&AvAttr> for raw::AvAttr {
    fn from(attr: &AvAttr) -> Self {
        Self {
            port_num: attr.port.get(),
            sl: attr.sl,
            dlid: attr.dlid.into(),
            grh_valid: attr.grh.is_some().into(),
            grh: attr.grh.as_ref().map(raw::Grh::from).unwrap_or_default(),
            static_rate: attr.static_rate,
            path_bits: attr.path_bits,
            path_mtu: attr.path_mtu,
            local_ack_timeout: attr.local_ack_timeout,
            seq_err_retry_cnt: attr.seq_err_retry_cnt,
            rnr_retry_cnt: attr.rnr_retry_cnt,
            ..Self::default()
        }
    }
}

impl TryFrom<&raw::AvAttr> for AvAttr {
    type Error = Status;

    fn try_from(raw: &raw::AvAttr) -> Result<Self, Status> {
        if raw.sl > MAX_SERVICE_LEVEL {
            return Err(Status::InvalidSetting);
        }
        Ok(Self {
            port: PortNumber::new(raw.port_num).ok_or(Status::InvalidPort)?,
            sl: raw.sl,
            dlid: raw.dlid.get(),
            grh: (raw.grh_valid != 0).then(|| GlobalRoute::from(&raw.grh)),
            static_rate: raw.static_rate,
            path_bits: raw.path_bits,
            path_mtu: raw.path_mtu,
            local_ack_timeout: raw.local_ack_timeout,
            seq_err_retry_cnt: raw.seq_err_retry_cnt,
            rnr_retry_cnt: raw.rnr_retry_cnt,
        })
    }
}

impl raw::AvAttr {
    /// The raw form of a route that may be absent, which port 0 stands for.
    pub(super) fn from_optional(attr: &Option<AvAttr>) -> Self {
        attr.as_ref().map(Self::from).unwrap_or_default()
    }

    pub(super) fn to_optional(self) -> Result<Option<AvAttr>, Status> {
        (self.port_num != 0).then(|| AvAttr::try_from(&self)).transpose()
    }
}
