//! Rings that a test writes by hand, in pages that the driver may reach only while it has them locked.

use ibal::{Cause, QpAttr, QpState, Status, WorkCompletion};
use ibal_abi::request::*;
use ring_abi::{Completion, Flags, Geometry, WORD, header};
use system_tests::posting::loop_back;
use system_tests::{Bed, Client, Objects};
use testbed::UserMemory;
use zerocopy::IntoBytes;

pub struct Ring(pub UserMemory);

pub fn map(client: &Client, handle: u64, address: u64, length: usize) -> Result<(), Status> {
    client.verb::<MapRing>(&MapRingIn { handle, address, length: length as u64 }).map(drop)
}

impl Ring {
    pub fn mapped(client: &Client, handle: u64, last: Geometry) -> Self {
        let memory = client.process.allocate(last.end() * WORD).unwrap();
        map(client, handle, memory.address(), last.end() * WORD).unwrap();
        Self(memory)
    }

    pub fn write(&self, index: usize, words: &[u64]) {
        self.0.write(index * WORD, words.as_bytes());
    }

    pub fn word(&self, index: usize) -> u64 {
        u64::from_ne_bytes(self.0.read(index * WORD, WORD).try_into().unwrap())
    }

    pub fn flags(&self) -> Flags {
        Flags(self.word(header::FLAGS))
    }
}

/// A QP that is connected to itself, with its CQ. Both have rings.
pub struct RingQp {
    pub h_qp: u64,
    pub ring: Ring,
    pub sends: Geometry,
    pub receives: Geometry,
    pub cq_ring: Ring,
    pub objects: Objects,
    pub client: Client,
}

pub const CQ_SIZE: u32 = 64;

impl RingQp {
    pub fn new(bed: &Bed, has_srq: bool) -> Self {
        let client = bed.client();
        let objects = client.objects();
        let mut create = objects.qp_request(ibal::QpType::ReliableConnected);
        create.qp_create.h_srq = if has_srq { objects.h_srq } else { 0 };
        let CreateQpOut { h_qp, attr, .. } = client.verb::<CreateQp>(&create).unwrap();
        let (sends, receives) = Geometry::of_qp(&QpAttr::try_from(&attr).unwrap().create);
        let cq_ring = Ring::mapped(&client, objects.h_cq, Geometry::of_cq(CQ_SIZE));
        let ring = Ring::mapped(&client, h_qp, receives);
        loop_back(bed, &client, h_qp);
        Self { h_qp, ring, sends, receives, cq_ring, objects, client }
    }

    /// Writes the send that follows `count` others, and rings for it.
    pub fn post(&self, count: u32, words: &[u64]) {
        self.ring.write(self.sends.entry(count).start, words);
        self.claim_sends(count.wrapping_add(1));
    }

    pub fn claim_sends(&self, count: u32) {
        self.ring.write(header::SENDS_POSTED, &[count.into()]);
        self.client.verb::<Doorbell>(&HandleIn { handle: self.h_qp }).unwrap();
    }

    /// The completion that follows `count` others.
    pub fn completion(&self, count: u32) -> Option<WorkCompletion> {
        let first = Geometry::of_cq(CQ_SIZE).entry(count).start;
        let words = std::array::from_fn(|index| self.cq_ring.word(first + index));
        (self.cq_ring.word(first + Completion::STAMP) == Completion::stamp(count))
            .then(|| (&Completion::from_words(words)).into())
    }

    /// The state, as the ring has it, and the cause.
    pub fn outcome(&self) -> (Option<QpState>, Option<Cause>) {
        let output = self.client.verb::<QueryQpCause>(&HandleIn { handle: self.h_qp }).unwrap();
        (self.ring.flags().state(), Cause::from_raw(output.code, output.fields))
    }
}
