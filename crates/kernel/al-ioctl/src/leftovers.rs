//! Strict mode's report of the objects that a process has never destroyed.

use core::fmt;

use access_layer::object::{Object, ObjectType};
use access_layer::resource::{Ca, Pd};
use access_layer::{AccessLayer, Device};
use complib_kmode::trace::AL_DBG_ERROR;
use complib_kmode::{Passive, trace_text};

use crate::session::Session;

/// An open adapter is not among them, since many a correct program keeps one until it ends.
const REPORTED: [ObjectType; 7] = {
    use ObjectType::*;
    [Mr, Mw, Qp, Srq, Cq, Av, Pd]
};

/// How many there are of each of [`REPORTED`].
#[derive(Default)]
struct Leftovers([u32; REPORTED.len()]);

impl fmt::Display for Leftovers {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let left = self.0.iter().zip(REPORTED).filter(|(count, _)| **count != 0);
        left.enumerate().try_for_each(|(index, (count, object_type))| {
            write!(out, "{}{count} {}", if index == 0 { "" } else { ", " }, object_type.name())
        })
    }
}

fn is_strict(device: &Device) -> bool {
    device.adapter().is_ok_and(|adapter| adapter.fabric().is_some_and(|it| it.strict().is_some()))
}

fn is_on_strict_adapter(object: &Object) -> bool {
    let ca = object.parent_as::<Ca>().or_else(|| object.parent_as::<Pd>()?.parent_as());
    ca.is_some_and(|ca| ca.hold().is_ok_and(|ca| is_strict(&ca.device)))
}

/// Traces what a session that is about to end still has on adapters in strict mode.
pub(crate) fn report(passive: Passive, layer: &AccessLayer, session: &Session) {
    // A process may have millions of objects, and its exit should not pay for a mode that is off.
    if layer.find_device(passive, |device| is_strict(device).then_some(())).is_none() {
        return;
    }
    let mut left = Leftovers::default();
    for (_, object) in session.instance.objects(0) {
        let object_type = object.handle().object_type();
        let count = left.0.iter_mut().zip(REPORTED).find(|(_, it)| Some(*it) == object_type);
        if let Some((count, _)) = count.filter(|_| is_on_strict_adapter(&object)) {
            *count += 1;
        }
    }
    if left.0.iter().any(|&count| count != 0) {
        trace_text!(
            passive,
            Error,
            AL_DBG_ERROR,
            "strict mode: process {} left {left}",
            session.process.0
        );
    }
}
