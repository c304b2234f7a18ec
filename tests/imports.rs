//! Imports in the library point only downwards, and the protocol has no clock, I/O or `unsafe`.
//!
//! `src/bin` is a crate of its own, so the compiler keeps it to the public API.

#[path = "imports/source.rs"]
mod source;

use std::{collections::BTreeSet, path::Path};

use source::Library;

/// From the bottom up. A module can import from its own layer and from those before it.
/// It belongs to the entry that is its longest prefix.
const LAYERS: &[&[&str]] = &[
    // What `lib.rs` itself defines, such as `Rank`.
    &["crate"],
    &["limits", "digest", "inert"],
    &["tensor::dtype", "protocol::wire::key"],
    // A mismatch describes two tensors, and making a description can fail.
    &["error", "tensor::info"],
    &["fork"],
    &["config"],
    &["stats", "report"],
    &["memory"],
    &["tensor"],
    &["protocol", "protocol::maps"],
    &["protocol::wire"],
    &["protocol::link"],
    &["protocol::jobs"],
    &["protocol::transfer"],
    &["protocol::ops", "protocol::steps", "protocol::undelivered"],
    &["protocol::context"],
    &["protocol::keyed"],
    &["protocol::share"],
    &["protocol::engine"],
    &["mover"],
    &["rail"],
    &["driver"],
    &["join"],
    &["observe"],
    &["node"],
    &["collective", "feed", "files"],
];

/// Modules that must not import others, although those are lower.
const INDEPENDENT: &[(&str, &[&str])] = &[
    ("protocol::share", &["protocol::keyed"]),
    // Collectives, feeds and files reach the network only through a `Node`.
    ("collective", &["memory", "protocol", "mover", "rail", "driver", "join"]),
    ("files", &["memory", "protocol", "mover", "rail", "driver", "join"]),
    ("feed", &["memory", "protocol", "mover", "rail", "driver", "join"]),
];

/// The crates that the protocol can use. None of them has a clock or does I/O, apart from logging.
const PURE_CRATES: &[&str] = &[
    "blake3",
    "bytemuck",
    "chacha20poly1305",
    "foldhash",
    "indexmap",
    "litemap",
    "parking_lot",
    "postcard",
    "rangemap",
    "serde",
    "slotmap",
    "smallvec",
    "smol_str",
    "tracing",
];
const IMPURE_STD: &[&str] = &["env", "fs", "io", "net", "os", "process", "thread", "time"];
/// Plain values that happen to live in those modules.
const PURE_STD: &[&str] = &["std::net::IpAddr", "std::time::Duration"];
const IMPURE_WORDS: &[&str] = &["unsafe", "print", "println", "eprint", "eprintln", "dbg"];

fn is_within(path: &str, module: &str) -> bool {
    path.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
}

fn layer(module: &str) -> Option<usize> {
    let mut entries = Vec::new();
    for (layer, names) in LAYERS.iter().enumerate() {
        entries.extend(names.iter().map(|name| (name, layer)));
    }
    entries.retain(|(name, _)| is_within(module, name));
    entries.into_iter().max_by_key(|(name, _)| name.len()).map(|(_, layer)| layer)
}

fn wrong_imports(library: &Library) -> BTreeSet<String> {
    let mut faults = BTreeSet::new();
    for (from, to) in library.imports() {
        // A module re-exports its children, and users of those names are checked instead.
        if from == "crate" || is_within(&to, &from) {
            continue;
        }
        let is_barred = |(module, others): &(&str, &[&str])| {
            is_within(&from, module) && others.iter().any(|other| is_within(&to, other))
        };
        match (layer(&from), layer(&to)) {
            (None, _) => faults.insert(format!("{from} is in no layer")),
            (_, None) => faults.insert(format!("{from} imports {to}, which is in no layer")),
            (ours, theirs) if ours < theirs || INDEPENDENT.iter().any(is_barred) => {
                faults.insert(format!("{from} imports {to}"))
            }
            _ => continue,
        };
    }
    faults
}

fn is_impure(path: &str, dependencies: &[String]) -> bool {
    let mut segments = path.split("::");
    match (segments.next().unwrap_or_default(), segments.next()) {
        ("std", Some(module)) => {
            IMPURE_STD.contains(&module) && !PURE_STD.iter().any(|pure| is_within(path, pure))
        }
        (name, _) => dependencies.iter().any(|it| it == name) && !PURE_CRATES.contains(&name),
    }
}

fn impurities(library: &Library) -> BTreeSet<String> {
    let manifest = include_str!("../Cargo.toml");
    let (_, table) = manifest.split_once("\n[dependencies]\n").unwrap();
    let lines = table.lines().take_while(|line| !line.starts_with('['));
    let names = lines.filter_map(|line| line.split([' ', '.']).next());
    let dependencies = Vec::from_iter(names.map(|name| name.replace('-', "_")));

    let mut faults = BTreeSet::new();
    for (name, module) in library.modules.iter().filter(|(name, _)| is_within(name, "protocol")) {
        let paths = module.paths.iter().map(|path| path.join("::"));
        let paths = paths.filter(|path| is_impure(path, &dependencies));
        let words = module.words.iter().filter(|word| IMPURE_WORDS.contains(&word.as_str()));
        faults.extend(paths.chain(words.cloned()).map(|what| format!("{name} uses {what}")));
    }
    faults
}

/// The library, with `code` added to the end of `file`.
fn library_with(file: &str, code: &str) -> Library {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    Library::load(&|name| {
        let text = std::fs::read_to_string(src.join(name)).ok()?;
        Some(if name == file { text + code } else { text })
    })
}

#[test]
fn imports_point_downwards() {
    let library = library_with("", "");
    for name in LAYERS.iter().copied().flatten() {
        assert!(library.modules.contains_key(*name), "there is no module {name}");
    }
    assert_eq!(wrong_imports(&library), BTreeSet::new());
}

#[test]
fn the_protocol_has_no_clock_io_or_unsafe() {
    assert_eq!(impurities(&library_with("", "")), BTreeSet::new());
}

#[test]
fn a_wrong_import_is_found_however_it_is_written() {
    let cases = [
        ("limits.rs", "use crate::driver::Driver;", "limits imports driver"),
        ("memory/mod.rs", "use crate::{Rank, Node as N};", "memory imports node"),
        ("error/mod.rs", "fn f(_: &crate::Tensor) {}", "error imports tensor"),
        ("fork.rs", "use super::{config::{self}};", "fork imports config"),
        ("stats.rs", "mod inner { use super::super::feed::*; }", "stats::inner imports feed"),
        ("report.rs", "#[cfg(any(test, unix))] use crate::rail;", "report imports rail"),
        ("feed/mod.rs", "use crate::driver::Driver;", "feed imports driver"),
        ("protocol/link/mod.rs", "use super::Engine;", "protocol::link imports protocol::engine"),
    ];
    for (file, code, fault) in cases {
        assert_eq!(wrong_imports(&library_with(file, code)), [fault.into()].into(), "{code}");
    }
}

#[test]
fn tests_comments_and_strings_can_name_anything() {
    let code = r##"
        // crate::Node
        /* crate::Node */
        const TEXT: (char, &'static str, &str) = ('"', "\" crate::Node", r#"" crate::Node"#);
        #[cfg(all(any(test, fuzzing), unix))]
        fn helper(_: crate::Node) {}
    "##;
    assert_eq!(wrong_imports(&library_with("limits.rs", code)), BTreeSet::new());
}

#[test]
fn a_clock_io_or_unsafe_is_found() {
    let cases = [
        ("use std::time::{Duration, Instant};", "std::time::Instant"),
        ("fn f() { std::fs::read(\"x\"); }", "std::fs::read"),
        ("use tokio::net;", "tokio::net"),
        ("fn f() { unsafe {} }", "unsafe"),
    ];
    for (code, what) in cases {
        let faults = impurities(&library_with("protocol/link/mod.rs", code));
        assert_eq!(faults, [format!("protocol::link uses {what}")].into());
    }
}
