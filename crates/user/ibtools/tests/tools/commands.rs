//! What each command does.

use std::process::{Output, Stdio};

use serde_json::json;

use crate::{assert_fails, command, json_lines, output, text};

#[test]
fn vstat_prints_the_original_keys_in_order_and_nothing_on_standard_error() {
    let Output { stdout, stderr, .. } = command("vstat").output().unwrap();
    assert_eq!(text(stderr), "");
    let listing = text(stdout);
    let keys: Vec<_> = listing.lines().filter_map(|line| Some(line.split_once('=')?.0)).collect();
    assert_eq!(
        keys[..7].concat(),
        "\thca_idx\tvendor_id\tvendor_part_id\thw_ver\tfw_ver\tnode_guid\tnum_phys_ports"
    );
    assert_eq!(
        keys[7..13].concat(),
        "\t\tport\t\tport_guid\t\tport_state\t\tlink_speed\t\tlink_width\t\trate"
    );
    for line in [
        "\t\tport_state=PORT_ACTIVE (4)\n",
        "\t\tport_phys_state=LINK_UP (5)\n",
        "\t\tlink_width=4x (2)\n",
        "\t\ttransport=IB\n",
    ] {
        assert_eq!(listing.matches(line).count(), 2, "{line:?} in {listing}");
    }
}

#[test]
fn vstat_says_the_same_in_json() {
    let (listing, adapters) = (
        output("vstat -v --set SoftAdapters=0x2"),
        json_lines("vstat -v --json --set SoftAdapters=2").remove(0),
    );
    assert_eq!(adapters.as_array().unwrap().len(), 2);
    let (adapter, port) = (&adapters[1], &adapters[1]["ports"][1]);
    assert_eq!((&port["port"], &port["port_state"]), (&json!(2), &json!("PORT_ACTIVE")));
    for line in [
        format!("\tnode_guid={}\n", adapter["node_guid"].as_str().unwrap()),
        format!("\tmax_num_qp={:#x}\n", adapter["max_num_qp"].as_u64().unwrap()),
        format!("\t\tport_lid={:#06x}\n", port["port_lid"].as_u64().unwrap()),
        format!("\t\tGID[0]=fe80:0000:0000:0000:{}\n", port["port_guid"].as_str().unwrap()),
    ] {
        assert!(listing.contains(&line), "{line:?} in {listing}");
    }
}

#[test]
fn vstat_shows_link_choices_and_counts_real_traffic() {
    assert!(output("vstat -M").contains("\t\tsupported_link_width=1x (1), 4x (2)"));
    let lines = json_lines("ibctl --json vstat -c then bw -s 4K -n 100 then vstat -c");
    let growth = |port: usize, key: &str| {
        let [before, after] =
            [0, 2].map(|listing| lines[listing][0]["ports"][port][key].as_u64().unwrap());
        after - before
    };
    // Data is counted in words of four bytes, with the headers.
    assert!((100 * 1024..200 * 1024).contains(&growth(0, "port_xmit_data")));
    assert_eq!(growth(0, "port_xmit_data"), growth(1, "port_rcv_data"));
    assert!(growth(1, "port_rcv_pkts") >= 100);
}

#[test]
fn vstat_repeats_until_its_reader_leaves() {
    use std::io::{BufRead, BufReader};
    let mut vstat = command("vstat -p 0.01 --json").stdout(Stdio::piped()).spawn().unwrap();
    let lines: Vec<_> =
        BufReader::new(vstat.stdout.take().unwrap()).lines().take(3).map(Result::unwrap).collect();
    assert!(lines.len() == 3 && lines[0] == lines[2]);
    assert!(vstat.wait().unwrap().success());
}

#[test]
fn a_missing_or_wrong_driver_file_is_named() {
    let driver = std::fs::canonicalize(std::env::var_os("IBBUS_SYS").unwrap()).unwrap();
    assert_fails(
        command("vstat").env_remove("IBBUS_SYS"),
        1,
        "give --driver PATH or set IBBUS_SYS",
    );
    assert_fails(&mut command("ibctl objects --driver nowhere.sys"), 1, "nowhere.sys");
    assert_fails(command("vstat --driver").arg(driver.with_extension("inf")), 1, "ibbus.inf");
    assert!(
        command("vstat --driver")
            .arg(driver)
            .env_remove("IBBUS_SYS")
            .output()
            .unwrap()
            .status
            .success()
    );
}

#[test]
fn nothing_runs_if_any_command_is_malformed() {
    for (line, message) in [
        ("faults --loss 0,5", "percentage"),
        ("bw -s 0", "size from 1"),
        ("pingpong -n 0", "--iters"),
        ("port down first", "port GUID"),
        ("trace --level 6", "--level"),
        ("partition add 1 8000", "not valid P_Keys"),
        ("partition add 1 8001-eth", "starts with i"),
        ("objects --set SoftPorts=two", "--set-string"),
        ("", "Usage"),
    ] {
        assert_eq!(assert_fails(&mut command(&format!("ibctl vstat then {line}")), 2, message), "");
    }
}

#[test]
fn watch_reports_what_exists_and_then_each_change() {
    let guid = json_lines("vstat --json")[0][0]["ports"][1]["port_guid"].clone();
    let mut lines = json_lines(&format!(
        "ibctl watch --json --count 4 then port DOWN {} then port up 0/2",
        guid.as_str().unwrap().to_uppercase()
    ));
    lines.retain(|line| line["event"].is_string());
    let events: Vec<_> = lines
        .iter()
        .map(|line| line["event"].as_str().unwrap().trim_start_matches("IB_PNP_"))
        .collect();
    let up = "PORT_INIT PORT_ARMED PORT_ACTIVE";
    assert_eq!(events.join(" "), format!("CA_ADD PORT_ADD {up} PORT_ADD {up} PORT_DOWN {up}"));
    assert!(lines[5..].iter().all(|line| line["guid"] == guid && line["port"] == 2));
    assert_eq!(output("ibctl watch --count 0"), output("ibctl watch --seconds 0.01"));
}

#[test]
fn a_port_that_is_missing_or_down_is_named() {
    assert_fails(&mut command("ibctl port down 3"), 1, "there is no port 0/3; the ports are 0/1 (");
    let listing = assert_fails(
        &mut command("ibctl port down 2 then vstat then pingpong"),
        1,
        "port 0/2 is PORT_DOWN",
    );
    assert!(listing.contains("port_state=PORT_DOWN (1)\n\t\tlink_speed=NA\n"));
}

#[test]
fn the_driver_shows_its_objects_allocations_trace_and_budget() {
    let processes = json_lines("ibctl capture objects.pcap then objects --json").remove(0);
    let mine =
        processes.as_array().unwrap().iter().find(|process| process["process"] != 0).unwrap();
    let instance = &mine["objects"][0];
    let adapter = instance["children"]
        .as_array()
        .unwrap()
        .iter()
        .find(|child| child["type"] == "CA")
        .unwrap();
    assert_eq!(
        (&instance["type"], &adapter["children"][0]["type"]),
        (&json!("AL"), &json!("CAPTURE"))
    );

    let sites = json_lines("ibctl leaks --json").remove(0);
    let sizes: Vec<_> =
        sites.as_array().unwrap().iter().map(|site| site["bytes"].as_u64().unwrap()).collect();
    assert!(
        sizes.len() > 5
            && sizes.iter().rev().is_sorted()
            && sites[0]["site"].as_str().unwrap().contains(".rs:")
    );

    let trace = json_lines(
        "ibctl trace --level 5 --flags 0xFFFFFFFF then pingpong -n 1 then trace --json --no-debugger",
    );
    let (counters, lines) = trace[2..].split_last().unwrap();
    assert!(counters["level"] == 5 && counters["written"].as_u64().unwrap() >= lines.len() as u64);
    assert!(
        lines.iter().any(|line| line["text"].as_str().unwrap().contains("CREATE_QP")),
        "{lines:?}"
    );

    let budget =
        output("ibctl pingpong -n 10 then faults --loss 20 then bw -s 64 -n 200 then budget");
    assert!(budget.contains("over the budget of 100 us") && budget.contains("####"), "{budget}");
}

#[test]
fn transfers_are_verified_and_tabulated_also_under_faults() {
    let table = output("ibctl pingpong -n 20 --from 2 --to 2");
    assert!(
        table.contains("ports 0/2 and 0/2") && table.contains("#bytes   #iterations   t_min[usec]"),
        "{table}"
    );
    let rows = json_lines("ibctl pingpong --json -a -n 2").remove(0);
    assert_eq!(
        (&rows[0]["bytes"], &rows[19]["bytes"], &rows[19]["iterations"]),
        (&json!(2), &json!(1 << 20), &json!(2))
    );
    for operation in ["write", "read", "send"] {
        let faults = "faults --loss 5% --duplicate 5 --reorder 5 --set SoftAdapters=2";
        let row = json_lines(&format!(
            "ibctl {faults} then bw --json -o {operation} -s 5000 -n 70 -t 16"
        ))
        .remove(1)[0]
            .take();
        assert!(
            row["iterations"] == 70
                && row["average_mib_per_s"].as_f64() <= row["peak_mib_per_s"].as_f64()
        );
    }
    assert_fails(&mut command("ibctl faults --loss 100 then bw"), 1, "IB_WCS_TIMEOUT_RETRY_ERR");
}

#[test]
fn faults_can_delay_and_can_spare_all_but_one_port_qp_or_packet() {
    let lines = json_lines("ibctl --json faults --delay 5ms --port 2 then pingpong -n 3");
    assert_eq!(
        (&lines[0]["delay_us"], &lines[0]["port_guid"]),
        (&json!(5000.0), &json!("021b:0000:0000:0102"))
    );
    // One way is late, and a latency is half a round trip.
    assert!(lines[1][0]["min_us"].as_f64().unwrap() >= 2500.0, "{}", lines[1]);

    let lines =
        json_lines("ibctl --json faults --loss 100% --nth 2 then pingpong -n 3 then vstat -c");
    let ports = lines[2][0]["ports"].as_array().unwrap();
    assert_eq!(ports.iter().map(|port| port["port_rcv_errors"].as_u64().unwrap()).sum::<u64>(), 1);

    let printed =
        output("ibctl faults --loss 100 --qp 0x1a --nth 1k --port 0/1 then pingpong -n 3");
    assert!(printed.contains("; only packet 1000 to QP 26 at port 0/1\n"), "{printed}");
    assert_fails(&mut command("ibctl faults --port 3"), 1, "there is no port 0/3");
}

#[test]
fn strict_mode_is_switched_and_shown() {
    assert_eq!(
        output("ibctl strict then strict ON then strict off"),
        "strict mode is off; reports so far: 0\n\
         strict mode is on (seed 0, hold 5ms); reports so far: 0\n\
         strict mode is off; reports so far: 0\n"
    );
    let lines = json_lines(
        "ibctl strict on --seed 0x1a --hold 200us --json then pingpong -n 3 then strict",
    );
    assert_eq!(lines[2], json!({"strict": true, "seed": 26, "hold_us": 200.0, "reports": 0}));
    assert_eq!(json_lines("ibctl --json --set SoftStrict=1 strict")[0]["strict"], true);
}

#[test]
fn usage_shows_each_process_beside_its_limits() {
    let rows =
        &json_lines("ibctl --json --set MaxQueueMegabytes=5 --set MaxTotalLockedMegabytes=7 usage")
            [0];
    let (total, own) = (&rows[0], rows.as_array().unwrap().last().unwrap());
    assert_eq!((&total["state"], &total["max_locked_bytes"]), (&json!("total"), &json!(7 << 20)));
    assert_eq!((&own["process"], &own["max_queue_bytes"]), (&json!(1000), &json!(5 << 20)));
    assert!(
        (1..=total["queue_bytes"].as_u64().unwrap())
            .contains(&own["queue_bytes"].as_u64().unwrap())
    );
    assert!(output("ibctl usage").contains("non-paged[MiB]"));
}

#[test]
fn the_measuring_commands_are_correct_programs_in_strict_mode() {
    let runs = ["pingpong", "pingpong --cm", "bw -o write", "bw -o read", "bw -o send"];
    let runs = runs.map(|run| format!("{run} -n 150 -s 5000")).join(" then ");
    let lines = json_lines(&format!("ibctl --json strict on then {runs} then strict"));
    assert_eq!((lines.len(), &lines[6]["reports"]), (7, &json!(0)));
}

#[test]
fn a_capture_is_completed_even_if_a_later_command_fails() {
    let printed = assert_fails(
        &mut command("ibctl capture kept.pcap then pingpong -n 5 then capture other.pcap"),
        1,
        "another capture",
    );
    assert!(printed.contains("wrote 20 packets to kept.pcap"), "{printed}");
    assert!(!std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("other.pcap").exists());
    assert_fails(
        &mut command("ibctl capture no/such/folder.pcap"),
        1,
        "cannot write no/such/folder.pcap",
    );
}

#[test]
fn partitions_come_and_go() {
    let printed = output("ibctl partition add 1 0x8001 8002-iStorage then partition rem 1 8001");
    assert_eq!(
        printed.lines().collect::<Vec<_>>(),
        [
            "added partition 8001-ipoib on port 0/1",
            "added partition 8002-iStorage on port 0/1",
            "removed partition 8001-ipoib on port 0/1",
        ]
    );
    assert_fails(
        &mut command("ibctl partition add 1 8001 then partition add 1 8001"),
        1,
        "already has",
    );
    assert_fails(
        &mut command("ibctl partition add 1 8001 then partition remove 2 8001"),
        1,
        "lacks one",
    );
}

#[test]
fn path_finds_a_port_however_it_is_named_and_nodes_lists_it() {
    let nodes = json_lines("ibctl nodes --json").remove(0);
    let kinds: Vec<_> = nodes.as_array().unwrap().iter().map(|node| &node["type"]).collect();
    assert_eq!(kinds, ["switch", "adapter", "adapter"]);
    let (guid, lid) = (nodes[2]["port_guid"].as_str().unwrap(), &nodes[2]["lid"]);
    let digits = guid.replace(':', "").to_uppercase();
    let names = [
        "2",
        "0/2",
        guid,
        &format!("0x{digits}"),
        &format!("FE80::{guid}"),
        &format!("--lid {lid}"),
    ];
    let paths = json_lines(&format!(
        "ibctl {}",
        names.map(|name| format!("path {name} --json")).join(" then ")
    ));
    assert!(paths.len() == names.len() && paths.iter().all(|path| *path == paths[0]));
    assert_eq!((&paths[0][0]["dlid"], &paths[0][0]["slid"]), (lid, &nodes[1]["lid"]));
    assert_eq!(json_lines("ibctl path --from 2 --json")[0].as_array().unwrap().len(), 3);
}

#[test]
fn mcast_lists_a_group_while_it_is_joined() {
    let lines = json_lines(
        "ibctl mcast --json then mcast join ff12::1234 --create --qkey 7 --json then mcast --json",
    );
    let [before, joined, during] = [0, 1, 2].map(|index| lines[index].as_array().unwrap());
    assert_eq!(joined[0]["qkey"], 7);
    assert!(!before.contains(&joined[0]) && during.contains(&joined[0]));
}

#[test]
fn a_question_to_the_administrator_that_cannot_be_answered_names_the_cause() {
    for (line, code, message) in [
        ("path 0000:0000:0000:0000", 1, "knows no path"),
        ("path --lid 999", 1, "knows no path from port 0/1 to LID 0x03e7"),
        ("path fe80::zz", 2, "for a LID, use --lid"),
        ("mcast join ff12::99", 1, "--create makes it"),
        ("mcast join fe80::1", 2, "begins with ff"),
        ("nodes --set SoftSubnetManager=0", 1, "a subnet manager running?"),
        ("port down 2 then nodes --from 2", 1, "port 0/2 is in PORT_DOWN"),
    ] {
        assert_fails(&mut command(&format!("ibctl {line}")), code, message);
    }
}

#[test]
fn a_follower_ends_when_its_time_is_up_though_commands_remain() {
    let lines =
        json_lines("ibctl mcast join ff12::1234 --create --seconds 0.01 --json then mcast --json");
    assert!(!lines[1].as_array().unwrap().contains(&lines[0][0]));
}
