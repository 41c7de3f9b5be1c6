//! A client's pointers and functions.
//!
//! A kernel client is trusted, as the kernel trusts it: an address that it passes is null, or is what the header
//! says for as long as the header says. Every use here rests on that, which is why calling a slot is unsafe. So
//! the rest of the crate makes a [`Ptr`] or a [`Callback`] only from a field or argument of that very type.

use core::num::NonZeroU64;
use core::ptr;

use complib_kmode::Passive;
use complib_kmode::sync::SpinLock;
use complib_kmode::thread::is_passive;
use complib_kmode::trace::AL_DBG_ERROR;
use complib_kmode::trace_error;
use verbs::{Result, Status};
use zerocopy::{FromBytes, IntoBytes};

/// Where a client has a `T`, or null.
pub(crate) struct Ptr<T>(*mut T);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Ptr<T> {
    pub(crate) fn at(address: u64) -> Self {
        Self(ptr::with_exposed_provenance_mut(address as usize))
    }

    pub(crate) fn address(self) -> u64 {
        self.0.addr() as u64
    }

    pub(crate) fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Refuses a null output before the work that would fill it.
    pub(crate) fn required(self) -> Result<()> {
        if self.is_null() { Err(Status::InvalidParameter) } else { Ok(()) }
    }

    /// An element of the array that starts here. A null array has only null elements.
    pub(crate) fn element(self, index: usize) -> Self {
        if self.is_null() { self } else { Self(self.0.wrapping_add(index)) }
    }

    /// The first field of the structure.
    pub(crate) fn first_field<U>(self) -> Ptr<U> {
        const { assert!(size_of::<U>() <= size_of::<T>()) };
        Ptr(self.0.cast())
    }

    /// The value, unless the pointer is null.
    pub(crate) fn get(self) -> Option<T>
    where
        T: FromBytes,
    {
        // SAFETY: the client has a `T` here, and any bytes are one.
        (!self.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    pub(crate) fn read(self) -> Result<T>
    where
        T: FromBytes,
    {
        self.get().ok_or(Status::InvalidParameter)
    }

    /// Fills an output, unless it is an optional one that the client has left out.
    pub(crate) fn write(self, value: T)
    where
        T: IntoBytes,
    {
        if !self.is_null() {
            // SAFETY: the client has room for a `T` here.
            unsafe { self.0.write_unaligned(value) }
        }
    }

    /// Lends `fill` an output of `length` bytes, zeroed.
    pub(crate) fn fill<R>(self, length: usize, fill: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        self.required()?;
        // SAFETY: the client has that much room here, and leaves it alone during the call.
        Ok(fill(unsafe {
            self.0.cast::<u8>().write_bytes(0, length);
            core::slice::from_raw_parts_mut(self.0.cast(), length)
        }))
    }
}

/// An input of `length` bytes, for use during the slot's call. A null one is empty.
pub(crate) fn bytes(address: &u64, length: impl Into<u32>) -> &[u8] {
    let start = Ptr::<u8>::at(*address);
    if start.is_null() {
        return &[];
    }
    // SAFETY: the client has that many bytes here, and leaves them alone during the call.
    unsafe { core::slice::from_raw_parts(start.0, length.into() as usize) }
}

/// The address of something that a callback may read while it runs.
pub(crate) fn lend<T: ?Sized>(value: &T) -> u64 {
    ptr::from_ref(value).expose_provenance() as u64
}

/// A client's function of at most three integer or pointer arguments.
#[derive(Clone, Copy)]
pub(crate) struct Callback(NonZeroU64);

impl Callback {
    pub(crate) fn at(address: u64) -> Option<Self> {
        NonZeroU64::new(address).map(Self)
    }

    /// A callback that the client has to give. The original's status for a missing one varies by call.
    pub(crate) fn required(address: u64) -> Result<Self> {
        Self::at(address).ok_or(Status::InvalidSetting)
    }

    /// Calls it with nothing held. The result means something only if the function has one.
    pub(crate) fn call(self, _: Passive, arguments: [u64; 3]) -> u32 {
        self.invoke(arguments)
    }

    /// Calls it with a record, which it may change.
    pub(crate) fn report<T: FromBytes>(self, passive: Passive, record: &mut T) -> u32 {
        self.call(passive, [ptr::from_mut(record).expose_provenance() as u64, 0, 0])
    }

    /// Calls it at dispatch level, which the client may count on although the caller is sometimes a thread.
    pub(crate) fn call_at_dispatch(self, arguments: [u64; 3]) {
        if is_passive() {
            // Nobody else knows this lock, so all that it does is to raise the IRQL.
            SpinLock::new(()).with(|()| self.invoke(arguments));
        } else {
            self.invoke(arguments);
        }
    }

    /// Calls it at dispatch level with a record, which it may change.
    pub(crate) fn report_at_dispatch<T: FromBytes>(self, record: &mut T) {
        self.call_at_dispatch([ptr::from_mut(record).expose_provenance() as u64, 0, 0]);
    }

    fn invoke(self, [a, b, c]: [u64; 3]) -> u32 {
        type Function = unsafe extern "system" fn(u64, u64, u64) -> u32;
        let address: *const () = ptr::with_exposed_provenance(self.0.get() as usize);
        // SAFETY: the client's function stays loaded until its instance is closed. In 64-bit Windows the first
        // arguments and the result travel in registers, so a function that has fewer ignores the rest.
        unsafe { core::mem::transmute::<*const (), Function>(address)(a, b, c) }
    }
}

/// The proof of passive level, if a slot has been called at it. It is not to be kept beyond the call.
pub(crate) fn try_passive() -> Option<Passive> {
    // SAFETY: a slot returns at the IRQL that it was called at, and no proof can enter a spin lock's section.
    is_passive().then(|| unsafe { Passive::assume() })
}

/// As [`try_passive`], for a slot that cannot do without.
pub(crate) fn passive() -> Result<Passive> {
    try_passive().ok_or_else(|| {
        trace_error!(
            AL_DBG_ERROR,
            "a kernel client has made a call that waits above PASSIVE_LEVEL"
        );
        Status::InvalidState
    })
}
