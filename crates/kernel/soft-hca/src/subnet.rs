//! What the adapters, the ports and the agents of a fabric share.

use complib_kmode::OrBug;
use complib_kmode::mem::{Arc, Box, Vec, Weak};
use complib_kmode::sync::Once;
use soft_link::{AdapterSink, Injector, Recorder};
use soft_transport::{PerProcessor, PortId, SoftTransport};
use verbs::{OrNoMemory, Result};

use crate::TAG;
use crate::config::Config;
use crate::management::Management;
use crate::network::{Counters, Switch};

pub struct Subnet {
    pub config: Config,
    pub switch: Switch,
    pub counters: PerProcessor<Counters>,
    pub injector: Arc<Injector<Self>>,
    pub recorder: Arc<Recorder>,
    pub management: Box<Management>,
    /// By adapter.
    sinks: Vec<AdapterSink>,
    /// Weak, because the transport's ports hold the subnet.
    pub transport: Once<Weak<SoftTransport>>,
}

impl Subnet {
    /// This and the constructors of its larger parts each keep a frame of their own, for the kernel's small stack.
    #[inline(never)]
    pub fn new(config: Config) -> Result<Arc<Self>> {
        let subnet = Self {
            config,
            switch: Switch::new(&config).or_no_memory()?,
            counters: PerProcessor::new(|| Counters::new(&config)).or_no_memory()?,
            injector: Injector::new().or_no_memory()?,
            recorder: Arc::try_new(TAG, Recorder::default()).or_no_memory()?,
            sinks: Vec::try_from_iter(TAG, (0..config.adapters).map(|_| AdapterSink::default()))
                .or_no_memory()?,
            management: Management::new(&config).or_no_memory()?,
            transport: Once::new(),
        };
        Arc::try_new(TAG, subnet).or_no_memory()
    }

    /// Where the events of an adapter go.
    pub fn sink(&self, adapter: u8) -> Option<&AdapterSink> {
        self.sinks.get(usize::from(adapter)).or_bug("an adapter has no sink")
    }

    /// Lets the QPs of ports that were busy try again. `ports` has a bit for each [`PortId`].
    pub fn wake_ports(&self, ports: u64) {
        if ports != 0
            && let Some(transport) = self.transport()
        {
            for port in (0..self.config.cables()).filter(|port| ports >> port & 1 != 0) {
                transport.wake(PortId(port));
            }
        }
    }

    /// `None` once the fabric has stopped, and the adapters' last object is gone.
    pub fn transport(&self) -> Option<Arc<SoftTransport>> {
        self.transport.get()?.upgrade()
    }
}
