//! Files do not import each other in a circle.
//!
//! A name that comes through a re-export is an import of the file that re-exports it, and that file
//! imports whatever it re-exports. So a detour through a crate's root hides nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A path from the crate's root.
type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

#[test]
fn files_import_each_other_in_no_circle() {
    let mut circles = Vec::new();
    for folder in ["src", "crates/rbc-daemon/src", "crates/rbc-config/src", "crates/rbc-csi/src"] {
        let mut sources = BTreeMap::new();
        read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), &[], &mut sources);
        assert!(sources.len() > 1, "{folder} has no modules");
        circles.extend(circle(&sources).map(|circle| format!("{folder}: {circle}")));
    }
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    for (root, a, b, expected) in [
        ("", "use crate::b::B;", "// crate::a\nuse super::*;", None),
        ("", "use crate::b::B;", "use crate::{c::{C, D}, a::A};", Some("a -> b -> a")),
        ("", "fn f() { super::b::g() }", "use crate::a;", Some("a -> b -> a")),
        ("pub use a::A;", "use crate::b::B;", "use crate::A;", Some("crate -> a -> b -> crate")),
        ("fn main() { a::run() }", "crate::say!();", "", Some("crate -> a -> crate")),
    ] {
        let sources = [(vec![], root), (vec!["a".into()], a), (vec!["b".into()], b)];
        let sources = sources.map(|(module, text)| (module, text.to_owned())).into();
        assert_eq!(circle(&sources).as_deref(), expected, "{root} / {a} / {b}");
    }
}

fn read_sources(folder: &Path, parent: &[String], sources: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = parent.to_vec();
        module.extend((!["main", "lib", "mod"].contains(&name)).then(|| name.to_owned()));
        if path.is_dir() {
            read_sources(&path, &module, sources);
        } else if name != "tests" {
            sources.insert(module, fs::read_to_string(path).unwrap());
        }
    }
}

fn circle(sources: &BTreeMap<Module, String>) -> Option<String> {
    let imports = sources.iter().map(|(module, text)| {
        let files = paths(text).into_iter().filter_map(|path| file_of(module, &path, sources));
        (module.clone(), files.filter(|file| file != module).collect())
    });
    let (imports, mut cleared) = (Imports::from_iter(imports), BTreeSet::new());
    let circle = imports.keys().find_map(|start| search(&imports, vec![start], &mut cleared))?;
    let name = |module: &Module| if module.is_empty() { "crate".into() } else { module.join("::") };
    Some(Vec::from_iter(circle.into_iter().map(name)).join(" -> "))
}

/// Follows the imports of the last module of `trail`. No circle goes through a `cleared` one.
fn search<'a>(
    imports: &'a Imports,
    trail: Vec<&'a Module>,
    cleared: &mut BTreeSet<&'a Module>,
) -> Option<Vec<&'a Module>> {
    let (last, before) = trail.split_last().unwrap();
    if let Some(first) = before.iter().position(|module| module == last) {
        return Some(trail[first..].to_vec());
    } else if cleared.contains(last) {
        return None;
    }
    let mut next = imports[*last].iter().map(|next| [&trail[..], &[next]].concat());
    let found = next.find_map(|longer| search(imports, longer, cleared));
    cleared.insert(last);
    found
}

/// The module whose file `path` leads to, if that is of this crate.
fn file_of(from: &Module, path: &[String], sources: &BTreeMap<Module, String>) -> Option<Module> {
    let mut module = from.clone();
    for segment in path {
        match segment.as_str() {
            "crate" => module.clear(),
            "super" => drop(module.pop()?),
            "self" => {}
            _ if sources.contains_key(&[&module[..], std::slice::from_ref(segment)].concat()) => {
                module.push(segment.clone());
            }
            _ => break,
        }
    }
    Some(module)
}

/// Every path with a `::` outside comments and tests, with `{..}` lists spelled out.
fn paths(text: &str) -> Vec<Vec<String>> {
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = Vec::from_iter(lines).join("\n");
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b':');
    let (mut found, mut lists) = (Vec::new(), Vec::<String>::new());
    let mut last = String::new();
    for token in code.as_bytes().chunk_by(|a, b| is_word(a) && is_word(b)) {
        match token {
            b"{" if last.ends_with("::") => lists.push(std::mem::take(&mut last)),
            b"}" => drop(lists.pop()),
            _ if is_word(&token[0]) => {
                last = lists.last().cloned().unwrap_or_default() + str::from_utf8(token).unwrap();
                if last.contains("::") && !last.ends_with("::") {
                    found.push(last.split("::").map(str::to_owned).collect());
                }
            }
            _ => last.clear(),
        }
    }
    found
}
