//! An RC QP that is connected to itself and driven by raw ioctls, for requests that `ibal` does not make.

use ibal::{
    Access, BindRequest, Connection, Endpoint, Operation, QpAttr, QpModify, QueuePair, SendFlags,
    SendRequest, Status, WorkCompletion,
};
use ibal_abi::raw;
use ibal_abi::request::*;
use system_tests::posting::{loop_back, post, take};
use system_tests::{Bed, Client, Node, Objects};

use crate::connection::{LONG_ACK_TIMEOUT, RC};

/// Where in [`Objects::memory`] the MRs of [`Loopback::register`] begin. The bytes before are for local segments.
pub const TARGET: usize = 2048;

pub struct Loopback {
    pub client: Client,
    pub objects: Objects,
}

impl Loopback {
    pub fn new(bed: &Bed) -> Self {
        let client = bed.client();
        let objects = client.objects();
        loop_back(bed, &client, objects.h_qp);
        Self { client, objects }
    }

    /// Takes the QP through RESET and connects it to a new QP of `peer` instead, which it gives.
    pub fn reconnect_to(&self, peer: &Node) -> QueuePair {
        let (h_qp, other) = (self.objects.h_qp, peer.qp(RC));
        let port = &peer.sibling(1).port;
        let own = Endpoint { qp: self.query().number, ..other.endpoint(port) };
        let connection = |local, remote| Connection {
            ack_timeout: LONG_ACK_TIMEOUT,
            ..Connection::new(local, remote)
        };
        other.connect(&connection(other.endpoint(&peer.port), own)).unwrap();
        for change in [QpModify::Reset]
            .iter()
            .chain(&connection(own, other.endpoint(&peer.port)).transitions())
        {
            let modify_attr = change.into();
            self.client
                .verb::<ModifyQp>(&ModifyQpIn { h_qp, modify_attr, ..Default::default() })
                .unwrap();
        }
        other
    }

    pub fn query(&self) -> QpAttr {
        let input = QueryQpIn { h_qp: self.objects.h_qp, ..Default::default() };
        QpAttr::try_from(&self.client.verb::<QueryQp>(&input).unwrap().attr).unwrap()
    }

    pub fn target_address(&self) -> u64 {
        self.objects.memory.address() + TARGET as u64
    }

    /// Registers 64 bytes at [`TARGET`].
    pub fn register(&self, h_pd: u64, access: Access) -> RegMrOut {
        let mem_create = raw::MrCreate {
            vaddr: self.target_address(),
            length: 64,
            access_ctrl: access.bits(),
            ..Default::default()
        };
        self.client.verb::<RegMr>(&RegMrIn { h_pd, mem_create }).unwrap()
    }

    pub fn post(&self, operation: Operation, segments: &[raw::LocalDs]) {
        let request = SendRequest { wr_id: 1, operation, flags: SendFlags::SIGNALED };
        let request = raw::SendWr { num_ds: segments.len() as u32, ..(&request).into() };
        assert_eq!(
            post::<PostSend, _>(&self.client, self.objects.h_qp, &[request], segments),
            (Ok(()), 0)
        );
    }

    /// Posts a bind, and gives the window's next key.
    pub fn bind(&self, h_mw: u64, h_mr: u64, request: &BindRequest) -> Result<u32, Status> {
        let mw_bind = raw::BindWr { h_mr, ..request.into() };
        Ok(self
            .client
            .verb::<BindMw>(&BindMwIn { h_mw, h_qp: self.objects.h_qp, mw_bind })?
            .r_key
            .get())
    }

    pub fn rkey(&self, h_mw: u64) -> u32 {
        self.client.verb::<QueryMw>(&QueryMwIn { h_mw, ..Default::default() }).unwrap().rkey.get()
    }

    /// Waits for exactly `N` completions.
    pub fn completions<const N: usize>(&self) -> [WorkCompletion; N] {
        take(&self.client, self.objects.h_cq, N).try_into().unwrap()
    }
}
