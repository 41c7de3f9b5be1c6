//! The members for the adapter, protection domains and address vectors.

use std::sync::Arc;

use complib_kmode::host::passive;
use ibal_abi::attr_block::{Block, port_offset};
use ibal_abi::raw;
use verbs::{AvAttr, DatagramSource, PdType, Status};

use crate::Misbehaviour;
use crate::call::{Call, Outcome};
use crate::events::Callbacks;
use crate::objects::{Kind, Object, USER_CA};

pub fn open(call: &Call<'_>) -> Outcome {
    let adapter = &call.hca.adapter;
    if u64::from_be(call.word(0)) != adapter.guid().get() {
        return Err(Status::NotFound.into());
    } else if call.hca.objects.adapter().is_some() {
        return Err(Status::ResourceBusy.into());
    }
    let (listener, sink) =
        call.listen(Callbacks { event: call.word(1), context: call.word(2), completion: 0 })?;
    adapter.attach(passive(), sink)?;
    call.publish(3, Kind::Ca(adapter.open(passive(), None)?), Vec::new(), listener)
}

pub fn open_for_user(call: &Call<'_>) -> Outcome {
    let adapter = call.object(0)?;
    adapter.ca(call)?;
    if call.word(2) == 0 {
        return Err(call.breach("without vendor data"));
    }
    call.vendor_data(2)?;
    call.publish(3, Kind::UserCa(adapter), vec![call.word(0)], None)
}

pub fn close_for_user(call: &Call<'_>) -> Outcome {
    call.object(0)?.ca(call)?;
    call.destroy(&*call.object(1)?, USER_CA)
}

/// The adapter behind the first argument, which is a user context exactly if there is vendor data.
pub fn parent_adapter(call: &Call<'_>, vendor_data: usize) -> Outcome<Arc<Object>> {
    let parent = call.object(0)?;
    call.vendor_data(vendor_data)?;
    if call.word(vendor_data) == 0 { Ok(parent) } else { parent.user_context(call).cloned() }
}

pub fn query(call: &Call<'_>) -> Outcome {
    call.object(0)?.ca(call)?;
    let (attributes, misbehaviours) =
        (call.hca.adapter.query(passive(), None)?, call.hca.misbehaviours());
    let verbs::Attributes { ca, page_sizes, ports, .. } = &attributes;
    let block = Block { ca, page_sizes, ports, vendor_data: crate::BOARD_DATA };
    let (address, capacity) = (call.word(1), call.input::<u32>(2)? as usize);
    let claimed = misbehaviours.iter().find_map(|misbehaviour| match misbehaviour {
        Misbehaviour::AttributeSize(size) => Some(*size),
        _ => None,
    });
    call.output(2, &claimed.unwrap_or(block.size() as u32))?;
    if address == 0 || capacity < block.size() {
        return Err(Status::InsufficientMemory.into());
    }
    let mut bytes = vec![0; block.size()];
    block.write(address, &mut bytes)?;
    call.output(1, &bytes[..])?;
    for misbehaviour in misbehaviours {
        match misbehaviour {
            Misbehaviour::Attributes(change) => edit(call, address, change)?,
            Misbehaviour::PortAttributes(change) => {
                (0..ports.len())
                    .try_for_each(|port| edit(call, address + port_offset(port) as u64, change))?;
            }
            _ => {}
        }
    }
    call.vendor_data(3)
}

fn edit<T>(call: &Call<'_>, address: u64, change: fn(&mut T)) -> Outcome
where
    T: zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable,
{
    let mut value = call.cpu.read(address)?;
    change(&mut value);
    Ok(call.cpu.write(address, &value)?)
}

pub fn modify(call: &Call<'_>) -> Outcome {
    call.object(0)?.ca(call)?;
    let change = call.input::<raw::PortAttrMod>(3)?.with_mask(call.number(2))?;
    Ok(call.hca.adapter.modify_port(passive(), call.check_port(call.word(1) as u8)?, &change)?)
}

/// Like mlx4, this leaves SMInfo to the subnet manager, succeeds whether or not it answers, and
/// always sets the direction bit of a directed route.
pub fn local_mad(call: &Call<'_>) -> Outcome {
    const SUBNET: u8 = 0x01;
    const SUBNET_DIRECTED: u8 = 0x81;
    const SM_INFO: [u8; 2] = [0x00, 0x20];
    call.object(0)?.ca(call)?;
    let route = (call.word(2) != 0).then(|| call.input::<raw::AvAttr>(2)).transpose()?;
    let source = route.map(|route| DatagramSource {
        remote_lid: route.dlid.get(),
        remote_sl: route.sl,
        path_bits: route.path_bits,
        ..Default::default()
    });
    let (port, mut response) = (call.check_port(call.word(1) as u8)?, [0; 256]);
    let request: [u8; 256] = call.input(3)?;
    let is_sm_info = matches!(request[1], SUBNET | SUBNET_DIRECTED) && request[16..18] == SM_INFO;
    if !is_sm_info
        && call.hca.adapter.local_mad(passive(), port, source.as_ref(), &request, &mut response)?
    {
        call.output(4, &response)?;
    }
    if request[1] == SUBNET_DIRECTED {
        let status = call.word(4) + 4;
        call.cpu.write(status, &(call.cpu.read::<u8>(status)? | 0x80))?;
    }
    Ok(())
}

/// The driver's one command reverses its buffer, and answers with `buf_info` as its status.
pub fn vendor_call(call: &Call<'_>) -> Outcome {
    call.object(0)?.user_context(call)?;
    call.vendor_data(4)?;
    let operation: raw::CiOp = call.input(3)?;
    let mut bytes = call.cpu.read_bytes(operation.p_buf, operation.buf_size as usize)?;
    bytes.reverse();
    call.cpu.write(operation.p_buf, &bytes[..])?;
    call.output(
        3,
        &raw::CiOp { status: operation.buf_info, num_bytes_ret: operation.buf_size, ..operation },
    )
}

pub fn allocate_pd(call: &Call<'_>) -> Outcome {
    let kind = PdType::from_raw(call.number(1)).ok_or(Status::InvalidParameter)?;
    let pd = parent_adapter(call, 3)?.ca(call)?.alloc_pd(passive(), kind, None)?;
    call.publish(2, Kind::Pd(pd), vec![call.word(0)], None)
}

fn route(call: &Call<'_>) -> Outcome<AvAttr> {
    let raw: raw::AvAttr = call.input(1)?;
    call.check_port(raw.port_num)?;
    Ok(AvAttr::try_from(&raw)?)
}

pub fn create_av(call: &Call<'_>) -> Outcome {
    call.vendor_data(3)?;
    let av = call.object(0)?.pd(call)?.create_av(&route(call)?, None)?;
    call.publish(2, Kind::Av(av), vec![call.word(0)], None)
}

pub fn query_av(call: &Call<'_>) -> Outcome {
    let object = call.object(0)?;
    call.output(1, &raw::AvAttr::from(&object.av(call)?.query(None)?))?;
    call.output(2, &object.parent())?;
    call.vendor_data(3)
}

pub fn modify_av(call: &Call<'_>) -> Outcome {
    call.vendor_data(2)?;
    Ok(call.object(0)?.av(call)?.modify(&route(call)?, None)?)
}
