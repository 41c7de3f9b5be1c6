//! A server's MTU falls between the arrival of a REQ and its answer.

use iba::mad::cm::RejectReason;
use iba::mad::cm::ip::PortSpace;
use iba::verbs::Mtu;
use ibal::cm::{Connection, End, Listener, Options};
use ibal::{Error, QpType, Status};
use ibal_abi::raw;
use ibal_abi::request::*;
use system_tests::{PATIENCE, address};

use crate::*;

fn lower_mtu(bed: &Bed, node: &Node) {
    bed.network().set_mtu(1500);
    eventually("the MTU has fallen", || node.port_attr().mtu.bytes() == 1024);
}

#[test]
fn the_client_tries_a_smaller_mtu() {
    let bed = Bed::pair();
    let (a, b) = bed.nodes();
    let listener = Listener::bind_address(&a.instance, (address(1), 0).into()).unwrap();
    let (near, at) = (b.qp(QpType::ReliableConnected), listener.local_addr().unwrap());
    std::thread::scope(|scope| {
        let client = scope.spawn(move || Connection::connect_address(near, at).unwrap());
        let request = listener.next(PATIENCE).unwrap().unwrap();
        lower_mtu(&bed, &a);
        let refusal = request.accept(a.qp(QpType::ReliableConnected), &Options::default());
        let Err(Error::Connection(End::Rejected { reason, .. })) = refusal else {
            panic!("the accept gives {:?}", refusal.err());
        };
        assert_eq!(reason, RejectReason::INVALID_MTU);
        let _server = listener.accept(a.qp(QpType::ReliableConnected)).unwrap();
        let client = client.join().unwrap();
        assert_eq!(client.query().unwrap().primary_av.unwrap().path_mtu, Mtu::Bytes1024.to_raw());
        write(&b, &client, &a, 1);
    });
}

/// As librdmacm does.
#[test]
fn so_it_does_if_the_server_moves_its_qp_itself() {
    const PORT: u16 = 7471;
    let bed = Bed::pair();
    let ((a, b), server) = (bed.nodes(), bed.client());
    let guid = a.instance.first_adapter().unwrap().query().unwrap().ca.guid.get().into();
    let h_ca = server.verb::<OpenCa>(&OpenCaIn { guid, ..Default::default() }).unwrap().h_ca;
    let h_pd = server.verb::<AllocPd>(&AllocPdIn { h_ca, ..Default::default() }).unwrap().h_pd;
    let cq = CreateCqIn { h_ca, size: 1, ..Default::default() };
    let h_cq = server.verb::<CreateCq>(&cq).unwrap().h_cq;
    let qp_create = raw::QpCreate { h_sq_cq: h_cq, h_rq_cq: h_cq, ..Default::default() };
    let qp = CreateQpIn { h_pd, qp_create, ..Default::default() };
    let cm_rep =
        raw::CmRep { h_qp: server.verb::<CreateQp>(&qp).unwrap().h_qp, ..Default::default() };
    let listen = server.verb::<CreateCep>(&()).unwrap().cid;
    let svc_id = PortSpace::Tcp.service_id(PORT).into();
    let cep_listen = raw::CepListen { svc_id, ..Default::default() };
    server
        .verb::<CepListen>(&CepListenIn { cid: listen, cep_listen, ..Default::default() })
        .unwrap();
    let next_request = || {
        let mut event = None;
        eventually("a REQ has come", || {
            event = server.verb::<CepPoll>(&Cid { cid: listen }).ok();
            event.is_some()
        });
        event.unwrap().new_cid
    };
    let prepare =
        |cid| server.verb::<CepPreRep>(&CepPreRepIn { cid, cm_rep, ..Default::default() });

    let near = b.qp(QpType::ReliableConnected);
    std::thread::scope(|scope| {
        scope.spawn(move || Connection::connect_address(near, (address(1), PORT).into()).err());
        let first = next_request();
        lower_mtu(&bed, &a);
        let refusal = prepare(first).err();
        // Whatever has come of it, the client must not be left waiting.
        server
            .send(server.main, <DestroyCep as ibal_abi::Request>::CODE, &first.to_ne_bytes(), 0)
            .unwrap();
        assert_eq!(refusal, Some(Status::InvalidState));
        let cid = std::iter::repeat_with(next_request).find(|&cid| prepare(cid).is_ok()).unwrap();
        let rej_status = RejectReason::CONSUMER;
        server.verb::<CepRej>(&CepRejIn { cid, rej_status, ..Default::default() }).unwrap();
    });
}
