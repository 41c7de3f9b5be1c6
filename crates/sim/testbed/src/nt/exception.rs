//! Structured exceptions, found through the image's unwind data as Windows finds them.
//!
//! Only a scope in the function that made the raising call is modelled, so no frame is unwound.

use std::sync::LazyLock;

use super::Thread;
use crate::Status;
use crate::flow::{Flow, Ptr, bug_check};
use crate::host::Frame;
use crate::image::Image;
use crate::routine::{self, Returned, Routine, routines};

pub(super) const EXPORTS: &[Routine] = routines! {
    __C_specific_handler: HIGH => called_directly,
};

const HAS_EXCEPTION_HANDLER: u8 = 1 << 3;
/// In place of a filter's address, this stands for `EXCEPTION_EXECUTE_HANDLER`.
const ALWAYS: u32 = 1;

static C_HANDLER: LazyLock<Option<u64>> =
    LazyLock::new(|| routine::address_of("__C_specific_handler"));

fn called_directly(_: &Thread<'_>) -> Flow {
    bug_check!(Parameter, "only the exception dispatcher may call this")
}

/// Resumes the caller in its `__except` block. Returns the value for `rax`.
pub(crate) fn raise(thread: &Thread<'_>, frame: Frame<'_>, status: Status) -> Flow<u64> {
    if thread.native_handler.get().is_some() {
        thread.native_handler.set(Some(status));
        return Ok(0);
    }
    match callers_handler(thread)? {
        Some(handler) => frame.redirect(handler),
        None => bug_check!(Exception, "{status} is raised, and the caller has no handler for it"),
    }
    Ok(status.register())
}

pub(super) fn has_handler(thread: &Thread<'_>) -> Flow<bool> {
    Ok(thread.native_handler.get().is_some() || callers_handler(thread)?.is_some())
}

/// For a call that could raise an exception, whether or not it does this time.
pub(super) fn require_handler(thread: &Thread<'_>) -> Flow {
    if !has_handler(thread)? {
        bug_check!(UserPointer, "user memory is used outside a __try block")
    }
    Ok(())
}

fn callers_handler(thread: &Thread<'_>) -> Flow<Option<u64>> {
    let return_address = thread.return_address();
    let image = thread.kernel.image_at(return_address);
    image.map_or(Ok(None), |image| find_handler(image, return_address))
}

fn find_handler(image: &Image, return_address: u64) -> Flow<Option<u64>> {
    let base = image.range().start;
    let covers = |begin: u32, end: u32| {
        (u64::from(begin)..u64::from(end)).contains(&return_address.wrapping_sub(base))
    };
    let Some(unwind_info) = image.unwind_info(return_address) else { return Ok(None) };
    let unwind_info = Ptr::<[u8; 4]>::at(unwind_info);
    let [flags, _, code_count, _] = unwind_info.read()?;
    let handler = unwind_info.field::<[u32; 2]>(4 + 2 * u64::from(code_count).next_multiple_of(2));
    if flags & HAS_EXCEPTION_HANDLER == 0 {
        return Ok(None);
    }
    let [language_handler, scope_count] = handler.read()?;
    if jump_target(base + u64::from(language_handler))? != *C_HANDLER {
        bug_check!(Unmodelled, "the testbed models no handler but __C_specific_handler")
    }
    for scope in 0..u64::from(scope_count) {
        let [begin, end, filter, target] = handler.field::<[u32; 4]>(8 + 16 * scope).read()?;
        if covers(begin, end) {
            if filter != ALWAYS || target == 0 {
                bug_check!(Unmodelled, "the testbed models no exception filter and no __finally")
            }
            return Ok(Some(base + u64::from(target)));
        }
    }
    Ok(None)
}

/// Where the import stub `jmp [rip + displacement]` at `stub` leads.
fn jump_target(stub: u64) -> Flow<Option<u64>> {
    let [0xFF, 0x25, displacement @ ..] = Ptr::<[u8; 6]>::at(stub).read()? else { return Ok(None) };
    Ptr::at((stub + 6).wrapping_add_signed(i32::from_le_bytes(displacement).into()))
        .read()
        .map(Some)
}
