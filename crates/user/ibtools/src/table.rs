//! Results as a table for people, or as JSON for programs.

use std::io::{self, Write};

use serde_json::{Map, Value};

/// A column's key in JSON and its heading in text.
pub type Column = (&'static str, &'static str);

/// Writes rows of numbers and strings. Numbers are aligned to the right.
pub fn write<const N: usize>(
    out: &mut dyn Write,
    json: bool,
    columns: [Column; N],
    rows: &[[Value; N]],
) -> io::Result<()> {
    if json {
        let object = |row: &[Value; N]| {
            Map::from_iter(columns.map(|(key, _)| key.to_owned()).into_iter().zip(row.clone()))
        };
        return writeln!(out, "{}", Value::from_iter(rows.iter().map(object)));
    }
    let mut lines = vec![columns.map(|(_, heading)| heading.to_owned())];
    lines.extend(rows.iter().map(|row| row.each_ref().map(cell)));
    let widths: [_; N] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].len()).max().unwrap_or(0)
    });
    for line in lines {
        let mut text = String::new();
        for (column, (cell, width)) in line.iter().zip(widths).enumerate() {
            let is_number = rows.first().is_some_and(|row| row[column].is_number());
            text +=
                &if is_number { format!("{cell:>width$}   ") } else { format!("{cell:width$}   ") };
        }
        writeln!(out, "{}", text.trim_end())?;
    }
    Ok(())
}

fn cell(value: &Value) -> String {
    match (value, value.as_f64()) {
        (Value::String(text), _) => text.clone(),
        (_, Some(number)) if value.is_f64() && number < 0.1 => format!("{number:.4}"),
        (_, Some(number)) if value.is_f64() => format!("{number:.2}"),
        _ => value.to_string(),
    }
}
