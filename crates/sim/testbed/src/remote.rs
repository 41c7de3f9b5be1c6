//! A caller that lives in another host process, as it does under Wine.
//!
//! Its pages cannot be mapped here. The driver works on a copy of each range that it locks, and
//! the two sides exchange their changes when asked to, and when the range is unlocked.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::host::{Block, PAGE, guarded};
use crate::{Handle, Status};

/// The memory and the handles of another host process.
pub trait Remote: Send + Sync {
    /// Whether the range could be read.
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool;
    /// Whether the range could be written.
    fn write(&self, address: u64, bytes: &[u8]) -> bool;
    /// The handle of the [`Process`](crate::Process) that stands for one of the remote process.
    fn handle(&self, value: u64) -> Option<Handle>;
}

pub(crate) struct Twin {
    remote: Arc<dyn Remote>,
    mirrors: Mutex<Vec<Weak<Mirror>>>,
}

impl Twin {
    pub fn new(remote: Arc<dyn Remote>) -> Self {
        Self { remote, mirrors: Mutex::default() }
    }

    pub fn handle(&self, value: u64) -> Result<u64, Status> {
        self.remote.handle(value).map(|handle| handle.0).ok_or(Status::INVALID_HANDLE)
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        self.remote.read(address, bytes)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> bool {
        self.remote.write(address, bytes)
    }

    /// `None` if the process has no such range.
    pub fn lock(&self, address: u64, length: usize, write: bool) -> Option<Arc<Mirror>> {
        let mut bytes = vec![0; length];
        // Writing back the first byte finds a range that is read-only.
        let accessible = self.remote.read(address, &mut bytes)
            && (!write || self.remote.write(address, bytes.get(..1)?));
        let copy = Block::new(PAGE + length, PAGE).filter(|_| accessible)?;
        let remote = Arc::clone(&self.remote);
        let mirror = Arc::new(Mirror { remote, address, copy, agreed: Mutex::new(bytes) });
        guarded::write(mirror.address(), &mirror.agreed.lock());
        self.mirrors.lock().push(Arc::downgrade(&mirror));
        Some(mirror)
    }

    pub fn exchange(&self) {
        self.mirrors.lock().retain(|mirror| mirror.upgrade().inspect(|it| it.exchange()).is_some());
    }
}

/// The driver's copy of a locked range.
pub(crate) struct Mirror {
    remote: Arc<dyn Remote>,
    address: u64,
    copy: Block,
    /// The bytes at the last exchange, which tell who has changed what since.
    agreed: Mutex<Vec<u8>>,
}

impl Mirror {
    /// Where the driver sees the range, at its own offset in a page.
    pub fn address(&self) -> u64 {
        self.copy.address() + self.address % PAGE as u64
    }

    fn exchange(&self) {
        let mut agreed = self.agreed.lock();
        let mut now = agreed.clone();
        guarded::read_into(self.address(), &mut now);
        pass_on(&mut agreed, &now, |at, bytes| self.remote.write(self.address + at, bytes));
        if self.remote.read(self.address, &mut now) {
            pass_on(&mut agreed, &now, |at, bytes| guarded::write(self.address() + at, bytes));
        }
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.exchange();
    }
}

/// Writes only the bytes that changed, because the other side may be changing their neighbours.
fn pass_on(agreed: &mut [u8], now: &[u8], write: impl Fn(u64, &[u8]) -> bool) {
    let mut at = 0;
    while agreed[at..] != now[at..] {
        let run = |from: usize, equal| {
            from + (from..now.len()).take_while(|&at| (agreed[at] == now[at]) == equal).count()
        };
        let start = run(at, true);
        at = run(start, false);
        write(start as u64, &now[start..at]);
        agreed[start..at].copy_from_slice(&now[start..at]);
    }
}
