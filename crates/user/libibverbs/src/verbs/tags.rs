//! Which QP a completion is of, on a real adapter. WinOFED's `ib_wc_t` does not say.
//!
//! There a request carries a tag in place of its `wr_id`, and its CQ remembers both. A receive of an SRQ has no QP until it
//! completes, and so keeps its `wr_id`. Tags begin at a random number above every address, so none is taken for one.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use iba::verbs::{CompletionStatus, WorkCompletion};

/// One of a QP's two queues.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkQueue {
    /// Unlike its number, no later QP has this.
    pub context: u64,
    pub qp_num: u32,
    pub is_receive: bool,
}

pub struct Tags {
    given: Range<u64>,
    /// The queue and the `wr_id` of each tag that may still come back.
    requests: HashMap<u64, (WorkQueue, u64)>,
    /// The same tags in the order of each queue, and whether each has a completion when it succeeds.
    is_signaled: BTreeMap<(WorkQueue, u64), bool>,
}

impl Default for Tags {
    fn default() -> Self {
        let first = 1 << 62 | RandomState::new().hash_one(()) >> 2;
        Self { given: first..first, requests: HashMap::new(), is_signaled: BTreeMap::new() }
    }
}

impl Tags {
    /// The tag for the next request. Those for the rest of its list follow it.
    pub fn next(&self) -> u64 {
        self.given.end
    }

    /// Notes that a request has been posted with [`Self::next`].
    pub fn record(&mut self, queue: WorkQueue, wr_id: u64, is_signaled: bool) {
        self.requests.insert(self.given.end, (queue, wr_id));
        self.is_signaled.insert((queue, self.given.end), is_signaled);
        self.given.end += 1;
    }

    /// Gives a completion its `wr_id` and its QP. `None` if that has been reset or destroyed since.
    pub fn restore(&mut self, done: WorkCompletion) -> Option<WorkCompletion> {
        let tag = done.wr_id;
        if !self.given.contains(&tag) {
            return Some(done);
        }
        let (queue, wr_id) = self.requests.remove(&tag)?;
        self.is_signaled.remove(&(queue, tag));
        // Another thread may have polled an earlier completion, and not yet have come here.
        if done.status == CompletionStatus::Success {
            self.forget_if(queue, tag, |is_signaled| !is_signaled);
        }
        Some(WorkCompletion { wr_id, qp: Some(queue.qp_num), ..done })
    }

    /// Follows a reset or a destroy.
    pub fn forget(&mut self, queue: WorkQueue) {
        self.forget_if(queue, u64::MAX, |_| true);
    }

    fn forget_if(&mut self, queue: WorkQueue, end: u64, is_over: fn(bool) -> bool) {
        let range = (queue, 0)..(queue, end);
        for ((_, tag), _) in self.is_signaled.extract_if(range, |_, &mut it| is_over(it)) {
            self.requests.remove(&tag);
        }
    }
}

#[cfg(test)]
mod tests {
    use ibal_abi::raw;

    use super::*;

    #[test]
    fn a_tag_is_kept_only_while_it_may_come_back() {
        let (mut tags, queue) =
            (Tags::default(), WorkQueue { context: 1, qp_num: 7, is_receive: false });
        let first = tags.next();
        (0..).zip([false, true, false, true, true]).for_each(|(id, it)| tags.record(queue, id, it));
        let restore = |tags: &mut Tags, wr_id| {
            let done = tags.restore((&raw::Wc { wr_id, ..Default::default() }).into());
            (done.map(|it| (it.wr_id, it.qp)), tags.requests.len(), tags.is_signaled.len())
        };
        assert_eq!(restore(&mut tags, first + 3), (Some((3, Some(7))), 2, 2));
        assert_eq!(restore(&mut tags, first + 1), (Some((1, Some(7))), 1, 1));
        assert_eq!(restore(&mut tags, 4), (Some((4, None)), 1, 1));
        tags.forget(queue);
        assert_eq!(restore(&mut tags, first + 4), (None, 0, 0));
    }
}
