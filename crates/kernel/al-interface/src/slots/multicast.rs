//! Joining multicast groups.

use access_layer::mad::Retry;
use access_layer::object::Ref;
use access_layer::resource::Qp;
use access_layer::sa::Answer;
use al_abi::{FLAGS_SYNC, McastRec, McastReq};
use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use complib_kmode::{Passive, Work, WorkItem};
use iba::mad::sa::McMemberRecord;
use verbs::{Gid, OrNoMemory, Result, Status};

use super::qp::datagram_qp;
use super::sa::{Release, Waiter, active_port, handle_after, remote_status};
use crate::TAG;
use crate::client::Lane;
use crate::edge::Edge;
use crate::foreign::{Callback, Ptr, lend};
use crate::node::{Busy, Node};

/// Takes the answer to the client's thread, where the callback may block.
struct Join {
    node: Arc<Node>,
    callback: Callback,
    asked: McMemberRecord,
    outcome: SpinLock<Option<(Answer, Release, Busy)>>,
    item: WorkItem,
}

impl Work for Join {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    fn run(this: &Arc<Self>, passive: Passive) {
        let Some((answer, _release, _busy)) = this.outcome.with(Option::take) else { return };
        // C's record ends in four bytes of padding.
        #[repr(C)]
        struct Padded(McMemberRecord, [u8; 4]);
        let member = Padded(answer.records().next().unwrap_or(this.asked), [0; 4]);
        let mut record = McastRec {
            mcast_context: this.node.context,
            status: Status::code_of(&answer.result),
            error_status: remote_status(&answer),
            h_mcast: handle_after(&answer, &this.node),
            p_member_rec: lend(&member),
            ..McastRec::default()
        };
        this.callback.report(passive, &mut record);
    }
}

pub(crate) fn join(
    edge: &Edge,
    h_qp: u64,
    request: Ptr<McastReq>,
    h_mcast: Ptr<u64>,
) -> Result<()> {
    let (qp, parent) = datagram_qp(edge, h_qp)?;
    start(edge, &parent, Some(&qp), &request.read()?, h_mcast)
}

pub(crate) fn join_without_qp(
    edge: &Edge,
    request: Ptr<McastReq>,
    h_mcast: Ptr<u64>,
) -> Result<()> {
    start(edge, &edge.house, None, &request.read()?, h_mcast)
}

fn start(
    edge: &Edge,
    parent: &Arc<Node>,
    qp: Option<&Ref<Qp>>,
    request: &McastReq,
    h_mcast: Ptr<u64>,
) -> Result<()> {
    h_mcast.write(0);
    if request.flags & FLAGS_SYNC != 0 && parent.client.is_on(Lane::Events) {
        return Err(Status::InvalidState);
    }
    let (waiter, release) = Waiter::new(request.flags, Status::InvalidSetting)?;
    let (port, mut asked) = (active_port(edge, request.port_guid)?, request.member_rec);
    asked.port_gid = Gid::new(Gid::DEFAULT_PREFIX, port);
    let node = Node::under(parent, request.mcast_context)?;
    let join = Join {
        node: node.clone(),
        callback: Callback::required(request.pfn_mcast_cb)?,
        asked,
        outcome: SpinLock::new(None),
        item: WorkItem::new(),
    };
    let join = Arc::try_new(TAG, join).or_no_memory()?;
    let done = move |answer| {
        let busy = Node::occupy(&join.node, Lane::Events);
        join.outcome.with(|outcome| *outcome = Some((answer, release, busy)));
        join.node.client.queue(Lane::Events, &join);
    };
    let unsent = parent.client.instance()?.join(
        port,
        qp,
        (&request.member_rec, request.create != 0),
        Retry::from_raw(request.timeout_ms, request.retry_cnt),
        done,
    )?;
    Node::bind(&node, &unsent.object);
    waiter.send(unsent, h_mcast)
}
