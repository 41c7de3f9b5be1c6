//! A bus: the adapters of one device, and the children of their ports.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use access_layer::Device;
use access_layer::ioc::{Unit, UnitObserver};
use bus_config::{AdapterKind, ChildTable};
use ci_adapter::{ChannelInterface, LowerDriver};
use complib_kmode::mem::{AllocError, Arc, Vec, unsize};
use complib_kmode::sync::Mutex;
use complib_kmode::{OrBug, Passive};
use iba::roce::Settings;
use ibal_abi::request::{PkeyArray, QueryRoceOut};
use verbs::{Adapter, Guid, Strict};
use wdk_sys::{
    NTSTATUS, STATUS_INSUFFICIENT_RESOURCES, STATUS_NO_SUCH_DEVICE, WDFDEVICE, WDFDEVICE__,
};

use crate::children::ChildList;
use crate::entry::Driver;
use crate::lower::FilterStack;
use crate::roce::Roce;
use crate::status::{Failure, Result};
use crate::units::UnitChildren;
use crate::wdf::Handle;
use crate::{TAG, event_log};

/// Where a bus gets its adapters.
pub enum Source {
    /// From a software fabric of its own.
    Software(FabricNumber),
    /// From the driver below.
    Lower(LowerDriver<FilterStack>),
}

/// Makes a software fabric's GUIDs differ from the others'. It is the lowest that is free, so a
/// device that returns has the GUIDs that it had.
pub struct FabricNumber(u8);

static FABRICS_IN_USE: AtomicU64 = AtomicU64::new(0);

impl Source {
    /// Fails if there are 64 software fabrics.
    pub fn software() -> Result<Self> {
        let set_lowest_zero = |used: u64| Some(used | used.checked_add(1)?);
        let used = FABRICS_IN_USE.try_update(Relaxed, Relaxed, set_lowest_zero);
        let used = used.map_err(|_| Failure(STATUS_INSUFFICIENT_RESOURCES))?;
        Ok(Self::Software(FabricNumber(used.trailing_ones() as u8)))
    }
}

impl Drop for FabricNumber {
    fn drop(&mut self) {
        FABRICS_IN_USE.fetch_and(!(1 << self.0), Relaxed);
    }
}

/// What exists while the device is in D0.
struct Powered {
    /// Strict mode as the last fabric had it, so that an administrator's choice holds across sleep.
    last_strict: Option<Option<Strict>>,
    devices: Vec<Arc<Device>>,
    fabric: Option<soft_hca::Fabric>,
    channel: Option<ChannelInterface>,
}

/// The state of one PnP device.
pub struct Bus {
    source: Source,
    powered: Mutex<Powered>,
    child_list: ChildList,
    /// Outlasts D0, so that children stay present across sleep.
    children: Mutex<ChildTable>,
    /// Likewise.
    units: UnitChildren,
}

impl Bus {
    pub fn new(source: Source, child_list: ChildList) -> Self {
        let powered = Mutex::new(Powered {
            last_strict: None,
            devices: Vec::new(TAG),
            fabric: None,
            channel: None,
        });
        Self { source, powered, child_list, children: Mutex::default(), units: UnitChildren::new() }
    }

    /// Adds the adapters and reports the children, or fails and leaves no adapter.
    pub fn power_up(this: &Arc<Self>, passive: Passive, driver: &Driver) -> Result {
        this.add_adapters(passive, driver)
            .and_then(|()| this.report_children(passive, driver))
            .and_then(|()| Ok(driver.buses.powered.lock(passive).try_push(this.clone())?))
            .map(|()| Self::observe_units(this, passive, driver))
            .inspect_err(|_| Self::power_down(this, passive, driver))
    }

    /// Removes the adapters, the last first. This waits for no process.
    pub fn power_down(this: &Arc<Self>, passive: Passive, driver: &Driver) {
        driver.buses.powered.lock(passive).retain(|bus| !Arc::ptr_eq(bus, this));
        let mut powered = this.powered.lock(passive);
        while let Some(device) = powered.devices.pop() {
            driver.layer.remove_adapter(passive, &device);
        }
        let own = this.child_list.parent();
        driver.buses.roce.power_down(passive, &driver.buses.owners, own);
        driver.buses.owners.remove(passive, |_, bus| bus == own);
        if let Some(fabric) = powered.fabric.take() {
            powered.last_strict = Some(fabric.transport().strict.settings());
            fabric.stop(passive);
        }
        if let Some(channel) = powered.channel.take() {
            channel.release(passive);
        }
    }

    fn add_adapters(&self, passive: Passive, driver: &Driver) -> Result {
        let Powered { last_strict, devices, fabric, channel } = &mut *self.powered.lock(passive);
        let mut add = |adapter: Arc<dyn Adapter>| -> Result {
            // Room first, so that an adapter which has been added is never forgotten.
            devices.try_reserve(1)?;
            let guid = adapter.guid();
            driver.buses.owners.add(passive, guid, self.child_list.parent())?;
            let device = driver.layer.add_adapter(passive, adapter).map_err(|status| {
                let (guid, name) = (guid.get(), status.name());
                event_log::refuse!(status.into(), "adapter {:016x} is refused: {}", guid, name)
            })?;
            let listed =
                devices.push_within_capacity(device).or_bug("no room is reserved for an adapter");
            listed.map_err(|_| Failure(STATUS_INSUFFICIENT_RESOURCES))
        };
        match &self.source {
            Source::Software(number) => {
                // It comes first, since programs take the first adapter that they find.
                if number.0 == 0 {
                    let Buses { roce, owners, .. } = &*driver.buses;
                    roce.power_up(passive, owners, self.child_list.parent());
                }
                let config = soft_hca::Config { instance: number.0, ..driver.parameters.fabric };
                let fabric = fabric.insert(soft_hca::Fabric::start(passive, config)?);
                fabric
                    .transport()
                    .set_strict(passive, last_strict.unwrap_or(driver.parameters.strict))?;
                fabric.adapters().try_for_each(add)
            }
            Source::Lower(lower) => {
                *channel = lower.acquire(passive)?;
                let Some(channel) = channel else { return Ok(()) };
                add(channel.adapter())?;
                lower.announce(passive, channel);
                Ok(())
            }
        }
    }

    fn report_children(&self, passive: Passive, driver: &Driver) -> Result {
        let mut ports = Vec::new(TAG);
        for device in &self.powered.lock(passive).devices {
            for port in &device.attributes().ports {
                if let Some(port) = bus_config::parent_port(&port.attr) {
                    ports.try_push(port)?;
                }
            }
        }
        let settings = &driver.parameters.children;
        self.change_children(passive, |children| Ok(children.for_ports(settings, &ports)?))
    }

    /// Replaces the children, here and in the framework, or in neither.
    fn change_children(
        &self,
        passive: Passive,
        change: impl FnOnce(&ChildTable) -> Result<ChildTable>,
    ) -> Result {
        let mut table = self.children.lock(passive);
        let changed = change(&table)?;
        self.child_list.change(self.kind(), table.children(), changed.children())?;
        *table = changed;
        Ok(())
    }

    fn kind(&self) -> AdapterKind {
        match self.source {
            Source::Software(_) => AdapterKind::Software,
            Source::Lower(_) => AdapterKind::Hardware,
        }
    }

    fn observe_units(this: &Arc<Self>, passive: Passive, driver: &Driver) {
        if driver.parameters.children.has_units(this.kind()) {
            for device in &this.powered.lock(passive).devices {
                driver.layer.observe_units(device, unsize!(this.clone() => dyn UnitObserver));
            }
        }
    }
}

/// An adapter's removal waits for the PnP thread, so the bus's device outlasts these calls.
impl UnitObserver for Bus {
    fn found(&self, passive: Passive, device: &Device, units: &[Arc<Unit>]) -> verbs::Result<()> {
        let changed = self.units.change(passive, &self.child_list, device.guid(), units);
        changed.or(Err(verbs::Status::InsufficientMemory))
    }
}

/// A bus leaves each list only under its lock, so the holder of that may use the bus's device.
pub struct Buses {
    /// Those that are in D0.
    powered: Mutex<Vec<Arc<Bus>>>,
    owners: Owners,
    roce: Roce,
}

/// The bus of each adapter.
pub struct Owners(Mutex<Vec<(Guid, Handle<WDFDEVICE__>)>>);

impl Owners {
    pub fn add(&self, passive: Passive, adapter: Guid, bus: WDFDEVICE) -> Result<(), AllocError> {
        self.0.lock(passive).try_push((adapter, Handle(bus)))
    }

    pub fn remove(&self, passive: Passive, goes: impl Fn(Guid, WDFDEVICE) -> bool) {
        self.0.lock(passive).retain(|(adapter, bus)| !goes(*adapter, bus.0));
    }
}

impl Buses {
    pub fn try_new(roce: Roce) -> Result<Arc<Self>, AllocError> {
        let owners = Owners(Mutex::new(Vec::new(TAG)));
        Arc::try_new(TAG, Self { powered: Mutex::new(Vec::new(TAG)), owners, roce })
    }

    /// The first answer that `test` gives for an adapter and the device of its bus.
    pub fn find<R>(
        &self,
        passive: Passive,
        test: impl Fn(WDFDEVICE, &Arc<Device>) -> Option<R>,
    ) -> Option<R> {
        self.powered.lock(passive).iter().find_map(|bus| {
            let device = bus.child_list.parent();
            bus.powered.lock(passive).devices.iter().find_map(|adapter| test(device, adapter))
        })
    }

    /// Runs `work` on the device of an adapter's bus. This also works in the PnP callbacks that
    /// report the adapter's arrival and removal, when the bus is not in D0.
    pub fn with_owner<R>(
        &self,
        passive: Passive,
        adapter: Guid,
        work: impl FnOnce(WDFDEVICE) -> R,
    ) -> Option<R> {
        self.owners
            .0
            .lock(passive)
            .iter()
            .find(|(guid, _)| *guid == adapter)
            .map(|(_, bus)| work(bus.0))
    }

    fn serve(
        &self,
        passive: Passive,
        request: &PkeyArray,
        change: fn(&ChildTable, &PkeyArray) -> Result<ChildTable, NTSTATUS>,
    ) -> Result<(), NTSTATUS> {
        let buses = self.powered.lock(passive);
        let bus = buses.iter().find(|bus| bus.children.lock(passive).serves(request));
        let bus = bus.ok_or(STATUS_NO_SUCH_DEVICE)?;
        bus.change_children(passive, |table| change(table, request).map_err(Failure))
            .map_err(|failure| failure.0)
    }
}

impl al_ioctl::Bus for Buses {
    fn create_children(&self, passive: Passive, request: &PkeyArray) -> Result<(), NTSTATUS> {
        self.serve(passive, request, ChildTable::with)
    }

    fn remove_children(&self, passive: Passive, request: &PkeyArray) -> Result<(), NTSTATUS> {
        self.serve(passive, request, ChildTable::without)
    }

    fn set_roce(&self, passive: Passive, settings: Option<&Settings>) -> verbs::Result<()> {
        self.roce.set(passive, &self.owners, settings)
    }

    fn describe_roce(&self, passive: Passive, output: &mut QueryRoceOut) {
        self.roce.describe(passive, output);
    }
}
