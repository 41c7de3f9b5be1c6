//! The KMDF edge of the InfiniBand bus driver. It turns callbacks into calls of the access layer,
//! and knows nothing about InfiniBand.
//!
//! | Module | Faces |
//! |---|---|
//! | `entry`, `registry`, `parameters` | Load, unload and the `Parameters` key |
//! | `device`, `bus`, `children` | The PnP and power managers |
//! | `control`, `request`, `process` | Programs, through `\\.\ibal` |
//! | `clients`, `physical` | Other drivers, through `GUID_IB_AL_INTERFACE` |
//! | `lower` | An adapter's own driver, when this one is its upper filter |

#![cfg(windows)]
#![no_std]
#![debugger_visualizer(natvis_file = "../debugger/ibbus.natvis")]

extern crate wdk_panic;

#[macro_use]
#[allow(unsafe_code)]
mod wdf;

mod bus;
#[allow(unsafe_code)]
mod children;
#[allow(unsafe_code)]
mod clients;
#[allow(unsafe_code)]
mod control;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod entry;
#[allow(unsafe_code)]
mod lower;
mod parameters;
#[allow(unsafe_code)]
mod physical;
#[allow(unsafe_code)]
mod process;
#[allow(unsafe_code)]
mod registry;
#[allow(unsafe_code)]
mod request;
mod status;
mod wide;

const TAG: complib_kmode::mem::Tag = complib_kmode::mem::Tag::new(b"IbKm");
