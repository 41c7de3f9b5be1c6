//! Memory that an adapter may read and write.

use core::any::Any;

use complib_kmode::mem::{Arc, SharedBytes};

use crate::Access;

/// Bytes that stay resident and mapped until this is dropped, which may happen at dispatch level.
pub trait Memory: Any + Send + Sync {
    /// The bytes. Their owner may change them at any time.
    fn bytes(&self) -> SharedBytes<'_>;
}

/// Memory to register.
#[derive(Clone)]
pub struct Region {
    /// The memory. It is writable if `access` needs that.
    pub memory: Arc<dyn Memory>,
    /// The address by which work requests and peers name its first byte.
    pub address: u64,
    /// The rights.
    pub access: Access,
}
