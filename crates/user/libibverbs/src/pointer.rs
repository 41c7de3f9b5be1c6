//! The pointers that a C program passes in. The manual pages say what each must point to, and these types take its word.
//! Safe code here gets one only from C, or for an object that it has made.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::call::{Failure, Result};

/// An object that C knows by the address of one of its fields.
pub trait Object {
    /// The offset of that field.
    const SEEN_AT: usize = 0;
}

/// The program's reference to an object. Others that depend on the object hold an [`Arc`], which keeps it busy.
#[repr(transparent)]
pub struct Handle<T>(NonNull<T>);

// SAFETY: it stands for an `Arc<T>`, and the objects are made for any thread to use.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Copy for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Object> Handle<T> {
    /// Gives an object to the program, until it is destroyed.
    pub fn new(object: T) -> Self {
        let object = Arc::new(object);
        let handle = Self::of(&object);
        std::mem::forget(object);
        handle
    }

    /// The handle that the program has for an object.
    pub fn of(object: &Arc<T>) -> Self {
        // SAFETY: an `Arc` is not null, and the field lies within its object.
        Self(unsafe { NonNull::new_unchecked(Arc::as_ptr(object).byte_add(T::SEEN_AT).cast_mut()) })
    }

    /// The handle whose [`Self::address`] the program has given back.
    pub fn from_address(address: usize) -> Option<Self> {
        NonNull::new(std::ptr::with_exposed_provenance_mut(address)).map(Self)
    }

    pub fn address(self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    fn object(self) -> *const T {
        self.0.as_ptr().wrapping_byte_sub(T::SEEN_AT)
    }

    /// The object, for as long as the call that got the handle lasts.
    #[inline]
    pub fn get<'a>(self) -> &'a T {
        // SAFETY: a program destroys no object while one of its calls uses it.
        unsafe { &*self.object() }
    }

    pub fn share(self) -> Arc<T> {
        // SAFETY: the pointer is that of an `Arc`, whose count the program's reference holds up.
        unsafe {
            Arc::increment_strong_count(self.object());
            Arc::from_raw(self.object())
        }
    }

    /// Ends the program's reference. Only the function that destroys the object calls this, as its last use of it.
    pub fn release(self) {
        // SAFETY: this is the count that `new` kept, and a program destroys an object only once.
        unsafe { Arc::decrement_strong_count(self.object()) }
    }

    /// Whether others depend on it.
    pub fn is_busy(self) -> bool {
        Arc::strong_count(&self.share()) > 2
    }

    /// Runs `end` and releases the object, unless others depend on it or `end` fails.
    pub fn destroy(self, users: &str, end: impl FnOnce(&T) -> Result<()>) -> Result<()> {
        if self.is_busy() {
            return Err(Failure::new(libc::EBUSY, format_args!("it is in use by {users}")));
        }
        end(&self).map(|()| self.release())
    }
}

impl<T: Object> Deref for Handle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.get()
    }
}

/// The start of an array, whose length comes beside it.
#[repr(transparent)]
pub struct Array<T>(*const T);

impl<T> Array<T> {
    /// Memory that the program names by a number, as it does inline data.
    pub fn at(address: u64) -> Self {
        Self(std::ptr::with_exposed_provenance(address as usize))
    }

    #[inline]
    pub fn first<'a>(&self, length: impl TryInto<usize>) -> Result<&'a [T]> {
        match length.try_into() {
            Ok(0) => Ok(&[]),
            Ok(length) if !self.0.is_null() => {
                // SAFETY: the program keeps so many there during its call.
                Ok(unsafe { std::slice::from_raw_parts(self.0, length) })
            }
            _ => Err(Failure::invalid("a list is null, or its length is negative")),
        }
    }
}

/// A place that the library fills, or the first of several. What it holds before may be undefined.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Result<()> {
        self.places(1).map(|places| _ = places.first_mut().map(|place| place.write(value)))
    }

    #[inline]
    #[expect(clippy::mut_from_ref, reason = "the memory is the program's")]
    pub fn places(&self, count: usize) -> Result<&mut [MaybeUninit<T>]> {
        match count {
            0 => Ok(&mut []),
            _ if self.0.is_null() => Err(Failure::invalid("the place for a result is null")),
            // SAFETY: the program has room for so many there, which nothing else uses during its call.
            _ => Ok(unsafe { std::slice::from_raw_parts_mut(self.0.cast(), count) }),
        }
    }

    /// Fills the `index`th of the structures of `size` bytes that a program of another age has. Later fields are zero.
    pub fn set_sized(&self, index: usize, size: usize, value: T) -> Result<()>
    where
        T: Copy,
    {
        self.places(1)?;
        // SAFETY: the program has room for that structure.
        unsafe {
            let place = self.0.cast::<u8>().add(index * size);
            place.write_bytes(0, size);
            place.copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
        }
        Ok(())
    }
}

/// A C string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Str(*const c_char);

impl Str {
    pub fn get<'a>(self) -> Option<&'a CStr> {
        // SAFETY: the program keeps the string during its call.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }
}

/// The elements of a linked list.
#[inline]
pub fn linked<T>(first: Option<&T>, next: fn(&T) -> *const T) -> impl Iterator<Item = &T> + Clone {
    // SAFETY: the program keeps its list during its call.
    std::iter::successors(first, move |element| unsafe { next(element).as_ref() })
}

/// The start of a member of a union, which the program's opcode says that it has set.
#[inline]
pub fn chosen<T: Copy, U>(member: &MaybeUninit<U>) -> T {
    const { assert!(size_of::<T>() <= size_of::<U>() && align_of::<T>() <= align_of::<U>()) };
    // SAFETY: the member has room for it, and the program has written it.
    unsafe { member.as_ptr().cast::<T>().read() }
}

/// Gives the program a copy from `malloc`, or null if that is empty.
pub fn allocate<T: Copy>(values: &[T]) -> Result<usize> {
    if values.is_empty() {
        return Ok(0);
    }
    // SAFETY: the block has room for them, and no type here needs more than its alignment.
    unsafe {
        let block = NonNull::new(libc::malloc(size_of_val(values)).cast::<T>());
        let block = block.ok_or(Failure::quiet(libc::ENOMEM))?.as_ptr();
        block.copy_from_nonoverlapping(values.as_ptr(), values.len());
        Ok(block.expose_provenance())
    }
}

/// Likewise, for a list that ends with a null pointer.
pub fn new_list<T>(handles: &[Handle<T>]) -> Result<usize> {
    allocate(&Vec::from_iter(handles.iter().copied().map(Some).chain([None])))
}

pub extern "C" fn free(address: usize) {
    // SAFETY: the program gives back what `allocate` gave it.
    unsafe { libc::free(std::ptr::with_exposed_provenance_mut(address)) }
}

/// A field that the program reads and may write. It does not do so during a call that changes the field.
#[derive(Default)]
#[repr(transparent)]
pub struct Field<T>(UnsafeCell<T>);

// SAFETY: the library changes one only in a call on its object, which programs make one at a time, or under that object's lock.
unsafe impl<T: Send> Sync for Field<T> {}

impl<T> From<T> for Field<T> {
    fn from(value: T) -> Self {
        Self(value.into())
    }
}

impl<T: Copy> Field<T> {
    pub fn get(&self) -> T {
        // SAFETY: no reference to its inside is ever made.
        unsafe { self.0.get().read() }
    }

    pub fn set(&self, value: T) {
        // SAFETY: as above.
        unsafe { self.0.get().write(value) }
    }
}

impl<T: Copy> Field<Option<T>> {
    pub fn take(&self) -> Option<T> {
        self.get().inspect(|_| self.set(None))
    }
}
