//! The MAD elements that clients hold.
//!
//! A client names one by its address. That is looked up and never followed, so returning an element twice, or
//! one that is being sent, gets a status.

use access_layer::mad::{Incoming, MAX_MESSAGE, SendId};
use access_layer::object::{Charge, Resource};
use complib_kmode::OrBug;
use complib_kmode::list::ListArc;
use complib_kmode::map::{MapItem, QMap};
use complib_kmode::map_adapter;
use complib_kmode::mem::Arc;
use complib_kmode::sync::SpinLock;
use iba::mad::MAD_SIZE;
use ibal_abi::raw::MadElement;
use verbs::{OrNoMemory, Result, Status};

use super::pool::Permit;
use crate::TAG;
use crate::client::Client;
use crate::foreign::ElementMemory;

/// Who may change an element.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    Client,
    /// The service with this handle, for this send.
    Send(u64, SendId),
}

pub(super) struct Element {
    by_address: MapItem,
    client: Arc<Client>,
    pub(super) memory: ElementMemory,
    pub(super) holder: SpinLock<Holder>,
    _permit: Option<Permit>,
    _charge: Charge,
}

map_adapter!(ByAddress = Element { by_address });

pub(crate) struct Elements(SpinLock<QMap<ByAddress>>);

impl Elements {
    pub(crate) fn try_new() -> Result<Arc<Self>> {
        Arc::try_new(TAG, Self(SpinLock::new(QMap::try_new(TAG).or_no_memory()?))).or_no_memory()
    }

    /// A new element of zeros for `client`, with room for `size` bytes and for a whole datagram.
    pub(super) fn issue(
        &self,
        client: &Arc<Client>,
        size: usize,
        permit: Option<Permit>,
    ) -> Result<Arc<Element>> {
        if size > MAX_MESSAGE {
            return Err(Status::InvalidSetting);
        }
        let capacity = size.max(MAD_SIZE);
        let bytes = ElementMemory::size(capacity) as u64;
        let element = Element {
            by_address: MapItem::new(),
            client: client.clone(),
            _charge: Charge::new(client.root.quotas(), Resource::QueueBytes, bytes)?,
            memory: ElementMemory::try_new(capacity)?,
            holder: SpinLock::new(Holder::Client),
            _permit: permit,
        };
        element.memory.edit_head(|head| head.size = size as u32)?;
        let element = Arc::try_new(TAG, element).or_no_memory()?;
        let entry = ListArc::claim(element.clone()).ok();
        let address = element.memory.address();
        let inserted = entry.and_then(|entry| self.0.with(|map| map.insert(address, entry).ok()));
        inserted.or_bug("two elements have one address").ok_or(Status::Error)?;
        Ok(element)
    }

    /// The address of a new element that holds `incoming`, and the contexts of the send that it answers.
    pub(super) fn receive(
        &self,
        client: &Arc<Client>,
        incoming: &Incoming,
        (send_context1, send_context2): (u64, u64),
    ) -> Result<u64> {
        let message = incoming.bytes();
        let element = self.issue(client, message.len(), None)?;
        let arrived = MadElement::received(message.len() as u32, &incoming.source)
            .with_immediate(incoming.immediate);
        let memory = &element.memory;
        memory.edit_head(|head| *head = MadElement { send_context1, send_context2, ..arrived })?;
        if let Some(grh) = &incoming.grh {
            memory.set_grh(grh)?;
        }
        let room = memory.message(message.len()).or_bug("an element is smaller than was asked for");
        room.and_then(|room| room.write(message)).ok_or(Status::Error)?;
        Ok(memory.address())
    }

    pub(super) fn find(&self, address: u64) -> Result<Arc<Element>> {
        self.0
            .with(|map| map.get(address).map(|element| element.to_arc()))
            .ok_or(Status::InvalidParameter)
    }

    /// Frees an element, and gives the address of the next in its list.
    pub(super) fn take_back(&self, address: u64) -> Result<u64> {
        let element = self.find(address)?;
        if element.holder.with(|holder| *holder != Holder::Client) {
            return Err(Status::ResourceBusy);
        }
        self.0.with(|map| map.remove_item(&element)).ok_or(Status::InvalidParameter)?;
        Ok(element.memory.head()?.p_next)
    }

    /// Frees what a client that has closed still holds.
    pub(crate) fn free_all_of(&self, client: &Arc<Client>) {
        let mut from = 0;
        while let Some(element) = self.0.with(|map| map.at_or_after(from).map(|next| next.to_arc()))
        {
            from = element.memory.address() + 1;
            if Arc::ptr_eq(&element.client, client) {
                self.0.with(|map| map.remove_item(&element));
            }
        }
    }
}
