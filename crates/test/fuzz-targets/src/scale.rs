//! How large the machine of an input is.
//!
//! Deep queues and long sweeps cost many times what the rest of an input does, and libFuzzer takes each further
//! repetition for progress. So an input does not choose its scale: its checksum does, which every mutation changes.

use complib_kmode::mem::{Arc, Box};
use complib_kmode::{Passive, unsize};
use crc::{CRC_8_SMBUS, Crc};
use soft_hca::Fabric;
use verbs::*;

use crate::TAG;

/// Of a small adapter's queues. A full one's QP0 and QP1 begin with 2,304 receives on each port.
pub const SMALL_DEPTH: u32 = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Small,
    Full,
}

impl Scale {
    /// One input in 64 is full.
    pub fn of(data: &[u8]) -> Self {
        static CRC: Crc<u8> = Crc::<u8>::new(&CRC_8_SMBUS);
        if CRC.checksum(data) % 64 == 1 { Self::Full } else { Self::Small }
    }

    pub fn adapters(self, fabric: &Fabric) -> Vec<Arc<dyn Adapter>> {
        let scaled = fabric.adapters().map(|adapter| match self {
            Self::Full => adapter,
            Self::Small => {
                unsize!(Arc::try_new(TAG, Small(adapter)).unwrap() => dyn Adapter)
            }
        });
        scaled.collect()
    }
}

/// A software adapter that reports a lower limit for the depth of a QP.
struct Small(Arc<dyn Adapter>);

impl Adapter for Small {
    fn query(&self, passive: Passive, vendor: Vendor<'_>) -> Result<Attributes> {
        let mut attributes = self.0.query(passive, vendor)?;
        attributes.ca.max_wrs = SMALL_DEPTH;
        Ok(attributes)
    }

    fn guid(&self) -> Guid {
        self.0.guid()
    }

    fn provider_library(&self) -> [u8; 32] {
        self.0.provider_library()
    }

    fn attach(&self, passive: Passive, events: Arc<dyn EventSink>) -> Result<()> {
        self.0.attach(passive, events)
    }

    fn detach(&self, passive: Passive) {
        self.0.detach(passive);
    }

    fn modify_port(&self, passive: Passive, port: PortNumber, change: &PortModify) -> Result<()> {
        self.0.modify_port(passive, port, change)
    }

    fn open(&self, passive: Passive, vendor: Vendor<'_>) -> Result<Box<dyn Ca>> {
        self.0.open(passive, vendor)
    }

    fn local_mad(
        &self,
        passive: Passive,
        port: PortNumber,
        source: Option<&DatagramSource>,
        request: &[u8; 256],
        response: &mut [u8; 256],
    ) -> Result<bool> {
        self.0.local_mad(passive, port, source, request, response)
    }

    fn fabric(&self) -> Option<&dyn FabricControl> {
        self.0.fabric()
    }
}

#[test]
fn a_few_inputs_are_full() {
    let full = crate::tests::inputs(6400, 40).filter(|it| Scale::of(it) == Scale::Full).count();
    assert!((60..140).contains(&full), "{full} of 6,400");
}
