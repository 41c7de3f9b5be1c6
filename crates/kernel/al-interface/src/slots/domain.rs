//! Protection domains and address vectors.

use access_layer::object::Kind;
use access_layer::resource::{Av, Ca, Pd};
use ibal_abi::raw::AvAttr;
use verbs::{PdType, Result, Status};

use crate::edge::Edge;
use crate::foreign::{In, Out, passive};
use crate::node::Node;

pub(crate) fn alloc(
    edge: &Edge,
    h_ca: u64,
    pd_type: u32,
    context: u64,
    h_pd: Out<u64>,
) -> Result<()> {
    let (ca, parent) = edge.find::<Ca>(h_ca)?;
    h_pd.required()?;
    let pd_type = PdType::from_raw(pd_type).ok_or(Status::InvalidParameter)?;
    let node = Node::under(&parent, context)?;
    h_pd.write(Node::bind(&node, &ca.alloc_pd(passive()?, pd_type, None)?));
    Ok(())
}

pub(crate) fn create_av(edge: &Edge, h_pd: u64, attr: In<AvAttr>, h_av: Out<u64>) -> Result<()> {
    let (pd, parent) = edge.find::<Pd>(h_pd)?;
    h_av.required()?;
    let node = Node::under(&parent, 0)?;
    h_av.write(Node::bind(&node, &pd.create_av(&(&attr.read()?).try_into()?, None)?));
    Ok(())
}

pub(crate) fn query_av(edge: &Edge, h_av: u64, attr: Out<AvAttr>, h_pd: Out<u64>) -> Result<()> {
    let av = edge.lookup::<Av>(h_av)?;
    attr.required().and(h_pd.required())?;
    attr.write((&av.query(None)?).into());
    h_pd.write(av.parent().ok_or(Av::INVALID)?.to_raw());
    Ok(())
}

pub(crate) fn modify_av(edge: &Edge, h_av: u64, attr: In<AvAttr>) -> Result<()> {
    edge.lookup::<Av>(h_av)?.modify(&(&attr.read()?).try_into()?, None)
}
