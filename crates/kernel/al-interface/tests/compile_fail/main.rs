//! Safe code cannot make, change or keep a client's pointer.

#[path = "../../../../../complib-kmode/tests/compile_fail/runner.rs"]
mod runner;

#[test]
fn exactly_the_marked_lines_fail_to_compile() {
    runner::check(include_str!("cases.rs"), &[".", "../../abi/al-abi", "../../../complib-kmode"]);
}
