//! `--set` and `--set-string`.

use crate::exit::Usage;
use crate::parse::{self, Parsed};

/// `NAME=TEXT`.
pub fn named_text(text: &str) -> Parsed<(String, String)> {
    let (name, value) = text
        .split_once('=')
        .filter(|(name, _)| !name.trim().is_empty())
        .ok_or("expected NAME=VALUE")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}

/// `NAME=NUMBER`. The trace's level and flags also go by their names.
pub fn named_number(text: &str) -> Parsed<(String, u32)> {
    let (name, value) = named_text(text)?;
    let number = parse::number(&value).or_else(|reason| match &*name.to_ascii_lowercase() {
        "ibaldebuglevel" => parse::trace::level(&value),
        "ibaldebugflags" => parse::trace::flags(&value),
        _ => Err(format!("{reason}; --set-string takes text")),
    })?;
    Ok((name, number))
}

/// Makes a value that the driver refuses a fault of the command line.
pub fn blame_options(error: ibal_sys::Error) -> anyhow::Error {
    let ibal_sys::Error::Setting(problem) = error else { return ibal::Error::from(error).into() };
    let advice = if problem.ends_with("REG_DWORD") {
        "; give it with --set"
    } else if problem.ends_with("REG_MULTI_SZ") {
        "; give it with --set-string"
    } else {
        ""
    };
    Usage(problem + advice).into()
}
