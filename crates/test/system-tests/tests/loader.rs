//! The testbed's loader and exception dispatch, on the real image and on damaged copies of it.

use ibal_abi::raw::MrCreate;
use ibal_abi::request::{RegMr, RegMrIn};
use system_tests::{Bed, Client, driver_path};
use testbed::{Account, BootError, Config, Machine, Rule, Status};

fn damaged(name: &str, damage: impl FnOnce(&mut Vec<u8>)) -> Config {
    let mut image = std::fs::read(driver_path()).unwrap();
    damage(&mut image);
    let path = system_tests::scratch(env!("CARGO_TARGET_TMPDIR"), &format!("{name}.sys"));
    std::fs::write(&path, image).unwrap();
    Config::new(path)
}

/// Overwrites the last occurrence of `old`, which for an import's name is the import table's.
fn replace(image: &mut [u8], old: &[u8], new: &[u8]) {
    let at = image.windows(old.len()).rposition(|bytes| bytes == old).unwrap();
    image[at..at + new.len()].copy_from_slice(new);
}

fn refusal(config: &Config) -> (Status, String) {
    match Machine::boot(config) {
        Err(BootError::Load { status, reason }) => (status, reason),
        other => panic!("{other:?}"),
    }
}

#[test]
fn an_unmodelled_import_fails_the_load_by_name() {
    let config = damaged("import", |image| replace(image, b"IoFreeMdl\0", b"IoFreeXyz\0"));
    let (status, reason) = refusal(&config);
    assert_eq!(status, Status::DRIVER_ENTRYPOINT_NOT_FOUND);
    assert!(reason.contains("ntoskrnl.exe!IoFreeXyz"), "{reason}");
}

#[test]
fn a_missing_or_malformed_file_fails_the_load() {
    assert_eq!(refusal(&Config::new("missing.sys")).0, Status::NO_SUCH_FILE);
    for length in [0, 100, 2000] {
        let config = damaged("short", |image| image.truncate(length));
        assert_eq!(refusal(&config).0, Status::INVALID_IMAGE_FORMAT);
    }
}

#[test]
fn an_exception_is_caught_only_through_the_unwind_table() {
    let register_null = |config: &Config| {
        let machine = Machine::boot(config).unwrap();
        let client = Client::open(machine.spawn(Account::Administrator));
        let mem_create = MrCreate { vaddr: 4096, length: 8, ..Default::default() };
        let input = RegMrIn { h_pd: client.objects().h_pd, mem_create };
        (client.call::<RegMr>(&input).is_ok_and(|output| output.status != 0), machine.shutdown())
    };
    let (refused, report) = register_null(&Config::new(driver_path()));
    assert!(refused && report.is_clean(), "{report}");

    let (_, report) = register_null(&damaged("unwind", |image| {
        const EXCEPTION_DIRECTORY: usize = 24 + 112 + 3 * 8;
        let headers = usize::from(u16::from_le_bytes([image[0x3C], image[0x3D]]));
        image[headers + EXCEPTION_DIRECTORY..][..8].fill(0);
    }));
    assert!(report.has(Rule::Exception), "{report}");
}

#[test]
fn each_machine_has_its_own_copy_of_a_symbol() {
    let beds = [2, 3].map(|level| Bed::with(|config| config.dword("IbalDebugLevel", level)));
    let address = |bed: &Bed| bed.symbol("g_al_dbg_level").unwrap();
    let level = |bed: &Bed| {
        let mut bytes = [0; 4];
        bed.read_memory(address(bed), &mut bytes).unwrap();
        u32::from_le_bytes(bytes)
    };
    beds[0].write_memory(address(&beds[0]), &1u32.to_le_bytes()).unwrap();
    assert_eq!(beds.each_ref().map(level), [1, 3]);
    assert_eq!(beds[0].symbol("no_such_symbol"), None);
    assert_eq!(beds[0].write_memory(beds[0].image().start, b"XX"), Err(Status::ACCESS_VIOLATION));
}
