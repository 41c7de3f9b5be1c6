//! The trace's levels and flags, by name or by number.

use super::{Parsed, hex, number};

/// The names of each level, from 0.
const LEVELS: [&[&str]; 6] = [
    &["none", "off"],
    &["critical", "fatal"],
    &["error", "errors"],
    &["warning", "warnings", "warn"],
    &["information", "info"],
    &["verbose"],
];

/// The driver's `AL_DBG_` constants, and two more.
const FLAGS: [(&str, u32); 32] = [
    ("ERR", 1 << 0),
    ("PNP", 1 << 1),
    ("HDL", 1 << 2),
    ("AL_OBJ", 1 << 3),
    ("SMI", 1 << 4),
    ("SMI_CB", 1 << 5),
    ("FMR_POOL", 1 << 6),
    ("MAD_POOL", 1 << 7),
    ("MAD_SVC", 1 << 8),
    ("CM", 1 << 10),
    ("CA", 1 << 11),
    ("MR", 1 << 12),
    ("MGR", 1 << 13),
    ("DEV", 1 << 14),
    ("MCAST", 1 << 15),
    ("PD", 1 << 16),
    ("AV", 1 << 17),
    ("CQ", 1 << 18),
    ("QP", 1 << 19),
    ("SRQ", 1 << 20),
    ("MW", 1 << 21),
    ("NDI", 1 << 22),
    ("PROXY_CB", 1 << 23),
    ("UAL", 1 << 24),
    ("QUERY", 1 << 25),
    ("SA_REQ", 1 << 26),
    ("IOC", 1 << 27),
    ("SUB", 1 << 28),
    ("MAD", 1 << 29),
    ("ERROR", 1 << 31 | 1),
    ("ALL", u32::MAX),
    ("NONE", 0),
];

/// A level, whose name may have Windows' `TRACE_LEVEL_` before it.
pub fn level(text: &str) -> Parsed<u32> {
    let word = text.trim().to_ascii_lowercase();
    let word = word.strip_prefix("trace_level_").unwrap_or(&word);
    let named = (0..).zip(LEVELS).find(|(_, names)| names.contains(&word)).map(|(level, _)| level);
    let numbered = number(text).ok().filter(|&level| (level as usize) < LEVELS.len());
    named.or(numbered).ok_or_else(|| {
        format!("expected 0 to 5, or one of {}", LEVELS.map(|names| names[0]).join(", "))
    })
}

/// Names and hexadecimal masks, with commas, bars, plus signs or blanks between them. `CA` is the name.
pub fn flags(text: &str) -> Parsed<u32> {
    let flag = |word: &str| {
        let name = word.to_ascii_uppercase().replace('-', "_");
        let name = name.strip_prefix("AL_DBG_").unwrap_or(&name);
        let named = FLAGS.iter().find(|(known, _)| *known == name).map(|&(_, flag)| flag);
        named.or_else(|| hex(word).ok()).ok_or_else(|| {
            let names = FLAGS.map(|(name, _)| name).join(", ");
            format!("`{word}` is neither a mask of up to 8 hexadecimal digits nor one of {names}")
        })
    };
    let mut words = text.split([',', '|', '+', ' ']).filter(|word| !word.is_empty());
    let first = flag(words.next().unwrap_or_default())?;
    words.try_fold(first, |mask, word| Ok(mask | flag(word)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_and_flags_go_by_name_or_by_number() {
        assert_eq!(
            ["Verbose", "WARN", "TRACE_LEVEL_ERROR", "off", "4", "0x1"].map(level),
            [5, 3, 2, 0, 4, 1].map(Ok)
        );
        assert_eq!(
            ["cm", "AL_DBG_CM | al_dbg_qp", "al-obj,4000", "CA", "0xCA", "All", "4008"].map(flags),
            [0x400, 0x8_0400, 0x4008, 0x800, 0xCA, u32::MAX, 0x4008].map(Ok)
        );
        assert!(["6", "loud", ""].map(level).iter().all(Result::is_err));
        assert!(["", ",", "CM,QQ", "100000000"].map(flags).iter().all(Result::is_err));
    }

    #[test]
    fn the_flags_are_the_drivers() {
        let source = include_str!("../../../../../complib-kmode/src/trace/filter.rs");
        let value = |term: &str| match term.strip_prefix("1 << ") {
            Some(bit) => 1 << bit.parse::<u32>().unwrap(),
            None => flags(term).unwrap(),
        };
        let constants: Vec<_> = (source.lines())
            .filter_map(|line| line.strip_prefix("pub const AL_DBG_")?.split_once(": u32 = "))
            .map(|(name, terms)| (name, terms.trim_end_matches(';').split(" | ").map(value).sum()))
            .collect();
        assert_eq!(constants, FLAGS[..FLAGS.len() - 2]);
    }
}
