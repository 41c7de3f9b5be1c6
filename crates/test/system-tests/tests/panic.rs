//! What the driver does if it panics after all.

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

#[test]
fn a_panic_is_a_bug_check_with_its_file_and_line_or_in_a_checked_build_a_breakpoint() {
    let machine = Machine::boot(&Config::new(driver_path())).unwrap();
    let failed_index = machine.symbol(&mangled("panic_bounds_check").unwrap()).unwrap();
    let is_checked = mangled("complib_kmode3mem7checked").is_some();
    // A `#[track_caller]` function takes its caller's place as a last argument.
    let place = std::panic::Location::caller();
    let arguments = [9, 4, std::ptr::from_ref(place).expose_provenance() as u64];
    assert_eq!(machine.system().run(|cpu| cpu.callback(failed_index, &arguments)), None);
    let report = machine.shutdown();
    let (rule, detail) = if is_checked {
        (Rule::Exception, "breakpoint".into())
    } else {
        (Rule::BugCheck, format!("panic at {place}"))
    };
    assert_eq!(report.violations[0].rule, rule, "{report}");
    assert!(report.to_string().contains(&detail), "{report}");
}
