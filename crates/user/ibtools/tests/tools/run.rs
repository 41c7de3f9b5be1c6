//! `ibctl run`.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::process::Command;

use nix::sys::signal::{SIGKILL, SIGTERM, SIGUSR1};

use crate::running::Running;
use crate::{
    Pcap, address, assert_fails, command, json_lines, output, packets_in, programs, temporary, text,
};

fn script(options: &str, text: &str) -> Command {
    let mut run = command(&format!("ibctl run {options} -- sh -c"));
    run.arg(text);
    run
}

#[test]
fn the_exit_code_is_what_a_shell_would_give() {
    let options = format!("--address {}", address());
    assert_fails(&mut script(&options, "exit 7"), 7, "");
    assert_fails(&mut script(&options, "kill -TERM $$"), 143, "");
    assert_fails(
        &mut command(&format!("ibctl run {options} -- no-such-program")),
        127,
        "cannot run",
    );
    assert_fails(&mut command(&format!("ibctl run {options} -- /dev/null")), 126, "cannot run");
    assert_eq!(output(&format!("ibctl run {options} echo a then --set b")), "a then --set b\n");
}

#[test]
fn signals_reach_the_program() {
    let options = format!("--address {}", address());
    let mut run = Running::spawn(&mut script(&options, "echo ready; exec sleep 600"));
    run.await_line("ready");
    run.signal(SIGTERM);
    assert_eq!(run.end().0, Some(143));

    let trap = "trap 'exit 9' USR1; echo ready; while :; do sleep 0.05; done";
    let mut run = Running::spawn(&mut script(&options, trap));
    run.await_line("ready");
    run.signal(SIGUSR1);
    assert_eq!(run.end().0, Some(9));

    let mut run = Running::start(&format!("ibctl run {options} -- ibctl watch"));
    run.await_line("PORT_ACTIVE");
    run.press_ctrl_c();
    assert_eq!(run.end().0, Some(0));
}

#[test]
fn concurrent_runs_get_different_addresses_from_the_first_free_one_on() {
    let mut runs =
        [(); 4].map(|()| Running::spawn(&mut script("", "echo $IBBUS_ADDRESS; exec sleep 600")));
    let mut addresses =
        runs.each_mut().map(|run| run.await_line("127.").trim().parse::<Ipv4Addr>().unwrap());
    addresses.sort();
    assert!(addresses.is_sorted_by(|a, b| a < b), "{addresses:?}");
    // Other runs on this host may have some.
    assert!(addresses[3] < Ipv4Addr::new(127, 0, 1, 0), "{addresses:?}");
}

#[test]
fn an_address_is_taken_until_run_ends_in_whatever_way() {
    let address = address();
    let again = || command(&format!("ibctl run --address {address} -- vstat"));
    let mut first = Running::start(&format!("ibctl run --address {address} -- ibctl watch"));
    first.await_line("PORT_ACTIVE");
    assert_fails(&mut again(), 1, "is taken: another `ibctl run` has it");
    first.signal(SIGKILL);
    first.until(|_| again().output().unwrap().status.success());

    let _socket = UdpSocket::bind((address, 4791)).unwrap();
    assert_fails(&mut again(), 1, "is taken: a program has its UDP port");
    assert_fails(
        command("vstat").env("IBBUS_ADDRESS", address.to_string()),
        1,
        "4791 of the address is in use",
    );
}

#[test]
fn a_wrong_command_line_starts_nothing() {
    let own = format!("--address {}", address());
    for (options, code, message) in [
        ("--address 203.0.113.77", 1, "no interface of the host has the address"),
        ("--address 224.0.0.1", 2, "not the address of one interface"),
        (&format!("{own} --set SoftAdapter=2"), 2, "the nearest is SoftAdapters"),
        (&format!("{own} --set SoftAdapters=99"), 2, "not from 1 to 16"),
        (&format!("{own} --set-string RocePeers=127.0.0.0/40"), 2, "RocePeers is wrong"),
        (&format!("{own} --set-string roceaddress=127.0.0.9"), 2, "--address"),
        (&format!("{own} --driver nowhere.sys"), 1, "nowhere.sys"),
        (&format!("{own} --capture -"), 2, "name a file"),
        (&format!("{own} --capture no/such/folder"), 1, "cannot write"),
    ] {
        assert_eq!(assert_fails(&mut script(options, "echo started"), code, message), "");
    }
    assert_fails(&mut command("ibctl vstat then run -- true"), 2, "part of a chain");
    assert_fails(command("vstat").env("IBBUS_ADDRESS", "here"), 1, "IBBUS_ADDRESS is `here`");
}

#[test]
fn settings_reach_the_programs_machine() {
    let lines = json_lines(&format!(
        "ibctl run --address {} --strict --set SoftAdapters=2 --set-string RocePeers=127.0.0.0/9 -- \
         ibctl --json --set SoftPorts=3 strict then roce then vstat",
        address()
    ));
    assert_eq!((&lines[0]["strict"], &lines[1]["peers"][0]), (&true.into(), &"127.0.0.0/9".into()));
    let ports = lines[2].as_array().unwrap().iter().map(|adapter| &adapter["num_phys_ports"]);
    assert_eq!(Vec::from_iter(ports), [1, 3, 3]);
}

#[test]
fn programs_may_follow_each_other_but_not_share_the_address() {
    let file = Pcap::new("script");
    let options = format!("--address {} --capture {}", address(), file.0);
    let ping = "ibctl pingpong --from roce -n 5";
    assert!(script(&options, &format!("{ping} && {ping}")).output().unwrap().status.success());
    assert_eq!(packets_in(&file.read()), 40);

    let both = "ibctl watch | { read line; vstat; code=$?; echo $code; }";
    let mut run = Running::spawn(&mut script(&options, both));
    assert_eq!(run.await_line("\n"), "1\n");
    let address = options.split(' ').nth(1).unwrap();
    // The watch ends once it has something to write.
    command(&format!("ibctl --attach {address} port down roce")).output().unwrap();
    assert!(run.end().2.contains("another program is the machine on"));
}

#[test]
fn the_machine_outlasts_the_programs_instances() {
    let printed = programs::run(&format!("--address {}", address()), "reopen").output().unwrap();
    assert!(text(printed.stdout).contains("an administrator has taken it down"));
}

#[test]
fn a_capture_is_complete_though_the_program_does_not_clean_up() {
    let file = Pcap::new("exit");
    let options = format!("--address {} --capture {}", address(), file.0);
    assert!(programs::run(&options, "exit").output().unwrap().status.success());
    assert_eq!(packets_in(&file.read()), 2);
}

#[test]
fn a_broken_rule_fails_a_program_that_has_succeeded() {
    let mut run = programs::run(&format!("--address {}", address()), "fault");
    assert_fails(&mut run, 1, "error: the driver broke the kernel's rules:\n  Exception");
}

#[test]
fn the_tools_find_a_driver_beside_them() {
    let folder = temporary(&format!("beside-{}", std::process::id()));
    fs::create_dir_all(&folder).unwrap();
    let driver = fs::canonicalize(std::env::var_os("IBBUS_SYS").unwrap()).unwrap();
    fs::hard_link(env!("CARGO_BIN_EXE_ibctl"), folder.join("ibctl")).unwrap();
    std::os::unix::fs::symlink(driver, folder.join("ibbus.sys")).unwrap();
    let mut ibctl = Command::new(folder.join("ibctl"));
    ibctl.args(["run", "--address", &address().to_string(), env!("CARGO_BIN_EXE_vstat")]);
    assert_fails(ibctl.env("IBBUS_SYS", "nowhere.sys"), 1, "nowhere.sys");
    assert!(
        text(ibctl.env_remove("IBBUS_SYS").output().unwrap().stdout).contains("transport=RoCE")
    );
    fs::remove_dir_all(folder).unwrap();
}

#[test]
fn a_program_that_never_opens_ibbus_gets_the_likely_causes() {
    let options = format!("--address {}", address());
    let note = |line| text(script(&options, line).output().unwrap().stderr);
    assert!(note("true").contains("has not opened ibbus") && note("false").contains("DT_RPATH"));
    assert!(!note("vstat").contains("has not opened ibbus"));
}

#[test]
fn values_in_the_environment_are_used_and_checked_with_or_without_an_address() {
    for address in [String::new(), address().to_string()] {
        let vstat = |values| {
            let mut vstat = command("vstat");
            vstat.env("IBBUS_ADDRESS", &address).env("IBBUS_VALUES", values);
            vstat
        };
        let listing = text(vstat("\r\n softports = 0X3\r\n").output().unwrap().stdout);
        assert!(listing.contains("num_phys_ports=3"), "{listing}");
        assert_fails(&mut vstat("SoftPort=3"), 2, "the nearest is SoftPorts");
        assert_fails(&mut vstat("SoftPorts=9"), 2, "not from 1 to 4");
        assert_fails(&mut vstat("SoftPorts"), 2, "IBBUS_VALUES has the line `SoftPorts`");
    }
}
