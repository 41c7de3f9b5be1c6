//! The files that `wdk-sys`'s build script would generate from an installed WDK.
//!
//! Release 0.2.0 of that crate ships Microsoft's own output for KMDF 1.33, which needs little
//! change to fit the current release.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::files;

const FUNCTION_COUNT: &str = "\
pub fn get_wdf_function_count() -> usize {
    crate::_WDFFUNCENUM::WdfFunctionTableNumEntries as usize
}
";

/// Writes the bindings into `folder`, unless they are there.
pub fn stage(sh: &Shell, folder: &Path) -> Result<()> {
    let call_macro = folder.join("call_unsafe_wdf_function_binding.rs");
    if !call_macro.exists() {
        let published = fetch(sh)?;
        for name in ["types.rs", "ntddk.rs", "constants.rs", "wdf.rs"] {
            files::update(&folder.join(name), adapt(&sh.read_file(published.join(name))?))?;
        }
        files::update(&folder.join("wdf_function_count.rs"), FUNCTION_COUNT)?;
    }
    let types = folder.join("types.rs");
    let definition = format!(
        "#[macro_export]
macro_rules! call_unsafe_wdf_function_binding {{
    ($($tt:tt)*) => {{ $crate::__proc_macros::call_unsafe_wdf_function_binding!({types:?}, $($tt)*) }}
}}
"
    );
    files::update(&call_macro, definition)?;
    Ok(())
}

/// Has cargo download and unpack the old release, and returns its folder of bindings.
fn fetch(sh: &Shell) -> Result<PathBuf> {
    cmd!(sh, "cargo info --quiet --registry crates-io wdk-sys@0.2.0")
        .quiet()
        .ignore_stdout()
        .run()?;
    let sources = PathBuf::from(env::var_os("CARGO_HOME").context("CARGO_HOME is not set")?)
        .join("registry/src");
    fs::read_dir(&sources)?
        .flatten()
        .map(|registry| registry.path().join("wdk-sys-0.2.0/generated_bindings"))
        .find(|folder| folder.is_dir())
        .with_context(|| format!("cargo did not unpack wdk-sys 0.2.0 in {}", sources.display()))
}

/// Fits one file to edition 2024 and to the current name of the function table. The layout tests
/// are two thirds of the text and are never run, so they go.
fn adapt(source: &str) -> String {
    let mut in_test = false;
    let mut adapted = String::new();
    for line in source.lines() {
        if in_test || line == "#[test]" {
            in_test = line != "}";
            continue;
        }
        adapted += match line.trim() {
            r#"extern "C" {"# => r#"unsafe extern "C" {"#,
            "pub static mut WdfFunctions_01033: *const WDFFUNC;" => {
                r#"#[link_name = "WdfFunctions_01033"] pub static mut WdfFunctions: *const WDFFUNC;"#
            }
            _ => line,
        };
        adapted.push('\n');
    }
    adapted
}
