//! Posting linked lists of work requests.

use access_layer::resource::{Qp, SegmentList, SendWork, Srq, WorkList};
use ibal_abi::raw::{RecvWr, SendWr};
use verbs::{QpType, Result, Status};

use crate::edge::Edge;
use crate::foreign::{In, Out, Snapshot};

/// The requests that are not posted yet.
///
/// A request may complete, and be used again, as soon as it is posted. So each is read once, before that.
struct Linked<W>(In<W>);

macro_rules! work_list {
    ($($request:ty),*) => {$(
        impl WorkList for Linked<$request> {
            type Request = Snapshot<$request>;

            fn front(&mut self, segments: &mut SegmentList) -> Result<Option<Self::Request>> {
                let Ok(request) = self.0.snapshot() else { return Ok(None) };
                let array = request.ds_array();
                segments.fill(request.num_ds, |index| Ok((&array.at(index).read()?).into()))?;
                Ok(Some(request))
            }

            fn pop_front(&mut self, request: &Self::Request) {
                self.0 = request.p_next();
            }
        }
    )*};
}

work_list!(SendWr, RecvWr);

/// Has `post` post the list to `queue`. The address of a request that fails goes to `failure`.
fn post_list<Q, W>(
    queue: Result<Q>,
    list: In<W>,
    failure: Out<u64>,
    post: impl FnOnce(Q, &mut Linked<W>) -> Result<()>,
) -> Result<()> {
    if queue.is_ok() {
        list.required()?;
    }
    let mut list = Linked(list);
    let result = queue.and_then(|queue| post(queue, &mut list));
    if result.is_err() {
        failure.write(list.0.address());
    }
    result
}

pub(crate) fn recv(edge: &Edge, h_qp: u64, list: In<RecvWr>, failure: Out<u64>) -> Result<()> {
    post_list(edge.lookup::<Qp>(h_qp), list, failure, |qp, list| {
        qp.post_receives(list, |request| request.wr_id)
    })
}

pub(crate) fn srq_recv(edge: &Edge, h_srq: u64, list: In<RecvWr>, failure: Out<u64>) -> Result<()> {
    post_list(edge.lookup::<Srq>(h_srq), list, failure, |srq, list| {
        srq.post_receives(list, |request| request.wr_id)
    })
}

pub(crate) fn send(edge: &Edge, h_qp: u64, list: In<SendWr>, failure: Out<u64>) -> Result<()> {
    let decode = |request: &Snapshot<SendWr>, qp_type| {
        let ((h_av, target), is_datagram) =
            (request.datagram(), qp_type == QpType::UnreliableDatagram);
        Ok(SendWork {
            request: (&**request).try_into()?,
            is_inline: request.is_inline(),
            destination: if is_datagram { Some((edge.lookup(h_av)?, target)) } else { None },
        })
    };
    post_list(edge.lookup::<Qp>(h_qp), list, failure, |qp, list| {
        qp.post_sends(list, decode, read_inline)
    })
}

fn read_inline(request: &Snapshot<SendWr>, index: usize, _: u64, buffer: &mut [u8]) -> Result<()> {
    // A null address gives no bytes.
    let source = request.inline_data(index).filter(|source| source.len() == buffer.len());
    buffer.copy_from_slice(source.ok_or(Status::InvalidParameter)?);
    Ok(())
}
