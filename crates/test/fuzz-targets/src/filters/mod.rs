//! A filter such as WinVerbs, which hands the verbs and CM interfaces whatever its process gives it.
//!
//! It is trusted in one thing: each pointer that it passes is null, or leads to what the header and the lengths beside
//! it say. So a step damages a structure first, and fills in its pointers afterwards.

/// Calls a member of `verbs` or `cm`, at dispatch level if the step is and the member allows it. Gives `None` if that fails.
macro_rules! call {
    ($filter:ident, $table:ident.$member:ident($($argument:expr),*)) => {{
        use crate::filters::tables::{Outcome, at_level, $table, works_at_dispatch};
        let name = stringify!($member);
        let is_raised = $filter.is_raised && works_at_dispatch(stringify!($table), name);
        // SAFETY: the interfaces are started while there is a filter, and every step keeps the rule for pointers.
        let outcome = at_level(is_raised, || unsafe { ($table().$member)($($argument),*) });
        outcome.is_success().then(|| _ = $filter.reached.insert(name))
    }};
}

mod callbacks;
mod connections;
mod interfaces;
mod objects;
mod room;
mod tables;
#[cfg(test)]
mod tests;
mod work;

use std::collections::{BTreeMap, BTreeSet};

use complib_kmode::host::fail_allocation;
use ibal_abi::Plain;

use self::interfaces::Interfaces;
use self::objects::Object;
use crate::input::{Edit, Input};
use crate::machine::{Machine, UPHEAVAL};
use crate::peer::Peer;
use crate::scale::Scale;
use crate::seen::{Kind, Seen};
use crate::{Reached, mads};

/// Gives `None` if one of its calls fails.
type Step = fn(&mut Filter, &mut Input) -> Option<()>;

/// A group that is listed twice is drawn twice as often.
const STEPS: &[&[Step]] =
    &[objects::CREATIONS, objects::CHANGES, work::STEPS, connections::STEPS, connections::STEPS];

/// What a pointer to bytes leads to. No length of one byte exceeds it.
static BYTES: [u8; 1024] = [0x5a; _];

/// A filter makes calls, while a peer sends it messages, allocations fail, and its process and the adapter come and go.
pub fn filters(data: &[u8]) -> Reached {
    with_filter(Scale::of(data), |filter, machine| {
        let mut input = Input::new(data);
        let mut peer = Peer::new(machine.take_spare_adapter(), filter);
        while !input.is_empty() {
            match input.byte() {
                176..248 => peer.step(&mut input, &mut filter.seen, mads::compose_for_connections),
                248 => machine.flap(&mut input),
                UPHEAVAL..253 => machine.upheaval(&mut input, |client| {
                    interfaces::enter(&client.process);
                    filter.furnish()
                }),
                _ => filter.step(&mut input),
            }
        }
        peer.destroy();
    })
}

/// Runs `play` on a new filter. It then checks that no promise was broken, and that nothing is left.
fn with_filter(scale: Scale, play: impl FnOnce(&mut Filter, &mut Machine)) -> Reached {
    let mut machine = Machine::start(scale);
    let interfaces = Interfaces::start(&machine);
    let mut filter = Filter { seen: machine.client.seen.clone(), ..Filter::default() };
    filter.furnish().expect("the filter has its objects");
    filter.reached.clear();
    play(&mut filter, &mut machine);
    filter.destroy_ids();
    filter.close_adapters();
    filter.reached.extend(interfaces.finish());
    machine.finish();
    filter.reached
}

#[derive(Default)]
struct Filter {
    seen: Seen,
    reached: Reached,
    /// Those that no destroy has taken along.
    objects: Vec<Object>,
    /// The context of each ID that it has not destroyed, by address.
    ids: BTreeMap<u64, u64>,
    /// The work requests that may still complete.
    outstanding: BTreeSet<u64>,
    last_wr_id: u64,
    /// Whether the newest open of an adapter is for the kernel.
    is_kernel: bool,
    /// Whether this step runs at dispatch level.
    is_raised: bool,
    /// This step's damage, and how many structures go before the one that gets it.
    damage: Option<(Vec<Edit>, u8)>,
}

impl Filter {
    fn step(&mut self, input: &mut Input) {
        let group = input.pick(STEPS);
        let step = input.pick(group);
        self.damage = Some((input.edits(&self.seen.words), input.pick(&[0, 0, 0, 0, 1, 2, 3, 6])));
        self.is_raised = input.one_in(3);
        let _failure = input.one_in(8).then(|| fail_allocation(input.below(16).into()));
        step(self, input);
        (self.damage, self.is_raised) = (None, false);
    }

    fn damaged<T: Plain>(&mut self, mut value: T) -> T {
        if let Some((edits, _)) = self.damage.take_if(|(_, after)| *after == 0) {
            edits.iter().for_each(|edit| edit.apply(value.as_mut_bytes()));
        }
        self.damage.iter_mut().for_each(|(_, after)| *after -= 1);
        value
    }

    /// A handle that may be stale, and seldom any number that has been seen.
    fn draw(&self, kind: Kind, input: &mut Input) -> u64 {
        if input.one_in(32) { input.pick(&self.seen.words) } else { self.seen.draw(kind, input) }
    }

    /// Makes one object of most kinds, and a listen.
    fn furnish(&mut self) -> Option<()> {
        let usual = &mut Input::new(&[]);
        objects::FURNITURE.iter().try_for_each(|step| step(self, usual))?;
        connections::listen(self, usual)
    }
}

/// For a field that holds a pointer.
fn address<T: ?Sized>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}
