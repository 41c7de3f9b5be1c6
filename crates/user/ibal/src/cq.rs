//! Completion queues.

use std::sync::Arc;
use std::time::{Duration, Instant};

use iba::verbs::{AsyncEvent, Notify, Status, WorkCompletion};
use ibal_abi::request::{
    self, CreateCq, DestroyCq, GetCompCbInfo, ModifyCq, PeekCq, PollCq, QueryCq, RearmCq, RearmNCq,
};
use ibal_abi::{HasStatus, Request, raw};
use zerocopy::{FromBytes, IntoBytes};

use crate::callbacks::{Events, Route};
use crate::object::Object;
use crate::session::failed;
use crate::{Adapter, CompletionType, Error, Result, os};

/// How many completions one request to the driver takes.
const POLL_BATCH: usize = 32;

/// Where work requests report their end.
pub struct CompletionQueue {
    pub(crate) object: Arc<Object>,
    notifier: Notifier,
    events: Events,
}

enum Notifier {
    Event(os::Event),
    Callback(
        #[expect(dead_code, reason = "held to keep the callback in place")] Route<GetCompCbInfo>,
    ),
}

impl Adapter {
    /// Makes a queue for at least `size` completions, which threads can [wait](CompletionQueue::wait) on.
    pub fn create_cq(&self, size: u32) -> Result<CompletionQueue> {
        let event = self
            .object
            .session
            .process
            .create_event()
            .map_err(|status| Error::request("CreateEvent", status))?;
        let events = Events::new(&self.object.session);
        let input = request::CreateCqIn {
            h_wait_obj: event.handle(),
            context: events.context(),
            ..Default::default()
        };
        self.finish_cq(size, input, Notifier::Event(event), events)
    }

    /// Makes a queue that calls `notify` once for each time that it is [armed](CompletionQueue::arm).
    ///
    /// One thread makes these calls for the whole instance, and goes on after one that panics. Dropping the
    /// queue waits for a call that is running on another thread, so do not hold a lock then that `notify` takes.
    pub fn create_cq_with_callback(
        &self,
        size: u32,
        notify: impl Fn() + Send + Sync + 'static,
    ) -> Result<CompletionQueue> {
        let events = Events::new(&self.object.session);
        // The driver puts one context in both kinds of record.
        let route = self.object.session.completions()?.route_callback(
            events.context(),
            self.object.handle,
            move |_| notify(),
        );
        let input = request::CreateCqIn { context: events.context(), ..Default::default() };
        self.finish_cq(size, input, Notifier::Callback(route), events)
    }

    fn finish_cq(
        &self,
        size: u32,
        input: request::CreateCqIn,
        notifier: Notifier,
        events: Events,
    ) -> Result<CompletionQueue> {
        let input = request::CreateCqIn { h_ca: self.object.handle, size, ev_notify: 1, ..input };
        let handle = self.object.file().verb::<CreateCq>(&input)?.h_cq;
        Ok(CompletionQueue {
            object: self.object.child::<DestroyCq>(handle, Vec::new()),
            notifier,
            events,
        })
    }
}

impl CompletionQueue {
    /// How many completions the queue can hold.
    pub fn size(&self) -> Result<u32> {
        let input = request::QueryCqIn { h_cq: self.object.handle, ..Default::default() };
        Ok(self.object.file().verb::<QueryCq>(&input)?.size)
    }

    /// Changes the size to at least `size`, keeping the completions, and gives the new size.
    pub fn resize(&self, size: u32) -> Result<u32> {
        let input = request::ModifyCqIn { h_cq: self.object.handle, size, ..Default::default() };
        Ok(self.object.file().verb::<ModifyCq>(&input)?.size)
    }

    /// How many completions are waiting.
    pub fn peek(&self) -> Result<u32> {
        Ok(self
            .object
            .file()
            .verb::<PeekCq>(&request::PeekCqIn { h_cq: self.object.handle })?
            .n_cqes)
    }

    /// Takes the oldest completion, if there is one.
    pub fn poll(&self) -> Result<Option<WorkCompletion>> {
        let mut taken = None;
        self.take::<1>(|completion| taken = Some(completion))?;
        Ok(taken)
    }

    /// Appends up to 32 completions to `completions` with one call to the driver, and says how many.
    pub fn poll_into(&self, completions: &mut Vec<WorkCompletion>) -> Result<usize> {
        self.take::<POLL_BATCH>(|completion| completions.push(completion))
    }

    fn take<const N: usize>(&self, mut each: impl FnMut(WorkCompletion)) -> Result<usize> {
        #[derive(FromBytes, IntoBytes)]
        #[repr(C, packed)]
        struct Output<const N: usize>(request::PollCqOut, [raw::Wc; N]);

        let input =
            request::PollCqIn { h_cq: self.object.handle, num_wc: N as u32, ..Default::default() };
        let mut output: Output<N> = zerocopy::FromZeros::new_zeroed();
        self.object.file().bytes::<PollCq>(input.as_bytes(), output.as_mut_bytes())?;
        let head = output.0;
        match head.status() {
            Ok(()) if head.num_wc as usize > N => return Err(Error::BadAnswer(PollCq::NAME)),
            Ok(()) => {}
            Err(Status::NotFound) => return Ok(0),
            Err(status) => return Err(failed::<PollCq>(status)),
        }
        for index in 0..head.num_wc as usize {
            let mut done = WorkCompletion::from(&{ output.1[index] });
            // Adapters flag the completion of a send with immediate data too, and give no value there.
            if !matches!(done.kind, CompletionType::Recv | CompletionType::RecvRdmaWrite) {
                done.immediate = None;
            }
            each(done);
        }
        Ok(head.num_wc as usize)
    }

    /// Takes the oldest completion, sleeping until there is one. Gives `None` if `timeout` passes first.
    ///
    /// A notification wakes one thread, so only one should wait on a queue at a time.
    pub fn wait(&self, timeout: Duration) -> Result<Option<WorkCompletion>> {
        let start = Instant::now();
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            }
            self.arm(Notify::Next)?;
            // A completion that came before the queue was armed raises no notification.
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            }
            if !self.notified(timeout.saturating_sub(start.elapsed()))? {
                return self.poll();
            }
        }
    }

    /// Asks for one notification.
    pub fn arm(&self, notify: Notify) -> Result<()> {
        let (file, h_cq) = (self.object.file(), self.object.handle);
        match notify {
            Notify::Count(n_cqes) => {
                file.verb::<RearmNCq>(&request::RearmNCqIn { h_cq, n_cqes, ..Default::default() })
            }
            Notify::Next | Notify::Solicited => {
                let solicited = (notify == Notify::Solicited).into();
                file.verb::<RearmCq>(&request::RearmCqIn { h_cq, solicited, ..Default::default() })
            }
        }
        .map(drop)
    }

    /// Waits for the notification that [`Self::arm`] asked for, and says whether it came within `timeout`.
    pub fn notified(&self, timeout: Duration) -> Result<bool> {
        match &self.notifier {
            Notifier::Event(event) => {
                event.wait(timeout).map_err(|status| Error::request("waiting for an event", status))
            }
            Notifier::Callback(_) => Err(Error::InvalidArgument(
                "a completion queue with a callback cannot be waited on",
            )),
        }
    }

    /// The next event about the queue, such as its overflow, or `None` if there is none within `timeout`.
    pub fn next_event(&self, timeout: Duration) -> Option<AsyncEvent> {
        self.events.next(timeout)
    }

    /// Destroys the queue now, with every queue pair that uses it.
    pub fn destroy(self) -> Result<()> {
        self.object.destroy()
    }
}
