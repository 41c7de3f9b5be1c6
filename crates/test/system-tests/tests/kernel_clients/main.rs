//! `GUID_IB_AL_INTERFACE`: its slots called as a driver would, and the sample client as a second image.

#[macro_use]
extern crate system_tests;

use system_tests::kernel_client as client;

mod answers;
mod compatibility;
mod connections;
mod life_cycle;
mod management;
mod memory;
mod sample;
mod verbs;
