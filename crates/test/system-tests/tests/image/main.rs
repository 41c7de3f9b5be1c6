//! The image as Windows' loader would judge it. Each check also gets a copy with a planted fault.

mod checks;
mod panics;

use std::fs;
use std::path::Path;

use checks::Image;
use object::LittleEndian as LE;
use object::pe;
use system_tests::driver_path;

/// A copy of the driver with `new` written at the offset that `place` finds.
fn planted(place: impl Fn(&Image<'_>) -> usize, new: &[u8]) -> Vec<u8> {
    let mut bytes = fs::read(driver_path()).unwrap();
    let at = place(&Image::parse(&bytes));
    bytes[at..at + new.len()].copy_from_slice(new);
    bytes
}

#[track_caller]
fn passes_until(check: fn(&Image<'_>) -> Vec<String>, damaged: &[u8], fault: &str) {
    assert_eq!(check(&Image::parse(&fs::read(driver_path()).unwrap())), [""; 0]);
    let found = check(&Image::parse(damaged));
    assert!(found.iter().any(|found| found.contains(fault)), "{found:?}");
}

fn last(text: &[u8]) -> impl Fn(&Image<'_>) -> usize {
    move |image| image.bytes.windows(text.len()).rposition(|it| it == text).unwrap()
}

fn entry_point(image: &Image<'_>) -> usize {
    image.offset_of(image.at(image.header().address_of_entry_point.get(LE)))
}

fn text_flags(image: &Image<'_>) -> usize {
    image.offset_of(&image.file.section_table().iter().next().unwrap().characteristics)
}

#[test]
fn the_subsystem_is_native() {
    let console = planted(|image| image.offset_of(&image.header().subsystem), &[3]);
    passes_until(checks::subsystem, &console, "not native");
}

#[test]
fn the_image_is_for_windows_10() {
    let old = planted(|image| image.offset_of(&image.header().major_subsystem_version), &[6]);
    passes_until(checks::windows_version, &old, "the subsystem version");
    let old =
        planted(|image| image.offset_of(&image.header().major_operating_system_version), &[6]);
    passes_until(checks::windows_version, &old, "the system version");
}

#[test]
fn the_checksum_is_right() {
    passes_until(checks::checksum, &planted(entry_point, &[0xCC]), "wrong checksum");
}

#[test]
fn the_load_configuration_has_the_default_cookie() {
    let config =
        |image: &Image<'_>| image.offset_of(image.directory(pe::IMAGE_DIRECTORY_ENTRY_LOAD_CONFIG));
    passes_until(checks::load_configuration, &planted(config, &[0]), "stated size");
    let changed = planted(|image| image.offset_of(image.cookie().unwrap()), &[0]);
    passes_until(checks::load_configuration, &changed, "cookie");
}

#[test]
fn no_section_is_both_writable_and_executable() {
    passes_until(checks::sections, &planted(text_flags, &0xE000_0020_u32.to_le_bytes()), ".text");
}

#[test]
fn no_code_or_data_is_paged() {
    passes_until(checks::paging, &planted(text_flags, &0x6000_0020_u32.to_le_bytes()), ".text");
}

#[test]
fn windows_10_2004_exports_each_import_from_the_named_module() {
    let newer = planted(last(b"ExAllocatePool2\0"), b"ExAllocatePool3");
    passes_until(checks::imports, &newer, "ntoskrnl.exe!ExAllocatePool3");
    let elsewhere = planted(last(b"ntoskrnl.exe\0"), b"hal.dll\0");
    passes_until(checks::imports, &elsewhere, "hal.dll!ExFreePool");
}

#[test]
fn no_frame_is_larger_than_2_kib() {
    // A prologue that pushes one register and then allocates 256 words.
    let unwind = [1, 8, 3, 0, 8, 0x01, 0, 1, 1, 0x50];
    let large = planted(|image| image.offset_of(image.functions().last().unwrap().1), &unwind);
    passes_until(checks::frames, &large, "2056 bytes");
}

#[test]
fn the_version_resource_has_the_package_s_version() {
    let other = planted(|image| last(&0xFEEF_04BD_u32.to_le_bytes())(image) + 8, &[0xFF]);
    passes_until(checks::version, &other, "no version");
}

#[test]
#[ignore = "needs objdump"]
fn no_instruction_uses_registers_that_the_kernel_does_not_save() {
    assert_eq!(checks::instructions(driver_path().as_ref()), [""; 0]);
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("instructions.sys");
    fs::write(&path, planted(entry_point, &[0xC5, 0xF8, 0x77, 0xD9, 0xE8, 0x0F, 0xEF, 0xC0]))
        .unwrap();
    let found = checks::instructions(&path).concat();
    assert!(["vzeroupper", "fld1", "mm0"].iter().all(|it| found.contains(it)), "{found}");
}
