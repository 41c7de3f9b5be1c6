//! Child devices for partitions.

use crate::{Be64, layout, requests};

/// How many partitions one request can name.
pub const MAX_PKEYS: usize = 16;
/// [`PkeyArray::port_type`] of an IP over InfiniBand child.
pub const PORT_TYPE_IPOIB: u32 = 0;
/// [`PkeyArray::port_type`] of an Ethernet over InfiniBand child.
pub const PORT_TYPE_EOIB: u32 = 1;

requests! {
    /// Adds a child device for each partition. The file need not be bound.
    ReqCreatePdo = 0x003B_0134, "REQ_CREATE_PDO", PkeyArray => ();
    /// Removes the child device of each partition. The file need not be bound.
    ReqRemovePdo = 0x003B_0138, "REQ_REMOVE_PDO", PkeyArray => ();
}

layout! {
    /// `pkey_array_t`: the first `pkey_num` entries of each array count.
    pub struct PkeyArray[576] {
        0 port_guid: Be64,
        8 pkey_num: u16,
        10 _pad10: [u8; 6],
        16 unique_id: [u64; MAX_PKEYS],
        144 location: [u32; MAX_PKEYS],
        208 port_type: [u32; MAX_PKEYS],
        /// In host order, as the original uses them despite their declared type.
        272 pkey_array: [u16; MAX_PKEYS],
        304 name: [[u8; 17]; MAX_PKEYS],
    }
}
