//! The destroys that wait for callbacks in their process.
//!
//! The objects have ended by then, and the request is pended. So no thread waits in the kernel, the end of the
//! process cancels the request, and an adapter's removal has nothing to wait for.

use core::time::Duration;

use complib_kmode::list::{ListItem, QList};
use complib_kmode::mem::{Arc, Box};
use complib_kmode::sync::{Mutex, SpinLock};
use complib_kmode::thread::{self, ThreadId};
use complib_kmode::time::Instant;
use complib_kmode::trace::AL_DBG_PROXY_CB;
use complib_kmode::{Progress, Timeout, Timer, list_adapter, trace_warn};
use ibal_abi::request::StatusOut;
use ibal_abi::{Request, ntstatus};
use verbs::{OrNoMemory, Result};
use zerocopy::IntoBytes;

use super::call::Call;
use super::in_flight::{Blocker, DestroyId};
use super::session::Session;
use super::shape::{Reply, conclude};
use super::{Buffers, File, Outcome, PendedRequest, TAG};

/// For a destroy that may come from the callback itself. If it does not, this lets another thread take the record.
const OWN_THREAD_LIMIT: Duration = Duration::from_secs(1);
/// The same where a pool of threads takes the records, and the caller is most likely not the callback. WinOFED's
/// driver gives up after this time too.
const POOL_LIMIT: Duration = Duration::from_secs(100);
/// For a wait that makes no progress, perhaps because of the destroy itself.
const STALL_LIMIT: Duration = Duration::from_secs(5);
/// Between two polls. Windows tells nobody of a request that queues behind another, so the wait has to poll.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Destroys {
    /// The last ID given out. The lock is held from a teardown until its callbacks are assigned to it, so that
    /// a destroy waits for its own objects only.
    last_id: Mutex<u64>,
    pended: SpinLock<QList<Link>>,
}

impl Destroys {
    pub(super) fn try_new() -> Result<Self> {
        Ok(Self {
            last_id: Mutex::new(0),
            pended: SpinLock::new(QList::try_new(TAG).or_no_memory()?),
        })
    }

    /// Completes them all, once the callback queues are closed.
    pub(super) fn close(&self) {
        while let Some(pended) = self.pended.with(QList::remove_head) {
            pended.finish();
        }
    }
}

/// A verb that destroys objects with callbacks. It returns only when those are over.
pub(super) fn destroy<R: Request<Output = StatusOut>>(
    call: &mut Call<'_>,
    mut buffers: Buffers<'_>,
    handler: impl FnOnce(&Call<'_>, &R::Input, &mut StatusOut) -> Result<()>,
) -> Reply {
    let (input, mut output, session) = (buffers.read(), StatusOut::default(), call.session);
    let mut last_id = session.destroys.last_id.lock(call.passive);
    *last_id += 1;
    let destroy = DestroyId(*last_id);
    let result = handler(call, &input, &mut output);
    session.completions.assign(destroy);
    session.misc.assign(destroy);
    drop(last_id);
    conclude::<R>(&mut output, result);
    // Written first, since even an attempt to pend that fails may take the buffer away.
    let reply = buffers.reply(&output, 0);
    if wait(call, destroy, output) { Ok(Outcome::Pended) } else { reply }
}

/// Waits in this thread only if there is no memory to pend the request. Says whether it is pended.
fn wait(call: &mut Call<'_>, destroy: DestroyId, output: StatusOut) -> bool {
    let mut wait =
        Wait { destroy, thread: thread::current(), records: 0, since: None, began: None };
    if wait.poll(call.session, true).is_none() {
        return false;
    }
    if pend(call, wait, output).is_some() {
        return true;
    }
    while let Some(pause) = wait.poll(call.session, true) {
        thread::sleep(call.passive, pause);
    }
    if wait.records != 0 {
        wait.give_up(call.session);
    }
    false
}

fn pend(call: &mut Call<'_>, wait: Wait, output: StatusOut) -> Option<()> {
    let pended = Pended {
        link: ListItem::new(),
        timer: Timer::new(),
        session: call.session.clone(),
        file: call.file.this.upgrade()?,
        output,
        state: SpinLock::new(None),
    };
    let pended = Arc::try_new(TAG, pended).ok()?;
    let request = call.pend().ok()?;
    pended.state.with(|state| *state = Some((wait, request)));
    call.session.destroys.pended.with(|list| list.claim_tail(&pended));
    Pended::step(&pended);
    Some(())
}

#[derive(Clone, Copy)]
struct Wait {
    destroy: DestroyId,
    thread: ThreadId,
    /// How many were left at the last poll.
    records: usize,
    /// From when the limit counts.
    since: Option<Instant>,
    began: Option<Instant>,
}

impl Wait {
    /// The time to the next poll, or `None` if the wait is over.
    ///
    /// Windows serves one request at a time on a synchronous file, as the original's library has for its verbs. A
    /// callback that calls one then cannot return before the destroy has. So the wait for a callback has a limit
    /// too if another request may be queued behind the destroy.
    fn poll(&mut self, session: &Session, may_block_others: bool) -> Option<Duration> {
        let (first, completions) = session.completions.blocker(self.destroy, self.thread);
        let (second, others) = session.misc.blocker(self.destroy, self.thread);
        if core::mem::replace(&mut self.records, completions + others) != self.records {
            self.since = None;
        }
        let limit = match first.max(second)? {
            Blocker::Callback if !may_block_others => None,
            Blocker::Pool if !may_block_others => Some(POOL_LIMIT),
            Blocker::Callback | Blocker::Pool | Blocker::Unread => Some(STALL_LIMIT),
            Blocker::OwnThread => Some(OWN_THREAD_LIMIT),
        };
        match limit {
            Some(limit) if self.since.get_or_insert_with(Instant::now).elapsed() >= limit => {
                return None;
            }
            Some(_) => {}
            None => self.since = None,
        }
        let waited = self.began.get_or_insert_with(Instant::now).elapsed();
        Some(waited.clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }

    fn give_up(&self, session: &Session) {
        session.completions.give_up(self.destroy);
        session.misc.give_up(self.destroy);
        trace_warn!(
            AL_DBG_PROXY_CB,
            "a destroy of process {} ends with {} callbacks not known to have returned",
            session.process.0,
            self.records
        );
    }
}

struct Pended {
    link: ListItem,
    timer: Timer,
    session: Arc<Session>,
    file: Arc<File>,
    output: StatusOut,
    state: SpinLock<Option<(Wait, Box<dyn PendedRequest>)>>,
}

list_adapter!(Link = Pended { link });

impl Pended {
    fn finish(&self) {
        self.timer.close();
        let Some((wait, mut request)) = self.state.with(Option::take) else { return };
        if wait.records != 0 {
            wait.give_up(&self.session);
        }
        request.complete(ntstatus::SUCCESS, self.output.as_bytes());
    }
}

impl Timeout for Pended {
    const NAME: &'static str = "destroys that wait";

    fn timer(&self) -> &Timer {
        &self.timer
    }

    fn step(this: &Arc<Self>) -> Progress {
        let pause = this.state.with(|state| {
            let (wait, _) = state.as_mut().filter(|(_, request)| !request.is_cancelled())?;
            wait.poll(&this.session, this.file.has_waiters())
        });
        match pause {
            Some(pause) => Timer::start(this, pause),
            None => {
                this.finish();
                drop(this.session.destroys.pended.with(|list| list.remove_item(this)));
            }
        }
        Progress::Done
    }
}
