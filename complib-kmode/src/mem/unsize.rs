//! The conversion to a trait object, which stable Rust offers only to its own smart pointers.

#![allow(unsafe_code)]

/// Converts a [`Box`](crate::mem::Box), [`Arc`](crate::mem::Arc) or [`Weak`](crate::mem::Weak) to
/// one of an unsized type.
///
/// ```
/// # #![forbid(unsafe_code)]
/// use complib_kmode::mem::{Arc, Tag, unsize};
///
/// let number = Arc::try_new(Tag::new(b"Demo"), 7)?;
/// let shown: Arc<dyn std::fmt::Display> = unsize!(number => dyn std::fmt::Display);
/// assert_eq!(shown.to_string(), "7");
/// # Ok::<(), complib_kmode::mem::AllocError>(())
/// ```
#[macro_export]
macro_rules! unsize {
    ($pointer:expr => $target:ty) => {
        match $pointer {
            // SAFETY: The closure can only be a coercion, which keeps the address.
            pointer => unsafe {
                $crate::mem::Unsize::unsize(pointer, |raw| -> *mut $target { raw })
            },
        }
    };
}

/// The pointers that [`unsize!`] converts.
pub trait Unsize {
    /// What is pointed at now.
    type Pointee: ?Sized;
    /// The same kind of pointer to `U`.
    type To<U: ?Sized>;

    /// # Safety
    ///
    /// `coerce` returns its argument, changed by an implicit coercion and nothing else.
    unsafe fn unsize<U: ?Sized>(
        self,
        coerce: impl FnOnce(*mut Self::Pointee) -> *mut U,
    ) -> Self::To<U>;
}
