//! A process whose threads create, use and destroy the same objects, with no regard for each other.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use ibal::{Access, Connection, Endpoint, Guid, Mtu, PortNumber, QpModify, QpType};
use ibal_abi::request::*;
use ibal_abi::{DEVICE_PATH, HasStatus, Request, VERSION, raw};
use testbed::{Handle, Mode, Process, UserMemory};
use zerocopy::{FromZeros, IntoBytes};

/// Objects of each kind.
const SLOTS: usize = 2;

#[derive(Clone, Copy)]
enum Kind {
    Ca,
    Pd,
    Cq,
    Srq,
    Av,
    Mr,
    Mw,
    Qp,
}

use Kind::*;

/// Parents first. Queue pairs have the most to go wrong, and so are chosen most often.
const KINDS: [Kind; 10] = [Ca, Pd, Cq, Srq, Av, Mr, Mw, Qp, Qp, Qp];

pub struct Shared {
    pub process: Process,
    pub file: Handle,
    adapter: Guid,
    memory: UserMemory,
    handles: [[AtomicU64; SLOTS]; 8],
}

impl Shared {
    pub fn open(process: Process, adapter: Guid) -> Self {
        let file = process.open(DEVICE_PATH, Mode::Overlapped).unwrap();
        let bound = process.ioctl(file, Bind::CODE, VERSION.as_bytes(), &mut []);
        assert!(bound.status.is_success());
        let memory = process.allocate(8192).unwrap();
        Self { process, file, adapter, memory, handles: Default::default() }
    }

    fn send<R: Request<Output: HasStatus>>(&self, input: &[u8]) -> Option<R::Output> {
        let mut output = R::Output::new_zeroed();
        let done = self.process.ioctl(self.file, R::CODE, input, output.as_mut_bytes());
        (done.status.is_success() && output.status().is_ok()).then_some(output)
    }

    fn verb<R: Request<Output: HasStatus>>(&self, input: R::Input) -> Option<R::Output> {
        self.send::<R>(input.as_bytes())
    }

    fn any(&self, kind: Kind, random: &mut Rng) -> u64 {
        self.handles[kind as usize][random.usize(..SLOTS)].load(Relaxed)
    }

    /// Does one thing, and says whether that worked.
    pub fn step(&self, random: &mut Rng) -> bool {
        let kind = random.choice(KINDS).unwrap();
        let slot = &self.handles[kind as usize][random.usize(..SLOTS)];
        let handle = slot.load(Relaxed);
        // Parents are spared more, so that their children live long enough to be used.
        if random.usize(..if matches!(kind, Ca | Pd | Cq) { 60 } else { 15 }) == 0 {
            return self.destroy(kind, handle);
        }
        if self.exercise(kind, handle, random).is_some() {
            return true;
        }
        let created = self.create(kind, random);
        created.inspect(|&new| _ = self.destroy(kind, slot.swap(new, Relaxed))).is_some()
    }

    fn create(&self, kind: Kind, random: &mut Rng) -> Option<u64> {
        let [h_pd, h_sq_cq, h_rq_cq, h_srq] = [Pd, Cq, Cq, Srq].map(|kind| self.any(kind, random));
        // Objects of different opens do not go together, so the second is only opened and closed.
        let h_ca = self.handles[Ca as usize][0].load(Relaxed);
        Some(match kind {
            Ca => {
                let guid = self.adapter.get().into();
                self.verb::<OpenCa>(OpenCaIn { guid, ..Default::default() })?.h_ca
            }
            Pd => self.verb::<AllocPd>(AllocPdIn { h_ca, ..Default::default() })?.h_pd,
            Cq => self.verb::<CreateCq>(CreateCqIn { h_ca, size: 32, ..Default::default() })?.h_cq,
            Srq => {
                let srq_attr = raw::SrqAttr { max_wr: 8, max_sge: 1, srq_limit: 0 };
                self.verb::<CreateSrq>(CreateSrqIn { h_pd, srq_attr, ..Default::default() })?.h_srq
            }
            Av => {
                self.verb::<CreateAv>(CreateAvIn { h_pd, attr: route(), ..Default::default() })?
                    .h_av
            }
            Mr => self.verb::<RegMr>(RegMrIn { h_pd, mem_create: self.region() })?.h_mr,
            Mw => self.verb::<CreateMw>(CreateMwIn { h_pd, ..Default::default() })?.h_mw,
            Qp => {
                let qp_create = raw::QpCreate {
                    qp_type: QpType::ReliableConnected.to_raw(),
                    sq_depth: 8,
                    rq_depth: 8,
                    sq_sge: 1,
                    rq_sge: 1,
                    h_sq_cq,
                    h_rq_cq,
                    h_srq: if random.bool() { h_srq } else { 0 },
                    sq_signaled: 1,
                    ..Default::default()
                };
                let qp =
                    self.verb::<CreateQp>(CreateQpIn { h_pd, qp_create, ..Default::default() })?;
                let (port, number) = (PortNumber::FIRST, qp.attr.num.get());
                let end = Endpoint { port, lid: 1, mtu: Mtu::Bytes1024, qp: number, psn: 0 };
                for change in &Connection::new(end, end).transitions() {
                    self.modify(qp.h_qp, change);
                }
                qp.h_qp
            }
        })
    }

    fn region(&self) -> raw::MrCreate {
        let access_ctrl = (Access::LOCAL_WRITE | Access::MW_BIND).bits();
        raw::MrCreate {
            vaddr: self.memory.address(),
            length: 8192,
            access_ctrl,
            ..Default::default()
        }
    }

    fn modify(&self, h_qp: u64, change: &QpModify) -> Option<()> {
        let input = ModifyQpIn { h_qp, modify_attr: change.into(), ..Default::default() };
        self.verb::<ModifyQp>(input).map(drop)
    }

    fn post<R: Request<Output = PostOut>>(
        &self,
        h_qp: u64,
        work: &[u8],
        random: &mut Rng,
    ) -> Option<()> {
        let lkey = self.verb::<QueryMr>(QueryMrIn { h_mr: self.any(Mr, random) })?.attr.lkey;
        let segment = raw::LocalDs { vaddr: self.memory.address(), length: 5000, lkey };
        let head = PostSendIn { h_qp, num_wr: 1, num_ds: 1 };
        self.send::<R>(&[head.as_bytes(), work, segment.as_bytes()].concat()).map(drop)
    }

    fn exercise(&self, kind: Kind, handle: u64, random: &mut Rng) -> Option<()> {
        let receive = raw::RecvWr { num_ds: 1, ..Default::default() };
        match (kind, random.usize(..8)) {
            (Ca, _) => {
                let input = AllocPdIn { h_ca: handle, ..Default::default() };
                self.destroy(Pd, self.verb::<AllocPd>(input)?.h_pd).then_some(())
            }
            (Pd, _) => {
                let input = CreateMwIn { h_pd: handle, ..Default::default() };
                self.destroy(Mw, self.verb::<CreateMw>(input)?.h_mw).then_some(())
            }
            (Cq, 0) => {
                let size = 32 << random.usize(..3);
                self.verb::<ModifyCq>(ModifyCqIn { h_cq: handle, size, ..Default::default() })
                    .map(drop)
            }
            (Cq, _) => {
                let input = PollCqIn { h_cq: handle, num_wc: 16, ..Default::default() };
                self.process.ioctl(self.file, PollCq::CODE, input.as_bytes(), &mut [0; 1024]);
                self.verb::<RearmCq>(RearmCqIn { h_cq: handle, ..Default::default() }).map(drop)
            }
            (Srq, _) => self.post::<PostSrqRecv>(handle, receive.as_bytes(), random),
            (Av, _) => {
                let input = ModifyAvIn { h_av: handle, attr: route(), ..Default::default() };
                self.verb::<ModifyAv>(input).map(drop)
            }
            (Mr, 0) => {
                let (h_pd, mem_create) = (self.any(Pd, random), self.region());
                let mem_mod_mask = 1 + random.u32(..7);
                let input = ModifyMrIn {
                    h_mr: handle,
                    mem_mod_mask,
                    mem_create,
                    h_pd,
                    ..Default::default()
                };
                self.verb::<ModifyMr>(input).map(drop)
            }
            (Mr, _) => self.verb::<QueryMr>(QueryMrIn { h_mr: handle }).map(drop),
            (Mw, _) => {
                self.verb::<QueryMw>(QueryMwIn { h_mw: handle, ..Default::default() }).map(drop)
            }
            (Qp, 0) => self.modify(handle, &QpModify::Error).and(None),
            (Qp, _) => {
                self.post::<PostRecv>(handle, receive.as_bytes(), random);
                let send = raw::SendWr { num_ds: 1, ..Default::default() };
                self.post::<PostSend>(handle, send.as_bytes(), random)
            }
        }
    }

    fn destroy(&self, kind: Kind, handle: u64) -> bool {
        let handle = handle.as_bytes();
        let done = match kind {
            Ca => self.send::<CloseCa>(handle),
            Pd => self.send::<DeallocPd>(handle),
            Cq => self.send::<DestroyCq>(handle),
            Srq => self.send::<DestroySrq>(handle),
            Av => self.send::<DestroyAv>(handle),
            Mr => self.send::<DeregMr>(handle),
            Mw => self.send::<DestroyMw>(handle),
            Qp => self.send::<DestroyQp>(handle),
        };
        done.is_some()
    }
}

/// To the first port of the adapter, which its subnet manager numbers first.
fn route() -> raw::AvAttr {
    raw::AvAttr { port_num: 1, dlid: 1.into(), ..Default::default() }
}
