//! Finds locks that could deadlock, without the deadlock having to happen.
//!
//! Acquiring one lock while holding another puts the two in an order, which lasts until the memory
//! of either is freed. An acquisition that would close a circle of such orders is a violation.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Write;
use std::ops::Range;

use parking_lot::Mutex;

use super::Thread;
use crate::Rule;

const DEPTH: usize = 8;

#[derive(Default)]
struct Node {
    /// The locks acquired under this one, each with the call stack of the first time.
    inner: HashMap<u64, Vec<u64>>,
    outer: HashSet<u64>,
}

type Graph = BTreeMap<u64, Node>;

#[derive(Default)]
pub(crate) struct LockOrder(Mutex<Graph>);

impl LockOrder {
    /// Whatever comes to lie in freed memory is another lock.
    pub fn forget(&self, freed: Range<u64>) {
        let mut graph = self.0.lock();
        while let Some((&lock, _)) = graph.range(freed.clone()).next() {
            let node = graph.remove(&lock).unwrap_or_default();
            for &other in node.inner.keys().chain(&node.outer) {
                graph.entry(other).and_modify(|other| {
                    other.inner.remove(&lock);
                    other.outer.remove(&lock);
                });
            }
        }
    }
}

/// The pairs of outer and inner lock that lead from `first` to `last`.
fn chain(graph: &Graph, first: u64, last: u64) -> Option<Vec<(u64, u64)>> {
    // The search goes outwards, because a lock seldom has many others around it for long.
    let (mut next_inner, mut pending) = (HashMap::new(), vec![last]);
    while let Some(inner) = pending.pop() {
        if inner == first {
            let pair = |outer| next_inner.get(&outer).map(|&inner| (outer, inner));
            let onward = |&(_, inner): &(u64, u64)| pair(inner).filter(|_| inner != last);
            return Some(std::iter::successors(pair(first), onward).collect());
        }
        for &outer in graph.get(&inner).into_iter().flat_map(|node| &node.outer) {
            if let Entry::Vacant(entry) = next_inner.entry(outer) {
                entry.insert(inner);
                pending.push(outer);
            }
        }
    }
    None
}

impl Thread<'_> {
    /// Puts `lock` inside all the others that the thread holds.
    pub(super) fn check_lock_order(&self, order: &LockOrder, lock: u64) {
        for held in self.held().locks().filter(|&held| held != lock) {
            let mut graph = order.0.lock();
            if graph.get(&held).is_some_and(|node| node.inner.contains_key(&lock)) {
                continue;
            }
            let opposite = chain(&graph, lock, held).unwrap_or_default();
            let stacks = opposite.iter().map(|(outer, inner)| graph[outer].inner[inner].clone());
            let stacks = Vec::from_iter(stacks);
            graph.entry(held).or_default().inner.insert(lock, self.call_stack(DEPTH));
            graph.entry(lock).or_default().outer.insert(held);
            drop(graph);
            if opposite.is_empty() {
                continue;
            }
            let mut detail = String::from("locks are acquired in opposite orders");
            for ((outer, inner), stack) in opposite.into_iter().zip(stacks) {
                _ = write!(detail, "\n  earlier {inner:#x} under {outer:#x}");
                for address in stack {
                    _ = write!(detail, "\n    from {}", self.kernel.describe(address));
                }
            }
            self.report(Rule::LockOrder, format!("{detail}\n  now {lock:#x} under {held:#x}"));
        }
    }
}
