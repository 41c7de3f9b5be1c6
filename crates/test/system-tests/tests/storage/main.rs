//! What SRP needs: I/O units and their controllers, on both sides, and fast memory regions.

#[macro_use]
extern crate system_tests;

mod agent;
mod backlog;
mod children;
mod discovery;
mod failed_child;
mod fast_regions;
mod srp;

use std::sync::Arc;

use lower_hca::LowerHca;
use system_tests::Bed;
use system_tests::storage::sweeping;
use testbed::{Child, Config, DeviceId, Pnp};

/// The GUID of a controller.
const DISK: u64 = 0xD15C;

/// A machine that sweeps, and has one adapter whose units are children.
struct Stage {
    bed: Bed,
    device: DeviceId,
    hca: Option<Arc<LowerHca>>,
}

impl Stage {
    fn new(is_filter: bool) -> Self {
        Self::with(is_filter, |config| config)
    }

    fn with(is_filter: bool, configure: impl FnOnce(Config) -> Config) -> Self {
        let bed = Bed::with(|config| {
            configure(
                sweeping(config).without_device().dword("SoftWinOfedIds", (!is_filter).into()),
            )
        });
        let hca = is_filter.then(|| LowerHca::new(1));
        let device = hca.clone().map_or(DeviceId::ROOT, |hca| bed.device(hca));
        assert!(bed.pnp_on(device, Pnp::Add).is_success());
        Self { bed, device, hca }
    }

    fn play(&self, event: Pnp) {
        assert!(self.bed.pnp_on(self.device, event).is_success());
    }

    fn units(&self) -> Vec<Child> {
        let children = self.bed.children().into_iter();
        children.filter(|child| child.compatible_ids == [r"IBA\IB_IOU"]).collect()
    }

    /// Waits until there is one unit.
    fn unit(&self) -> Child {
        system_tests::eventually("the unit is a child", || self.units().len() == 1);
        self.units().remove(0)
    }
}

fn on_both(test: impl Fn(&Stage)) {
    for is_filter in [false, true] {
        println!("as a filter: {is_filter}");
        test(&Stage::new(is_filter));
    }
}
