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
use complib_kmode::mem::{Arc, SharedBuffer, SharedBytes, SharedBytesMut};
use complib_kmode::sync::SpinLock;
use iba::mad::MAD_SIZE;
use ibal_abi::raw::{Grh, MadElement};
use verbs::{OrNoMemory, Result, Status};
use zerocopy::IntoBytes;

use super::pool::Loan;
use crate::TAG;
use crate::client::Client;

const GRH: usize = size_of::<MadElement>();
const MESSAGE: usize = GRH + size_of::<Grh>();

/// Who may change an element.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    Client,
    /// The service with this handle, for this send.
    Send(u64, SendId),
}

/// An `ib_mad_element_t`, and behind it the route header and the message that it points to.
pub(super) struct Element {
    by_address: MapItem,
    client: Arc<Client>,
    memory: SharedBuffer,
    pub(super) holder: SpinLock<Holder>,
    _loan: Option<Loan>,
    _charge: Charge,
}

map_adapter!(ByAddress = Element { by_address });

impl Element {
    pub(super) fn address(&self) -> u64 {
        self.memory.view().address()
    }

    /// `size` bytes at `offset`, for which the element was made with room.
    fn part(&self, offset: usize, size: usize) -> Result<SharedBytesMut<'_>> {
        self.memory
            .view()
            .slice(offset, size)
            .or_bug("an element is too small")
            .ok_or(Status::Error)
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.part(offset, bytes.len())?.write(bytes).ok_or(Status::Error)
    }

    pub(super) fn head(&self) -> Result<MadElement> {
        let mut head = MadElement::default();
        self.part(0, size_of::<MadElement>())?.read(head.as_mut_bytes()).ok_or(Status::Error)?;
        Ok(head)
    }

    pub(super) fn edit_head(&self, edit: impl FnOnce(&mut MadElement)) -> Result<()> {
        let mut head = self.head()?;
        edit(&mut head);
        self.write(0, head.as_bytes())
    }

    /// The first `size` bytes of the message, if the element has that many.
    pub(super) fn message(&self, size: usize) -> Result<SharedBytes<'_>> {
        (*self.memory.view()).slice(MESSAGE, size).ok_or(Status::InvalidSetting)
    }
}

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
        loan: Option<Loan>,
    ) -> Result<Arc<Element>> {
        if size > MAX_MESSAGE {
            return Err(Status::InvalidSetting);
        }
        let total = MESSAGE + size.max(MAD_SIZE);
        let element = Element {
            by_address: MapItem::new(),
            client: client.clone(),
            _charge: Charge::new(client.root.quotas(), Resource::QueueBytes, total as u64)?,
            memory: SharedBuffer::try_zeroed(TAG, total).or_no_memory()?,
            holder: SpinLock::new(Holder::Client),
            _loan: loan,
        };
        element.edit_head(|head| {
            head.size = size as u32;
            head.p_grh = element.address() + GRH as u64;
            head.p_mad_buf = element.address() + MESSAGE as u64;
        })?;
        let element = Arc::try_new(TAG, element).or_no_memory()?;
        if let Ok(entry) = ListArc::claim(element.clone()) {
            self.0.with(|map| map.insert(element.address(), entry).ok());
        }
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
        element.edit_head(|head| {
            let MadElement { p_grh, p_mad_buf, .. } = *head;
            *head = MadElement { p_grh, p_mad_buf, send_context1, send_context2, ..arrived };
        })?;
        element.write(GRH, incoming.grh.as_ref().map_or(&[], IntoBytes::as_bytes))?;
        element.write(MESSAGE, message)?;
        Ok(element.address())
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
        Ok(element.head()?.p_next)
    }

    /// Frees what a client that has closed still holds.
    pub(crate) fn reclaim(&self, client: &Arc<Client>) {
        let mut from = 0;
        while let Some(element) = self.0.with(|map| map.at_or_after(from).map(|next| next.to_arc()))
        {
            from = element.address() + 1;
            if Arc::ptr_eq(&element.client, client) {
                self.0.with(|map| map.remove_item(&element));
            }
        }
    }
}
