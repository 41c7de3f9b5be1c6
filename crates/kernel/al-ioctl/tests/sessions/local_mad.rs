//! What a process may learn from a port's own agents.

use access_layer::Config;
use complib_kmode::host::passive;
use host_rig::{Process, Rig};
use iba::mad::smp::{PortInfo, Smp};
use iba::mad::{Attribute, Mad, Method, overlay, overlay_mut};
use ibal_abi::request::*;
use ibal_abi::{VERSION, ntstatus};
use soft_hca::Fabric;
use verbs::{Adapter, PortNumber};
use zerocopy::transmute;

const M_KEY: u64 = 0x5EC2E7;

fn port_info(response: [u8; 256]) -> PortInfo {
    let response: Mad = transmute!(response);
    assert_eq!(response.header.status_code(), 0);
    *overlay(&response.view::<Smp>().data)
}

fn ask(adapter: &dyn Adapter, request: Smp) -> PortInfo {
    let (request, mut response) = (transmute!(request), [0; 256]);
    let answered = adapter.local_mad(passive(), PortNumber::FIRST, None, &request, &mut response);
    assert_eq!(answered, Ok(true));
    port_info(response)
}

#[test]
fn only_an_administrator_sees_the_m_key_or_gets_an_alias() {
    let mut rig = Rig::start(Config::default());
    let fabric = Fabric::start(passive(), Default::default()).unwrap();
    let adapter = fabric.adapters().next().unwrap();
    rig.add(adapter.clone()).unwrap();
    let get = Smp::new(Method::GET, PortInfo::ID, 0);
    let (mut set, mut info) = (Smp::new(Method::SET, PortInfo::ID, 0), ask(&*adapter, get));
    info.m_key.set(M_KEY);
    info.set_m_key_protection(2);
    info.set_state(0);
    info.set_physical_state(0);
    *overlay_mut(&mut set.data) = info;
    ask(&*adapter, set);

    for (administrator, m_key) in [(true, M_KEY), (false, 0)] {
        let process = Process::new(&rig.server, administrator);
        process.send::<Bind>(process.open().unwrap(), &BindIn { version: VERSION }).wait().unwrap();
        let guid = adapter.guid().get().into();
        let h_ca = process.verb::<OpenCa>(&OpenCaIn { guid, ..Default::default() }).unwrap().h_ca;
        let input = LocalMadIn { h_ca, port_num: 1, mad_in: transmute!(get), ..Default::default() };
        let seen = port_info(process.verb::<LocalMad>(&input).unwrap().mad_out);
        assert_eq!((seen.m_key.get(), seen.lid), (m_key, info.lid));
        let alias = process.send::<GetSplQpAlias>(Process::MAIN, &Default::default()).wait();
        assert_eq!(alias.err(), (!administrator).then_some(ntstatus::ACCESS_DENIED));
    }
    rig.remove();
    drop(adapter);
    fabric.stop(passive());
    rig.stop();
}
