//! The query for paths between two sets of ports.

use zerocopy::IntoBytes;

use super::PathRecord;
use crate::Gid;
use crate::mad::attributes;
use crate::wire::layouts;

layouts! {
    /// The request of a GetMulti, as far as one datagram carries it. [`PathRecord`]s answer it.
    pub struct MultiPathRecord: 200 {
        /// The fields of a [`PathRecord`] from RawTraffic to PacketLifeTime. NumbPath limits the whole answer.
        pub path: [u8; 13],
        /// The first byte of the service ID.
        pub service_id_high: u8,
        /// The top two bits are 1 to ask for paths that share as little as possible.
        pub independence: u8,
        /// How many of `gids` are sources.
        pub source_count: u8,
        /// How many destinations follow them.
        pub destination_count: u8,
        /// The rest of the service ID.
        pub service_id_low: [u8; 7],
        /// The sources, and then the destinations.
        pub gids: [Gid; 11],
    }
}

attributes! {
    MultiPathRecord = 0x003a,
}

impl MultiPathRecord {
    components! {
        PATH_COUNT = 6, SERVICE_ID_HIGH = 16, SOURCE_COUNT = 19, DESTINATION_COUNT = 20, SERVICE_ID_LOW = 21,
    }

    /// The query for one of the paths, without its ends, and its component mask.
    pub fn as_path(&self, mask: u64) -> (PathRecord, u64) {
        const START: usize = core::mem::offset_of!(PathRecord, raw_flow_hop);
        let mut path = PathRecord::default();
        let service_id = [self.service_id_high].into_iter().chain(self.service_id_low);
        path.service_id.as_mut_bytes().iter_mut().zip(service_id).for_each(|(to, from)| *to = from);
        path.as_mut_bytes().iter_mut().skip(START).zip(self.path).for_each(|(to, from)| *to = from);
        let [high, low] =
            [Self::SERVICE_ID_HIGH, Self::SERVICE_ID_LOW].map(|half| u64::from(mask & half != 0));
        (path, ((mask % Self::SERVICE_ID_HIGH) * PathRecord::RAW_TRAFFIC) | low << 1 | high)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_and_components_of_a_path_carry_over() {
        let mut multi = MultiPathRecord::default();
        multi.as_mut_bytes().iter_mut().zip(1..).for_each(|(byte, value)| *byte = value);
        let (path, mask) = multi.as_path(1 << 7 | 1 << 15 | 1 << 16 | 1 << 19 | 1 << 21);
        assert_eq!(mask, PathRecord::PKEY | PathRecord::PACKET_LIFE | PathRecord::SERVICE_ID);
        assert_eq!((path.path_count(), path.pkey.get(), path.packet_life.0), (6, 0x0708, 13));
        assert_eq!((path.service_id.get(), path.preference), (0x0e12_1314_1516_1718, 0));
    }
}
