//! Conversions between raw structures and the typed values of [`iba::verbs`].

mod adapter;
mod connection;
mod mad;
mod memory;
mod qp;
mod route;
mod srq;
mod work;

use iba::verbs::{Access, Status};

fn access(bits: u32) -> Result<Access, Status> {
    Access::from_bits(bits).ok_or(Status::InvalidPermission)
}

fn bit_if<T>(option: &Option<T>, bit: u32) -> u32 {
    if option.is_some() { bit } else { 0 }
}
