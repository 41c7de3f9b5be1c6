//! Every ioctl of the driver's table, sent by an ordinary user.

use std::collections::BTreeSet;

use ibal::QpType;
use ibal_abi::diagnostics::*;
use ibal_abi::ntstatus::ACCESS_DENIED;
use ibal_abi::request::*;
use ibal_abi::{Request, raw};
use system_tests::{Bed, Client, Node, Objects, PATIENCE, pattern};
use testbed::Completion;
use zerocopy::IntoBytes;

use super::{MEMBER, boot};

struct Ioctl {
    name: &'static str,
    code: u32,
    input: usize,
    output: usize,
}

macro_rules! ioctls {
    ($($request:ident)*) => {
        &[$(Ioctl {
            name: $request::NAME,
            code: $request::CODE,
            input: size_of::<<$request as Request>::Input>(),
            output: size_of::<<$request as Request>::Output>(),
        }),*]
    };
}

const FOR_ADMINISTRATORS: &[Ioctl] = ioctls! {
    ModifyCa CiCall GetSplQpAlias ReqCreatePdo ReqRemovePdo
    ListObjects ListSites ListBudget ListTrace ControlTrace ListQps ListRegions ListDrops ListUsage
    SetLink SetFaults StartCapture ReadCapture StopCapture ControlStrict SetRoce QueryRoce
};

const FOR_ANYONE: &[Ioctl] = ioctls! {
    GetCompCbInfo GetMiscCbInfo Bind BindSa BindPnp BindMisc BindCm BindCq BindDestroy BindNd
    GetVendorLibcfg OpenCa QueryCa CloseCa AllocPd DeallocPd CreateAv QueryAv ModifyAv DestroyAv
    CreateSrq QuerySrq ModifySrq DestroySrq CreateQp QueryQp ModifyQp DestroyQp CreateCq QueryCq ModifyCq DestroyCq
    RegMr QueryMr ModifyMr RegShared DeregMr CreateMw QueryMw BindMw DestroyMw
    PostSend PostRecv PostSrqRecv PeekCq PollCq RearmCq RearmNCq AttachMcast DetachMcast
    SendSaReq CancelSaReq MadSend RegMadSvc DeregMadSvc RegMadPool DeregMadPool CancelMad MadRecvComp LocalMad
    CreateCep DestroyCep CepListen CepPreReq CepSendReq CepPreRep CepSendRep CepGetRtr CepGetRts CepRtu CepRej CepMra
    CepLap CepPreApr CepSendApr CepDreq CepDrep CepGetTimewait CepGetEvent CepPoll CepGetPdata
    RegPnp PollPnp RearmPnp DeregPnp IbatIpAddresses IbatIpToPort IbatQueryPath
    RegShmid GetCaAttrInfo NdiCreateCq NdiNotifyCq NdiCancelCq NdiModifyQp NdiReqCm NdiRepCm NdiRtuCm NdiRejCm
    NdiDreqCm NdiNoop NdiNotifyDreq NdiCancelCmIrps NdiListenCm NdiGetReqCm
    CepWaitAny CepConnect CepAccept CepLoadPath CepDisconnect CepWaitEnd CepQuery CepHoldSends
    CepOfferReads
    ReportCqEvents MapRing Doorbell CreateType2Mw QueryQpCause TakeRefusal CepListenSidr CepSidrReq CepSidrRep
    BindVendor SecureMr Nd2CreateSrq Nd2NotifySrq Nd2CancelSrq Nd2Connect Nd2Accept Nd2Bind Nd2Listen Nd2GetRequest
    Nd2CancelRequest
};

#[test]
fn each_row_of_the_drivers_table_is_in_one_of_the_lists() {
    let listed = BTreeSet::from_iter(FOR_ADMINISTRATORS.iter().chain(FOR_ANYONE).map(|it| it.code));
    let missing = Vec::from_iter(al_ioctl::served().filter(|(code, _)| !listed.contains(code)));
    assert_eq!(
        missing,
        [],
        "say here, and in docs/reference/users.md, whether users may send these"
    );
}

/// Sends a request, and cancels it if it waits.
fn send(client: &Client, file: testbed::Handle, ioctl: &Ioctl, input: &[u8]) -> Completion {
    let pending = client.process.start_ioctl(file, ioctl.code, input, ioctl.output);
    pending.cancel();
    pending.wait_timeout(PATIENCE).unwrap_or_else(|| panic!("{} does not end", ioctl.name))
}

/// The names of the ioctls that are denied on `file`.
fn denied(client: &Client, file: testbed::Handle) -> Vec<&'static str> {
    let is_denied =
        |it: &&Ioctl| send(client, file, it, &vec![0; it.input]).status.0 == ACCESS_DENIED;
    FOR_ADMINISTRATORS.iter().chain(FOR_ANYONE).filter(is_denied).map(|it| it.name).collect()
}

#[test]
fn a_user_is_denied_the_administrators_ioctls_and_all_on_a_file_of_another_process() {
    let bed = boot();
    let (administrator, user) = (bed.client(), Client::open(bed.spawn(MEMBER)));
    assert_eq!(denied(&administrator, administrator.sa), [""; 0]);
    assert_eq!(denied(&user, user.sa), Vec::from_iter(FOR_ADMINISTRATORS.iter().map(|it| it.name)));

    let borrowed = administrator.process.duplicate(administrator.sa, &user.process).unwrap();
    assert_eq!(denied(&user, borrowed).len(), al_ioctl::served().count());
}

/// An administrator's process with an object of each kind.
struct Neighbour {
    client: Client,
    objects: Objects,
    /// Its handles, its endpoint's number and the address of its region.
    names: Vec<u64>,
}

impl Neighbour {
    fn new(bed: &Bed) -> Self {
        let port = Node::first(bed.instance()).port.attr.guid;
        let client = bed.client();
        // Handles count in each process, so these are numbers that a new process does not have.
        let [_, _, o] = [(); 3].map(|()| client.objects());
        o.memory.write(0, &pattern(1, 4096));
        let h_qp = client.verb::<CreateQp>(&o.qp_request(QpType::UnreliableDatagram)).unwrap().h_qp;
        let attach =
            AttachMcastIn { h_qp, mgid: [0xFF; 16], mlid: 0xC001.into(), ..Default::default() };
        let h_attach = client.verb::<AttachMcast>(&attach).unwrap().h_attach;
        let alias_domain =
            AllocPdIn { h_ca: o.h_ca, pd_type: ibal::PdType::Alias.to_raw(), ..Default::default() };
        let h_pd = client.verb::<AllocPd>(&alias_domain).unwrap().h_pd;
        let qp_create = raw::QpCreate { qp_type: QpType::Qp1Alias.to_raw(), ..Default::default() };
        let alias =
            GetSplQpAliasIn { h_pd, port_guid: port.get().into(), qp_create, ..Default::default() };
        let h_alias = client.verb::<GetSplQpAlias>(&alias).unwrap().h_qp;
        let service = RegMadSvcIn { h_qp: h_alias, ..Default::default() };
        let h_service = client.verb::<RegMadSvc>(&service).unwrap().h_mad_svc;
        let pool_key = client.verb::<RegMadPool>(&RegMadPoolIn { h_pd }).unwrap().pool_key;
        let cid = client.verb::<CreateCep>(&()).unwrap().cid;
        let mut names = vec![o.h_ca, o.h_pd, o.h_cq, o.h_qp, o.h_av, o.h_srq, o.h_mr, o.h_mw];
        names.extend([h_attach, h_alias, h_service, pool_key, cid.into(), o.memory.address()]);
        Self { client, objects: o, names }
    }

    /// Its objects, QPs and regions as the listings have them, and its memory.
    fn state(&self, bed: &Bed) -> (String, Vec<u8>) {
        let (observer, id) = (bed.instance(), self.client.process.id());
        let objects = observer.objects().unwrap().into_iter().filter(|it| it.process == id);
        let objects = Vec::from_iter(objects.map(|it| (it.handle, it.usable)));
        let (qps, regions) = (observer.queue_pairs().unwrap(), observer.regions().unwrap());
        (format!("{objects:?} {qps:?} {regions:?}"), self.objects.memory.read(0, 4096))
    }
}

/// Sends each open ioctl with each name in all of its words, and gives the answers.
fn try_names(client: &Client, names: &[u64]) -> Vec<(&'static str, Completion)> {
    let mut answers = Vec::new();
    // These two take no name. They would give this process the neighbour's number for itself, and the next of the
    // machine's ports.
    let makes_endpoint = |it: &&Ioctl| matches!(it.code, CreateCep::CODE | NdiListenCm::CODE);
    for ioctl in FOR_ANYONE.iter().filter(|it| it.input != 0 && !makes_endpoint(it)) {
        let file = match ioctl.code {
            RegPnp::CODE | RearmPnp::CODE | DeregPnp::CODE => client.pnp,
            CepGetEvent::CODE => client.cm,
            _ => client.sa,
        };
        // The whole input; all but a provider's data; and the first word alone.
        for filled in [0..usize::MAX, size_of::<raw::UmvBuf>() / 8..usize::MAX, 0..1] {
            for &name in names {
                let words =
                    (0..ioctl.input.div_ceil(8)).map(|at| name * u64::from(filled.contains(&at)));
                let input = Vec::from_iter(words);
                answers.push((
                    ioctl.name,
                    send(client, file, ioctl, &input.as_bytes()[..ioctl.input]),
                ));
            }
        }
    }
    answers
}

#[test]
fn no_ioctl_of_a_user_changes_or_shows_what_another_process_has() {
    let bed = boot();
    let neighbour = Neighbour::new(&bed);
    let before = neighbour.state(&bed);
    let answers = || try_names(&Client::open(bed.spawn(MEMBER)), &neighbour.names);
    let beside_it = answers();
    assert_eq!(neighbour.state(&bed), before);

    neighbour.client.process.exit();
    for (beside_it, alone) in beside_it.into_iter().zip(answers()) {
        assert_eq!(beside_it, alone);
    }
}

#[test]
fn the_same_requests_are_noticed_when_they_come_from_the_owner() {
    let bed = boot();
    let neighbour = Neighbour::new(&bed);
    let before = neighbour.state(&bed);
    let strangers = try_names(&Client::open(bed.spawn(MEMBER)), &neighbour.names);
    assert!(try_names(&neighbour.client, &neighbour.names) != strangers);
    assert!(neighbour.state(&bed) != before);
}
