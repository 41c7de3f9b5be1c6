//! What the driver does if it panics after all, or finds one of its invariants broken.

use pdb::{FallibleIterator, PDB, SymbolData};
use system_tests::driver_path;
use testbed::{Config, Machine, Rule};

/// The linker's name for a function.
fn mangled(function: &str) -> Option<String> {
    let file = std::fs::File::open(driver_path().with_extension("pdb")).unwrap();
    let symbols = PDB::open(file).unwrap().global_symbols().unwrap();
    let mut names = symbols.iter().filter_map(|symbol| match symbol.parse() {
        Ok(SymbolData::Public(public)) => Ok(Some(public.name.to_string().into_owned())),
        _ => Ok(None),
    });
    names.find(|name| Ok(name.contains(function))).unwrap()
}

fn is_checked() -> bool {
    mangled("complib_kmode3mem7checked").is_some()
}

#[test]
fn a_panic_is_a_bug_check_with_its_file_and_line_or_in_a_checked_build_a_breakpoint() {
    let machine = Machine::boot(&Config::new(driver_path())).unwrap();
    let failed_index = machine.symbol(&mangled("panic_bounds_check").unwrap()).unwrap();
    // A `#[track_caller]` function takes its caller's place as a last argument.
    let place = std::panic::Location::caller();
    let arguments = [9, 4, std::ptr::from_ref(place).expose_provenance() as u64];
    assert_eq!(machine.system().run(|cpu| cpu.callback(failed_index, &arguments)), None);
    let report = machine.shutdown();
    let (rule, detail) = if is_checked() {
        (Rule::Exception, "breakpoint".into())
    } else {
        (Rule::BugCheck, format!("panic at {place}"))
    };
    assert_eq!(report.violations[0].rule, rule, "{report}");
    assert!(report.to_string().contains(&detail), "{report}");
}

#[test]
fn a_bug_stops_a_checked_build_and_in_a_release_build_is_traced_and_fails_the_report() {
    let machine = Machine::boot(&Config::new(driver_path())).unwrap();
    let record = machine.symbol(&mangled("complib_kmode3bug6record").unwrap()).unwrap();
    let (what, place) = ("planted", std::panic::Location::caller());
    let addresses = [
        what.as_ptr().expose_provenance(),
        what.len(),
        std::ptr::from_ref(place).expose_provenance(),
    ];
    let returned = machine.system().run(|cpu| cpu.callback(record, &addresses.map(|it| it as u64)));
    let report = machine.shutdown();
    let rules: Vec<_> = report.violations.iter().map(|violation| violation.rule).collect();
    if is_checked() {
        assert_eq!((returned, rules), (None, vec![Rule::Exception]), "{report}");
        assert!(report.to_string().contains("breakpoint"), "{report}");
    } else {
        assert_eq!((returned.is_some(), rules), (true, vec![Rule::Invariant]), "{report}");
        let line = format!("BUG at {}:{}: planted", place.file(), place.line());
        assert!(machine.debugger_output().contains(&line), "{}", machine.debugger_output());
    }
}

#[test]
fn a_bug_count_above_zero_fails_the_report_of_either_build() {
    let machine = Machine::boot(&Config::new(driver_path())).unwrap();
    machine.write_memory(machine.symbol("g_cl_bug_count").unwrap(), &2u64.to_le_bytes()).unwrap();
    let report = machine.shutdown();
    assert!(report.has(Rule::Invariant) && report.to_string().contains("is 2;"), "{report}");
}
