//! `rdma_getaddrinfo`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use super::address::{decode, encode, family};
use crate::abi::*;
use crate::call::{self, Failure, Result};
use crate::os::{AF_INET6, EAI_NONAME, EAI_SERVICE};
use crate::pointer::{Array, Out, Str, allocate, free};

/// The address of a name. IPv4 comes first, since the RoCE port has only that.
fn look_up(node: &str, hints: &rdma_addrinfo) -> Option<IpAddr> {
    let all = match node.parse() {
        Ok(numeric) => vec![numeric],
        Err(_) if hints.ai_flags & RAI_NUMERICHOST != 0 => return None,
        Err(_) => (node, 0).to_socket_addrs().ok()?.map(|address| address.ip()).collect(),
    };
    let fits = |ip: &IpAddr| [0, family(*ip).into()].contains(&hints.ai_family);
    all.into_iter().filter(fits).min_by_key(IpAddr::is_ipv6)
}

/// The address that a node and a service name, or the code of `getaddrinfo`.
fn named(
    node: Option<&str>,
    service: Option<&str>,
    hints: &rdma_addrinfo,
) -> std::result::Result<SocketAddr, i32> {
    let port = service.map_or(Ok(0), |service| service.trim().parse()).or(Err(EAI_SERVICE))?;
    let ip = match (node, hints.ai_flags & RAI_PASSIVE != 0, hints.ai_family == i32::from(AF_INET6))
    {
        (Some(node), ..) => look_up(node, hints).ok_or(EAI_NONAME)?,
        (None, true, false) => Ipv4Addr::UNSPECIFIED.into(),
        (None, true, true) => Ipv6Addr::UNSPECIFIED.into(),
        (None, false, false) => Ipv4Addr::LOCALHOST.into(),
        (None, false, true) => Ipv6Addr::LOCALHOST.into(),
    };
    Ok(SocketAddr::new(ip, port))
}

fn answer(named: Option<SocketAddr>, hints: &rdma_addrinfo) -> Result<usize> {
    let hinted = |length: u32, address: usize| {
        decode(&Array::at(if length == 0 { 0 } else { address as u64 }))
    };
    let (source, destination) = (
        hinted(hints.ai_src_len, hints.ai_src_addr)?,
        hinted(hints.ai_dst_len, hints.ai_dst_addr)?,
    );
    let ends = if hints.ai_flags & RAI_PASSIVE != 0 {
        [named.or(source), destination]
    } else {
        [source, named.or(destination)]
    };
    let is_datagram = hints.ai_qp_type == IBV_QPT_UD
        || hints.ai_qp_type == 0 && hints.ai_port_space == RDMA_PS_UDP;
    let (qp_type, port_space) =
        if is_datagram { (IBV_QPT_UD, RDMA_PS_UDP) } else { (IBV_QPT_RC, RDMA_PS_TCP) };
    let [source, destination] = ends.map(|end| end.map(encode).unwrap_or_default());
    allocate(&[rdma_addrinfo {
        ai_flags: hints.ai_flags,
        ai_family: ends
            .iter()
            .flatten()
            .next()
            .map_or(hints.ai_family, |end| family(end.ip()).into()),
        ai_qp_type: if hints.ai_qp_type == 0 { qp_type } else { hints.ai_qp_type },
        ai_port_space: if hints.ai_port_space == 0 { port_space } else { hints.ai_port_space },
        ai_src_len: source.len() as u32,
        ai_dst_len: destination.len() as u32,
        ai_src_addr: allocate(&source)?,
        ai_dst_addr: allocate(&destination)?,
        ..Default::default()
    }])
}

/// As on Linux, a name that is not found gives the code of `getaddrinfo`, and any other failure -1.
pub extern "C" fn rdma_getaddrinfo(
    node: Str,
    service: Str,
    hints: Option<&rdma_addrinfo>,
    result: Out<usize>,
) -> i32 {
    let resolve = || {
        result.places(1)?;
        let [node, service] =
            [node, service].map(|text| text.get().map(|text| text.to_string_lossy()));
        let (has_name, given) =
            (node.is_some() || service.is_some(), hints.copied().unwrap_or_default());
        if !has_name && hints.is_none() {
            return Err(Failure::invalid("node, service and hints are all null"));
        }
        match has_name.then(|| named(node.as_deref(), service.as_deref(), &given)).transpose() {
            Ok(named) => result.set(answer(named, &given)?).map(|()| 0),
            Err(code) => Ok(code),
        }
    };
    call::run("rdma_getaddrinfo", resolve).unwrap_or(-1)
}

pub extern "C" fn rdma_freeaddrinfo(mut address: usize) {
    while let Ok(&[info]) =
        Array::<rdma_addrinfo>::at(address as u64).first(usize::from(address != 0))
    {
        [info.ai_src_addr, info.ai_dst_addr, address].into_iter().for_each(|block| free(block));
        address = info.ai_next;
    }
}
