//! Registering ranges that a safe program could not name.

use ibal::diagnostics::ObjectType;
use ibal::{Access, Status};
use ibal_abi::raw;
use ibal_abi::request::*;
use system_tests::on_each_adapter;

use crate::{BAD_ADDRESSES, READ_ONLY, address};

fn range(vaddr: u64, length: u64, access: Access) -> raw::MrCreate {
    raw::MrCreate { vaddr, length, access_ctrl: access.bits(), ..Default::default() }
}

#[test]
fn a_bad_or_wrapping_range_gets_a_status_and_leaves_a_region_as_it_was() {
    on_each_adapter(|bed| {
        let client = bed.client();
        let o = client.objects();
        let before = client.verb::<QueryMr>(&QueryMrIn { h_mr: o.h_mr }).unwrap();
        let misplaced = BAD_ADDRESSES.map(|vaddr| range(vaddr, 4096, Access::empty()));
        let too_long = [0, 1 << 40, 1 << 63, u64::MAX, o.memory.address().wrapping_neg() + 8];
        for mem_create in misplaced
            .into_iter()
            .chain(too_long.map(|length| range(o.memory.address(), length, Access::empty())))
        {
            assert!(
                client.verb::<RegMr>(&RegMrIn { h_pd: o.h_pd, mem_create }).is_err(),
                "{mem_create:x?}"
            );
            let change = ModifyMrIn {
                h_mr: o.h_mr,
                mem_mod_mask: raw::MR_MOD_ADDR,
                mem_create,
                ..Default::default()
            };
            assert!(client.verb::<ModifyMr>(&change).is_err(), "{mem_create:x?}");
        }
        assert_eq!(client.verb::<QueryMr>(&QueryMrIn { h_mr: o.h_mr }), Ok(before));
        assert_eq!(bed.count(ObjectType::Mr), 1);
    });
}

#[test]
fn read_only_memory_never_becomes_writable() {
    on_each_adapter(|bed| {
        let client = bed.client();
        let h_pd = client.objects().h_pd;
        let vaddr = address(&READ_ONLY);
        let register = |access| {
            client.verb::<RegMr>(&RegMrIn { h_pd, mem_create: range(vaddr, 4096, access) })
        };
        assert_eq!(register(Access::LOCAL_WRITE), Err(Status::InvalidPermission));

        let h_mr = register(Access::RDMA_READ).unwrap().h_mr;
        let mem_create = range(vaddr, 4096, Access::LOCAL_WRITE);
        for mem_mod_mask in [raw::MR_MOD_ACCESS, raw::MR_MOD_ACCESS | raw::MR_MOD_ADDR] {
            let change = ModifyMrIn { h_mr, mem_mod_mask, mem_create, ..Default::default() };
            assert_eq!(client.verb::<ModifyMr>(&change), Err(Status::InvalidPermission));
        }
        let shared = RegSharedIn {
            h_mr,
            h_pd,
            access_ctrl: mem_create.access_ctrl,
            vaddr,
            ..Default::default()
        };
        assert_eq!(client.verb::<RegShared>(&shared), Err(Status::InvalidPermission));
    });
}

#[test]
fn a_writable_region_cannot_be_moved_onto_read_only_memory() {
    on_each_adapter(|bed| {
        let client = bed.client();
        // The access field is not in the mask, so the region keeps its right to write.
        let mem_create = range(address(&READ_ONLY), 4096, Access::empty());
        let change = ModifyMrIn {
            h_mr: client.objects().h_mr,
            mem_mod_mask: raw::MR_MOD_ADDR,
            mem_create,
            ..Default::default()
        };
        assert_eq!(client.verb::<ModifyMr>(&change), Err(Status::InvalidPermission));
    });
}
