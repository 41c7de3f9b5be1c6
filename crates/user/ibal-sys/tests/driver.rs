//! The crate alone, on the `ibbus.sys` that `$IBBUS_SYS` names.
//!
//! This program has one test, because it looks at all threads of its process.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use iba::Guid;
use iba::verbs::*;
use ibal_abi::ntstatus;
use ibal_abi::request::{BindCq, BindPnp, CloseCa, DeregMr};
use ibal_sys::testbed::{Account, Config, Machine};
use ibal_sys::{Error, File, Mr, Payload, Process, QpQueues, SendWr};

const PATIENCE: Duration = Duration::from_secs(60);
const CQ_CONTEXT: u64 = 0xC0;

/// The IDs of this process's threads, but for those in which the testbed runs the kernel.
fn user_threads() -> BTreeSet<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
    // A thread that has just ended has no name.
    let is_user = |task: &fs::DirEntry| {
        fs::read_to_string(task.path().join("comm")).is_ok_and(|name| !name.starts_with("testbed"))
    };
    tasks.filter(is_user).map(|task| task.file_name().into_string().unwrap()).collect()
}

/// How many user threads there are besides `known`. A new thread of the testbed counts until it has named itself, so
/// this waits up to `patience` for the number to fall to 0.
fn new_threads(known: &BTreeSet<String>, patience: Duration) -> usize {
    let start = Instant::now();
    loop {
        let new = user_threads().difference(known).count();
        if new == 0 || start.elapsed() >= patience {
            return new;
        }
        thread::sleep(Duration::from_millis(1));
    }
}

fn first_adapter(pnp: &File) -> Guid {
    let (registration, mut first) = pnp.register_pnp(PnpClass::Ca).unwrap();
    let notice = pnp.poll_pnp(&first.wait(PATIENCE).unwrap().unwrap()).unwrap();
    assert_eq!(notice.event, PnpEvent::CaAdd);
    pnp.deregister_pnp(registration).unwrap();
    notice.guid.unwrap()
}

/// Connects a new queue pair to itself through `port`.
fn loopback_qp(file: &File, pd: u64, cq: &ibal_sys::Cq, port: &PortAttr) -> ibal_sys::Qp {
    let create = QpCreate {
        qp_type: QpType::ReliableConnected,
        sq_max_inline: 0,
        sq_depth: 64,
        rq_depth: 1,
        sq_sge: 1,
        rq_sge: 1,
        sq_signaled: false,
    };
    let qp =
        file.create_qp(pd, &create, QpQueues { send_cq: cq, recv_cq: cq, srq: None }, 0).unwrap();
    let access = Access::LOCAL_WRITE | Access::RDMA_WRITE;
    let av = AvAttr { path_mtu: port.mtu.to_raw(), ..AvAttr::new(port.number, port.lid) };
    for change in [
        QpModify::Init(ToInit { port: port.number, qkey: 0, pkey_index: 0, access }),
        QpModify::Rtr(ToRtr { dest_qp: qp.number, primary_av: Some(av), ..ToRtr::default() }),
        QpModify::Rts(ToRts::default()),
    ] {
        file.modify_qp(&qp, &change).unwrap();
    }
    qp
}

/// An RDMA write of the byte at `offset`.
fn write_byte(source: Mr, target: Mr, offset: u64) -> SendWr<'static> {
    let remote = RemoteAddress { address: target.base + offset, rkey: target.keys.rkey };
    let operation = Operation::RdmaWrite { remote, immediate: None };
    let segment = Segment { address: source.base + offset, length: 1, lkey: source.keys.lkey };
    SendWr {
        request: SendRequest { wr_id: offset, operation, flags: SendFlags::SIGNALED },
        payload: Payload::One(segment),
        destination: None,
    }
}

#[test]
fn an_rdma_write_starts_no_thread() {
    let known = user_threads();
    let source: Vec<u8> = (1..=32).collect();
    let mut target = vec![0_u8; source.len()];
    let driver = std::env::var_os("IBBUS_SYS").expect("IBBUS_SYS names the driver");
    let machine = Machine::boot(&Config::new(driver)).unwrap();

    let file = File::open(&Process::from(machine.spawn(Account::Administrator))).unwrap();
    let (pnp, completions) = (file.bind::<BindPnp>().unwrap(), file.bind::<BindCq>().unwrap());
    let ca = file.open_ca(first_adapter(&pnp), 0).unwrap();
    let pd = file.alloc_pd(ca, PdType::Normal).unwrap();
    let cq = file.create_cq(ca, 64, None, CQ_CONTEXT).unwrap();
    let qp = loopback_qp(&file, pd, &cq, &file.query_ca(ca).unwrap().ports[0].attr);
    // SAFETY: both vectors outlive the machine, and `target` is not touched again until its region is destroyed.
    let (from, to) = unsafe {
        let writable = Access::LOCAL_WRITE | Access::RDMA_WRITE;
        (
            file.reg_mr(pd, &raw const *source, Access::empty()).unwrap(),
            file.reg_mr(pd, &raw mut *target, writable).unwrap(),
        )
    };

    file.arm_cq(cq.handle, Notify::Count(32)).unwrap();
    let mut notification = completions.next_completion_record().unwrap();
    assert_eq!(notification.wait(Duration::ZERO).unwrap(), None);
    for offsets in [0..9, 9..32] {
        file.post_send(&qp, offsets.map(|offset| write_byte(from, to, offset))).unwrap();
    }
    assert_eq!(notification.wait(PATIENCE).unwrap(), Some(CQ_CONTEXT));
    let mut done = Vec::new();
    assert_eq!(file.poll_cq::<40>(&cq, |wc| done.push((wc.wr_id, wc.status))).unwrap(), 32);
    assert_eq!(done, Vec::from_iter((0..32).map(|wr_id| (wr_id, CompletionStatus::Success))));
    file.destroy::<DeregMr>(to.handle).unwrap();
    assert_eq!(target, source);

    // Files, objects and a waiting request all exist now, so a thread that served one of them would too.
    let mut waiting = completions.next_completion_record().unwrap();
    assert_eq!(new_threads(&known, PATIENCE), 0);
    let (release, released) = mpsc::channel::<()>();
    let planted = thread::spawn(move || released.recv());
    assert_ne!(new_threads(&known, Duration::ZERO), 0, "the check misses a thread");
    drop(release);
    planted.join().unwrap().unwrap_err();

    completions.cancel();
    let cancelled = waiting.wait(PATIENCE);
    assert!(
        matches!(cancelled, Err(Error::Request { ntstatus: ntstatus::CANCELLED, .. })),
        "{cancelled:?}"
    );
    file.destroy::<CloseCa>(ca).unwrap();
    assert_eq!(file.query_cq(cq.handle).unwrap_err().status(), Some(Status::InvalidCqHandle));
    assert_eq!(machine.shutdown().violations, []);
}
