//! The PnP thread's part in discovery: it tells the registrations what the sweeps have found.

use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use verbs::PnpEvent;

use super::manager::deliver;
use super::{Pnp, Registration, Subject};
use crate::Device;
use crate::ioc::{Discovery, Unit, Units, changes};
use crate::object::Ref;

fn each_change(device: &Device, old: &Units, new: &Units, report: &dyn Fn(PnpEvent, &Subject)) {
    let [old, new] = [old, new].map(|units| units.as_ref().map_or(&[][..], |units| units));
    let attributes = device.attributes();
    changes(old, new, &mut |event, io| {
        report(event, &Subject { attributes: attributes.clone(), number: None, io: Some(io) });
    });
}

pub(super) fn replay(passive: Passive, registration: &Ref<Registration>, device: &Device) {
    let units = device.findings.reported.with(|units| units.clone());
    each_change(device, &None, &units, &|event, it| deliver(passive, registration, event, it));
}

impl Pnp {
    pub(super) fn report_new_units(&self, passive: Passive, device: &Device) {
        let Some(units) = device.findings.take_new() else { return };
        // The registrations come first: the driver of a new child expects its controller in its replay.
        let old = self.report_units(passive, device, Some(units.clone()));
        let observer = device.findings.observer.get();
        let has_gone = |was: &Arc<Unit>| !units.iter().any(|is| is.guid == was.guid);
        if observer.is_some() && old.is_some_and(|old| old.iter().any(has_gone)) {
            // WinOFED's driver frees a controller's entry both in this event and at its device's removal, with no lock.
            self.removal_guards.wait(passive);
        }
        if observer.is_some_and(|observer| observer.found(passive, device, &units).is_err()) {
            Discovery::request(&self.discovery, device);
        }
    }

    /// Gives what had been reported before.
    pub(super) fn report_units(&self, passive: Passive, device: &Device, new: Units) -> Units {
        let old = device.findings.reported.with(|units| core::mem::replace(units, new.clone()));
        each_change(device, &old, &new, &|event, subject| {
            let deliver = |client| deliver(passive, &client, event, subject);
            // Upper layers register later, and must let go first.
            if event.is_removal() || event == PnpEvent::IocPathRemove {
                self.registrations.newest_first(passive).for_each(deliver);
            } else {
                self.registrations.oldest_first(passive).for_each(deliver);
            }
        });
        old
    }
}
