//! The lines about an adapter.

use ibal::diagnostics::text;
use ibal::{Atomicity, Attributes, CaFeatures};

use super::fields::Fields;

/// Mellanox and Voltaire, whose drivers end the attributes with a board ID and a description of the uplink.
const VENDORS_WITH_BOARD_DATA: [u32; 2] = [0x02c9, 0x08f1];
const BOARD_ID_SIZE: usize = 64;
const UPLINK_SIZE: usize = 40;

pub fn fields(index: usize, attributes: &Attributes, verbose: bool) -> Fields {
    let ca = &attributes.ca;
    let has_board_data = VENDORS_WITH_BOARD_DATA.contains(&ca.vend_id);
    let board = attributes.vendor_data.split_last_chunk::<UPLINK_SIZE>().filter(|_| has_board_data);

    let mut fields = Fields::default();
    fields.decimal("hca_idx", index as u64);
    if let Some((_, uplink)) = board {
        add_uplink(&mut fields, uplink);
    }
    fields.hex4("vendor_id", ca.vend_id);
    fields.decimal("vendor_part_id", ca.dev_id);
    fields.hex("hw_ver", ca.revision);
    let [major, minor, build] = [32, 16, 0].map(|shift| (ca.fw_ver >> shift) as u16);
    fields.text("fw_ver", format_args!("{major}.{minor:02}.{build:04}"));
    if let Some(id) = board.and_then(|(before, _)| before.last_chunk::<BOARD_ID_SIZE>()) {
        fields.text("PSID", text(id).escape_debug());
    }
    fields.text("node_guid", ca.guid);
    fields.decimal("num_phys_ports", attributes.ports.len() as u64);
    if verbose {
        add_limits(&mut fields, attributes);
    }
    fields
}

/// Decodes `uplink_info_t`.
fn add_uplink(fields: &mut Fields, uplink: &[u8; UPLINK_SIZE]) {
    let [bus, _, capabilities, speed, width, ..] = *uplink;
    let megahertz = if capabilities == 2 { 133 } else { 66 };
    let description = match bus {
        1 => format!("BUS=PCI, CAPS={megahertz} MHz"),
        2 => format!("BUS=PCI_X, CAPS={megahertz} MHz"),
        3 => {
            let speed = ["2.5 Gbps", "5.0 Gbps"]
                .get(usize::from(speed).wrapping_sub(1))
                .unwrap_or(&"unknown");
            let best = if capabilities & 1 != 0 { "2.5" } else { "5" };
            format!("BUS=PCI_E, SPEED={speed}, WIDTH=x{width}, CAPS={best}*x{}", capabilities >> 2)
        }
        _ => format!("BUS=UNRECOGNIZED ({bus})"),
    };
    fields.text("uplink", format_args!("{{{description}}}"));

    let words = uplink.as_chunks().0;
    let [valid, enabled, masked, supported, granted] =
        [2, 3, 4, 5, 6].map(|word| u32::from_le_bytes(words[word]));
    if valid != 0 {
        let masked = if masked != 0 { 'Y' } else { 'N' };
        fields.text("MSI-X", format_args!("{{ENABLED={enabled}, SUPPORTED={supported}, GRANTED={granted}, ALL_MASKED={masked}}}"));
    }
}

fn add_limits(fields: &mut Fields, attributes: &Attributes) {
    let ca = &attributes.ca;
    fields.text(
        "sys_image_guid",
        ca.system_image_guid.map_or("0000:0000:0000:0000".into(), |guid| guid.to_string()),
    );
    let limits: [(_, u64); _] = [
        ("max_num_qp", ca.max_qps.into()),
        ("max_qp_ous_wr", ca.max_wrs.into()),
        ("max_num_sg_ent", ca.max_sges.into()),
        ("max_num_sg_ent_rd", ca.max_rd_sges.into()),
        ("max_num_srq", ca.max_srq.into()),
        ("max_wqe_per_srq", ca.max_srq_wrs.into()),
        ("max_srq_sentries", ca.max_srq_sges.into()),
        ("max_num_cq", ca.max_cqs.into()),
        ("max_num_ent_cq", ca.max_cqes.into()),
        ("max_num_mr", ca.init_regions.into()),
        ("max_mr_size", ca.init_region_size),
        ("max_pd_num", ca.max_pds.into()),
        ("page_size_cap", attributes.page_sizes.iter().max().map_or(0, |&size| size.into())),
        ("local_ca_ack_delay", ca.local_ack_delay.into()),
        ("max_qp_ous_rd_atom", ca.max_qp_resp_res.into()),
        ("max_res_rd_atom", ca.max_resp_res.into()),
        ("max_qp_init_rd_atom", ca.max_qp_init_depth.into()),
        ("max_mw_num", ca.init_windows.into()),
        ("max_raw_ipv6_qp", ca.max_ipv6_qps.into()),
        ("max_raw_ethy_qp", ca.max_ether_qps.into()),
        ("max_mcast_grp_num", ca.max_mcast_grps.into()),
        ("max_mcast_qp_attach_num", ca.max_qps_per_mcast_grp.into()),
        ("max_ah_num", ca.max_addr_handles),
        ("max_num_fmr", ca.max_fmr.into()),
        ("max_num_map_per_fmr", ca.max_map_per_fmr.into()),
        // The interface has no reliable datagram service, which these four describe.
        ("max_ee_num", 0),
        ("max_rdd_num", 0),
        ("max_ee_ous_rd_atom", 0),
        ("max_ee_init_rd_atom", 0),
    ];
    for (key, limit) in limits {
        fields.hex(key, limit);
    }
    let atomicity = match ca.atomicity {
        Atomicity::None => "NONE",
        Atomicity::Local => "LOCAL",
        Atomicity::Global => "GLOBAL",
    };
    fields.text("atomic_cap", atomicity);
    for (key, feature) in [
        ("srq_resize_supported", CaFeatures::MODIFY_SRQ_DEPTH),
        ("modify_wr_depth", CaFeatures::MODIFY_WR_DEPTH),
        ("modify_srq_depth", CaFeatures::MODIFY_SRQ_DEPTH),
        ("change_primary_port", CaFeatures::CHANGE_PRIMARY_PORT),
        ("av_port_check", CaFeatures::AV_PORT_CHECK),
        ("init_type_support", CaFeatures::INIT_TYPE),
        ("shutdown_port", CaFeatures::SHUTDOWN_PORT),
    ] {
        fields.add(key, u8::from(ca.features.contains(feature)), ca.features.contains(feature));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_express_uplink_is_decoded_with_its_interrupts() {
        let mut uplink = [0; UPLINK_SIZE];
        uplink[..5].copy_from_slice(&[3, 0, 8 << 2 | 2, 2, 4]);
        (uplink[8], uplink[12], uplink[20], uplink[24]) = (1, 1, 128, 18);
        let mut fields = Fields::default();
        add_uplink(&mut fields, &uplink);
        assert_eq!(fields.json()["uplink"], "{BUS=PCI_E, SPEED=5.0 Gbps, WIDTH=x4, CAPS=5*x8}");
        assert_eq!(fields.json()["MSI-X"], "{ENABLED=1, SUPPORTED=128, GRANTED=18, ALL_MASKED=N}");
    }
}
