//! Tokens and device security descriptors.

use super::Thread;
use super::object::Kind;
use crate::Status;
use crate::flow::{Flow, Ptr, bug_check};
use crate::routine::{Routine, routines};

pub(super) const EXPORTS: &[Routine] = routines! {
    SeCaptureSubjectContext: PASSIVE => capture_subject,
    SeReleaseSubjectContext: PASSIVE => release_subject,
    SeTokenIsAdmin: PASSIVE => token_is_administrator,
};

/// Who a process runs as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Account {
    /// An elevated member of Administrators.
    Administrator,
    /// An interactive member of Users.
    User,
}

/// The subset of SDDL that `IoCreateDeviceSecure` accepts.
#[derive(Clone)]
pub(crate) struct DeviceSecurity {
    /// The access that each account has.
    administrator: u32,
    user: u32,
}

const READ: u32 = 1;
const WRITE: u32 = 2;

impl DeviceSecurity {
    pub fn parse(sddl: &str) -> Result<Self, Status> {
        let malformed = Status::INVALID_PARAMETER;
        let mut security = Self { administrator: 0, user: 0 };
        for entry in sddl.strip_prefix("D:P").ok_or(malformed)?.split_inclusive(')') {
            let fields = entry.strip_prefix("(A;;").and_then(|rest| rest.strip_suffix(')'));
            let (rights, trustee) =
                fields.and_then(|rest| rest.split_once(";;;")).ok_or(malformed)?;
            let access = rights.as_bytes().chunks(2).try_fold(0, |access, right| match right {
                b"GA" => Ok(access | READ | WRITE),
                b"GR" => Ok(access | READ),
                b"GW" => Ok(access | WRITE),
                b"GX" | b"RC" | b"SD" | b"WD" | b"WO" => Ok(access),
                _ => Err(malformed),
            })?;
            match trustee {
                "BA" => security.administrator |= access,
                "WD" | "BU" | "AU" | "IU" => {
                    security.administrator |= access;
                    security.user |= access;
                }
                "SY" | "LS" | "NS" | "BG" | "AN" | "NU" | "RC" | "UD" => {}
                _ => return Err(malformed),
            }
        }
        Ok(security)
    }

    /// Whether `account` may open the device for reading and writing.
    pub fn admits(&self, account: Account) -> bool {
        let access = if account == Account::User { self.user } else { self.administrator };
        access == READ | WRITE
    }
}

/// `SECURITY_SUBJECT_CONTEXT`: client token, impersonation level, primary token and audit ID.
type Subject = [u64; 4];

fn capture_subject(thread: &Thread<'_>, subject: Ptr<Subject>) -> Flow {
    let token = thread.kernel.objects.create(thread.kernel, Kind::Token(thread.process.account))?;
    token.lend();
    token.release(thread)?;
    subject.write([0, 0, token.body, thread.process.id])
}

fn release_subject(thread: &Thread<'_>, subject: Ptr<Subject>) -> Flow {
    let [_, _, token, _] = subject.read()?;
    thread.kernel.objects.lent(token)?.take_back(thread)?;
    subject.write([0; 4])
}

fn token_is_administrator(thread: &Thread<'_>, token: u64) -> Flow<bool> {
    match thread.kernel.objects.lent(token)?.kind {
        Kind::Token(account) => Ok(account == Account::Administrator),
        _ => bug_check!(KernelObject, "{token:#x} is not a token"),
    }
}
