//! Address handles, and the routes in them and in QPs.

use std::net::Ipv4Addr;
use std::sync::Arc;

use iba::Gid;
use iba::verbs::{AvAttr, GlobalRoute, Transport};
use ibal_abi::request::DestroyAv;
use ibal_sys::Av;
use zerocopy::transmute;

use super::attributes::gid_entry;
use super::context::{gone, port_number};
use super::{Context, Pd};
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::pointer::{Handle, Object, Out};

/// What precedes a received datagram.
type Grh = [u8; 40];

#[repr(C)]
pub struct Ah {
    c: ibv_ah,
    pd: Arc<Pd>,
    pub av: Av,
}

impl Object for Ah {}

/// Without the fields of a connection.
pub fn route_of(context: &Context, attr: &ibv_ah_attr) -> Result<AvAttr> {
    let port = context.port(attr.port_num.into())?;
    if attr.is_global == 0 && port.attr.transport == Transport::Ethernet {
        return Err(Failure::invalid(
            "a RoCE port needs is_global and a GID; most programs take `-g 0` or `-x 0`",
        ));
    }
    let global = |grh: ibv_global_route| -> Result<_> {
        let source = gid_entry(&port, grh.sgid_index.into())?;
        let ibv_global_route { traffic_class, flow_label, hop_limit, .. } = grh;
        Ok(GlobalRoute {
            traffic_class,
            flow_label,
            hop_limit,
            src_gid: Gid(source.gid.0),
            dest_gid: Gid(grh.dgid.0),
        })
    };
    Ok(AvAttr {
        sl: attr.sl,
        grh: (attr.is_global != 0).then(|| global(attr.grh)).transpose()?,
        static_rate: attr.static_rate,
        path_bits: attr.src_path_bits,
        ..AvAttr::new(port_number(attr.port_num)?, attr.dlid)
    })
}

/// A GID that the port does not have, such as a group's, stands for its first.
fn gid_index(context: &Context, port: u8, gid: Gid) -> Result<u8> {
    Ok(context.port(port.into())?.gids.iter().position(|&own| own == gid).unwrap_or(0) as u8)
}

pub fn ah_attr_of(context: &Context, route: &AvAttr) -> Result<ibv_ah_attr> {
    let global =
        |GlobalRoute { traffic_class, flow_label, hop_limit, src_gid, dest_gid }| -> Result<_> {
            let sgid_index = gid_index(context, route.port.get(), src_gid)?;
            Ok(ibv_global_route {
                dgid: ibv_gid(dest_gid.0),
                flow_label,
                sgid_index,
                hop_limit,
                traffic_class,
            })
        };
    Ok(ibv_ah_attr {
        grh: route.grh.map(global).transpose()?.unwrap_or_default(),
        dlid: route.dlid,
        sl: route.sl,
        src_path_bits: route.path_bits,
        static_rate: route.static_rate,
        is_global: route.grh.is_some().into(),
        port_num: route.port.get(),
    })
}

fn create(pd: Handle<Pd>, attr: &ibv_ah_attr) -> Result<Handle<Ah>> {
    let av = pd.context.file()?.create_av(pd.handle(), &route_of(&pd.context, attr)?)?;
    let c = ibv_ah {
        context: pd.c.context,
        pd: pd.address(),
        handle: pd.context.driver.router.new_handle(),
    };
    Ok(Handle::new(Ah { c, pd: pd.share(), av }))
}

pub extern "C" fn ibv_create_ah(
    pd: Option<Handle<Pd>>,
    attr: Option<&ibv_ah_attr>,
) -> Option<Handle<Ah>> {
    call::or_null("ibv_create_ah", || create(given(pd, "pd")?, given(attr, "attr")?))
}

pub extern "C" fn ibv_destroy_ah(ah: Option<Handle<Ah>>) -> i32 {
    call::errno("ibv_destroy_ah", || {
        given(ah, "ah")?.destroy("a list of requests", |ah| {
            gone(ah.pd.context.file()?.destroy::<DestroyAv>(ah.av.handle))
        })
    })
}

/// The way back to the sender of a datagram. Over IPv4 the header is in the second half of the GRH's place.
fn reply_route(context: &Context, port: u8, wc: &ibv_wc, grh: Option<&Grh>) -> Result<ibv_ah_attr> {
    let global = |grh: &Grh| {
        let (first, hop_limit) = (u32::from_be_bytes([grh[0], grh[1], grh[2], grh[3]]), grh[7]);
        if gid_entry(&context.port(port.into())?, 0)?.gid_type == IBV_GID_TYPE_ROCE_V2 {
            let [.., source, destination]: [[u8; 4]; 10] = transmute!(*grh);
            let [source, destination] = [source, destination].map(Ipv4Addr::from);
            let route = GlobalRoute::between(destination.into(), source.into());
            Ok(GlobalRoute { traffic_class: grh[21], hop_limit: grh[28], ..route })
        } else if first >> 28 == 6 {
            let iba::packet::Grh { sgid, dgid, .. } = transmute!(*grh);
            Ok(GlobalRoute {
                traffic_class: (first >> 20) as u8,
                flow_label: first & 0xf_ffff,
                hop_limit,
                ..GlobalRoute::between(dgid, sgid)
            })
        } else {
            Err(Failure::invalid("grh is not the start of the received datagram"))
        }
    };
    let grh = (wc.wc_flags & IBV_WC_GRH != 0).then(|| global(given(grh, "grh")?)).transpose()?;
    ah_attr_of(
        context,
        &AvAttr {
            sl: wc.sl,
            grh,
            path_bits: wc.dlid_path_bits,
            ..AvAttr::new(port_number(port)?, wc.slid)
        },
    )
}

pub extern "C" fn ibv_init_ah_from_wc(
    context: Option<Handle<Context>>,
    port: u8,
    wc: Option<&ibv_wc>,
    grh: Option<&Grh>,
    attr: Out<ibv_ah_attr>,
) -> i32 {
    call::minus_one("ibv_init_ah_from_wc", || {
        attr.set(reply_route(given(context, "context")?.get(), port, given(wc, "wc")?, grh)?)
    })
}

pub extern "C" fn ibv_create_ah_from_wc(
    pd: Option<Handle<Pd>>,
    wc: Option<&ibv_wc>,
    grh: Option<&Grh>,
    port: u8,
) -> Option<Handle<Ah>> {
    call::or_null("ibv_create_ah_from_wc", || {
        let pd = given(pd, "pd")?;
        create(pd, &reply_route(&pd.context, port, given(wc, "wc")?, grh)?)
    })
}
