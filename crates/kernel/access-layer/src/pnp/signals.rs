//! Carries an adapter's events from dispatch level to the PnP thread, without allocating.

use complib_kmode::mem::{Arc, Ring};
use complib_kmode::sync::SpinLock;
use complib_kmode::trace::{AL_DBG_CA, AL_DBG_ERROR};
use complib_kmode::{trace_error, trace_info};
use verbs::{AsyncEvent, EventCode, EventSink, OrNoMemory, PortNumber, Result};

use super::order::Hints;
use super::{Pnp, TAG};

/// Events on their way to the open CAs. PnP events do not depend on this queue.
const MAX_BROADCASTS: usize = 256;

pub(crate) struct Signals {
    pnp: Arc<Pnp>,
    pending: SpinLock<Pending>,
}

struct Pending {
    news: Option<News>,
    broadcasts: Ring<AsyncEvent>,
}

/// A reason to look at the ports, with the [`Hints`] for each.
#[derive(Clone, Copy, Default)]
pub(super) struct News {
    went_down: PortSet,
    lid_changed: PortSet,
    reregister: PortSet,
}

#[derive(Clone, Copy, Default)]
struct PortSet([u64; 4]);

impl PortSet {
    fn insert(&mut self, port: PortNumber) {
        if let Some(word) = self.0.get_mut(usize::from(port.get() / 64)) {
            *word |= 1 << (port.get() % 64);
        }
    }

    fn contains(&self, port: PortNumber) -> bool {
        self.0
            .get(usize::from(port.get() / 64))
            .is_some_and(|word| word & 1 << (port.get() % 64) != 0)
    }
}

impl News {
    pub(super) fn hints(&self, port: PortNumber) -> Hints {
        Hints {
            went_down: self.went_down.contains(port),
            lid_changed: self.lid_changed.contains(port),
            reregister: self.reregister.contains(port),
        }
    }
}

impl Signals {
    pub(crate) fn try_new(pnp: &Arc<Pnp>) -> Result<Arc<Self>> {
        let broadcasts = Ring::try_with_capacity(TAG, MAX_BROADCASTS).or_no_memory()?;
        let signals =
            Self { pnp: pnp.clone(), pending: SpinLock::new(Pending { news: None, broadcasts }) };
        Arc::try_new(TAG, signals).or_no_memory()
    }

    pub(crate) fn look_again(&self) {
        self.pending.with(|pending| {
            pending.news.get_or_insert_default();
        });
        self.wake();
    }

    /// Has the PnP thread make a pass, in which it also forgets the CAs that have been closed.
    pub(crate) fn wake(&self) {
        Pnp::wake(&self.pnp);
    }

    pub(super) fn take_news(&self) -> Option<News> {
        self.pending.with(|pending| pending.news.take())
    }

    /// Keeps news that could not be acted on for the next pass.
    pub(super) fn restore(&self, old: News) {
        self.pending.with(|pending| {
            let news = pending.news.get_or_insert_default();
            for (set, old) in [
                (&mut news.went_down, old.went_down),
                (&mut news.lid_changed, old.lid_changed),
                (&mut news.reregister, old.reregister),
            ] {
                set.0.iter_mut().zip(old.0).for_each(|(word, old)| *word |= old);
            }
        });
    }

    /// The events that are queued now. Later ones wait for the next pass, so that a storm holds up nothing else.
    pub(super) fn take_broadcasts(&self) -> impl Iterator<Item = AsyncEvent> {
        (0..MAX_BROADCASTS).map_while(|_| self.pending.with(|pending| pending.broadcasts.pop()))
    }
}

impl EventSink for Signals {
    fn event(&self, event: AsyncEvent) {
        use EventCode::{ClientReregister, LidChange, LocalFatal, PortActive, PortDown, PortTrap};
        trace_info!(
            AL_DBG_CA,
            "{} on port {}",
            event.code.name(),
            event.port.map_or(0, PortNumber::get)
        );
        let lost = self.pending.with(|pending| {
            let news = pending.news.get_or_insert_default();
            match (event.code, event.port) {
                (PortDown, Some(port)) => news.went_down.insert(port),
                (LidChange, Some(port)) => news.lid_changed.insert(port),
                (ClientReregister, Some(port)) => news.reregister.insert(port),
                _ => {}
            }
            matches!(event.code, PortActive | PortDown | PortTrap | LocalFatal)
                && pending.broadcasts.push(event).is_err()
        });
        if lost {
            trace_error!(
                AL_DBG_ERROR,
                "{} is lost: the adapter raises events faster than they are served",
                event.code.name()
            );
        }
        self.wake();
    }
}
