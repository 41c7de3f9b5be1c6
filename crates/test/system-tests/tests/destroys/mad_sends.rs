//! The original's library ends a MAD pool only once the record of each send has given its element back.

use std::sync::Arc;

use ibal::mad::{Class, Header, Mad, Method};
use ibal::{CompletionStatus, MadAddress, PdType, PnpEvent, QpType};
use ibal_abi::request::*;
use ibal_abi::{Request, raw};
use system_tests::{Bed, Client, GLANCE, PATIENCE};
use testbed::{Pending, Pnp, UserMemory};
use zerocopy::{FromBytes, IntoBytes};

use crate::callbacks::end;
use crate::{MOMENT, elsewhere};

const SENDS: u64 = 3;
const ELEMENT_SIZE: u64 = size_of::<raw::MadElement>() as u64;

/// A process with requests that wait an hour for their responses.
struct Sender {
    client: Arc<Client>,
    h_ca: u64,
    h_pd: u64,
    h_qp: u64,
    h_mad_svc: u64,
    memory: UserMemory,
}

impl Sender {
    fn open(bed: &Bed) -> Self {
        let (port, client) = (bed.nodes().0.port.attr, Arc::new(bed.client()));
        let open = OpenCaIn { guid: client.adapters[0], ..Default::default() };
        let (h_ca, pd_type) = (client.verb::<OpenCa>(&open).unwrap().h_ca, PdType::Alias.to_raw());
        let pd = AllocPdIn { h_ca, pd_type, ..Default::default() };
        let h_pd = client.verb::<AllocPd>(&pd).unwrap().h_pd;
        let port_guid = port.guid.get().into();
        let mut alias = GetSplQpAliasIn { h_pd, port_guid, ..Default::default() };
        alias.qp_create.qp_type = QpType::Qp1Alias.to_raw();
        let h_qp = client.verb::<GetSplQpAlias>(&alias).unwrap().h_qp;
        let service = RegMadSvcIn { h_qp, ..Default::default() };
        let h_mad_svc = client.verb::<RegMadSvc>(&service).unwrap().h_mad_svc;
        let pool_key = client.verb::<RegMadPool>(&RegMadPoolIn { h_pd }).unwrap().pool_key;

        let memory = client.process.allocate(4096).unwrap();
        let (p_mad_buf, ph_proxy) = (memory.address() + 1024, memory.address() + 2048);
        let element = raw::MadElement {
            p_mad_buf,
            timeout_ms: 3_600_000,
            resp_expected: 1,
            // No port has this LID.
            ..raw::MadElement::addressed(&MadAddress::general(0x999))
        };
        let mut mad =
            Mad { header: Header::new(Class(0x0C), 1, Method::GET, 0x10), ..Mad::default() };
        for index in 0..SENDS {
            mad.header.transaction_id.set(index + 1);
            memory.write(1024, mad.as_bytes());
            memory.write((index * ELEMENT_SIZE) as usize, element.as_bytes());
            let p_mad_element = memory.address() + index * ELEMENT_SIZE;
            let send = MadSendIn {
                h_mad_svc,
                pool_key,
                p_mad_element,
                size: 256,
                ph_proxy,
                ..Default::default()
            };
            client.verb::<MadSend>(&send).unwrap();
        }
        Self { client, h_ca, h_pd, h_qp, h_mad_svc, memory }
    }

    fn ask(&self) -> Pending {
        let Client { process, misc, .. } = &*self.client;
        process.start_ioctl(*misc, GetMiscCbInfo::CODE, &[], size_of::<GetMiscCbInfoOut>())
    }

    /// Which element a record gives back, if it is that of a send.
    fn element(&self, record: &GetMiscCbInfoOut) -> Option<u64> {
        let send: raw::MadSendRec = record.record();
        if record.rec_type != MiscRecordType::MadSend.to_raw() {
            return None;
        }
        assert_eq!(send.wc_status, CompletionStatus::Canceled.to_raw());
        Some((send.p_um_mad - self.memory.address()) / ELEMENT_SIZE)
    }
}

#[track_caller]
fn answer(request: &Pending) -> GetMiscCbInfoOut {
    let done = request.wait_timeout(PATIENCE).expect("no record has come");
    GetMiscCbInfoOut::read_from_bytes(&done.output).unwrap()
}

#[test]
fn every_send_is_reported_before_its_services_destroy_returns() {
    let bed = Bed::boot();
    for way in 0..4 {
        let sender = Sender::open(&bed);
        let (client, mut request) = (&sender.client, sender.ask());
        let destroy = match way {
            0 => end::<DeregMadSvc>(client, sender.h_mad_svc),
            1 => end::<DestroyQp>(client, sender.h_qp),
            2 => end::<DeallocPd>(client, sender.h_pd),
            _ => end::<CloseCa>(client, sender.h_ca),
        };
        let mut returned = Vec::new();
        while returned.len() < SENDS as usize {
            returned.extend(sender.element(&answer(&request)));
            destroy.assert_waits(GLANCE);
            request = sender.ask();
        }
        returned.sort();
        assert_eq!((destroy.result(), returned), (Ok(()), Vec::from_iter(0..SENDS)), "{way}");
    }
}

#[test]
fn no_send_is_reported_after_a_destroy_that_has_waited_in_vain() {
    let bed = Bed::boot();
    let sender = Sender::open(&bed);
    let (client, handle) = (sender.client.clone(), sender.h_mad_svc);
    assert_eq!(elsewhere(move || client.end::<DeregMadSvc>(handle)).result(), Ok(()));
    while let Some(done) = sender.ask().wait_timeout(MOMENT) {
        assert_eq!(sender.element(&GetMiscCbInfoOut::read_from_bytes(&done.output).unwrap()), None);
    }
}

/// The library reads nothing after `CA_REMOVE` until the program has closed the adapter.
#[test]
fn every_send_is_reported_before_its_adapters_removal() {
    let bed = Bed::boot();
    let sender = Sender::open(&bed);
    assert_eq!(bed.pnp(Pnp::Sleep), testbed::Status::SUCCESS);
    let is_removal = |record: &GetMiscCbInfoOut| {
        record.rec_type == MiscRecordType::Pnp.to_raw()
            && record.record::<raw::MiscPnpRec>().pnp_event == PnpEvent::CaRemove.to_raw()
    };
    let records = std::iter::repeat_with(|| answer(&sender.ask()));
    let before = records.take_while(|record| !is_removal(record));
    assert_eq!(before.filter_map(|record| sender.element(&record)).count(), SENDS as usize);
}
