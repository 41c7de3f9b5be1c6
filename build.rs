//! Configures the link as a KMDF driver, from the installed WDK.
//!
//! Other hosts have no WDK. There `cargo xtask build` passes the linker the same options.

#[cfg(windows)]
fn main() -> Result<(), wdk_build::ConfigError> {
    wdk_build::configure_wdk_binary_build()
}

#[cfg(not(windows))]
fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
