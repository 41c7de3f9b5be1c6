//! Misuse that the types rule out, above all blocking and printing at dispatch level.

mod runner;

#[test]
fn exactly_the_marked_lines_fail_to_compile() {
    runner::check(include_str!("cases.rs"), &["."]);
}
