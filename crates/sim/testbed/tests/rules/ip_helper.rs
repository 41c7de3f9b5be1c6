//! The IP helper, and the random number generator.

use std::net::IpAddr;
use std::sync::mpsc;

use testbed::net::{DadState, Neighbour, Network};
use testbed::{Config, Machine, Rule, Status};

use crate::planted::*;
use crate::wsk::*;

const ADAPTER: u64 = 7;
const IPV4: u64 = 2;
const IPV6: u64 = 23;

fn call(machine: &Machine, name: &str, arguments: &[u64]) -> Status {
    status(inside(machine, |cpu| cpu.call(name, arguments)))
}

/// A `SOCKADDR_INET`.
fn inet(ip: IpAddr, zone: u32) -> [u8; 28] {
    let bytes = match ip {
        IpAddr::V4(ip) => [&[2, 0, 0, 0], &ip.octets()[..], &[0; 20]].concat(),
        IpAddr::V6(ip) => {
            [&[23, 0, 0, 0, 0, 0, 0, 0], &ip.octets()[..], &zone.to_le_bytes()].concat()
        }
    };
    bytes.try_into().unwrap()
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Each row's address, prefix length, DAD state and LUID.
fn addresses(machine: &Machine, family: u64) -> Vec<([u8; 28], u8, u32, u64)> {
    inside(machine, |cpu| {
        let table = create(cpu, "GetUnicastIpAddressTable", &[family])?;
        let rows = (0..cpu.read::<u32>(table)?).map(|index| {
            let row = table + 8 + 80 * u64::from(index);
            Ok((cpu.read(row)?, cpu.read(row + 60)?, cpu.read(row + 64)?, cpu.read(row + 32)?))
        });
        let rows = rows.collect::<Step<_>>()?;
        cpu.call("FreeMibTable", &[table]).map(|_| rows)
    })
}

/// The MTU, and whether the interface is connected.
fn link(machine: &Machine, luid: u64, index: u64) -> Result<(u32, u8), Status> {
    let row = memory(&[&[2, luid, index], &[0; 18][..]].concat());
    match call(machine, "GetIpInterfaceEntry", &[row]) {
        Status::SUCCESS => {
            Ok(inside(machine, |cpu| Ok((cpu.read(row + 152)?, cpu.read(row + 156)?))))
        }
        status => Err(status),
    }
}

#[test]
fn the_tables_follow_changes_and_announce_them() {
    let bare = boot(idle());
    assert_eq!(addresses(&bare, IPV4), [(inet(ip("127.0.0.1"), 0), 8, 4, 24 << 48)]);
    assert_eq!(link(&bare, 0, ADAPTER), Err(Status::NOT_FOUND));
    assert_eq!(link(&bare, 0, 0), Err(Status::INVALID_PARAMETER));

    let (machine, (sender, heard)) = (boot(on(&Network::new(), 1)), mpsc::channel());
    let handles = inside(&machine, |cpu| {
        let callback = cpu.routine(move |_, arguments| {
            sender.send((arguments.get(0), arguments.get(1) != 0, arguments.get(2))).unwrap();
            Ok(0)
        });
        let addresses = create(cpu, "NotifyUnicastIpAddressChange", &[2, callback, 1, 1])?;
        Ok([addresses, create(cpu, "NotifyIpInterfaceChange", &[0, callback, 2, 0])?])
    });
    let (network, luid) = (machine.network(), addresses(&machine, IPV4)[0].3);
    assert_eq!(link(&machine, luid, 99), Ok((1500, 1)));
    network.set_address(*node(2).ip(), 16, DadState::Tentative);
    assert_eq!(addresses(&machine, IPV4)[1], (inet(ip("10.0.0.2"), 0), 16, 1, luid));
    network.set_address(*node(2).ip(), 16, DadState::Preferred);
    network.remove_address(*node(2).ip());
    network.set_address(ip("fe80::1"), 64, DadState::Preferred);
    network.set_mtu(9000);
    network.set_link(false);
    assert_eq!(link(&machine, 0, ADAPTER), Ok((9000, 0)));
    assert_eq!(
        handles.map(|it| call(&machine, "CancelMibChangeNotify2", &[it])),
        [Status::SUCCESS; 2]
    );
    network.set_link(true);
    let of_ipv4_addresses = [(1, false, 3), (1, true, 1), (1, true, 0), (1, true, 2)];
    // Each change of the link comes once for each family.
    assert_eq!(Vec::from_iter(heard.try_iter()), [of_ipv4_addresses, [(2, true, 0); 4]].concat());
    assert_clean(machine.shutdown());
}

#[test]
fn a_table_has_one_family_or_both_and_is_never_empty() {
    let machine = boot(on(&Network::new(), 1));
    machine.network().set_address(ip("fe80::1"), 64, DadState::Preferred);
    let listed = |family| Vec::from_iter(addresses(&machine, family).into_iter().map(|row| row.0));
    assert_eq!(listed(IPV6), [inet(ip("fe80::1"), ADAPTER as u32), inet(ip("::1"), 0)]);
    assert_eq!((listed(IPV4).len(), listed(0).len()), (2, 4));
    ["fe80::1", "::1"].into_iter().for_each(|it| machine.network().remove_address(ip(it)));
    assert_eq!(call(&machine, "GetUnicastIpAddressTable", &[IPV6, zeroed(1)]), Status::NOT_FOUND);
}

/// The neighbour's state and physical address.
fn neighbour(machine: &Machine, name: &str, address: [u8; 28]) -> Result<(u32, [u8; 6]), Status> {
    let row = memory(&[&[0, 0, 0, ADAPTER << 32], &[0; 7][..]].concat());
    inside(machine, |cpu| cpu.write(row, &address));
    match call(machine, name, &[row, 0]) {
        Status::SUCCESS => {
            Ok(inside(machine, |cpu| Ok((cpu.read(row + 76)?, cpu.read(row + 40)?))))
        }
        status => Err(status),
    }
}

#[test]
fn a_neighbour_has_an_address_once_it_is_resolved() {
    let (machine, mac) = (boot(on(&Network::new(), 1)), [2, 0, 0, 0, 0, 9]);
    let (unreachable, incomplete, reachable) = ((0, [0; 6]), (1, [0; 6]), (5, mac));
    let get = |ip| neighbour(&machine, "GetIpNetEntry2", inet(ip, 0));
    let resolve = |ip, zone| neighbour(&machine, "ResolveIpNetEntry2", inet(ip, zone));
    for ip in ["10.0.0.2", "fe80::2"].map(ip) {
        assert_eq!(get(ip), Err(Status::NOT_FOUND));
        assert_eq!((resolve(ip, 0), get(ip)), (Err(Status::BAD_NETWORK_NAME), Ok(unreachable)));
        machine.network().set_neighbour(ip, Some(Neighbour { mac, cached: false }));
        machine.network().begin_resolving(ip);
        assert_eq!([get(ip), resolve(ip, 7), get(ip)], [incomplete, reachable, reachable].map(Ok));
    }
    for (address, zone) in [("127.0.0.1", 0), ("fe80::2", 1), ("2001:db8::2", 7)] {
        assert_eq!(resolve(ip(address), zone), Err(Status::INVALID_PARAMETER));
    }
}

#[test]
fn tables_and_notifications_are_given_back_once_and_in_the_right_way() {
    let table = |frees: &'static [&str]| {
        run(|cpu| {
            let table = create(cpu, "GetUnicastIpAddressTable", &[2])?;
            frees.iter().try_for_each(|name| cpu.call(name, &[table]).map(drop))
        })
    };
    assert_broke(table(&[]), Rule::Leak, "MIB table");
    assert_broke(table(&["ExFreePool"]), Rule::Pool, "of this kind");
    assert_broke(table(&["FreeMibTable"; 2]), Rule::Pool, "double free");
    let cancel = |times| {
        run(|cpu| {
            let callback = cpu.routine(|_, _| Ok(0));
            let handle = create(cpu, "NotifyIpInterfaceChange", &[2, callback, 0, 0])?;
            (0..times).try_for_each(|_| cpu.call("CancelMibChangeNotify2", &[handle]).map(drop))
        })
    };
    let deaf = run(|cpu| create(cpu, "NotifyIpInterfaceChange", &[2, 0, 0, 0]).map(drop));
    assert_broke(deaf, Rule::Parameter, "callback is null");
    assert_broke(cancel(0), Rule::Leak, "a change notification");
    assert_broke(cancel(2), Rule::Parameter, "has been cancelled");

    let (machine, handle) = (boot(on(&Network::new(), 1)), zeroed(1));
    inside(&machine, |cpu| {
        let callback =
            cpu.routine(move |cpu, _| cpu.call("CancelMibChangeNotify2", &[cpu.read(handle)?]));
        cpu.call("NotifyIpInterfaceChange", &[2, callback, 0, 0, handle])
    });
    machine.network().set_link(false);
    assert_broke(machine.shutdown(), Rule::Hang, "waits for itself");
}

#[test]
fn none_of_it_is_for_dispatch_level() {
    let names = ["GetUnicastIpAddressTable", "GetIpInterfaceEntry", "GetIpNetEntry2"];
    for name in names.into_iter().chain(["CancelMibChangeNotify2", "BCryptGenRandom"]) {
        let report = run(|cpu| {
            cpu.call("KfRaiseIrql", &[2])?;
            cpu.call(name, &[0; 4])?;
            cpu.call("KeLowerIrql", &[0]).map(drop)
        });
        assert_broke(report, Rule::Irql, name);
    }
}

#[test]
fn random_bytes_repeat_only_with_a_seed() {
    let draw = |config: Config| {
        let (machine, buffer) = (boot(config), zeroed(2));
        assert_eq!(call(&machine, "BCryptGenRandom", &[0, buffer, 16, 0]), Status::INVALID_HANDLE);
        assert_eq!(call(&machine, "BCryptGenRandom", &[0, buffer, 16, 2]), Status::SUCCESS);
        inside(&machine, |cpu| cpu.read::<[u8; 16]>(buffer))
    };
    assert_ne!(draw(idle()), draw(idle()));
    assert_eq!(draw(idle().random_seed(1)), draw(idle().random_seed(1)));
    assert_ne!(draw(idle().random_seed(1)), draw(idle().random_seed(2)));
}
