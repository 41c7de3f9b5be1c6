//! Who can open the device, and whose privilege a file has.

use ibal::{Error, Instance};
use ibal_abi::diagnostics::ListSites;
use ibal_abi::ntstatus::ACCESS_DENIED;
use ibal_abi::request::Bind;
use ibal_abi::{DEVICE_PATH, Request, VERSION};
use system_tests::Bed;
use testbed::{Account, Handle, Mode, Pnp, Process, Status};
use zerocopy::IntoBytes;

use super::{GROUP, MEMBER, boot};

const OTHER_MEMBER: Account = Account::Member("S-1-5-21-1004336348-1177238915-3682003330-1002");
const REPORT: &str = "registry value AllowedGroup is ignored: ";

fn admitted(bed: &Bed) -> Vec<Account> {
    let accounts = [
        Account::Administrator,
        Account::FilteredAdministrator,
        Account::User,
        MEMBER,
        OTHER_MEMBER,
    ];
    let opens = |&account: &Account| {
        let opened = bed.spawn(account).open(DEVICE_PATH, Mode::Overlapped);
        opened.inspect_err(|status| assert_eq!(status.0, ACCESS_DENIED)).is_ok()
    };
    accounts.into_iter().filter(opens).collect()
}

fn bind(process: &Process, file: Handle) -> Status {
    process.ioctl(file, Bind::CODE, VERSION.as_bytes(), &mut []).status
}

#[test]
fn the_group_is_admitted_and_nobody_else_also_by_the_next_device() {
    let bed = boot();
    assert_eq!(admitted(&bed), [Account::Administrator, MEMBER]);
    assert_eq!([Pnp::Remove, Pnp::Add].map(|event| bed.pnp(event)), [Status::SUCCESS; 2]);
    assert_eq!(admitted(&bed), [Account::Administrator, MEMBER]);

    let error = Instance::open_in(&bed.spawn(OTHER_MEMBER)).err().unwrap();
    assert!(matches!(error, Error::AccessDenied));
    assert!(error.to_string().contains("install.ps1 -AllowGroup"), "{error}");
}

#[test]
fn a_sid_may_have_any_length_authority_and_letter_case_and_blanks_around_it() {
    const LONGEST: &str = "S-1-12-1-2-3-4-5-6-7-8-9-10-11-12-13-14-4294967295";
    let typed = format!(" {}\r\n", GROUP.to_lowercase());
    for (text, account) in [
        (&*typed, MEMBER),
        (LONGEST, Account::Member(LONGEST)),
        ("S-1-1-0", Account::User),
        ("S-1-5-32-545", Account::FilteredAdministrator),
    ] {
        let bed = Bed::with(|config| config.string("allowedgroup", text));
        assert!(Instance::open_in(&bed.spawn(account)).is_ok(), "{text}");
    }
    let bed = Bed::with(|config| config.multi_string("AllowedGroup", &[GROUP]));
    assert_eq!(admitted(&bed), [Account::Administrator, MEMBER]);
}

#[test]
fn no_value_a_blank_one_and_the_administrators_sid_admit_only_the_elevated() {
    for text in [None, Some(""), Some(" "), Some("S-1-5-32-544")] {
        let bed =
            Bed::with(|config| text.iter().fold(config, |it, s| it.string("AllowedGroup", s)));
        assert_eq!(admitted(&bed), [Account::Administrator]);
        assert!(!bed.debugger_output().contains(REPORT), "{text:?}");
    }
}

#[test]
fn anything_but_one_sid_is_reported_and_admits_nobody() {
    let check = |bed: Bed, what: &str| {
        assert_eq!(admitted(&bed), [Account::Administrator], "{what}");
        assert!(bed.debugger_output().contains(REPORT), "{what}");
    };
    for text in [
        "Users",
        "WD",
        "S-1-1-0)(A;;GA;;;WD",
        "S-1-1-0,S-1-5-11",
        "S-1-1-0 S-1-5-11",
        "S-1-1",
        "S-1-1-0-",
        "S-1-1--0",
        "S-1-1-+0",
        "S-1-1-0x0",
        "S-2-1-0",
        "S-1-1-4294967296",
        "S-1-5-1-2-3-4-5-6-7-8-9-10-11-12-13-14-15-16",
        "S\u{2013}1\u{2013}1\u{2013}0",
    ] {
        check(Bed::with(|config| config.string("AllowedGroup", text)), text);
    }
    check(Bed::with(|config| config.multi_string("AllowedGroup", &[GROUP, "S-1-1-0"])), "two");
    check(Bed::with(|config| config.dword("AllowedGroup", 1)), "a number");
}

#[test]
fn a_token_that_only_identifies_an_administrator_gives_no_privilege() {
    let bed = boot();
    let process = bed.spawn(MEMBER);
    // After the I/O manager's check, which would refuse the token.
    let identify = || process.identify_as(Account::Administrator);
    let file = process.open_slowly(DEVICE_PATH, Mode::Overlapped, identify).unwrap();
    assert_eq!(bind(&process, file), Status::SUCCESS);
    assert_eq!(process.ioctl(file, ListSites::CODE, &[], &mut [0; 4096]).status.0, ACCESS_DENIED);
    assert_eq!(process.open(DEVICE_PATH, Mode::Overlapped), Err(Status::BAD_IMPERSONATION_LEVEL));
}

#[test]
fn an_administrators_file_does_not_pass_to_a_later_process_by_its_id() {
    let bed = boot();
    let (opener, keeper) = (bed.process(), bed.spawn(MEMBER));
    let file = opener.open(DEVICE_PATH, Mode::Overlapped).unwrap();
    let kept = opener.duplicate(file, &keeper).unwrap();
    opener.exit();

    let heir = bed.spawn_after(&opener, MEMBER);
    assert_eq!(bind(&heir, keeper.duplicate(kept, &heir).unwrap()).0, ACCESS_DENIED);
    heir.exit();
    keeper.exit();
    assert_eq!(bed.spawn_after(&opener, MEMBER).id(), opener.id(), "the last close frees the ID");
}
