//! The programs that the manual of release 0.1.1 shows, and the settings that it stored, against today's tree.
//!
//! `readme.rs`, and the lines from "As released" to "End", are that manual's. If one of them has to change, users'
//! programs break too, and the changelog needs an upgrade step.

#![allow(unused_variables, reason = "the manual's lines name results that they do not use")]

mod complib;
mod library;
mod other_languages;
mod readme;
mod registry;
mod testbed_programs;

use std::os::unix::fs::symlink;
use std::sync::Once;
use std::{env, fs};

use system_tests::driver_path;

/// Moves to a folder in which the manual's paths name the driver under test.
fn enter_checkout() {
    static ENTERED: Once = Once::new();
    ENTERED.call_once(|| {
        let driver = driver_path();
        let package = driver.parent().unwrap();
        let folder = system_tests::scratch(env!("CARGO_TARGET_TMPDIR"), "released");
        if folder.exists() {
            fs::remove_dir_all(&folder).unwrap();
        }
        fs::create_dir_all(folder.join("target")).unwrap();
        symlink(package, folder.join("target/package")).unwrap();
        symlink(package.with_file_name("testbed"), folder.join("target/testbed")).unwrap();
        symlink(&driver, folder.join("ibbus.sys")).unwrap();
        env::set_current_dir(folder).unwrap();
    });
}
