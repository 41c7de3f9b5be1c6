//! Regions and windows.

use ibal::CompletionStatus::{self, MemWindowBindErr, RemAccessErr, Success};
use ibal::{Access, Buffer, CompletionType, Payload, RegionChange, RemoteAddress, Status, Work};
use system_tests::{ALL_ACCESS, Node, connect, on_each_adapter, refusal};

/// Writes four bytes from `a` to `b` over a new connection, and says how that ended.
fn write(a: &Node, b: &Node, to: RemoteAddress, bytes: &[u8; 4]) -> CompletionStatus {
    let (near, _far) = connect(a, b);
    near.post(Work::write(1, Payload::Inline(bytes), to)).unwrap();
    a.completion().status
}

#[test]
fn a_region_reports_its_attributes_and_needs_local_write_for_remote_write() {
    on_each_adapter(|bed| {
        let (a, _) = bed.nodes();
        let attr = a.memory.query().unwrap();
        assert_eq!(
            (attr.address, attr.length as usize, attr.access, attr.keys),
            (a.memory.address(), a.memory.len(), ALL_ACCESS, a.memory.keys())
        );
        for access in [Access::RDMA_WRITE, Access::ATOMIC] {
            assert_eq!(refusal(a.pd.register(8, access)), Status::InvalidPermission);
        }
    });
}

#[test]
fn reregistering_changes_rights_memory_and_domain() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let mut region = b.pd.register(4, Access::LOCAL_WRITE).unwrap();
        assert_eq!(write(&a, &b, region.remote(0), b"none"), RemAccessErr);
        region.reregister(RegionChange { access: Some(ALL_ACCESS), ..Default::default() }).unwrap();
        assert_eq!(write(&a, &b, region.remote(0), b"once"), Success);

        let (old_memory, old_address, buffer) =
            (Buffer::clone(&region), region.remote(0), Buffer::new(8).unwrap());
        region.reregister(RegionChange { buffer: Some(&buffer), ..Default::default() }).unwrap();
        assert_eq!(write(&a, &b, old_address, b"late"), RemAccessErr);
        assert_eq!(write(&a, &b, region.remote(4), b"next"), Success);
        assert_eq!((old_memory.to_vec(..), buffer.to_vec(4..)), (b"once".into(), b"next".into()));

        let other = b.adapter.alloc_pd().unwrap();
        region.reregister(RegionChange { pd: Some(&other), ..Default::default() }).unwrap();
        assert_eq!(write(&a, &b, region.remote(0), b"away"), RemAccessErr);
        b.pd.destroy().unwrap();
        region.query().unwrap();
        other.destroy().unwrap();
        assert_eq!(refusal(region.query()), Status::InvalidMrHandle);
    });
}

#[test]
fn a_shared_region_has_the_same_pages_and_outlives_its_source() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let source = b.adapter.alloc_pd().unwrap().register(4, Access::LOCAL_WRITE).unwrap();
        let (shared, memory) =
            (b.pd.register_shared(&source, ALL_ACCESS).unwrap(), Buffer::clone(&source));
        assert_ne!(shared.keys().rkey, source.keys().rkey);
        drop(source);
        assert_eq!(write(&a, &b, shared.remote(0), b"both"), Success);
        assert_eq!(memory.to_vec(..), b"both");
    });
}

#[test]
fn a_window_opens_one_range_under_a_key_that_each_binding_replaces() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (_near, far) = connect(&a, &b);
        let (region, window) = (
            b.pd.register(100, Access::LOCAL_WRITE | Access::MW_BIND).unwrap(),
            b.pd.create_mw().unwrap(),
        );
        let bind = |range, access| {
            let remote = far.bind(7, &window, &region, range, access).unwrap();
            assert_eq!(
                (b.success(7).kind, window.rkey().unwrap()),
                (CompletionType::MwBind, remote.rkey)
            );
            remote
        };
        let first = bind(10..14, Access::RDMA_WRITE);
        assert_eq!(write(&a, &b, first, b"open"), Success);
        for address in [first.address - 1, first.address + 1] {
            assert_eq!(write(&a, &b, RemoteAddress { address, ..first }, b"wide"), RemAccessErr);
        }
        let second = bind(10..14, Access::RDMA_READ);
        assert_eq!([first, second].map(|remote| write(&a, &b, remote, b"shut")), [RemAccessErr; 2]);
        let third = bind(10..14, Access::RDMA_WRITE);
        bind(0..0, Access::empty());
        assert_eq!(write(&a, &b, third, b"gone"), RemAccessErr);
        assert_eq!(region.to_vec(9..15), b"\0open\0");
    });
}

#[test]
fn a_window_cannot_give_more_than_its_region_allows() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let window = b.pd.create_mw().unwrap();
        let elsewhere = b.adapter.alloc_pd().unwrap().register(8, ALL_ACCESS).unwrap();
        for region in [
            b.pd.register(8, Access::LOCAL_WRITE).unwrap(),
            b.pd.register(8, Access::MW_BIND).unwrap(),
            elsewhere,
        ] {
            let (_near, far) = connect(&a, &b);
            // An adapter may refuse the request when it is posted or when it runs.
            if let Ok(remote) = far.bind(7, &window, &region, .., Access::RDMA_WRITE) {
                b.expect(7, MemWindowBindErr);
                assert_eq!(write(&a, &b, remote, b"deny"), RemAccessErr);
            }
        }
    });
}

#[test]
fn a_bound_window_pins_its_region() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (_near, far) = connect(&a, &b);
        let (mut region, window) =
            (b.pd.register(4, ALL_ACCESS).unwrap(), b.pd.create_mw().unwrap());
        let remote = far.bind(7, &window, &region, .., Access::RDMA_WRITE).unwrap();
        b.success(7);
        let change = RegionChange { access: Some(Access::empty()), ..Default::default() };
        assert_eq!(refusal(region.reregister(change)), Status::ResourceBusy);
        let memory = Buffer::clone(&region);
        drop(region);
        assert_eq!((write(&a, &b, remote, b"kept"), memory.to_vec(..)), (Success, b"kept".into()));
        drop(window);
        assert_eq!(write(&a, &b, remote, b"gone"), RemAccessErr);
        assert_eq!(bed.count(ibal::diagnostics::ObjectType::Mr), 2);
    });
}
