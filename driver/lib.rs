//! The KMDF edge of the InfiniBand bus driver. It turns callbacks into calls of the crates in
//! `crates/kernel`, and gives those what they need of Windows. Verbs and protocols are theirs alone.
//!
//! | Module | Faces |
//! |---|---|
//! | `entry`, `registry`, `parameters`, `machine` | Load, unload and the settings |
//! | `device`, `bus`, `children`, `units`, `queries` | The PnP and power managers |
//! | `event_log` | The administrator, when a start fails |
//! | `control`, `security`, `file`, `request`, `pended`, `process` | Programs, through `\\.\ibal` |
//! | `clients`, `client_services` | Other drivers, through the interfaces that they query for |
//! | `pages`, `secured`, `guarded` | The memory that either kind of client registers, and copies from and to a program |
//! | `roce`, `wsk`, `ip_helper` | The network stack: sockets for `soft-roce`, and the machine's addresses and neighbours |
//! | `lower` | An adapter's own driver, for `ci-adapter`, when this one is its upper filter |
//! | `wdf`, `irp`, `status`, `wide` | The other modules, with what C has as macros |

#![cfg(windows)]
#![no_std]
#![debugger_visualizer(natvis_file = "../debugger/ibbus.natvis")]
#![cfg_attr(
    not(test),
    deny(
        clippy::indexing_slicing,
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::unreachable
    )
)]

extern crate wdk_panic;

#[macro_use]
#[allow(unsafe_code)]
mod wdf;

mod bus;
#[allow(unsafe_code)]
mod children;
#[allow(unsafe_code)]
mod client_services;
#[allow(unsafe_code)]
mod clients;
#[allow(unsafe_code)]
mod control;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod entry;
#[allow(unsafe_code)]
mod event_log;
#[allow(unsafe_code)]
mod file;
#[allow(unsafe_code)]
mod guarded;
#[allow(unsafe_code)]
mod ip_helper;
#[allow(unsafe_code)]
mod irp;
#[allow(unsafe_code)]
mod lower;
#[allow(unsafe_code)]
mod machine;
#[allow(unsafe_code)]
mod pages;
mod parameters;
#[allow(unsafe_code)]
mod pended;
#[allow(unsafe_code)]
mod process;
#[allow(unsafe_code)]
mod queries;
#[allow(unsafe_code)]
mod registry;
#[allow(unsafe_code)]
mod request;
mod roce;
#[allow(unsafe_code)]
mod secured;
#[allow(unsafe_code)]
mod security;
mod status;
#[allow(unsafe_code)]
mod units;
mod wide;
#[allow(unsafe_code)]
mod wsk;

const TAG: complib_kmode::mem::Tag = complib_kmode::mem::Tag::new(b"IbKm");
