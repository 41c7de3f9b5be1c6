//! Listens, and the requests that they bring.

use access_layer::cm::{Compare, Endpoint, Service, Wake};
use access_layer::object::Instance;
use al_abi::{CmListen, CmReqRec};
use complib_kmode::mem::{Arc, Weak, unsize};
use complib_kmode::{Passive, Work, WorkItem};
use iba::mad::cm::{Message, Req};
use verbs::{Guid, OrNoMemory, Result, Status};

use super::cm::check_connected;
use super::connection::Connection;
use crate::client::CallbackThread;
use crate::edge::Edge;
use crate::foreign::{Callback, In, Out, lend};
use crate::node::{Node, destroy_promptly};
use crate::{TAG, proposals};

struct Listen {
    this: Weak<Self>,
    node: Arc<Node>,
    callback: Callback<CmReqRec>,
    item: WorkItem,
}

pub(crate) fn listen(
    edge: &Edge,
    h_al: u64,
    request: In<CmListen>,
    context: u64,
    h_listen: Out<u64>,
) -> Result<()> {
    let ((instance, parent), request) = (edge.find::<Instance>(h_al)?, request.snapshot()?);
    h_listen.required()?;
    check_connected(request.qp_type)?;
    let (node, callback) =
        (Node::under(&parent, context)?, request.pfn_cm_req_cb().ok_or(Status::InvalidSetting)?);
    let listen = Arc::try_new_cyclic(TAG, |this| Listen {
        this: this.clone(),
        node: node.clone(),
        callback,
        item: WorkItem::new(),
    });
    let endpoint = instance.create_endpoint(unsize!(listen.or_no_memory()? => dyn Wake))?;
    let handle = Node::bind(&node, &endpoint);
    let data = request.p_compare_buffer();
    let service = Service {
        id: request.svc_id.get(),
        port: Guid::new(request.port_guid.get()),
        compare: (!data.is_empty()).then_some(Compare { offset: request.compare_offset, data }),
    };
    h_listen.write(handle);
    let listening = endpoint.hold().and_then(|endpoint| endpoint.listen(&service));
    if listening.is_err() {
        h_listen.write(0);
        // This fails only if the instance is being closed, which destroys the listen too.
        _ = destroy_promptly::<Endpoint>(edge, handle);
    }
    listening
}

impl Wake for Listen {
    fn wake(&self) {
        if let Some(this) = self.this.upgrade() {
            self.node.client.queue(CallbackThread::Events, &this);
        }
    }
}

impl Work for Listen {
    fn work_item(&self) -> &WorkItem {
        &self.item
    }

    /// Serves one request, so that a flood of them does not starve the client's connections.
    fn run(this: &Arc<Self>, passive: Passive) {
        let Some(_pending) = Node::begin_callback(&this.node, CallbackThread::Events) else {
            return;
        };
        let endpoint = this.node.client.root.lookup::<Endpoint>(this.node.handle());
        let Ok(Some(event)) = endpoint.and_then(|endpoint| Ok(endpoint.hold()?.poll())) else {
            return;
        };
        this.wake();
        if let (Some(Message::Req(req)), Some(endpoint)) = (Message::of(&event.mad), event.request)
        {
            this.offer(passive, req, endpoint);
        }
    }
}

impl Listen {
    /// Shows the client a request. If there is no memory for that, dropping the endpoint rejects it.
    fn offer(&self, passive: Passive, req: &Req, endpoint: Endpoint) {
        let primary_path = proposals::primary_path(req);
        let opened = Connection::open(&self.node.client, &primary_path, |instance, owner| {
            instance.adopt_endpoint(endpoint, owner)
        });
        let Ok(connection) = opened else { return };
        let mut record = CmReqRec {
            context: self.node.context,
            h_cm_req: connection.handle(),
            h_cm_listen: self.node.handle(),
            p_req_pdata: lend(&req.private_data),
            qp_type: proposals::qp_type(req).to_raw(),
            resp_res: req.responder_resources(),
            flow_ctrl: req.flow_control().into(),
            rnr_retry_cnt: req.rnr_retry_count(),
            primary_path,
            alt_path: proposals::alternate_path(req),
            pkey: req.pkey,
            ..CmReqRec::default()
        };
        self.callback.report(passive, &mut record);
    }
}
