//! The software adapter's fault controls, strict mode and packet capture.

use core::time::Duration;

use access_layer::Device;
use access_layer::resource::{Ca, Capture};
use ibal_abi::Be64;
use ibal_abi::diagnostics::*;
use ibal_abi::request::StatusOut;
use verbs::{FabricControl, Faults, Guid, Result, Status, Strict};

use crate::Buffers;
use crate::call::{Call, guid};
use crate::shape::{Reply, conclude};

fn control(device: &Device, action: impl FnOnce(&dyn FabricControl) -> Result<()>) -> Result<()> {
    action(device.adapter().map_err(|_| Status::InvalidGuid)?.fabric().ok_or(Status::Unsupported)?)
}

fn control_adapter(
    call: &Call<'_>,
    ca_guid: Be64,
    action: impl FnOnce(&dyn FabricControl) -> Result<()>,
) -> Result<()> {
    let device = call.file.server.layer.device(call.passive, guid(ca_guid)?);
    control(&*device.ok_or(Status::InvalidGuid)?, action)
}

pub(crate) fn set_link(call: &Call<'_>, input: &SetLinkIn, _: &mut StatusOut) -> Result<()> {
    let (device, port) = call
        .file
        .server
        .layer
        .port(call.passive, guid(input.port_guid)?)
        .ok_or(Status::InvalidGuid)?;
    control(&device, |fabric| fabric.set_link(call.passive, port, input.up != 0))?;
    // No event tells of a port that has reached INIT.
    device.poll();
    Ok(())
}

pub(crate) fn set_faults(call: &Call<'_>, input: &SetFaultsIn, _: &mut StatusOut) -> Result<()> {
    let faults = Faults {
        seed: input.seed,
        loss: input.loss,
        duplication: input.duplication,
        reordering: input.reordering,
        delay: Duration::from_nanos(input.delay_ns),
        port: Guid::new(input.port_guid.get()),
        qp: (input.has_qp != 0).then_some(input.qp),
        nth: input.nth,
    };
    control_adapter(call, input.ca_guid, |fabric| fabric.set_faults(call.passive, faults))
}

pub(crate) fn control_strict(
    call: &Call<'_>,
    input: &ControlStrictIn,
    output: &mut ControlStrictOut,
) -> Result<()> {
    control_adapter(call, input.ca_guid, |fabric| {
        if input.set != 0 {
            let strict = Strict { seed: input.seed, hold: Duration::from_nanos(input.hold_ns) };
            fabric.set_strict(call.passive, (input.on != 0).then_some(strict))?;
        }
        if let Some(Strict { seed, hold }) = fabric.strict() {
            (output.on, output.seed, output.hold_ns) = (1, seed, hold.as_nanos() as u64);
        }
        output.reports = fabric.strict_reports();
        Ok(())
    })
}

pub(crate) fn start_capture(
    call: &Call<'_>,
    input: &StartCaptureIn,
    output: &mut StartCaptureOut,
) -> Result<()> {
    output.h_capture =
        call.lookup::<Ca>(input.h_ca)?.start_capture(call.passive)?.handle().to_raw();
    Ok(())
}

pub(crate) fn read_capture(
    call: &mut Call<'_>,
    input: &CaptureIn,
    mut buffers: Buffers<'_>,
) -> Reply {
    let read = call
        .lookup::<Capture>(input.h_capture)
        .and_then(|capture| capture.read(call.passive, buffers.after::<ReadCaptureOut>()));
    let (length, lost) = read.unwrap_or_default();
    let mut output = ReadCaptureOut { status: 0, length: length as u32, lost };
    conclude::<ReadCapture>(&mut output, read.map(drop));
    buffers.reply(&output, length)
}

pub(crate) fn stop_capture(call: &Call<'_>, input: &CaptureIn, _: &mut StatusOut) -> Result<()> {
    call.destroy::<Capture>(input.h_capture)
}
