//! A stand-in for a kernel crash dump: the image and the pool of a loaded driver, with its symbols.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Map, Value, json};
use testbed::Machine;

use crate::symbols::{Field, Symbols, Type};

pub struct Dump {
    folder: PathBuf,
    pub symbols: Symbols,
    base: u64,
    /// Each captured range and its bytes.
    pub memory: Vec<(Range<u64>, Vec<u8>)>,
}

impl Dump {
    pub fn capture(machine: &Machine, name: &str) -> Self {
        let ranges = std::iter::once(machine.image()).chain(machine.pool_blocks());
        let memory = ranges.map(|range| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            machine.read_memory(range.start, &mut bytes).unwrap();
            (range, bytes)
        });
        let memory = memory.collect();
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dumps").join(name);
        Self { folder, symbols: Symbols::of_driver(), base: machine.image().start, memory }
    }

    /// Changes a word, as a stray write would have.
    pub fn damage(&mut self, address: u64, value: u64) {
        let (range, bytes) = self.memory.iter_mut().find(|it| it.0.contains(&address)).unwrap();
        bytes[(address - range.start) as usize..][..8].copy_from_slice(&value.to_le_bytes());
    }

    fn save(&self) {
        let mut memory = Vec::new();
        let ranges = self.memory.iter().map(|(range, bytes)| {
            let offset = memory.len();
            memory.extend_from_slice(bytes);
            json!({ "start": range.start, "end": range.end, "offset": offset })
        });
        let Symbols { types, type_names, globals } = &self.symbols;
        let types = types.iter().map(|(id, found)| (id.to_string(), describe(found)));
        let globals =
            globals.iter().map(|(name, offset)| (name.clone(), json!(self.base + offset)));
        let index = json!({
            "ranges": Vec::from_iter(ranges),
            "types": Map::from_iter(types),
            "typeNames": type_names,
            "symbols": Map::from_iter(globals),
        });
        fs::create_dir_all(&self.folder).unwrap();
        fs::write(self.folder.join("dump.json"), index.to_string()).unwrap();
        fs::write(self.folder.join("memory"), memory).unwrap();
    }

    /// Runs a command of the extension. Returns its lines, or its error.
    pub fn try_run(&self, command: &[&str]) -> Result<Vec<String>, String> {
        self.save();
        let output = node("windbg.js", &[&[self.folder.to_str().unwrap()], command].concat());
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if !output.status.success() {
            return Err(text(output.stderr));
        }
        Ok(text(output.stdout).lines().map(String::from).collect())
    }

    pub fn run(&self, command: &[&str]) -> Vec<String> {
        let lines = self.try_run(command).unwrap_or_else(|error| panic!("{error}"));
        println!("kd> !{}\n{}", command.join(" "), lines[..lines.len().min(12)].join("\n"));
        lines
    }
}

fn describe(found: &Type) -> Value {
    let fields = found.fields.iter().map(|(name, field)| match field {
        Field::Member { offset, of } => (name.clone(), json!({ "offset": offset, "type": of })),
        Field::Constant(value) => (name.clone(), json!({ "value": value })),
    });
    let fields = Map::from_iter(fields);
    json!({ "name": found.name, "size": found.size, "element": found.element, "fields": fields })
}

/// Runs a script of `debugger/test`.
pub fn node(script: &str, arguments: &[&str]) -> Output {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../debugger/test").join(script);
    Command::new("node").arg(script).args(arguments).output().expect("this test needs Node.js")
}
