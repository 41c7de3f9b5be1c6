//! Names from the driver's PDB, which is read when the first one is needed.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::PathBuf;
use std::sync::OnceLock;

use pdb::{FallibleIterator, PDB, SymbolData};

pub(crate) struct Symbols {
    path: PathBuf,
    variables: OnceLock<HashMap<String, u64>>,
    functions: OnceLock<BTreeMap<u64, (String, u64)>>,
}

impl Symbols {
    pub fn new(path: PathBuf) -> Self {
        Self { path, variables: OnceLock::new(), functions: OnceLock::new() }
    }

    /// The offset in the image of a global symbol.
    pub fn offset_of(&self, name: &str) -> Option<u64> {
        self.variables.get_or_init(|| self.read_globals().unwrap_or_default()).get(name).copied()
    }

    /// The function that holds `offset`, and how far into it that is.
    pub fn function_at(&self, offset: u64) -> Option<(&str, u64)> {
        let functions = self.functions.get_or_init(|| self.read_functions().unwrap_or_default());
        let (start, (name, length)) = functions.range(..=offset).next_back()?;
        (offset - start <= *length).then_some((name, offset - start))
    }

    fn read_globals(&self) -> pdb::Result<HashMap<String, u64>> {
        let mut pdb = PDB::open(File::open(&self.path)?)?;
        let (addresses, table) = (pdb.address_map()?, pdb.global_symbols()?);
        let mut globals = HashMap::new();
        let mut symbols = table.iter();
        while let Some(symbol) = symbols.next()? {
            let (name, offset) = match symbol.parse() {
                Ok(SymbolData::Public(public)) => (public.name, public.offset),
                Ok(SymbolData::Data(data)) => (data.name, data.offset),
                _ => continue,
            };
            if let Some(rva) = offset.to_rva(&addresses) {
                globals.insert(name.to_string().into_owned(), rva.0.into());
            }
        }
        Ok(globals)
    }

    fn read_functions(&self) -> pdb::Result<BTreeMap<u64, (String, u64)>> {
        let mut pdb = PDB::open(File::open(&self.path)?)?;
        let (addresses, debug) = (pdb.address_map()?, pdb.debug_information()?);
        let mut functions = BTreeMap::new();
        let mut modules = debug.modules()?;
        while let Some(module) = modules.next()? {
            let Some(module) = pdb.module_info(&module)? else { continue };
            let mut symbols = module.symbols()?;
            while let Some(symbol) = symbols.next()? {
                if let Ok(SymbolData::Procedure(function)) = symbol.parse()
                    && let Some(rva) = function.offset.to_rva(&addresses)
                {
                    let name = function.name.to_string().into_owned();
                    functions.insert(rva.0.into(), (name, function.len.into()));
                }
            }
        }
        Ok(functions)
    }
}
