//! Shared receive queues.

use access_layer::object::{Body, Users};
use access_layer::resource::{Pd, Srq};
use ibal_abi::raw::{AsyncEventRec, SrqAttr};
use verbs::{Result, Status};

use super::events::{Events, QUEUE_BACKLOG};
use crate::edge::Edge;
use crate::foreign::{Callback, DestroyMode, In, Out, passive};
use crate::node::{self, Node};

pub(crate) fn create(
    edge: &Edge,
    h_pd: u64,
    attr: In<SrqAttr>,
    context: u64,
    event_cb: Option<Callback<AsyncEventRec>>,
    h_srq: Out<u64>,
) -> Result<()> {
    let (pd, parent) = edge.find::<Pd>(h_pd)?;
    h_srq.required()?;
    let node = Node::under(&parent, context)?;
    let events = Events::sink(&node, event_cb, QUEUE_BACKLOG, None);
    let srq = pd.create_srq(passive()?, &(&attr.read()?).into(), events, None)?;
    h_srq.write(Node::bind(&node, &srq));
    Ok(())
}

pub(crate) fn query(edge: &Edge, h_srq: u64, attr: Out<SrqAttr>) -> Result<()> {
    attr.write((&edge.lookup::<Srq>(h_srq)?.query(passive()?, None)?).into());
    attr.required()
}

pub(crate) fn modify(edge: &Edge, h_srq: u64, attr: In<SrqAttr>, mask: u32) -> Result<()> {
    edge.lookup::<Srq>(h_srq)?.modify(passive()?, &attr.read()?.with_mask(mask)?, None)
}

pub(crate) fn destroy(edge: &Edge, h_srq: u64, mode: DestroyMode) -> Result<()> {
    if edge.lookup::<Srq>(h_srq)?.hold().is_ok_and(|srq| srq.users().is_some_and(Users::any_usable))
    {
        return Err(Status::ResourceBusy);
    }
    node::destroy::<Srq>(edge, h_srq, mode)
}
