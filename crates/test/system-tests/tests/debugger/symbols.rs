//! The types and symbols of the driver's PDB, as a debugger sees them.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::sync::LazyLock;

use pdb::{FallibleIterator, PDB, SymbolData, TypeData, TypeIndex, Variant};

/// An index into [`Symbols::types`].
pub type TypeId = u32;

#[derive(Clone, Default)]
pub struct Type {
    pub name: String,
    pub size: u64,
    pub fields: BTreeMap<String, Field>,
    /// What an array holds, or a pointer points to.
    pub element: Option<TypeId>,
}

#[derive(Clone)]
pub enum Field {
    Member { offset: u64, of: TypeId },
    Constant(u64),
}

#[derive(Clone)]
pub struct Symbols {
    pub types: HashMap<TypeId, Type>,
    pub type_names: BTreeMap<String, TypeId>,
    /// Offsets in the image, of the symbols whose names are plain.
    pub globals: BTreeMap<String, u64>,
}

pub fn open_pdb() -> PDB<'static, File> {
    PDB::open(File::open(system_tests::driver_path().with_extension("pdb")).unwrap()).unwrap()
}

impl Symbols {
    pub fn of_driver() -> Self {
        static SYMBOLS: LazyLock<Symbols> = LazyLock::new(|| Symbols::read(open_pdb()).unwrap());
        SYMBOLS.clone()
    }

    fn read(mut pdb: PDB<'_, File>) -> pdb::Result<Self> {
        let (table, addresses) = (pdb.global_symbols()?, pdb.address_map()?);
        let globals = table.iter().iterator().filter_map(|symbol| match symbol.ok()?.parse() {
            Ok(SymbolData::Public(public)) if !public.function => {
                Some((public.name.to_string().into(), public.offset.to_rva(&addresses)?.0.into()))
            }
            _ => None,
        });
        let globals = globals.collect();

        let information = pdb.type_information()?;
        let records = information.iter().iterator().flatten();
        let records: HashMap<_, _> =
            records.filter_map(|record| Some((record.index(), record.parse().ok()?))).collect();
        let definitions = records.iter().filter_map(|(&index, record)| match identity(record)? {
            (unique_name, false) => Some((unique_name, index)),
            _ => None,
        });
        let reader = Reader { definitions: definitions.collect(), records: &records };

        let mut types = HashMap::new();
        let named = reader.definitions.values().filter_map(|index| {
            let name = records[index].name()?.to_string();
            is_mentioned(&name).then(|| (name.into_owned(), index.0))
        });
        let type_names: BTreeMap<_, _> = named.collect();
        let mut pending = Vec::from_iter(type_names.values().copied());
        while let Some(id) = pending.pop() {
            types.entry(id).or_insert_with(|| {
                let found = reader.describe(TypeIndex(id));
                pending.extend(found.element);
                pending.extend(found.fields.values().filter_map(|field| match field {
                    Field::Member { of, .. } => Some(of),
                    Field::Constant(_) => None,
                }));
                found
            });
        }
        Ok(Self { types, type_names, globals })
    }

    /// The offset and type of a field.
    pub fn member(&self, of: TypeId, name: &str) -> Option<(u64, TypeId)> {
        match self.types[&of].fields.get(name)? {
            Field::Member { offset, of } => Some((*offset, *of)),
            Field::Constant(_) => None,
        }
    }
}

/// Whether the script or the natvis may ask for a type. Following all the others takes too long.
fn is_mentioned(name: &str) -> bool {
    const SOURCES: [&str; 2] =
        [crate::natvis::NATVIS, include_str!("../../../../../debugger/ibbus.js")];
    let generic = name.split('<').next().unwrap_or(name);
    let is_ours =
        ["complib_kmode::", "access_layer::", "iba::"].iter().any(|it| name.starts_with(it));
    is_ours && SOURCES.iter().any(|source| source.contains(generic))
}

/// A named type's unique name, and whether the record only refers forward to it.
fn identity<'a>(record: &TypeData<'a>) -> Option<(&'a [u8], bool)> {
    let (name, properties) = match record {
        TypeData::Class(it) => (it.unique_name?, it.properties),
        TypeData::Union(it) => (it.unique_name?, it.properties),
        TypeData::Enumeration(it) => (it.unique_name.unwrap_or(it.name), it.properties),
        _ => return None,
    };
    Some((name.as_bytes(), properties.forward_reference()))
}

struct Reader<'a> {
    records: &'a HashMap<TypeIndex, TypeData<'a>>,
    definitions: HashMap<&'a [u8], TypeIndex>,
}

impl Reader<'_> {
    fn resolve(&self, index: TypeIndex) -> TypeId {
        let named = self.records.get(&index).and_then(identity);
        named.and_then(|(name, _)| self.definitions.get(name)).unwrap_or(&index).0
    }

    fn describe(&self, index: TypeIndex) -> Type {
        let record = |name: pdb::RawString<'_>, size, fields| Type {
            name: name.to_string().into(),
            size,
            fields: self.fields(fields),
            element: None,
        };
        let holder = |size, of| Type { size, element: Some(self.resolve(of)), ..Type::default() };
        match self.records.get(&index) {
            Some(TypeData::Class(it)) => record(it.name, it.size, it.fields),
            Some(TypeData::Union(it)) => record(it.name, it.size, Some(it.fields)),
            Some(TypeData::Enumeration(it)) => {
                record(it.name, primitive_size(it.underlying_type), Some(it.fields))
            }
            Some(TypeData::Pointer(it)) => holder(8, it.underlying_type),
            Some(TypeData::Array(it)) => {
                holder(it.dimensions.last().copied().unwrap_or(0).into(), it.element_type)
            }
            _ => Type { size: primitive_size(index), ..Type::default() },
        }
    }

    fn fields(&self, list: Option<TypeIndex>) -> BTreeMap<String, Field> {
        let Some(TypeData::FieldList(list)) = list.and_then(|list| self.records.get(&list)) else {
            return BTreeMap::new();
        };
        let fields = list.fields.iter().filter_map(|field| match field {
            TypeData::Member(it) => Some((
                it.name,
                Field::Member { offset: it.offset, of: self.resolve(it.field_type) },
            )),
            TypeData::Enumerate(it) => match it.value {
                Variant::U16(value) => Some((it.name, Field::Constant(value.into()))),
                Variant::U8(value) => Some((it.name, Field::Constant(value.into()))),
                _ => None,
            },
            _ => None,
        });
        fields.map(|(name, field)| (name.to_string().into(), field)).collect()
    }
}

/// A primitive has no record: its index has the kind in the low byte, and above it a pointer mode.
fn primitive_size(index: TypeIndex) -> u64 {
    match index.0 {
        0x10 | 0x20 | 0x30 | 0x68..=0x70 => 1,
        0x11 | 0x21 | 0x72 | 0x73 => 2,
        0x12 | 0x22 | 0x74 | 0x75 => 4,
        0x13 | 0x23 | 0x76 | 0x77 | 0x600..0x700 => 8,
        _ => 0,
    }
}
