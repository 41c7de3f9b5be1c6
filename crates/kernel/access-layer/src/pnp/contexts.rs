//! The value that a client keeps for each adapter or port.

use complib_kmode::mem::Vec;
use verbs::{Guid, OrNoMemory, PnpEvent, Result};

use super::{Notice, TAG};

/// One registration's contexts. A client that fails an event loses that GUID's context, and with it all its
/// events until it is added again.
pub struct Contexts(Vec<(Guid, u64)>);

impl Default for Contexts {
    fn default() -> Self {
        Self(Vec::new(TAG))
    }
}

impl Contexts {
    /// The context to show with `notice`, or `None` if the client is not to see it.
    pub fn begin(&mut self, notice: &Notice) -> Result<Option<u64>> {
        let Some(guid) = notice.subject.as_ref().map(|subject| subject.guid()) else {
            return Ok(Some(0));
        };
        let known = self.0.iter().find(|(key, _)| *key == guid).map(|(_, context)| *context);
        if known.is_none() && matches!(notice.event, PnpEvent::CaAdd | PnpEvent::PortAdd) {
            self.0.try_push((guid, 0)).or_no_memory()?;
            return Ok(Some(0));
        }
        Ok(known)
    }

    /// Takes the client's answer to `notice`: the new context, or `None` if it failed.
    pub fn finish(&mut self, notice: &Notice, answer: Option<u64>) {
        let Some(guid) = notice.subject.as_ref().map(|subject| subject.guid()) else { return };
        let is_removal = matches!(notice.event, PnpEvent::CaRemove | PnpEvent::PortRemove);
        match answer {
            Some(context) if !is_removal => {
                for entry in self.0.iter_mut().filter(|(key, _)| *key == guid) {
                    entry.1 = context;
                }
            }
            _ => self.0.retain(|(key, _)| *key != guid),
        }
    }
}
