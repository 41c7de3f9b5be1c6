//! The PE loader.

use std::ops::Range;
use std::path::Path;

use object::LittleEndian as LE;
use object::pe::{self, ImageNtHeaders64};
use object::read::pe::{ImageOptionalHeader, Import, PeFile64};

use crate::flow::Ptr;
use crate::host::{Access, Mapping, guarded};
use crate::symbols::Symbols;
use crate::{BootError, Status, routine};

/// A driver, mapped, relocated and linked to the model.
pub(crate) struct Image {
    memory: Mapping,
    name: String,
    code: Vec<Range<u64>>,
    pub entry: u64,
    /// The `RUNTIME_FUNCTION` table.
    pub unwind_table: Range<u64>,
    pub symbols: Symbols,
    /// The address of `g_cl_bug_count`, if the driver exports it.
    bug_count: Option<u64>,
}

fn malformed(reason: impl ToString) -> BootError {
    BootError::Load { status: Status::INVALID_IMAGE_FORMAT, reason: reason.to_string() }
}

impl Image {
    /// With `mapped_at`, another loader has already mapped and relocated the file there.
    pub fn load(path: &Path, mapped_at: Option<u64>) -> Result<Self, BootError> {
        let data = std::fs::read(path).map_err(|error| BootError::Load {
            status: Status::NO_SUCH_FILE,
            reason: format!("{}: {error}", path.display()),
        })?;
        let file = PeFile64::parse(&*data)
            .map_err(|error| malformed(format!("{} is no x64 PE file: {error}", path.display())))?;
        let (coff, header) = (&file.nt_headers().file_header, &file.nt_headers().optional_header);
        if coff.machine.get(LE) != pe::IMAGE_FILE_MACHINE_AMD64
            || header.subsystem() != pe::IMAGE_SUBSYSTEM_NATIVE
        {
            return Err(malformed(format!("{} is not an x64 kernel driver", path.display())));
        }

        let size = header.size_of_image() as usize;
        let memory = match mapped_at {
            Some(base) => Mapping::borrowed(base, size),
            None => Mapping::new(size, Access::WRITE).map_err(malformed)?,
        };
        let base = memory.range().start;
        let (unwind_start, unwind_size) = file
            .data_directory(pe::IMAGE_DIRECTORY_ENTRY_EXCEPTION)
            .map_or((0, 0), |directory| directory.address_range());
        let unwind_start = base + u64::from(unwind_start);
        let mut image = Self {
            memory,
            name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            code: Vec::new(),
            entry: base + u64::from(header.address_of_entry_point()),
            unwind_table: unwind_start..unwind_start + u64::from(unwind_size),
            symbols: Symbols::new(path.with_extension("pdb")),
            bug_count: export(&file, b"g_cl_bug_count")
                .map_err(malformed)?
                .map(|offset| base + u64::from(offset)),
        };

        if mapped_at.is_some() {
            image.memory.protect(0, size, Access::WRITE).map_err(malformed)?;
        } else {
            image.fill(&file)?;
            image.relocate(&file)?;
        }
        image.link(&file)?;
        image.protect(&file)?;
        Ok(image)
    }

    fn fill(&self, file: &PeFile64<'_>) -> Result<(), BootError> {
        let size = file.nt_headers().optional_header.size_of_headers() as usize;
        let headers = file.data().get(..size);
        self.patch(0, headers.ok_or_else(|| malformed("the headers are cut short"))?)?;
        file.section_table().iter().try_for_each(|section| {
            let contents = section.pe_data(file.data()).map_err(malformed)?;
            self.patch(section.virtual_address.get(LE), contents)
        })
    }

    fn patch(&self, offset: u32, bytes: &[u8]) -> Result<(), BootError> {
        let start = self.range().start + u64::from(offset);
        let inside = start + bytes.len() as u64 <= self.range().end;
        (inside && guarded::write(start, bytes))
            .then_some(())
            .ok_or_else(|| malformed(format!("offset {offset:#x} lies outside the image")))
    }

    fn relocate(&self, file: &PeFile64<'_>) -> Result<(), BootError> {
        let base = self.range().start;
        let delta = base.wrapping_sub(file.nt_headers().optional_header.image_base());
        let blocks = file.data_directories().relocation_blocks(file.data(), &file.section_table());
        let Some(mut blocks) = blocks.map_err(malformed)? else { return Ok(()) };
        while let Some(block) = blocks.next().map_err(malformed)? {
            for relocation in block {
                let offset = relocation.virtual_address;
                let linked = guarded::read::<u64>(base + u64::from(offset))
                    .filter(|_| relocation.typ == pe::IMAGE_REL_BASED_DIR64)
                    .ok_or_else(|| malformed(format!("bad relocation at {offset:#x}")))?;
                self.patch(offset, &linked.wrapping_add(delta).to_le_bytes())?;
            }
        }
        Ok(())
    }

    fn link(&self, file: &PeFile64<'_>) -> Result<(), BootError> {
        let mut unmodelled = Vec::new();
        for (slot, module, name) in imports(file).map_err(malformed)? {
            match routine::import(&module, &name) {
                Some(address) => self.patch(slot, &address.to_le_bytes())?,
                None => unmodelled.push(format!("{module}!{name}")),
            }
        }
        if unmodelled.is_empty() {
            return Ok(());
        }
        Err(BootError::Load {
            status: Status::DRIVER_ENTRYPOINT_NOT_FOUND,
            reason: format!("the testbed does not model {}", unmodelled.join(", ")),
        })
    }

    fn protect(&mut self, file: &PeFile64<'_>) -> Result<(), BootError> {
        let Range { start: base, end } = self.range();
        self.memory.protect(0, (end - base) as usize, Access::READ).map_err(malformed)?;
        for section in file.section_table().iter() {
            let flags = section.characteristics.get(LE);
            let access = Access {
                read: true,
                write: flags & pe::IMAGE_SCN_MEM_WRITE == pe::IMAGE_SCN_MEM_WRITE,
                execute: flags & pe::IMAGE_SCN_MEM_EXECUTE == pe::IMAGE_SCN_MEM_EXECUTE,
            };
            let (offset, size) = section.pe_address_range();
            self.memory.protect(offset as usize, size as usize, access).map_err(malformed)?;
            if access.execute {
                let start = base + u64::from(offset);
                self.code.push(start..start + u64::from(size));
            }
        }
        Ok(())
    }

    /// How many broken invariants complib has counted. A driver without complib counts none.
    pub fn bug_count(&self) -> u64 {
        self.bug_count.and_then(guarded::read).unwrap_or(0)
    }

    /// Makes any later use of the unloaded driver's code or data a fault.
    pub fn retire(&self) {
        let Range { start, end } = self.range();
        _ = self.memory.protect(0, (end - start) as usize, Access::NONE);
    }

    pub fn range(&self) -> Range<u64> {
        self.memory.range()
    }

    /// Names an address in the image as a debugger would.
    pub fn describe(&self, address: u64) -> Option<String> {
        let offset = self.range().contains(&address).then(|| address - self.range().start)?;
        Some(match self.symbols.function_at(offset) {
            Some((function, into)) => format!("{function}+{into:#x}"),
            None => format!("{}+{offset:#x}", self.name),
        })
    }

    /// Whether `address` is in the image's code, straight after a call instruction.
    pub fn follows_call(&self, address: u64) -> bool {
        let is_indirect_call = |code: &[u8]| code[0] == 0xFF && code[1] & 0x38 == 0x10;
        self.code.iter().any(|code| code.contains(&address))
            && Ptr::<[u8; 7]>::at(address - 7).read().is_ok_and(|before| {
                before[2] == 0xE8
                    || [0, 1, 3, 4, 5].iter().any(|&at| is_indirect_call(&before[at..]))
            })
    }
}

/// The offset of an export. Unlike a symbol, it needs no PDB.
fn export(file: &PeFile64<'_>, name: &[u8]) -> object::Result<Option<u32>> {
    let Some(table) = file.export_table()? else { return Ok(None) };
    for (pointer, index) in table.name_iter() {
        if table.name_from_pointer(pointer)? == name {
            return table.address_by_index(index).map(Some);
        }
    }
    Ok(None)
}

/// Each import's slot in the address table, its module and its name.
fn imports(file: &PeFile64<'_>) -> object::Result<Vec<(u32, String, String)>> {
    let mut imports = Vec::new();
    let Some(table) = file.import_table()? else { return Ok(imports) };
    let mut descriptors = table.descriptors()?;
    while let Some(descriptor) = descriptors.next()? {
        let module = String::from_utf8_lossy(table.name(descriptor.name.get(LE))?);
        let mut slot = descriptor.first_thunk.get(LE);
        let mut thunks = table.thunks(slot)?;
        while let Some(thunk) = thunks.next::<ImageNtHeaders64>()? {
            let name = match table.import::<ImageNtHeaders64>(thunk)? {
                Import::Name(_, name) => String::from_utf8_lossy(name).into_owned(),
                Import::Ordinal(ordinal) => format!("#{ordinal}"),
            };
            imports.push((slot, module.to_string(), name));
            slot += 8;
        }
    }
    Ok(imports)
}
