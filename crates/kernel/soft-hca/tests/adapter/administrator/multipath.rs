//! GetMulti, and the RMPP segment that carries it.

use super::*;

const COUNTS: u64 = MultiPathRecord::SOURCE_COUNT | MultiPathRecord::DESTINATION_COUNT;

fn request(mask: u64, most: u8, sources: &[Gid], destinations: &[Gid]) -> SaMad {
    let mut record = MultiPathRecord::default();
    (record.source_count, record.destination_count) =
        (sources.len() as u8, destinations.len() as u8);
    record.path[5] = most;
    record.gids.iter_mut().zip(sources.iter().chain(destinations)).for_each(|(to, gid)| *to = *gid);
    let mut mad = SaMad::request(Method::GET_MULTI, mask, &record);
    mad.rmpp = RmppHeader::new(Kind::DATA, flags::FIRST | flags::LAST, 1, 220);
    mad
}

/// The LIDs at the ends of each path, or the status.
fn ask(client: &Client<'_>, request: &SaMad) -> Result<Vec<(u16, u16)>, u16> {
    let ack = client.exchange(request);
    assert_eq!(
        (ack.header.method, ack.rmpp),
        (Method::GET_MULTI_RESPONSE, RmppHeader::new(Kind::ACK, 0, 1, 1))
    );
    let first: SaMad = *client.0.receive().view();
    assert_eq!(
        (first.header.method, first.header.attribute_id.get()),
        (ack.header.method, PathRecord::ID)
    );
    if first.header.status != 0 {
        return Err(first.header.status.get());
    }
    let paths = client.collect_from::<PathRecord>(first);
    Ok(paths.iter().map(|path| (path.slid.get(), path.dlid.get())).collect())
}

#[test]
fn each_source_gets_a_path_to_each_destination_up_to_the_count() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let client = Client::new(&host);
    let gids =
        [(0, 1), (0, 2), (1, 1), (1, 2)].map(|(adapter, port)| subnet.host(adapter, port).gid());
    let (all, counted) = ([(2, 4), (2, 5), (3, 4), (3, 5)], COUNTS | MultiPathRecord::PATH_COUNT);
    for (mask, most, paths) in [
        (COUNTS, 0, &all[..]),
        (counted, 3, &all[..3]),
        (counted, 2, &[(2, 4), (3, 5)]),
        (counted, 0, &[]),
    ] {
        assert_eq!(ask(&client, &request(mask, most, &gids[..2], &gids[2..])).unwrap(), paths);
    }
}

#[test]
fn a_query_for_several_paths_is_refused_with_the_statuses_of_opensm() {
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let (client, here) = (Client::new(&host), [host.gid()]);
    let mtu = 3 << 10;
    for (mask, sources, destinations, status) in [
        (MultiPathRecord::SOURCE_COUNT, &here[..], &here[..], INSUFFICIENT_COMPONENTS),
        (COUNTS | MultiPathRecord::SERVICE_ID_LOW, &here, &here, INSUFFICIENT_COMPONENTS),
        (COUNTS | mtu, &here, &here, INVALID_REQUEST),
        (COUNTS, &here, &[], INVALID_REQUEST),
        (COUNTS, &here, &[host.gid(); 11], INVALID_REQUEST),
        (COUNTS, &[host.gid(); 255], &here, INVALID_REQUEST),
        (COUNTS, &here, &[BROADCAST], INVALID_GID),
        (COUNTS, &[Gid::default()], &here, INVALID_GID),
    ] {
        assert_eq!(ask(&client, &request(mask, 0, sources, destinations)), Err(status), "{mask:x}");
    }
    let plain = SaMad { rmpp: RmppHeader::default(), ..request(COUNTS, 0, &here, &here) };
    assert_eq!(client.exchange(&plain).header.status, INVALID_REQUEST);
}

#[test]
fn a_request_that_is_not_one_whole_segment_is_stopped_or_aborted() {
    use rmpp::Status;
    let subnet = Subnet::start();
    let host = subnet.host(0, 1);
    let (client, here) = (Client::new(&host), [host.gid()]);
    let good = request(COUNTS, 0, &here, &here);
    let data = |position, number, length| RmppHeader::new(Kind::DATA, position, number, length);
    for (rmpp, kind, status) in [
        (data(flags::FIRST, 1, 440), Kind::STOP, Status::RESOURCES_EXHAUSTED),
        (data(flags::LAST, 2, 220), Kind::ABORT, Status::BAD_SEGMENT),
        (data(flags::FIRST | flags::LAST, 1, 221), Kind::ABORT, Status::BAD_LENGTH),
        (good.rmpp.with(|it| it.version = 2), Kind::ABORT, Status::UNSUPPORTED_VERSION),
        (good.rmpp.with(|it| it.status = Status(1)), Kind::ABORT, Status::BAD_STATUS),
    ] {
        let signal = client.exchange(&SaMad { rmpp, ..good }).rmpp;
        assert_eq!((signal.kind, signal.status), (kind, status));
        assert_eq!(client.unread(), []);
    }
}
