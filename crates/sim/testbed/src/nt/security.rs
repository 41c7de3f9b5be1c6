//! Tokens, and the routines that change who may open a device.

use super::descriptor::{Dacl, WRITE_DAC};
use super::object::{KERNEL_HANDLE, Kind, OBJ_KERNEL_HANDLE, table};
use super::{KERNEL_MODE, Thread};
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::routine::{Routine, routines};
use crate::{Rule, Status};

pub(super) const EXPORTS: &[Routine] = routines! {
    SeCaptureSubjectContext: PASSIVE => capture_subject,
    SeReleaseSubjectContext: PASSIVE => release_subject,
    SeTokenIsAdmin: PASSIVE => token_is_administrator,
    ObOpenObjectByPointer: APC => open_by_pointer [fallible],
    ZwSetSecurityObject: PASSIVE => set_security [fallible],
};

pub(super) const ADMINISTRATORS: &str = "S-1-5-32-544";
/// Everyone, Interactive, Authenticated Users and Users.
const INTERACTIVE_GROUPS: [&str; 4] = ["S-1-1-0", "S-1-5-4", "S-1-5-11", "S-1-5-32-545"];
const SECURITY_IDENTIFICATION: u64 = 1;
const DACL_SECURITY_INFORMATION: u32 = 4;

/// Who a process runs as. Each is an interactive member of Users.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Account {
    /// An elevated member of Administrators.
    Administrator,
    /// A member of Administrators who is not elevated. In the token that UAC has filtered, that group only denies.
    FilteredAdministrator,
    /// A member of no further group.
    User,
    /// A member of the group with this SID, such as `S-1-5-21-1-2-3-1001`.
    Member(&'static str),
}

impl Account {
    /// Whether its token has the group with `SE_GROUP_ENABLED`, so that an entry for it allows access.
    pub(super) fn has_enabled(self, sid: &str) -> bool {
        INTERACTIVE_GROUPS.contains(&sid)
            || match self {
                Self::Administrator => sid == ADMINISTRATORS,
                Self::Member(group) => sid == group,
                Self::FilteredAdministrator | Self::User => false,
            }
    }
}

/// The I/O manager's check of an open for reading and writing.
pub(crate) fn check_open(thread: &Thread<'_>, dacl: &Dacl) -> Flow {
    require(thread.process.identified.get().is_none(), Status::BAD_IMPERSONATION_LEVEL)?;
    require(dacl.admits(thread.process.account), Status::ACCESS_DENIED)
}

/// `SECURITY_SUBJECT_CONTEXT`: client token, impersonation level, primary token and audit ID.
type Subject = [u64; 4];

fn capture_subject(thread: &Thread<'_>, subject: Ptr<Subject>) -> Flow {
    let lend = |account| {
        let token = thread.kernel.objects.create(thread.kernel, Kind::Token(account))?;
        token.lend();
        token.release(thread).map(|()| token.body)
    };
    let process = thread.process;
    let (client, level) = match process.identified.get() {
        Some(&account) => (lend(account)?, SECURITY_IDENTIFICATION),
        None => (0, 0),
    };
    subject.write([client, level, lend(process.account)?, process.id])
}

fn release_subject(thread: &Thread<'_>, subject: Ptr<Subject>) -> Flow {
    let [client, _, primary, _] = subject.read()?;
    for token in [primary].into_iter().chain((client != 0).then_some(client)) {
        thread.kernel.objects.lent(token)?.take_back(thread)?;
    }
    subject.write([0; 4])
}

/// Its reference page promises no look at the impersonation level.
fn token_is_administrator(thread: &Thread<'_>, token: u64) -> Flow<bool> {
    match thread.kernel.objects.lent(token)?.kind {
        Kind::Token(account) => Ok(account.has_enabled(ADMINISTRATORS)),
        _ => bug_check!(KernelObject, "{token:#x} is not a token"),
    }
}

#[expect(clippy::too_many_arguments, reason = "the routine has seven")]
fn open_by_pointer(
    thread: &Thread<'_>,
    body: u64,
    attributes: u32,
    access_state: u64,
    access: u32,
    object_type: u64,
    mode: u8,
    result: Ptr<u64>,
) -> Flow<Status> {
    let object = thread.kernel.objects.at(body)?;
    if attributes & OBJ_KERNEL_HANDLE == 0 && !thread.process.is_system() {
        thread.report(Rule::KernelObject, "the handle lands in a user's process");
    }
    // Handles carry no rights here, so each has the one that `set_security` needs.
    let is_modelled = matches!(object.kind, Kind::Device(_))
        && (attributes & !OBJ_KERNEL_HANDLE, access_state, object_type) == (0, 0, 0)
        && (access, mode) == (WRITE_DAC, KERNEL_MODE);
    if !is_modelled {
        bug_check!(Unmodelled, "the testbed opens only devices by pointer, and for WRITE_DAC")
    }
    result.write(thread.kernel.processes.system.handles.insert(&object, KERNEL_HANDLE))?;
    Ok(Status::SUCCESS)
}

fn set_security(thread: &Thread<'_>, handle: u64, parts: u32, descriptor: Ptr) -> Flow<Status> {
    let shared = table(thread, handle, KERNEL_MODE)?.get(handle)?;
    let object = std::sync::Arc::clone(shared.object());
    shared.release(thread)?;
    if parts != DACL_SECURITY_INFORMATION || !matches!(object.kind, Kind::Device(_)) {
        bug_check!(Unmodelled, "the testbed sets only the DACL of a device")
    }
    *object.dacl.lock() = Some(Dacl::read(descriptor)?);
    Ok(Status::SUCCESS)
}
