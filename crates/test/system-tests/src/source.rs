//! Finds the source of the driver's code, through its PDB.

use std::fmt;
use std::fs::File;

use pdb_addr2line::ContextPdbData;
use pdb_addr2line::pdb::PDB;

use crate::driver_path;

/// The top folders of the checkout that hold kernel code.
const ROOTS: [&str; 3] = ["driver/", "crates/", "complib-kmode/"];

/// A place in a function.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// From the top of the checkout, or in full for the code of a library.
    pub file: String,
    /// Zero if the compiler has merged several lines.
    pub line: u32,
    /// The function's name, without its path if it was inlined.
    pub function: String,
}

impl Place {
    /// Whether this is code of the project.
    pub fn is_ours(&self) -> bool {
        ROOTS.iter().any(|root| self.file.starts_with(root))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.file, self.line)
    }
}

/// For each call that returns to one of these offsets in the image, its place and the places that
/// it was inlined into, innermost first.
pub fn places_of(return_addresses: impl IntoIterator<Item = u32>) -> Vec<Vec<Place>> {
    let file = File::open(driver_path().with_extension("pdb")).unwrap();
    let data = ContextPdbData::try_from_pdb(PDB::open(file).unwrap()).unwrap();
    let context = data.make_context().unwrap();
    let place = |frame: pdb_addr2line::Frame<'_>| {
        let path = frame.file.unwrap_or_default().replace('\\', "/");
        let file = path.rsplit("target/cross/").next().unwrap_or_default().into();
        Place { file, line: frame.line.unwrap_or(0), function: frame.function.unwrap_or_default() }
    };
    let frames = |address: u32| context.find_frames(address - 1).unwrap().map(|it| it.frames);
    (return_addresses.into_iter())
        .map(|address| frames(address).into_iter().flatten().map(place).collect())
        .collect()
}
