//! What a process can make the kernel keep.

use access_layer::Config;
use access_layer::object::{Instance, Kind, Quotas};
use complib_kmode::host::passive;
use host_rig::{Process, eventually};
use ibal_abi::ntstatus;
use ibal_abi::request::*;
use verbs::Status;

use crate::client::*;

#[test]
fn the_files_of_one_process_share_its_quota_of_queue_memory() {
    let (rig, _) = rig();
    let (process, other) = (Process::bound(&rig.server), Process::bound(&rig.server));
    let second = bind(&process).unwrap();
    let huge_cq = |process: &Process, file| {
        let ca: OpenCaOut = process
            .send::<OpenCa>(file, &OpenCaIn { guid: GUID.into(), ..Default::default() })
            .output()
            .unwrap();
        let input = CreateCqIn { h_ca: ca.h_ca, size: 1 << 24, ..Default::default() };
        Status::result_of(
            process.send::<CreateCq>(file, &input).output::<CreateCqOut>().unwrap().status,
        )
    };
    assert_eq!(huge_cq(&process, second), Ok(()));
    assert_eq!(huge_cq(&process, Process::MAIN), Err(Status::InsufficientResources));
    assert_eq!(huge_cq(&other, Process::MAIN), Ok(()));
    process.close(second);
    assert_eq!(huge_cq(&process, Process::MAIN), Ok(()));
    drop((process, other));
    rig.finish();
}

#[test]
fn a_handle_table_is_charged_for_as_long_as_any_file_keeps_it() {
    let (rig, _) = rig_with_room(32 << 10);
    let process = Process::bound(&rig.server);
    let keeper = process.open_as::<BindCq>();
    let pd = alloc_pd(&process, open_ca(&process).unwrap()).unwrap();
    let refusal = (0..2048).find_map(|_| create_av(&process, pd).err());
    assert_eq!(refusal, Some(Status::InsufficientResources));

    process.close(Process::MAIN);
    assert_eq!(bind(&process), Err(ntstatus::INSUFFICIENT_RESOURCES));
    process.close(keeper);
    eventually("the quota is free again", || bind(&process).is_ok());
    drop(process);
    rig.finish();
}

#[test]
fn an_object_counts_until_its_destroy_has_finished() {
    let (rig, _) = rig();
    let root = Instance::open(&rig.layer, Quotas::try_new(&Config::default()).unwrap()).unwrap();
    let inner: Vec<_> = (1..Instance::QUOTA).map(|_| root.open_within().unwrap()).collect();

    let doomed = inner[0].begin_destroy().unwrap();
    assert_eq!(root.open_within().err(), Some(Status::InsufficientResources));
    doomed.finish(passive());
    drop(doomed);

    assert!(root.open_within().is_ok());
    root.discard(passive());
    drop((root, inner));
    rig.finish();
}
