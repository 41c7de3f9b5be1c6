//! What KMDF's C headers give as macros: calls, structure sizes and typed contexts.

use core::ffi::CStr;
use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};

use wdk_sys::_WDF_EXECUTION_LEVEL::WdfExecutionLevelInheritFromParent;
use wdk_sys::_WDF_SYNCHRONIZATION_SCOPE::WdfSynchronizationScopeInheritFromParent;
use wdk_sys::{WDF_OBJECT_ATTRIBUTES, WDF_OBJECT_CONTEXT_TYPE_INFO, WDFOBJECT};

/// Calls a KMDF function: `wdf!(WdfObjectDelete(object))`.
#[collapse_debuginfo(yes)]
macro_rules! wdf {
    ($function:ident($($argument:expr),* $(,)?)) => {
        wdk_sys::call_unsafe_wdf_function_binding!($function, $($argument),*)
    };
}

/// A structure that begins with its size, with these fields, and zeros in the rest.
macro_rules! sized {
    ($type:ident { $($field:ident: $value:expr),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        let structure = $type { Size: size_of::<$type>() as _, $($field: $value,)* ..Default::default() };
        structure
    }};
}

/// A KMDF handle, which any thread may use.
pub struct Handle<T>(pub *mut T);

// SAFETY: a handle is only a name; the framework locks the object behind it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

/// The framework allocates this as zeros, which is an empty slot.
#[repr(C)]
struct Slot<T> {
    filled: bool,
    value: MaybeUninit<T>,
}

/// A kind of context, in which framework objects own a `T`. Each is a `static`, because the
/// framework tells kinds apart by address.
pub struct Context<T> {
    info: WDF_OBJECT_CONTEXT_TYPE_INFO,
    value: PhantomData<T>,
}

// SAFETY: `info` is never written, and the values are shared between threads only if they may be.
unsafe impl<T: Send + Sync> Sync for Context<T> {}

impl<T> Context<T> {
    /// A kind that the debugger's `!wdfhandle` shows as `name`.
    pub const fn new(name: &'static CStr) -> Self {
        assert!(align_of::<T>() <= 16, "the framework aligns a context no further");
        let info = WDF_OBJECT_CONTEXT_TYPE_INFO {
            Size: size_of::<WDF_OBJECT_CONTEXT_TYPE_INFO>() as u32,
            ContextName: name.as_ptr(),
            ContextSize: size_of::<Slot<T>>(),
            UniqueType: ptr::null(),
            EvtDriverGetUniqueContextType: None,
        };
        Self { info, value: PhantomData }
    }

    /// The attributes of an object with this context. If `T` needs a drop, `cleanup` or the
    /// object's owner must [`take`](Self::take) it.
    pub fn attributes(
        &'static self,
        cleanup: Option<unsafe extern "C" fn(WDFOBJECT)>,
    ) -> WDF_OBJECT_ATTRIBUTES {
        sized!(WDF_OBJECT_ATTRIBUTES {
            EvtCleanupCallback: cleanup,
            ExecutionLevel: WdfExecutionLevelInheritFromParent,
            SynchronizationScope: WdfSynchronizationScopeInheritFromParent,
            ContextTypeInfo: &raw const self.info,
        })
    }

    /// Gives `object` its value.
    ///
    /// # Safety
    ///
    /// `object` is live and has this context, which is empty and which nothing else is using.
    pub unsafe fn put<H>(&'static self, object: *mut H, value: T) {
        // SAFETY: as the caller promises.
        unsafe { self.slot(object).write(Slot { filled: true, value: MaybeUninit::new(value) }) }
    }

    /// The value of `object`, if it has one.
    ///
    /// # Safety
    ///
    /// `object` has this context. For `'a` it is live, and neither `put` nor `take` is called.
    pub unsafe fn get<'a, H>(&'static self, object: *mut H) -> Option<&'a T> {
        // SAFETY: as the caller promises, and a filled slot is initialised.
        unsafe {
            let slot = self.slot(object).as_ref();
            slot.filled.then(|| slot.value.assume_init_ref())
        }
    }

    /// Takes the value back, if there is one.
    ///
    /// # Safety
    ///
    /// `object` is live and has this context, which nothing else is using.
    pub unsafe fn take<H>(&'static self, object: *mut H) -> Option<T> {
        // SAFETY: as the caller promises, and a filled slot is initialised.
        unsafe {
            let slot = self.slot(object).as_mut();
            core::mem::take(&mut slot.filled).then(|| slot.value.assume_init_read())
        }
    }

    unsafe fn slot<H>(&'static self, object: *mut H) -> NonNull<Slot<T>> {
        // SAFETY: the object is live and has this context, so the result is not null.
        unsafe {
            let slot = wdf!(WdfObjectGetTypedContextWorker(object.cast(), &raw const self.info));
            NonNull::new_unchecked(slot.cast())
        }
    }
}
