//! Ordinary users, whom `AllowedGroup` lets in.

mod admission;
mod each_ioctl;
mod privileges;
mod programs;

use ibal::Instance;
use system_tests::Bed;
use testbed::Account;

const GROUP: &str = "S-1-5-21-1004336348-1177238915-3682003330-1001";
const MEMBER: Account = Account::Member(GROUP);

fn boot() -> Bed {
    Bed::with(|config| config.string("AllowedGroup", GROUP))
}

/// The library, in a new process of a member.
fn user(bed: &Bed) -> Instance {
    Instance::open_in(&bed.spawn(MEMBER)).unwrap()
}
