//! Posting linked lists of work requests.

use access_layer::resource::{Qp, SegmentList, SendWork, Srq, WorkList};
use ibal_abi::raw::{LocalDs, RecvWr, SendWr, WorkRequest};
use verbs::{QpType, Result, Status};

use crate::edge::Edge;
use crate::foreign::{Ptr, bytes};

/// The requests that are not posted yet.
///
/// A request may complete, and be used again, as soon as it is posted. So each is read once, before that.
struct Linked<W>(Ptr<W>);

impl<W: WorkRequest> WorkList for Linked<W> {
    type Request = W;

    fn front(&mut self, segments: &mut SegmentList) -> Result<Option<W>> {
        let Some(request) = self.0.get() else { return Ok(None) };
        let array = Ptr::<LocalDs>::at(request.ds_array());
        segments.fill(request.num_ds(), |index| Ok((&array.element(index).read()?).into()))?;
        Ok(Some(request))
    }

    fn pop_front(&mut self, request: &W) {
        self.0 = Ptr::at(request.p_next());
    }
}

/// Has `post` post the list to `queue`. The address of a request that fails goes to `failure`.
fn post_list<Q, W>(
    queue: Result<Q>,
    list: Ptr<W>,
    failure: Ptr<u64>,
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

pub(crate) fn recv(edge: &Edge, h_qp: u64, list: Ptr<RecvWr>, failure: Ptr<u64>) -> Result<()> {
    post_list(edge.lookup::<Qp>(h_qp), list, failure, |qp, list| {
        qp.post_receives(list, |request| request.wr_id)
    })
}

pub(crate) fn srq_recv(
    edge: &Edge,
    h_srq: u64,
    list: Ptr<RecvWr>,
    failure: Ptr<u64>,
) -> Result<()> {
    post_list(edge.lookup::<Srq>(h_srq), list, failure, |srq, list| {
        srq.post_receives(list, |request| request.wr_id)
    })
}

pub(crate) fn send(edge: &Edge, h_qp: u64, list: Ptr<SendWr>, failure: Ptr<u64>) -> Result<()> {
    let decode = |request: &SendWr, qp_type| {
        let ((h_av, target), is_datagram) =
            (request.datagram(), qp_type == QpType::UnreliableDatagram);
        Ok(SendWork {
            request: request.try_into()?,
            is_inline: request.is_inline(),
            destination: if is_datagram { Some((edge.lookup(h_av)?, target)) } else { None },
        })
    };
    post_list(edge.lookup::<Qp>(h_qp), list, failure, |qp, list| {
        qp.post_sends(list, decode, read_inline)
    })
}

fn read_inline(address: u64, buffer: &mut [u8]) -> Result<()> {
    let source = bytes(&address, buffer.len() as u32);
    // A null address gives no bytes.
    if source.len() != buffer.len() {
        return Err(Status::InvalidParameter);
    }
    buffer.copy_from_slice(source);
    Ok(())
}
