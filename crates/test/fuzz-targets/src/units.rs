//! Device management in both directions: a unit whose answers the input damages, and requests to a sound one.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use access_layer::Device;
use access_layer::ioc::{self, Unit, UnitObserver};
use access_layer::mad::{
    Address, Agent, Claim, Destination, Incoming, Interface, Mode, Outgoing, Retry,
};
use access_layer::object::{Instance, Quotas};
use bus_config::UnitChild;
use complib_kmode::host::{PATIENCE, passive};
use complib_kmode::mem::Arc;
use complib_kmode::{Passive, unsize};
use host_rig::direct::Events;
use host_rig::{Rig, eventually};
use iba::mad::dm::{self, DmMad, Finding, IoUnitInfo, IocProfile, ServiceEntries, ServiceEntry};
use iba::mad::{Attribute, Class, ClassPortInfo, Mad, Method, overlay_mut, status};
use ibal_abi::raw::IoRecord;
use soft_hca::Fabric;
use zerocopy::IntoBytes;

use crate::input::Input;
use crate::scale::{SMALL_DEPTH, Scale};
use crate::setup::prepare;
use crate::{Reached, TAG};

/// The sound unit's one controller.
const SOUND: u64 = 0x50;
const SERVICES: u8 = 6;
/// Of a small unit. A sweep asks for four services at a time, and all its questions fit a small adapter's queues.
const SMALL_SLOTS: u8 = 9;
const SMALL_SERVICES: u8 = 9;
const _: () = assert!(((SMALL_SLOTS * SMALL_SERVICES.div_ceil(4)) as u32) < SMALL_DEPTH / 2);

/// Passes on the GUIDs of each sweep's controllers, or what is wrong with its findings.
struct Observer(Sender<Result<BTreeSet<u64>, &'static str>>);

fn check(adapter: verbs::Guid, units: &[Arc<Unit>]) -> Result<BTreeSet<u64>, &'static str> {
    let mut guids = BTreeSet::new();
    for unit in units {
        let child = UnitChild::new(adapter, unit.guid, &unit.node);
        if unit.paths.is_empty()
            || unit.controllers.is_empty()
            || child.description().to_string().is_empty()
        {
            return Err("a unit lacks a path, a controller or a name");
        }
        for it in unit.controllers.iter() {
            let record =
                IoRecord(Finding::Controller(&unit.node, it.slot, &it.profile, &it.services));
            // A client copies as many entries as the profile says.
            if record.size() != 224 + 48 * usize::from(it.profile.num_svc_entries) {
                return Err("a record is not as long as its profile says");
            } else if !guids.insert(it.guid.get()) {
                return Err("two controllers have one GUID");
            }
        }
    }
    Ok(guids)
}

impl UnitObserver for Observer {
    fn found(&self, _: Passive, device: &Device, units: &[Arc<Unit>]) -> verbs::Result<()> {
        _ = self.0.send(check(device.guid(), units));
        Ok(())
    }
}

/// The answer to `request`, which is nearly right.
fn answer(input: &mut Input, scale: Scale, request: &Mad) -> Mad {
    let mut mad = *request;
    let DmMad { header, data, .. } = mad.view_mut();
    header.respond(0);
    match header.attribute_id.get() {
        IoUnitInfo::ID => {
            let slots = Vec::from_iter((0..input.pick(&[1, 3, 9, 255])).map(|_| !input.one_in(4)));
            *overlay_mut(data) = IoUnitInfo::new(0, slots.into_iter());
        }
        IocProfile::ID => {
            let ioc_guid = input.pick(&[1, 2, 3, 0, SOUND]).into();
            let num_svc_entries = input.pick(&[1, 4, 5, 0, 255]);
            *overlay_mut(data) = IocProfile { ioc_guid, num_svc_entries, ..Default::default() };
        }
        _ => {}
    }
    let reach = input.pick(&[256, 128, 24]);
    input.edits(&[]).iter().for_each(|edit| edit.apply(&mut mad.as_mut_bytes()[..reach]));
    if scale == Scale::Small {
        shrink(request, mad.view_mut());
    }
    // With another class, method or transaction, or as busy, it would only be waited for.
    let (damaged, header) = (mad.header, &mut mad.header);
    *header = request.header;
    header.respond(damaged.status.get() & !status::BUSY);
    (header.attribute_id, header.attribute_modifier) =
        (damaged.attribute_id, damaged.attribute_modifier);
    mad
}

/// Lowers the counts that cause further questions.
fn shrink(request: &Mad, answer: &mut DmMad) {
    match request.header.attribute_id.get() {
        IoUnitInfo::ID => {
            let IoUnitInfo { max_controllers, .. } = overlay_mut(&mut answer.data);
            *max_controllers = SMALL_SLOTS.min(*max_controllers);
        }
        IocProfile::ID => {
            let IocProfile { num_svc_entries, .. } = overlay_mut(&mut answer.data);
            *num_svc_entries = SMALL_SERVICES.min(*num_svc_entries);
        }
        _ => {}
    }
}

fn request(input: &mut Input) -> Mad {
    let modifier = u32::from_be_bytes([0, input.below(3), input.below(8), input.below(8)]);
    let mut mad = dm::get::<ServiceEntries>(input.mostly(modifier));
    let attribute =
        input.pick(&[ServiceEntries::ID, IocProfile::ID, IoUnitInfo::ID, ClassPortInfo::ID]);
    mad.header.attribute_id.set(input.mostly(attribute.into()) as u16);
    mad.header.method = input.pick(&[Method::GET, Method::GET, Method::SET]);
    input.edits(&[]).iter().for_each(|edit| edit.apply(&mut mad.data));
    mad
}

/// The first adapter answers sweeps as the input says, and asks the second, which is a sound target.
pub fn units(data: &[u8]) -> Reached {
    units_at(Scale::of(data), data)
}

fn units_at(scale: Scale, data: &[u8]) -> Reached {
    prepare();
    let (retry, delay) = (Retry::new(PATIENCE, 0), Duration::ZERO);
    let discovery = ioc::Config { retry, delay, ..Default::default() };
    let mut rig = Rig::start(access_layer::Config { discovery, ..Default::default() });
    let fabric =
        Fabric::start(passive(), soft_hca::Config { adapters: 2, ports: 1, ..Default::default() })
            .unwrap();
    scale.adapters(&fabric).into_iter().for_each(|adapter| rig.add(adapter).unwrap());
    let reached = exchange(&rig, scale, &mut Input::new(data));
    let ledger = rig.stop();
    fabric.stop(passive());
    eventually("every block is freed", || ledger.live_blocks() == 0);
    reached
}

fn exchange(rig: &Rig, scale: Scale, input: &mut Input) -> Reached {
    let ports = Vec::from_iter(rig.layer.mad_ports());
    let (faulty, sound, mut reached) = (&ports[0], &ports[1], Reached::new());
    let instance =
        Instance::open(&rig.layer, Quotas::try_new(&Default::default()).unwrap()).unwrap();
    let sink = |_| Ok(Events::default().sink());
    let ca = instance.open_ca(passive(), sound.device.guid(), sink, None).unwrap();
    let ioc = ca.create_ioc(&IocProfile { ioc_guid: SOUND.into(), ..Default::default() }).unwrap();
    (0..SERVICES).for_each(|_| drop(ioc.add_service(&ServiceEntry::default()).unwrap()));
    ioc.register_ioc(passive()).unwrap();

    let requests = Vec::from_iter((0..input.below(16)).map(|_| request(input)));
    let unread = Mutex::new(input.bytes(usize::MAX).to_vec());
    let receive = move |agent: &_, request: Incoming| {
        let mut unread = unread.lock().unwrap();
        let mut input = Input::new(&unread);
        let response = answer(&mut input, scale, request.mad());
        *unread = input.bytes(usize::MAX).to_vec();
        let outgoing = Outgoing::new(&response, Destination::Port(request.reply_address()));
        Agent::send(agent, outgoing.unwrap(), |_| ()).unwrap();
    };
    let claim = Claim::new(Class::DEVICE, dm::CLASS_VERSION, &[Method::GET]);
    let agent = faulty.open(Interface::General, Mode::Default, Some(claim), receive).unwrap();

    let target = Destination::Port(Address::general(sound.device.attributes().ports[0].attr.lid));
    let ((done, responses), (found, findings)) = (channel(), channel());
    for (id, mut request) in (1..).zip(requests) {
        request.header.transaction_id.set(id);
        let outgoing = Outgoing::new(&request, target).unwrap().awaiting(Retry::new(PATIENCE, 0));
        let done = done.clone();
        Agent::send(&agent, outgoing, move |it| drop(done.send(it.response))).unwrap();
    }
    let observer = Arc::try_new(TAG, Observer(found)).unwrap();
    rig.layer.observe_units(&sound.device, unsize!(observer => dyn UnitObserver));
    let guids = findings.recv_timeout(PATIENCE).expect("the sweep does not end").unwrap();
    drop(done);
    for response in responses {
        let response = *response.expect("the agent is silent").mad();
        let is_refusal = response.header.status != 0;
        assert!(!is_refusal || response.data == [0; 232], "a refusal has data");
        reached.insert(if is_refusal { "refusal" } else { "answer" });
    }
    assert!(guids.contains(&SOUND), "a faulty unit has hidden another's controller");
    reached.extend((guids.len() > 1).then_some("controller"));
    agent.close(passive());
    instance.discard(passive());
    reached
}

#[cfg(test)]
mod tests {
    use complib_kmode::mem::Vec;
    use verbs::Guid;

    use super::*;
    use crate::tests::inputs;

    #[test]
    fn seeded_inputs_reach_both_sides() {
        for scale in [Scale::Small, Scale::Full] {
            let reached = Reached::from_iter(inputs(30, 2048).flat_map(|it| units_at(scale, &it)));
            assert_eq!(reached, ["answer", "controller", "refusal"].into());
        }
    }

    #[test]
    fn a_unit_without_a_controller_is_caught() {
        prepare();
        let (guid, node) = (Guid::new(1).unwrap(), Default::default());
        let unit = Unit { guid, node, controllers: Vec::new(TAG), paths: Vec::new(TAG) };
        assert!(check(guid, &[Arc::try_new(TAG, unit).unwrap()]).is_err());
    }
}
