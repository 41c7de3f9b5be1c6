//! IDs: their making, options, channel and end.

use std::net::SocketAddr;
use std::sync::Arc;

use iba::ibat::IpPort;
use iba::mad::sa::PathRecord;
use ibal_abi::request::{CepSidrReqIn, Cid};
use ibal_sys::File;
use parking_lot::Mutex;

use super::binding::Reservation;
use super::channel::{EventChannel, Notice};
use super::connection::Outgoing;
use super::devices::DefaultPd;
use super::event::Event;
use super::{channel, devices, inbox, multicast};
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::driver::Driver;
use crate::events::Acknowledgements;
use crate::pointer::{Array, Field, Handle, Object, Out};
use crate::verbs::Context;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// It may be bound.
    #[default]
    Idle,
    AddressResolved,
    RouteResolved,
    Listening,
    /// It has sent a request.
    Connecting,
    /// It has the reply, and the program has yet to call `rdma_establish`.
    Responded,
    /// It has a peer's request.
    Requested,
    Accepted,
    Connected,
    Disconnecting,
    /// The peer has asked to disconnect, and waits for the answer.
    PeerLeft,
    Closed,
    Destroyed,
}

#[repr(C)]
pub struct Id {
    pub c: rdma_cm_id,
    pub driver: &'static Driver,
    pub state: Mutex<State>,
    pub acknowledgements: Arc<Acknowledgements>,
    /// What `route.path_rec` points to.
    path_rec: Field<ibv_sa_path_rec>,
}

impl Object for Id {}

pub struct State {
    pub stage: Stage,
    pub channel: Arc<EventChannel>,
    /// The program has given it no channel, so its calls wait.
    is_synchronous: bool,
    /// The driver's endpoint.
    pub cid: Option<u32>,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub reservation: Option<Reservation>,
    pub port: Option<IpPort>,
    default_pd: Option<DefaultPd>,
    pub path: PathRecord,
    pub options: Options,
    /// How many more requests a listen may have waiting in its channel. The others wait in the driver.
    pub backlog: usize,
    /// What a listen of `rdma_create_ep` makes each request's QP from.
    pub qp_template: Option<ibv_qp_init_attr>,
    pub outgoing: Option<Outgoing>,
    /// The same for a datagram service.
    pub question: Option<Box<CepSidrReqIn>>,
    /// How often either has found nobody listening.
    pub refusals: usize,
    /// The most reads that a peer's request lets this side start.
    pub offered_depth: u8,
    /// The driver's handle of the QP that its request or reply has named.
    pub connected_qp: u64,
    pub groups: Vec<multicast::Join>,
}

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub type_of_service: Option<u8>,
    pub ack_timeout: Option<u8>,
    pub reuses_address: bool,
    pub has_one_family: bool,
}

impl State {
    pub fn own_queue(&self) -> Option<channel::Queue> {
        self.is_synchronous.then(|| self.channel.queue.clone())
    }

    pub fn expect(&self, stages: &[Stage], needed: &str) -> Result<()> {
        stages.contains(&self.stage).then_some(()).ok_or_else(|| {
            Failure::invalid(format_args!(
                "it needs an ID that {needed}, and this one's stage is {:?}",
                self.stage
            ))
        })
    }

    pub fn endpoint(&self) -> Result<Cid> {
        self.cid.map(|cid| Cid { cid }).ok_or_else(|| Failure::invalid("the ID has no connection"))
    }

    pub fn bound_port(&self) -> Result<IpPort> {
        self.port.ok_or_else(no_device)
    }
}

fn no_device() -> Failure {
    Failure::invalid("the ID has no device yet; bind it to an address, or resolve one")
}

/// The channel, or a new one for an ID whose calls wait.
fn channel_or_own(channel: Option<Handle<EventChannel>>) -> Result<Arc<EventChannel>> {
    let own = || EventChannel::create().map(|own| (own.share(), own.release()).0);
    channel.map_or_else(own, |channel| Ok(channel.share()))
}

impl Id {
    pub fn create(
        given_channel: Option<Handle<EventChannel>>,
        context: usize,
        ps: u32,
        qp_type: u32,
    ) -> Result<Handle<Self>> {
        if ![RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB].contains(&ps) {
            return Err(Failure::not_offered(format_args!("the port space {ps:#x}")));
        }
        let channel = channel_or_own(given_channel)?;
        let (driver, seen) = (channel.driver, Some(Handle::of(&channel)));
        let c = rdma_cm_id {
            channel: seen.into(),
            context: context.into(),
            ps,
            qp_type: qp_type.into(),
            ..Default::default()
        };
        let state = State {
            stage: Stage::Idle,
            channel,
            is_synchronous: given_channel.is_none(),
            cid: None,
            local: None,
            peer: None,
            reservation: None,
            port: None,
            default_pd: None,
            path: PathRecord::default(),
            options: Options::default(),
            backlog: 0,
            qp_template: None,
            outgoing: None,
            question: None,
            refusals: 0,
            offered_depth: 0,
            connected_qp: 0,
            groups: Vec::new(),
        };
        let (acknowledgements, path_rec) = Default::default();
        Ok(Handle::new(Self { c, driver, state: Mutex::new(state), acknowledgements, path_rec }))
    }

    /// The ID for a request that a listen has got.
    pub fn child(&self, state: &State) -> Result<Handle<Self>> {
        let channel = (!state.is_synchronous).then(|| Handle::of(&state.channel));
        Self::create(channel, self.c.context.get(), self.c.ps, self.c.qp_type.get())
            .inspect(|child| child.state.lock().options = state.options)
    }

    pub fn file(&self) -> Result<&'static File> {
        self.driver.file()
    }

    pub fn is_datagram(&self) -> bool {
        self.c.qp_type.get() == IBV_QPT_UD
    }

    pub fn service_id(&self, port: u16) -> u64 {
        u64::from(self.c.ps) << 16 | u64::from(port)
    }

    pub fn context(&self) -> Result<Handle<Context>> {
        self.c.verbs.get().ok_or_else(no_device)
    }

    pub fn set_port(&self, state: &mut State, port: IpPort) -> Result<()> {
        let context = devices::context(port.adapter)?;
        let sgid = context.port(port.number.get().into())?.gids.first().map_or([0; _], |gid| gid.0);
        self.c.gids.set(rdma_ib_addr {
            sgid: ibv_gid(sgid),
            pkey: port.pkey.to_be(),
            ..self.c.gids.get()
        });
        let default_pd = state.default_pd.insert(DefaultPd::of(context)?).0;
        self.c.pd.set(self.c.pd.get().or(Some(default_pd)));
        self.c.verbs.set(Some(context));
        self.c.port_num.set(port.number.get());
        state.port = Some(port);
        Ok(())
    }

    pub fn set_addresses(&self, state: &mut State, local: SocketAddr, peer: Option<SocketAddr>) {
        self.c.source.set(local.into());
        self.c.destination.set(peer.map(Into::into).unwrap_or_default());
        (state.local, state.peer) = (Some(local), peer);
    }

    /// Shows the program the path.
    pub fn publish_path(&self, path: &PathRecord) {
        let (sgid, dgid, pkey) =
            (ibv_gid(path.sgid.0), ibv_gid(path.dgid.0), path.pkey.get().to_be());
        self.c.gids.set(rdma_ib_addr { sgid, dgid, pkey });
        self.path_rec.set(ibv_sa_path_rec {
            dgid,
            sgid,
            dlid: path.dlid.get().to_be(),
            slid: path.slid.get().to_be(),
            flow_label: path.flow_label().to_be(),
            hop_limit: path.hop_limit(),
            traffic_class: path.traffic_class,
            reversible: 1,
            numb_path: 1,
            pkey,
            sl: path.service_level(),
            mtu_selector: path.mtu.selector() as u8,
            mtu: path.mtu.value(),
            rate_selector: path.rate.selector() as u8,
            rate: path.rate.value(),
            packet_life_time_selector: path.packet_life.selector() as u8,
            packet_life_time: path.packet_life.value(),
            ..Default::default()
        });
        self.c.path_rec.set((&raw const self.path_rec).expose_provenance());
        self.c.num_paths.set(1);
    }

    pub fn notify(this: Handle<Self>, state: &State, notice: Notice) {
        state.channel.queue.push(&this.acknowledgements, (this.share(), notice));
    }

    /// A call that has waited leaves its event in the ID until the next one.
    pub fn acknowledge_last(&self) {
        Handle::from_address(self.c.event.get()).into_iter().for_each(Event::acknowledge);
        self.c.event.set(0);
    }

    /// Rejects or disconnects whatever it has, and waits until the program has acknowledged its events.
    pub fn destroy(this: Handle<Self>) -> Result<()> {
        let file = this.file()?;
        let mut state = this.state.lock();
        state.stage = Stage::Destroyed;
        (state.reservation, state.default_pd, state.groups) = (None, None, Vec::new());
        state.cid.take().inspect(|&cid| inbox::close(file, cid));
        for (_, notice) in state.channel.queue.withdraw(&this.acknowledgements) {
            if let Notice::Message(message) = notice {
                inbox::close(file, message.new_cid);
            }
        }
        drop(state);
        this.acknowledge_last();
        this.acknowledgements.wait("rdma_destroy_id");
        this.release();
        Ok(())
    }
}

pub extern "C" fn rdma_create_id(
    channel: Option<Handle<EventChannel>>,
    id: Out<Handle<Id>>,
    context: usize,
    ps: u32,
) -> i32 {
    let qp_type = if ps == RDMA_PS_UDP { IBV_QPT_UD } else { IBV_QPT_RC };
    call::minus_one("rdma_create_id", || {
        id.places(1).and_then(|_| id.set(Id::create(channel, context, ps, qp_type)?))
    })
}

pub extern "C" fn rdma_destroy_id(id: Option<Handle<Id>>) -> i32 {
    call::minus_one("rdma_destroy_id", || Id::destroy(given(id, "id")?))
}

/// Its waiting events move with it. As on Linux, it waits until those of the old channel are acknowledged.
pub extern "C" fn rdma_migrate_id(
    id: Option<Handle<Id>>,
    channel: Option<Handle<EventChannel>>,
) -> i32 {
    const NAME: &str = "rdma_migrate_id";
    call::minus_one(NAME, || {
        let (id, new) = (given(id, "id")?, channel_or_own(channel)?);
        let mut state = id.state.lock();
        // What comes during the wait is kept from the program, so that it cannot prolong that.
        let held = channel_or_own(None)?;
        let waiting = state.channel.queue.withdraw(&id.acknowledgements);
        waiting.into_iter().for_each(|event| held.queue.push(&id.acknowledgements, event));
        state.channel = held;
        drop(state);
        id.acknowledge_last();
        id.acknowledgements.wait(NAME);
        let mut state = id.state.lock();
        id.c.channel.set(Some(Handle::of(&new)));
        let waiting = state.channel.queue.withdraw(&id.acknowledgements);
        waiting.into_iter().for_each(|event| new.queue.push(&id.acknowledgements, event));
        (state.channel, state.is_synchronous) = (new, channel.is_none());
        Ok(())
    })
}

pub extern "C" fn rdma_set_option(
    id: Option<Handle<Id>>,
    level: i32,
    name: i32,
    value: Array<u8>,
    length: usize,
) -> i32 {
    call::minus_one("rdma_set_option", || {
        let options = &mut given(id, "id")?.get().state.lock().options;
        let is_set = |flag: &[u8]| flag.iter().any(|&byte| byte != 0);
        match (level, name, value.first(length)?) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[value]) => options.type_of_service = Some(value),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[value @ ..32]) => {
                options.ack_timeout = Some(value)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, flag @ [_, _, _, _]) => {
                options.reuses_address = is_set(flag)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, flag @ [_, _, _, _]) => {
                options.has_one_family = is_set(flag)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS..=RDMA_OPTION_ID_ACK_TIMEOUT, _) => {
                return Err(Failure::invalid("the option's size or value is wrong"));
            }
            _ => {
                return Err(Failure::not_offered(format_args!(
                    "the option {name} of level {level}"
                )));
            }
        }
        Ok(())
    })
}

pub extern "C" fn rdma_get_src_port(id: Option<Handle<Id>>) -> u16 {
    id.map_or(0, |id| id.c.source.get().port())
}

pub extern "C" fn rdma_get_dst_port(id: Option<Handle<Id>>) -> u16 {
    id.map_or(0, |id| id.c.destination.get().port())
}
