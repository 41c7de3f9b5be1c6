//! Values that print as `key=text` and as JSON.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::Value;

/// One block of the listing, in order.
#[derive(Default)]
pub struct Fields(Vec<(String, String, Value)>);

impl Fields {
    pub fn add(&mut self, key: &str, text: impl Display, json: impl Into<Value>) {
        self.0.push((key.to_owned(), text.to_string(), json.into()));
    }

    pub fn text(&mut self, key: &str, text: impl Display) {
        self.add(key, &text, text.to_string());
    }

    pub fn decimal(&mut self, key: &str, number: impl Into<u64>) {
        let number = number.into();
        self.add(key, number, number);
    }

    pub fn hex(&mut self, key: &str, number: impl Into<u64>) {
        let number = number.into();
        self.add(key, format_args!("{number:#x}"), number);
    }

    pub fn hex4(&mut self, key: &str, number: impl Into<u64>) {
        let number = number.into();
        self.add(key, format_args!("{number:#06x}"), number);
    }

    /// A name and then its number in brackets. JSON has the name alone.
    pub fn named(&mut self, key: &str, name: &str, number: u8) {
        self.add(key, format_args!("{name} ({number})"), name);
    }

    pub fn gbps(&mut self, key: &str, gbps: f64) {
        self.add(key, format_args!("{gbps:.2} Gbps"), gbps);
    }

    pub fn write(&self, indent: &str, out: &mut dyn Write) -> io::Result<()> {
        self.0.iter().try_for_each(|(key, text, _)| writeln!(out, "{indent}{key}={text}"))
    }

    pub fn json(&self) -> Value {
        self.0.iter().map(|(key, _, json)| (key.clone(), json.clone())).collect()
    }
}
