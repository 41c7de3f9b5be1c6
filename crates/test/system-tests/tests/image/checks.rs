//! What Windows demands of a kernel image. Each check returns what is wrong with one.

use std::path::Path;
use std::process::Command;

use object::LittleEndian as LE;
use object::pe;
use object::read::pe::PeFile64;

const MAX_FRAME: u32 = 2048;
const DEFAULT_COOKIE: u64 = 0x2B99_2DDF_A232;
const COOKIE_FIELD: usize = 88;

pub struct Image<'a> {
    pub bytes: &'a [u8],
    pub file: PeFile64<'a>,
}

impl<'a> Image<'a> {
    pub fn parse(bytes: &'a [u8]) -> Self {
        Self { bytes, file: PeFile64::parse(bytes).unwrap() }
    }

    /// Where something that was borrowed from the file lies in it.
    pub fn offset_of<T: ?Sized>(&self, part: &T) -> usize {
        (&raw const *part).addr() - self.bytes.as_ptr().addr()
    }

    pub fn header(&self) -> &'a pe::ImageOptionalHeader64 {
        &self.file.nt_headers().optional_header
    }

    /// The initialised bytes from an address to the end of its section.
    pub fn at(&self, address: u32) -> &'a [u8] {
        self.file.section_table().pe_data_at(self.bytes, address).unwrap_or_default()
    }

    pub fn directory(&self, index: usize) -> &'a [u8] {
        let sections = self.file.section_table();
        self.file.data_directory(index).map_or(&[], |it| it.data(self.bytes, &sections).unwrap())
    }

    pub fn cookie(&self) -> Option<&'a [u8]> {
        let config = self.directory(pe::IMAGE_DIRECTORY_ENTRY_LOAD_CONFIG);
        let field = config.get(COOKIE_FIELD..)?.first_chunk()?;
        let address = u64::from_le_bytes(*field).checked_sub(self.header().image_base.get(LE))?;
        self.at(address.try_into().ok()?).get(..8)
    }

    /// Whether the version resource has `VS_FF_DEBUG`.
    pub fn is_checked(&self) -> bool {
        let resources = self.directory(pe::IMAGE_DIRECTORY_ENTRY_RESOURCE);
        resources.windows(32).any(|fixed| dword(fixed) == 0xFEEF_04BD && fixed[28] & 1 == 1)
    }

    /// Each function's address and unwind data. One that has none uses no stack.
    pub fn functions(&self) -> impl Iterator<Item = (u32, &'a [u8])> {
        let table = self.directory(pe::IMAGE_DIRECTORY_ENTRY_EXCEPTION);
        table.chunks(12).map(|entry| (dword(entry), self.at(dword(&entry[8..]))))
    }
}

fn dword(bytes: &[u8]) -> u32 {
    u32::from_le_bytes(*bytes.first_chunk().unwrap())
}

fn unless(holds: bool, fault: &str) -> Vec<String> {
    if holds { Vec::new() } else { vec![fault.into()] }
}

pub fn subsystem(image: &Image<'_>) -> Vec<String> {
    unless(image.header().subsystem.get(LE) == pe::IMAGE_SUBSYSTEM_NATIVE, "not native")
}

/// Windows treats an image that names an older version as one that was written for it.
pub fn windows_version(image: &Image<'_>) -> Vec<String> {
    let header = image.header();
    let system = [header.major_operating_system_version, header.minor_operating_system_version];
    let subsystem = [header.major_subsystem_version, header.minor_subsystem_version];
    ([("system", system), ("subsystem", subsystem)].into_iter())
        .filter(|(_, version)| version.map(|part| part.get(LE)) != [10, 0])
        .map(|(name, _)| format!("the {name} version is not 10.0"))
        .collect()
}

pub fn checksum(image: &Image<'_>) -> Vec<String> {
    let field = image.offset_of(&image.header().check_sum);
    let outside_field = |(at, _): &(usize, &u8)| !(field..field + 4).contains(at);
    let bytes = image.bytes.iter().enumerate().filter(outside_field);
    let sum: u64 = bytes.map(|(at, &byte)| u64::from(byte) << (at % 2 * 8)).sum();
    // The ones' complement sum of the 16-bit words.
    let expected = ((sum - 1) % 0xFFFF + 1) as u32 + image.bytes.len() as u32;
    unless(image.header().check_sum.get(LE) == expected, "wrong checksum")
}

pub fn load_configuration(image: &Image<'_>) -> Vec<String> {
    let config = image.directory(pe::IMAGE_DIRECTORY_ENTRY_LOAD_CONFIG);
    if config.len() < COOKIE_FIELD + 8 || dword(config) as usize != config.len() {
        return vec!["no load configuration of the stated size".into()];
    }
    unless(image.cookie() == Some(&DEFAULT_COOKIE.to_le_bytes()), "no default security cookie")
}

pub fn sections(image: &Image<'_>) -> Vec<String> {
    let both = pe::IMAGE_SCN_MEM_WRITE | pe::IMAGE_SCN_MEM_EXECUTE;
    (image.file.section_table().iter())
        .filter(|section| section.characteristics.get(LE) & both == both)
        .map(|section| format!("{} is writable and executable", section.raw_name().escape_ascii()))
        .collect()
}

/// `link.exe` marks all that a driver uses at run time as not paged.
pub fn paging(image: &Image<'_>) -> Vec<String> {
    (image.file.section_table().iter())
        .filter(|section| ![&b".rsrc"[..], b".reloc"].contains(&section.raw_name()))
        .filter(|section| !section.characteristics.get(LE).contains(pe::IMAGE_SCN_MEM_NOT_PAGED))
        .map(|section| format!("{} may be paged", section.raw_name().escape_ascii()))
        .collect()
}

pub fn imports(image: &Image<'_>) -> Vec<String> {
    let (table, mut faults) = (image.file.import_table().unwrap().unwrap(), Vec::new());
    let mut modules = table.descriptors().unwrap();
    while let Some(module) = modules.next().unwrap() {
        let mut thunks = table.thunks(module.first_thunk.get(LE)).unwrap();
        let module = table.name(module.name.get(LE)).unwrap().to_ascii_lowercase();
        while let Some(thunk) = thunks.next::<pe::ImageNtHeaders64>().unwrap() {
            let name = match table.import::<pe::ImageNtHeaders64>(thunk).unwrap() {
                object::read::pe::Import::Name(_, name) => name.escape_ascii().to_string(),
                object::read::pe::Import::Ordinal(number) => format!("#{number}"),
            };
            let import = format!("{}!{name}", module.escape_ascii());
            if !include_str!("exports.txt").lines().any(|line| line == import) {
                faults.push(format!("{import} is not in exports.txt"));
            }
        }
    }
    faults
}

pub fn frames(image: &Image<'_>) -> Vec<String> {
    (image.functions().map(|(address, unwind)| (address, frame_size(unwind))))
        .filter(|&(_, size)| size > MAX_FRAME)
        .map(|(address, size)| format!("the function at {address:#x} has a frame of {size} bytes"))
        .collect()
}

/// What a prologue pushes and allocates, from its `UNWIND_INFO`.
fn frame_size(unwind: &[u8]) -> u32 {
    const CHAINED: u8 = 4 << 3;
    assert_eq!(unwind[0] & CHAINED, 0, "the compiler has begun to split frames");
    let (mut codes, mut size) = (&unwind[4..4 + 2 * usize::from(unwind[2])], 0);
    while let [_, operation, operand @ ..] = codes {
        let (bytes, slots) = match (operation & 0xF, u32::from(operation >> 4)) {
            (0, _) => (8, 1),
            (1, 0) => (8 * u32::from(u16::from_le_bytes([operand[0], operand[1]])), 2),
            (1, _) => (dword(operand), 3),
            (2, words) => (8 * words + 8, 1),
            (4 | 8, _) => (0, 2),
            (5 | 9, _) => (0, 3),
            _ => (0, 1),
        };
        (codes, size) = (&codes[2 * slots..], size + bytes);
    }
    size
}

pub fn version(image: &Image<'_>) -> Vec<String> {
    let parts = env!("CARGO_PKG_VERSION").split('.').map(|part| part.parse().unwrap());
    let [major, minor, patch]: [u16; 3] = Vec::from_iter(parts).try_into().unwrap();
    let fixed = [0x04BD, 0xFEEF, 0, 1, minor, major, 0, patch].map(u16::to_le_bytes);
    let resources = image.directory(pe::IMAGE_DIRECTORY_ENTRY_RESOURCE);
    unless(resources.windows(16).any(|it| it == fixed.as_flattened()), "no version resource")
}

/// The kernel saves neither the x87, the MMX nor the AVX registers for a driver. All instructions
/// for the first begin with `f`, and all for the last with `v`, or with `k` for its masks.
pub fn instructions(path: &Path) -> Vec<String> {
    let mut objdump = Command::new("objdump");
    let output = objdump.args(["-d", "-Mintel", "--no-show-raw-insn"]).arg(path).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let is_forbidden = |instruction: &str| {
        let code = instruction.split(['#', '<']).next().unwrap_or_default();
        let mut words = code.split([' ', ',']);
        code.starts_with(['f', 'v', 'k'])
            || words.any(|word| {
                ["mm", "ymm", "zmm", "st(", "(bad)"].iter().any(|it| word.starts_with(it))
            })
    };
    (String::from_utf8_lossy(&output.stdout).lines())
        .filter(|line| line.split_once(":\t").is_some_and(|(_, it)| is_forbidden(it)))
        .map(String::from)
        .collect()
}
