//! The ioctls of `\\.\ibal`, shared by the driver and its callers: WinOFED 3.2's, byte for byte, and ibbus's own.
//!
//! | Module | Holds |
//! |---|---|
//! | [`request`] | A marker type per ioctl, with its input and output |
//! | [`raw`] | The C structures that they embed |
//! | [`attr_block`] | The variable-length description of an adapter |
//! | [`diagnostics`] | The ioctls that ibbus adds for administrators |
//! | [`extension`] | The checks that let ibbus's own ioctls grow |
//! | [`ntstatus`] | How a request as a whole ends |
//!
//! A raw structure converts to its typed value in [`iba::verbs`] with `TryFrom<&Raw>`, which validates it
//! and fails with the status that the verb reports. The way back is `From<&Typed>`, which leaves handles,
//! pointers and padding zero.
//!
//! ```
//! use iba::verbs::{AvAttr, Status};
//! use ibal_abi::raw;
//!
//! let route = raw::AvAttr { port_num: 1, dlid: 7.into(), ..Default::default() };
//! assert_eq!(AvAttr::try_from(&route)?.dlid, 7);
//! assert_eq!(AvAttr::try_from(&raw::AvAttr { port_num: 0, ..route }), Err(Status::InvalidPort));
//! # Ok::<(), Status>(())
//! ```
//!
//! # How the interface grows
//!
//! **WinOFED's ioctls are frozen:** their codes, layouts and sizes, and [`VERSION`]. Their padding is ignored, since
//! WinOFED's library leaves it uninitialised, so it can never carry a meaning. What they cannot say takes a new ioctl.
//!
//! **ibbus's own ioctls** have the codes from `0x003B_2000` to `0x003B_3FFC`, in steps of 4. A released code keeps its
//! meaning and is never used again for another. A driver that lacks one fails it with `STATUS_INVALID_DEVICE_REQUEST`.
//!
//! Their layouts have no version number. As with Linux's `copy_struct_from_user`, the lengths of the two buffers say
//! what the caller knows:
//!
//! | The caller's | The driver |
//! |---|---|
//! | Input is shorter than the driver's layout | Takes the missing bytes as zeros |
//! | Input is longer | Serves it if the excess is zeros |
//! | Input has a byte other than zero in that excess or in a `_pad` field | Fails it with `STATUS_NOT_SUPPORTED`, and does nothing |
//! | Output is shorter | Writes what fits. Less than 4 bytes is `STATUS_INVALID_PARAMETER` |
//! | Output is longer | Writes its own layout and returns that length. The caller takes the rest as zeros |
//!
//! The driver's dispatcher does this for every such ioctl, and its table does not compile if one asks for exact
//! sizes. Whoever changes a layout keeps to the following:
//!
//! - A new field is appended, or takes the place of `_pad` bytes. No released field moves, or changes its size or
//!   meaning. An output's `status` comes first.
//! - Zero in a new input field asks for what the ioctl did before. Zero in a new output field means "not reported".
//! - A handler refuses flag bits and enumeration values that it does not know, so that they can get a meaning later.
//! - An output that an old program could not do without, such as a new handle, is given only if a new input field
//!   asks for it.
//! - A structure that is embedded in another is frozen, and its padding is ignored. A head that records follow keeps
//!   its size, and so do the records. To change those, add an ioctl.

#![no_std]
#![forbid(unsafe_code)]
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

pub mod attr_block;
mod convert;
pub mod diagnostics;
pub mod extension;
mod macros;
pub mod ntstatus;
pub mod raw;
pub mod request;

use iba::verbs::Status;
pub use zerocopy::big_endian::{U16 as Be16, U32 as Be32, U64 as Be64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The path that programs open.
pub const DEVICE_PATH: &str = r"\\.\ibal";

/// The version that [`request::Bind`] must carry.
pub const VERSION: u32 = 13;

/// A C `boolean_t`: any value but 0 is true.
pub type Bool32 = u32;

/// A value whose bytes can cross the boundary between a process and the kernel.
pub trait Plain:
    FromBytes + IntoBytes + Immutable + KnownLayout + Copy + Default + 'static
{
}

impl<T: FromBytes + IntoBytes + Immutable + KnownLayout + Copy + Default + 'static> Plain for T {}

/// An ioctl. One of variable length gives the fixed heads of its buffers here.
pub trait Request {
    /// The control code.
    const CODE: u32;
    /// The original's name, without `UAL_`.
    const NAME: &'static str;
    /// What the caller sends, or `()`.
    type Input: extension::Layout;
    /// What the driver answers, or `()`.
    type Output: Plain;
}

/// An output that carries its verb's `ib_api_status_t`.
pub trait HasStatus: Plain {
    /// The `status` field.
    fn raw_status(&self) -> u32;

    /// Sets the `status` field.
    fn set_raw_status(&mut self, status: u32);

    /// How the verb ended.
    #[inline]
    fn status(&self) -> Result<(), Status> {
        Status::result_of(self.raw_status())
    }

    /// Records how the verb ended.
    #[inline]
    fn set_status(&mut self, result: Result<(), Status>) {
        self.set_raw_status(Status::code_of(&result));
    }

    /// The output of a verb that failed: all zeros but for the status.
    fn failed(status: Status) -> Self {
        let mut output = Self::default();
        output.set_status(Err(status));
        output
    }
}

/// A member of a C union, whose bytes start `union`.
fn read_member<T: Plain, const N: usize>(union: &[u8; N]) -> T {
    const { assert!(size_of::<T>() <= N) };
    let mut member = T::default();
    copy_prefix(member.as_mut_bytes(), union);
    member
}

/// The bytes of a C union that holds `member`.
fn union_of<T: Plain, const N: usize>(member: &T) -> [u8; N] {
    const { assert!(size_of::<T>() <= N) };
    let mut union = [0; N];
    copy_prefix(&mut union, member.as_bytes());
    union
}

/// Copies as many bytes as both slices have, and says how many.
#[inline]
pub fn copy_prefix(to: &mut [u8], from: &[u8]) -> usize {
    for (to, from) in to.iter_mut().zip(from) {
        *to = *from;
    }
    to.len().min(from.len())
}
