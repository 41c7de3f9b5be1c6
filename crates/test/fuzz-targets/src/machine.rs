//! The access layer, a fabric and two processes, made anew for each input.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use access_layer::ibat::{self, Description, IpPort, IpStack, Mac, OwnAddress};
use access_layer::object::Quotas;
use complib_kmode::Passive;
use complib_kmode::host::{PATIENCE, fail_allocation, passive};
use complib_kmode::mem::Arc;
use host_rig::Rig;
use soft_hca::Fabric;
use verbs::{Access, Adapter, Gid, Guid};

use crate::Reached;
use crate::client::{Client, DATA_SIZE};
use crate::input::Input;
use crate::scale::Scale;
use crate::seen::{Kind, Port};
use crate::setup::prepare;
use crate::wait::pause;

/// The address of a network interface that is registered on the first port.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
/// The first is on the second port. No port has the other's GID, so that each query for it waits.
pub const NEIGHBOURS: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 0, 0, 2), Ipv4Addr::new(10, 0, 0, 3)];

/// The first of the bytes that choose an upheaval. They end before 255, of which libFuzzer inserts long runs.
pub const UPHEAVAL: u8 = 249;

/// Every address answers, with its last byte as its MAC.
struct Stack;

impl IpStack for Stack {
    fn addresses(&self, _: Passive, visit: &mut dyn FnMut(&OwnAddress)) -> ibat::Result<()> {
        visit(&OwnAddress { address: OWN_ADDRESS.into(), scope_id: 0, prefix_length: 24, luid: 1 });
        Ok(())
    }

    fn neighbour(&self, _: Passive, _: &OwnAddress, remote: IpAddr) -> ibat::Result<Mac> {
        let IpAddr::V4(remote) = remote else { panic!("the two addresses differ in family") };
        Ok(remote.octets()[3].into())
    }
}

fn register_interface(rig: &Rig, ports: &[Port]) {
    let [adapter, port] = [ports[0].node_guid, ports[0].guid].map(|it| Guid::new(it).unwrap());
    let port = IpPort { adapter, port, number: ports[0].number, pkey: 0xFFFF };
    let description = Description { mac: 1, driver: [0; 16], port, is_roce: false };
    let (layer, quotas) = (&rig.layer, Quotas::try_new(&Default::default()).unwrap());
    layer.ibat.set_ip_stack(&Stack);
    let context = layer.ibat.register(&quotas, description, 1).unwrap();
    for (mac, gid) in [(2, ports[1].gid), (3, Gid([3; 16]))] {
        layer.ibat.with_context(context).unwrap().update_route(layer, mac, gid).unwrap();
    }
}

pub struct Machine {
    pub client: Client,
    /// Its region allows everything, but no QP is in its domain, so nothing may change it.
    pub bystander: Client,
    pub rig: Rig,
    fabric: Fabric,
    adapters: Vec<Arc<dyn Adapter>>,
    /// How many of `adapters` the access layer has.
    added: usize,
    /// How many more there may be. Each costs as much as a hundred other steps.
    upheavals: u8,
    /// How long the threads may take to free the last block.
    pub patience: Duration,
}

impl Machine {
    /// One whose process has an object of most kinds.
    pub fn furnished(scale: Scale) -> Self {
        let mut machine = Self::start(scale);
        machine.client.furnish().expect("the process has its objects");
        machine.client.reached.clear();
        machine
    }

    pub fn start(scale: Scale) -> Self {
        prepare();
        let mut rig = Rig::start(access_layer::Config {
            max_locked_bytes: 1 << 20,
            max_queue_bytes: 8 << 20,
            ..Default::default()
        });
        let config = soft_hca::Config { adapters: 2, ..Default::default() };
        let fabric = Fabric::start(passive(), config).expect("the fabric starts");
        let adapters = scale.adapters(&fabric);
        let ports: Vec<_> = adapters.iter().flat_map(|adapter| ports_of(&**adapter)).collect();
        rig.add(adapters[0].clone()).expect("the adapter is added");
        register_interface(&rig, &ports);

        let mut bystander = Client::new(&rig.server, &ports);
        (bystander.open_domain(0).and_then(|()| bystander.register(Access::all())))
            .expect("the bystander has its region");
        let mut client = Client::new(&rig.server, &ports);
        for kind in [Kind::Key, Kind::RemoteKey] {
            client.seen.note(kind, bystander.seen.newest(kind));
        }
        let upheavals = if scale == Scale::Full { 16 } else { 2 };
        Self { client, bystander, rig, fabric, adapters, added: 1, upheavals, patience: PATIENCE }
    }

    /// The second adapter, which the access layer then never gets.
    pub fn take_spare_adapter(&mut self) -> Arc<dyn Adapter> {
        self.adapters.pop().expect("there are two")
    }

    /// Adds or removes an adapter, or replaces the process or its objects. An allocation may fail.
    pub fn upheaval(&mut self, input: &mut Input, furnish: impl FnOnce(&mut Client) -> Option<()>) {
        let Some(left) = self.upheavals.checked_sub(1) else { return };
        self.upheavals = left;
        let choice = input.below(6);
        if choice == 5 {
            self.client.restart(&self.rig.server);
        }
        let _failure = input.one_in(3).then(|| fail_allocation(input.byte().into()));
        if matches!(choice, 3 | 4) && self.rig.remove() {
            self.added -= 1;
        }
        if matches!(choice, 1..=3)
            && let Some(adapter) = self.adapters.get(self.added)
        {
            self.added += usize::from(self.rig.add(adapter.clone()).is_ok());
        }
        if choice != 4 {
            furnish(&mut self.client);
        }
    }

    /// Takes a link of the first adapter down, and up again.
    pub fn flap(&self, input: &mut Input) {
        let (fabric, port) = (self.adapters[0].fabric().unwrap(), self.client.seen.own_port(input));
        [false, true]
            .into_iter()
            .for_each(|up| fabric.set_link(passive(), port.number, up).unwrap());
    }

    /// Ends everything, and checks that nothing was harmed and nothing is left.
    pub fn finish(self) -> Reached {
        let Self { client, bystander, rig, fabric, adapters, patience, .. } = self;
        let reached = client.exit();
        let memory = bystander.process.read(bystander.data, DATA_SIZE as usize);
        assert!(memory == [0; DATA_SIZE as usize], "another process's memory has changed");
        bystander.exit();
        let ledger = rig.stop();
        drop(adapters);
        fabric.stop(passive());
        let start = Instant::now();
        while let blocks @ 1.. = ledger.live_blocks() {
            assert!(start.elapsed() < patience, "{blocks} blocks have leaked");
            pause();
        }
        reached
    }
}

fn ports_of(adapter: &dyn Adapter) -> Vec<Port> {
    let attributes = adapter.query(passive(), None).expect("the adapter has attributes");
    let ports = attributes.ports.iter().map(|port| Port {
        node_guid: adapter.guid().get(),
        guid: port.attr.guid.get(),
        number: port.attr.number,
        lid: port.attr.lid,
        gid: port.gids[0],
    });
    ports.collect()
}
