//! The natvis views against the PDB that carries them.

use std::collections::HashMap;

use crate::symbols::{Symbols, TypeId, open_pdb};

pub const NATVIS: &str = include_str!("../../../../../debugger/ibbus.natvis");
const KEYWORDS: [&str; 7] = ["unsigned", "int", "__int64", "char", "void", "$T1", "$i"];

/// The parts of a display string that are in braces, without their format specifiers.
fn braced(text: &str) -> Vec<String> {
    let text = text.replace("{{", "");
    let inner = text.split('{').skip(1).filter_map(|part| part.split(['}', ',']).next());
    inner.map(String::from).collect()
}

fn expressions(node: roxmltree::Node<'_, '_>) -> Vec<String> {
    let text = node.text().unwrap_or_default();
    let mut found = braced(node.attribute("Name").unwrap_or_default());
    found.extend(node.attribute("Condition").or(node.attribute("InitialValue")).map(String::from));
    found.extend(if node.has_tag_name("DisplayString") { braced(text) } else { vec![text.into()] });
    found
}

/// The type names, and the chains such as `a.b->c`, in an expression. `->` becomes `.@.`.
fn names(expression: &str) -> Vec<String> {
    let expression = expression.replace("->", ".@.");
    let words = expression.split(|it: char| !it.is_alphanumeric() && !"_$:.@".contains(it));
    let is_name =
        |word: &&str| word.starts_with(|it: char| !it.is_numeric()) && !KEYWORDS.contains(word);
    words.filter(is_name).map(String::from).collect()
}

/// Follows every name of one view, for one type that it matches.
fn check_view(
    symbols: &Symbols,
    view: roxmltree::Node<'_, '_>,
    this: TypeId,
) -> Result<(), String> {
    let named = |name: &str| symbols.type_names.get(name).copied().ok_or(format!("no type {name}"));
    // Each variable is a pointer, whose type is the first in its initial value.
    let mut pointees = HashMap::new();
    for node in view.descendants().filter(|node| node.is_element()) {
        if let Some(value) = node.attribute("InitialValue") {
            pointees.insert(node.attribute("Name").unwrap(), named(&names(value)[0])?);
        }
        for name in expressions(node).iter().flat_map(|expression| names(expression)) {
            let (first, rest) = name.split_once(".@.").unwrap_or((&name, ""));
            let (start, chain) = match pointees.get(first) {
                Some(&pointee) => (pointee, rest),
                None if name.contains("::") => (named(&name)?, ""),
                None => (this, &*name),
            };
            chain.split_terminator('.').try_fold(start, |at, step| {
                let next = match step {
                    "@" => symbols.types[&at].element,
                    _ => symbols.member(at, step).map(|(_, of)| of),
                };
                next.ok_or(format!("{} has no {step}", symbols.types[&at].name))
            })?;
        }
    }
    Ok(())
}

fn check(symbols: &Symbols, natvis: &str) -> Result<(), String> {
    let document = roxmltree::Document::parse(natvis).unwrap();
    for view in document.root_element().children().filter(|node| node.is_element()) {
        let pattern = view.attribute("Name").unwrap();
        let matches = |name: &str| match pattern.strip_suffix("*>") {
            // A pointer to a trait object is a pair, which the debugger shows without a view.
            Some(generic) => {
                name.strip_prefix(generic).is_some_and(|rest| !rest.starts_with("dyn$"))
            }
            None => name == pattern,
        };
        let types: Vec<_> = symbols.type_names.iter().filter(|(name, _)| matches(name)).collect();
        types.first().ok_or(format!("no type {pattern}"))?;
        types.iter().try_for_each(|(_, this)| check_view(symbols, view, **this))?;
    }
    Ok(())
}

#[test]
fn every_name_in_the_natvis_is_in_the_pdb() {
    let symbols = Symbols::of_driver();
    assert_eq!(check(&symbols, NATVIS), Ok(()));
    for (right, wrong) in [
        ("item->key", "item->value"),
        ("{len}", "{length}"),
        ("list.end\"", "list.stop\""),
        ("raw::RawList*", "raw::List*"),
        ("map::QMap&", "map::Map&"),
    ] {
        assert!(check(&symbols, &NATVIS.replace(right, wrong)).is_err(), "{wrong} passed");
    }
}

#[test]
fn the_pdb_carries_the_natvis() {
    let mut pdb = open_pdb();
    let information = pdb.pdb_information().unwrap();
    let streams = information.stream_names().unwrap();
    let mut views = streams.iter().filter(|stream| stream.name.as_bytes().ends_with(b".natvis"));
    assert!(views.any(|view| {
        pdb.raw_stream(view.stream_id).unwrap().unwrap().as_slice() == NATVIS.as_bytes()
    }));
}
