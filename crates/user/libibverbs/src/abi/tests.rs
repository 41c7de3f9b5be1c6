//! Has a C compiler check each layout and number against Debian's headers, and against ours for Windows.

use std::collections::BTreeSet;
use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use iba::verbs::Segment;

const MINGW: [&str; 6] = [
    "x86_64-w64-mingw32-gcc",
    "-Wall",
    "-Wextra",
    "-Wpedantic",
    "-I",
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../../include"),
];

/// What is exported only because Linux's programs or vendors' libraries import it.
const ONLY_FOR_LINUX: [&str; 7] = [
    "ibv_dofork_range",
    "ibv_dontfork_range",
    "ibv_get_sysfs_path",
    "ibv_query_gid_type",
    "ibv_read_sysfs_file",
    "verbs_register_driver_34",
    "__verbs_log",
];

fn facts() -> Vec<(String, i64)> {
    let by_hand = [
        ("sizeof(struct ibv_sge)", size_of::<Segment>()),
        ("offsetof(struct ibv_sge, length)", offset_of!(Segment, length)),
        ("offsetof(struct ibv_sge, lkey)", offset_of!(Segment, lkey)),
    ];
    let by_hand = by_hand.map(|(expression, value)| (expression.into(), value as i64)).into();
    [
        super::cm::facts(),
        super::device::facts(),
        super::queues::facts(),
        super::work::facts(),
        by_hand,
    ]
    .concat()
}

/// What the compiler objects to.
fn objections(compiler: &[&str], facts: &[(String, i64)]) -> String {
    let mut source = String::from("#include <stddef.h>\n#include <rdma/rdma_verbs.h>\n");
    for (expression, value) in facts {
        source += &format!(
            "_Static_assert({expression} == {value}, \"{expression} is {value} here\");\n"
        );
    }
    let mut child = Command::new(compiler[0])
        .args(&compiler[1..])
        .args(["-fsyntax-only", "-fno-diagnostics-show-caret", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap()
}

#[test]
#[ignore = "needs gcc and librdmacm-dev"]
fn debians_headers_agree() {
    let objections = objections(&["gcc"], &facts());
    assert!(objections.is_empty(), "{objections}");
}

#[test]
#[ignore = "needs gcc and librdmacm-dev"]
fn a_wrong_offset_is_noticed() {
    let planted = [("offsetof(struct ibv_wc, status)".into(), 12)];
    assert!(objections(&["gcc"], &planted).contains("is 12 here"));
}

/// The functions that Windows' two import libraries have.
fn imports() -> Vec<&'static str> {
    let lists = [include_str!("../../libibverbs.def"), include_str!("../../librdmacm.def")];
    let entries =
        lists.into_iter().flat_map(str::lines).filter_map(|line| line.strip_prefix("    "));
    let name = |entry: &'static str| {
        let Some((name, target)) = entry.split_once('=') else { return entry };
        assert_eq!(target, format!("libibverbs.{name}"));
        name
    };
    entries.map(name).collect()
}

#[test]
fn the_import_libraries_have_what_is_offered() {
    let offered = crate::offered().into_iter().map(|(name, _)| name).chain(["ibbus_share_errno"]);
    let expected = BTreeSet::from_iter(offered.filter(|name| !ONLY_FOR_LINUX.contains(name)));
    assert_eq!(BTreeSet::from_iter(imports()), expected);
}

#[test]
#[ignore = "needs mingw-w64"]
fn our_headers_agree_and_declare_each_import() {
    let declared = imports().into_iter().map(|name| (format!("sizeof(&{name})"), 8));
    let objections = objections(&MINGW, &Vec::from_iter(facts().into_iter().chain(declared)));
    assert!(objections.is_empty(), "{objections}");
}
