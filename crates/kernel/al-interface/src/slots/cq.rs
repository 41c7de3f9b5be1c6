//! Completion queues.

use access_layer::resource::{Ca, Cq};
use al_abi::CqCreate;
use ibal_abi::raw::Wc;
use verbs::{Notify, Result, Status};

use super::events::{Completions, Events, QUEUE_BACKLOG};
use super::or_discard;
use crate::edge::Edge;
use crate::foreign::{Callback, Ptr, passive};
use crate::node::Node;

pub(crate) fn create(
    edge: &Edge,
    h_ca: u64,
    create: Ptr<CqCreate>,
    context: u64,
    event_cb: u64,
    h_cq: Ptr<u64>,
) -> Result<()> {
    let (ca, parent) = edge.find::<Ca>(h_ca)?;
    let (passive, wanted) = (passive()?, create.read()?);
    h_cq.required()?;
    let completions = match (Callback::at(wanted.pfn_comp_cb), wanted.h_wait_obj) {
        (Some(callback), 0) => Completions::Callback(callback),
        (None, event @ 1..) => Completions::Event(edge.host, event),
        _ => return Err(Status::InvalidSetting),
    };
    let node = Node::under(&parent, context)?;
    let events = Events::sink(&node, (event_cb, QUEUE_BACKLOG), Some(completions));
    let cq = ca.create_cq(passive, wanted.size, events, None)?;
    create.write(CqCreate { size: or_discard(passive, &cq, cq.size(passive, None))?, ..wanted });
    h_cq.write(Node::bind(&node, &cq));
    Ok(())
}

pub(crate) fn resize(edge: &Edge, h_cq: u64, size: Ptr<u32>) -> Result<()> {
    size.write(edge.lookup::<Cq>(h_cq)?.resize(passive()?, size.read()?, None)?);
    Ok(())
}

pub(crate) fn query(edge: &Edge, h_cq: u64, size: Ptr<u32>) -> Result<()> {
    size.write(edge.lookup::<Cq>(h_cq)?.size(passive()?, None)?);
    size.required()
}

pub(crate) fn arm(edge: &Edge, h_cq: u64, solicited: u32) -> Result<()> {
    let notify = if solicited == 0 { Notify::Next } else { Notify::Solicited };
    edge.lookup::<Cq>(h_cq)?.hold()?.arm(notify)
}

/// Moves entries from the list at `free` to the list at `done`, one for each completion.
pub(crate) fn poll(edge: &Edge, h_cq: u64, free: Ptr<u64>, done: Ptr<u64>) -> Result<()> {
    let cq = edge.lookup::<Cq>(h_cq)?;
    let cq = cq.hold()?;
    let (mut entry, mut link) = (Ptr::<Wc>::at(free.read()?), done);
    entry.required().and(done.required())?;
    done.write(0);
    let mut result = Err(Status::NotFound);
    while let Some(next) = entry.first_field::<u64>().get() {
        match cq.poll() {
            Ok(Some(completion)) => entry.write((&completion).into()),
            Ok(None) => break,
            // Entries that have been taken must reach the client. The next poll fails again.
            Err(status) => {
                result = result.or(Err(status));
                break;
            }
        }
        link.write(entry.address());
        (link, entry, result) = (entry.first_field(), Ptr::at(next), Ok(()));
    }
    free.write(entry.address());
    result
}
