//! Reading the registry.

use super::driver;
use super::object::{Allowed, Attributes, Body, Object, look_up};
use crate::Status;
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::nt::Thread;
use crate::nt::text::CountedString;
use crate::routine::{Routine, routines};

pub(super) const FUNCTIONS: &[Routine] = routines! {
    WdfDriverOpenParametersRegistryKey: PASSIVE => open_parameters [fallible],
    WdfRegistryOpenKey: PASSIVE => open_key [fallible],
    WdfRegistryQueryValue: PASSIVE => query_value [fallible],
    WdfRegistryClose: PASSIVE => close,
};

/// `KEY_READ`, with `GENERIC_READ` that maps to it.
const READ_ACCESS: u32 = 0x8002_0019;

/// The key's full path, or that below `Parameters`. It is empty, or ends in a backslash.
fn path_of(thread: &Thread<'_>, key: u64) -> Flow<String> {
    let object = look_up(thread, key)?;
    match &object.body {
        Body::Key { path } => Ok(path.clone()),
        _ => object.wrong_type("WDFKEY"),
    }
}

fn open(
    thread: &Thread<'_>,
    path: String,
    attributes: Ptr<Attributes>,
    result: Ptr<u64>,
) -> Flow<Status> {
    result.write(0)?;
    let (kernel, attributes) = (thread.kernel, attributes.validated(Allowed::PARENT)?);
    let exists =
        path.is_empty() || kernel.config.registry.iter().any(|value| value.path.starts_with(&path));
    require(exists, Status::OBJECT_NAME_NOT_FOUND)?;
    let key = Object::create(
        kernel,
        Body::Key { path },
        attributes,
        driver::handle(kernel, thread.driver.get())?,
    )?;
    result.write(key.handle).map(|()| Status::SUCCESS)
}

fn open_parameters(
    thread: &Thread<'_>,
    driver: u64,
    _access: u32,
    attributes: Ptr<Attributes>,
    result: Ptr<u64>,
) -> Flow<Status> {
    driver::check_handle(thread, driver)?;
    open(thread, String::new(), attributes, result)
}

fn open_key(
    thread: &Thread<'_>,
    parent: u64,
    name: Ptr<CountedString>,
    access: u32,
    attributes: Ptr<Attributes>,
    result: Ptr<u64>,
) -> Flow<Status> {
    if access & !READ_ACCESS != 0 {
        bug_check!(Unmodelled, "the testbed's registry can only be read")
    }
    let name = name.text()?.to_lowercase();
    let above = if parent == 0 { String::new() } else { path_of(thread, parent)? };
    result.write(0)?;
    // The object manager takes a full path without a root, and a relative one with it.
    require(name.starts_with('\\') == (parent == 0), Status::OBJECT_PATH_SYNTAX_BAD)?;
    let mut path = above + &name;
    if !path.is_empty() && !path.ends_with('\\') {
        path.push('\\');
    }
    open(thread, path, attributes, result)
}

fn query_value(
    thread: &Thread<'_>,
    key: u64,
    name: Ptr<CountedString>,
    capacity: u32,
    buffer: Ptr,
    length: Ptr<u32>,
    kind: Ptr<u32>,
) -> Flow<Status> {
    let (name, above) = (name.text()?, path_of(thread, key)?);
    if let Some(names) = &thread.kernel.config.registry_queries {
        // The receiver may have heard all that it wants.
        _ = names.send(format!("{above}{name}"));
    }
    let path = above + &name.to_lowercase();
    let value = thread.kernel.config.registry.iter().find(|value| value.path == path);
    let value = value.filter(|_| !name.contains('\\')).ok_or(Status::OBJECT_NAME_NOT_FOUND)?;
    length.write_optional(value.data.len() as u32)?;
    kind.write_optional(value.kind)?;
    let capacity = if buffer.is_null() { 0 } else { capacity as usize };
    require(value.data.len() <= capacity, Status::BUFFER_OVERFLOW)?;
    buffer.write_bytes(&value.data).map(|()| Status::SUCCESS)
}

fn close(thread: &Thread<'_>, key: u64) -> Flow {
    path_of(thread, key)?;
    look_up(thread, key)?.delete(thread)
}
