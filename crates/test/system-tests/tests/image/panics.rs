//! The places where the release driver can panic. Each is a bug check if its guard is wrong.

use std::collections::BTreeSet;
use std::fs;

use object::LittleEndian as LE;
use pdb::{FallibleIterator, PDB, SymbolData};
use system_tests::driver_path;
use system_tests::source::{Place, places_of};

use crate::checks::Image;

const CALL: u8 = 0xE8;
/// No input reaches these. Eight check indices that `core` has computed itself, in formatting a number
/// and in searching a text. Two are `tracelogging`'s checks that a provider is registered only once.
const MAX_IN_LIBRARIES: usize = 10;

/// The addresses of core's routines that panic.
fn panic_routines() -> BTreeSet<u32> {
    let panics = |name: &str| {
        name.contains("4core") && ["panic", "_fail"].iter().any(|it| name.contains(it))
    };
    symbols().into_iter().filter(|it| panics(&it.0)).map(|it| it.1).collect()
}

/// Each call of one of those routines from outside them: its place, and where that was inlined.
fn sites(image: &Image<'_>) -> Vec<Vec<Place>> {
    let (routines, start) = (panic_routines(), image.header().base_of_code.get(LE));
    let functions = BTreeSet::from_iter(image.functions().map(|it| it.0));
    let calls = image.at(start).array_windows().zip(start + 5..).filter(
        |&(&[code, offset @ ..], next): &(&[u8; 5], u32)| {
            code == CALL
                && routines.contains(&next.wrapping_add(u32::from_le_bytes(offset)))
                && !functions
                    .range(..next)
                    .next_back()
                    .is_some_and(|caller| routines.contains(caller))
        },
    );
    places_of(calls.map(|(_, next)| next))
}

/// The checked driver, whose assertions are meant to stop the machine, shows that the search works.
#[test]
fn no_line_of_ours_can_panic_in_the_release_driver() {
    let bytes = fs::read(driver_path()).unwrap();
    let image = Image::parse(&bytes);
    let (mut ours, mut in_libraries) = (Vec::new(), Vec::new());
    for site in sites(&image) {
        match site.iter().find(|place| place.is_ours()) {
            Some(place) => ours.push(place.to_string()),
            None => in_libraries.push(site.last().map(|place| place.function.clone())),
        }
    }
    if image.is_checked() {
        assert!(
            ours.iter().any(|it| it.starts_with("complib-kmode/src/mem/checked.rs")),
            "{ours:?}"
        );
    } else {
        assert_eq!(ours, [""; 0]);
        assert!((1..=MAX_IN_LIBRARIES).contains(&in_libraries.len()), "{in_libraries:#?}");
    }
}

/// The linker drops unused code, so the symbols show what the driver can reach.
#[test]
fn no_allocation_can_end_in_the_out_of_memory_handler() {
    let symbols = symbols();
    let is_linked = |name| symbols.iter().any(|symbol| symbol.0.contains(name));
    assert!(is_linked("panic_fmt"), "the search does not find Rust's own routines");
    assert!(!is_linked("handle_alloc_error"));
}

/// The name and the address of each public symbol.
fn symbols() -> Vec<(String, u32)> {
    let path = driver_path().with_extension("pdb");
    let mut pdb = PDB::open(fs::File::open(path).unwrap()).unwrap();
    let (addresses, table) = (pdb.address_map().unwrap(), pdb.global_symbols().unwrap());
    let public = |symbol: pdb::Symbol<'_>| match symbol.parse() {
        Ok(SymbolData::Public(it)) => {
            Some((it.name.to_string().into(), it.offset.to_rva(&addresses)?.0))
        }
        _ => None,
    };
    table.iter().filter_map(|symbol| Ok(public(symbol))).collect().unwrap()
}
