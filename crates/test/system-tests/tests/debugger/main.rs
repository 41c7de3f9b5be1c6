//! The WinDbg extension, run by Node against memory captured from the loaded driver. What it
//! decodes must agree with what the driver itself reports.

#![cfg(not(windows))]

mod dump;
mod natvis;
mod symbols;

use std::collections::{BTreeMap, BTreeSet};

use ibal::diagnostics::{ObjectType, text};
use system_tests::{Bed, eventually};

use crate::dump::{Dump, node};

fn columns(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
}

fn is_checked(dump: &Dump) -> bool {
    dump.symbols.type_names.contains_key("complib_kmode::mem::checked::MallocHdr")
}

#[test]
#[ignore = "needs node"]
fn ibobjects_shows_the_tree_that_the_driver_reports() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let _more = (system_tests::connect(&a, &b), a.route_to(&b));
    let reported = a.instance.objects().unwrap();
    let dump = Dump::capture(&bed, "objects");

    let lines = dump.run(&["ibobjects"]);
    let (type_column, mut ancestors) = (lines[0].find("Type").unwrap(), Vec::new());
    let shown = lines[1..].iter().map(|line| {
        let [_, handle, _, _, state, name] = columns(line)[..] else { panic!("{line}") };
        ancestors.truncate((line.rfind(name).unwrap() - type_column) / 2);
        let parent = ancestors.last().copied().unwrap_or(0);
        ancestors.push(hex(handle));
        (hex(handle), (parent, name.to_owned(), state == "usable"))
    });
    let shown: BTreeMap<_, _> = shown.collect();
    assert!(reported.len() >= 13);
    for object in &reported {
        let name = format!("{:?}", ObjectType::from_raw(object.object_type).unwrap());
        assert_eq!(shown.get(&object.handle), Some(&(object.parent, name, true)));
    }

    let route = columns(lines.iter().find(|line| line.ends_with(" Av")).unwrap());
    let alone = dump.run(&["ibobjects", route[0]]);
    assert_eq!(columns(&alone[1]), route);
    let held: u64 = alone[2..].iter().map(|line| columns(line)[0].parse::<u64>().unwrap()).sum();
    assert_eq!(held, if is_checked(&dump) { route[2].parse().unwrap() } else { 0 });
}

#[test]
#[ignore = "needs node"]
fn ibobjects_survives_a_damaged_list_and_names_missing_memory() {
    let bed = Bed::boot();
    let _nodes = bed.nodes();
    let mut dump = Dump::capture(&bed, "damaged");
    let lines = dump.run(&["ibobjects"]);
    let domain = hex(columns(lines.iter().find(|line| line.ends_with(" Pd")).unwrap())[0]);
    let object = dump.symbols.type_names["access_layer::object::Object"];
    let link = domain + dump.symbols.member(object, "sibling").unwrap().0;
    dump.damage(link, link);
    assert!(dump.run(&["ibobjects"]).iter().any(|line| line.ends_with("or is damaged)")));

    dump.memory.truncate(1);
    assert!(dump.try_run(&["ibobjects"]).unwrap_err().contains("cannot read 0x"));
}

#[test]
#[ignore = "needs node"]
fn ibleaks_shows_the_sites_that_the_driver_reports() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let _routes: Vec<_> = (0..50).map(|_| a.route_to(&b)).collect();
    // The request's own memory is in its answer, and is one or two blocks.
    let lasting_sites = || {
        let mut sites = a.instance.allocation_sites().unwrap();
        sites.retain(|site| site.blocks > 2);
        sites
    };
    // The PnP thread may still be letting go of what the start-up closed.
    let attempt = || {
        let (before, dump) = (lasting_sites(), Dump::capture(&bed, "leaks"));
        (before == lasting_sites()).then_some((before, dump))
    };
    let (lasting, dump) = (0..100).find_map(|_| attempt()).expect("the memory never settles");

    let lines = dump.run(&["ibleaks"]);
    let shown: BTreeSet<_> = lines.iter().map(|line| columns(line).join(" ")).collect();
    for site in &lasting {
        let (tag, file) = (text(&site.tag), text(&site.file));
        let line = format!("{} {} {} {file}:{}", tag.trim(), site.blocks, site.bytes, site.line);
        assert!(shown.contains(&line), "{line} is not in {lines:#?}");
    }
    let objects = lasting.iter().filter(|site| site.tag == *b"IbOb");
    assert!(objects.clone().any(|site| site.blocks >= 50));

    let detail = dump.run(&["ibleaks", "IbOb"]);
    let blocks = detail.iter().filter_map(|line| line.trim().strip_prefix("block at ")).map(hex);
    let pool = &dump.memory[1..];
    let blocks =
        blocks.inspect(|block| assert!(pool.iter().any(|it| it.0.contains(block)))).count();
    let held =
        detail.iter().any(|line| line.contains("references held from crates/kernel/access-layer"));
    assert_eq!((blocks >= 50, held), (is_checked(&dump), is_checked(&dump)));
}

/// Whether `shown` is `printed`, apart from values that only the driver's code can format.
fn same_line(shown: &str, printed: &str) -> bool {
    let Some((before, rest)) = shown.split_once("<0x") else { return shown == printed };
    let after = rest.split_once('>').unwrap().1;
    let Some(printed) = printed.strip_prefix(before) else { return false };
    (1..=printed.len()).filter_map(|at| printed.get(at..)).any(|rest| same_line(after, rest))
}

#[test]
#[ignore = "needs node"]
fn ibtrace_shows_the_lines_that_the_driver_prints() {
    // The text in place of a number makes the driver trace a note.
    let bed =
        Bed::with(|config| config.dword("IbalDebugLevel", 5).string("SmiPollInterval", "größe"));
    let (a, b) = bed.nodes();
    drop(a.route_to(&b));
    let (near, _far) = system_tests::connect(&a, &b);
    let nowhere = ibal::RemoteAddress { address: 0, rkey: 0x5_0504 };
    near.post(ibal::Work::write(7, a.memory.segment(..8), nowhere)).unwrap();
    a.completion();
    a.instance.control_trace(Some(0), None).unwrap();
    eventually("all is printed", || {
        let state = a.instance.control_trace(None, None).unwrap();
        state.printed + state.dropped == state.written
    });
    let (dump, printed) = (Dump::capture(&bed, "trace"), bed.debugger_output());

    let lines = dump.run(&["ibtrace", "0"]);
    assert!(lines[0].starts_with("Level 0, flags 0xffffffff"));
    let shown: Vec<_> = lines[2..].iter().map(|line| &line[line.find("[AL]").unwrap()..]).collect();
    let mut printed = printed.lines();
    for line in &shown {
        assert!(
            printed.any(|printed| same_line(line, printed)),
            "not printed, or not in order: {line}"
        );
    }
    let cause = "write 7 failed with IB_WCS_REM_ACCESS_ERR: rkey 0x50504 names no region";
    for part in ["() [", "() ]", "!ERROR!", "SmiPollInterval", "destroyed AV 0x", cause] {
        assert!(shown.iter().any(|line| line.contains(part)), "no line has {part}");
    }
    assert_eq!(dump.run(&["ibtrace", "3"])[2..], lines[lines.len() - 3..]);
}

#[test]
#[ignore = "needs node"]
fn ibtrace_shows_the_bug_count() {
    let bed = Bed::boot();
    let mut dump = Dump::capture(&bed, "bugs");
    assert!(dump.run(&["ibtrace"])[0].ends_with(", 0 bugs"));
    dump.damage(bed.symbol("g_cl_bug_count").unwrap(), 3);
    assert!(dump.run(&["ibtrace"])[0].ends_with(", 3 bugs"));
}

#[test]
#[ignore = "needs node"]
fn every_kind_of_trace_argument_reads_as_in_rust() {
    let output = node("formats.js", &[]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "needs node"]
fn ibbudget_shows_the_runs_that_the_driver_reports() {
    let bed =
        Bed::with(|config| config.dword("SmiPollInterval", 1).dword("DpcBudgetMicroseconds", 250));
    let instance = bed.instance();
    let runs = || {
        let routines = instance.dpc_budget().unwrap().into_iter();
        BTreeMap::from_iter(
            routines.map(|it| (text(&it.name).into_owned(), it.histogram.iter().sum())),
        )
    };
    eventually("a timer has run", || runs().values().sum::<u64>() >= 10);
    let (before, dump, after): (BTreeMap<_, u64>, _, _) =
        (runs(), Dump::capture(&bed, "budget"), runs());

    let lines = dump.run(&["ibbudget"]);
    assert_eq!(lines[0], "Budget 250 us");
    for (name, at_least) in before {
        let at = lines.iter().position(|line| line.starts_with(&format!("{name}: "))).unwrap();
        let shown = columns(&lines[at][name.len() + 1..])[0].parse().unwrap();
        let bars = lines[at + 1..].iter().take_while(|line| line.ends_with('#'));
        let in_bars: u64 = bars.map(|line| columns(line)[3].parse::<u64>().unwrap()).sum();
        assert!((at_least..=after[&name]).contains(&shown) && in_bars == shown, "{lines:#?}");
    }
}

#[test]
#[ignore = "needs node"]
fn a_name_that_the_pdb_lacks_stops_the_script() {
    let bed = Bed::boot();
    let mut dump = Dump::capture(&bed, "names");
    let budget = dump.symbols.type_names["complib_kmode::defer::budget::Budget"];
    dump.symbols.types.get_mut(&budget).unwrap().fields.remove("names").unwrap();
    dump.symbols.globals.remove("g_al_dbg_level").unwrap();
    assert!(dump.try_run(&["ibbudget"]).unwrap_err().contains("has no field names"));
    assert!(dump.try_run(&["ibtrace"]).unwrap_err().contains("no symbol g_al_dbg_level"));
}
