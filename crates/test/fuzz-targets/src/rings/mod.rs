//! A process that posts through rings, while another of its threads rewrites them.

mod memory;
mod process;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use complib_kmode::host::{Ledger, eventually, passive};
use host_rig::direct::{ALL_ACCESS, Host, SEND, connect, region};
use ring_abi::header;
use soft_hca::Fabric;
use verbs::{CompletionStatus, PortNumber, Strict};

pub use self::process::Process;
use crate::Reached;
use crate::input::Input;
use crate::setup::prepare;

const GUARDED_BYTES: usize = 4096;

/// One word that is written again and again: its ring, its index, and its two values.
type Scribble = (usize, usize, [u64; 2]);

/// Gives the kinds of work that have succeeded, and the kinds of damage that the driver has refused.
pub fn rings(data: &[u8]) -> Reached {
    with_process(|process| {
        let mut input = Input::new(data);
        while !input.is_empty() {
            let scribbles =
                Vec::from_iter((0..input.below(4)).map(|_| scribble(process, &mut input)));
            let (rings, is_over) = (process.rings(), AtomicBool::new(false));
            thread::scope(|scope| {
                scope.spawn(|| {
                    // The first round always happens, so that an input does some of its damage on every run.
                    for round in (0..).take_while(|&round| round == 0 || !is_over.load(Relaxed)) {
                        scribbles.iter().for_each(|&(ring, index, values)| {
                            rings[ring].store(index, values[round % 2])
                        });
                        if round % 64 == 63 {
                            thread::yield_now();
                        }
                    }
                });
                let _stop = SetOnDrop(&is_over);
                (0..32).for_each(|_| process.step(&mut input));
            });
            process.recover();
        }
    })
}

/// Ends the other thread, also when this one has found a fault.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn scribble(process: &Process<'_>, input: &mut Input) -> Scribble {
    let rings = process.rings();
    let ring = usize::from(input.byte()) % rings.len();
    let anywhere = usize::from(input.any::<u16>()) % rings[ring].words();
    let index =
        input.pick(&[anywhere, anywhere, anywhere, header::SENDS_POSTED, header::RECEIVES_POSTED]);
    let old = rings[ring].load(index);
    let mut value = || match input.below(5) {
        0 => old,
        1 => old ^ 1 << input.below(64),
        2 => old.wrapping_add(input.below(8).into()),
        3 => u64::from(input.pick(&process.keys)) << 32 | old & 0xffff_ffff,
        _ => input.edge(),
    };
    (ring, index, [value(), value()])
}

/// Runs `play` on a new process. It then checks that a bystander is unharmed, and that nothing is left.
pub fn with_process(play: impl FnOnce(&mut Process<'_>)) -> Reached {
    prepare();
    let ledger = Ledger::open();
    let fabric = Fabric::start(passive(), Default::default()).unwrap();
    let reached = {
        let adapter = fabric.adapters().next().unwrap();
        let [host, bystander] =
            [1, 2].map(|port| Host::open(adapter.clone(), PortNumber::new(port).unwrap()));
        let (guarded, (near, far)) = (
            bystander.register(region(GUARDED_BYTES, ALL_ACCESS)),
            connect(&bystander, &bystander),
        );
        far.receive(1, &[guarded.whole()]);

        let mut process = Process::new(&host, &guarded);
        play(&mut process);
        let reached = process.finish();

        adapter.fabric().unwrap().set_strict(passive(), None::<Strict>).unwrap();
        assert!(guarded.read(0, GUARDED_BYTES) == [0; GUARDED_BYTES], "guarded memory has changed");
        assert_eq!(near.run(SEND, &[]), CompletionStatus::Success, "a bystander's QP has failed");
        far.receives.expect(1, CompletionStatus::Success);
        reached
    };
    fabric.stop(passive());
    eventually("every block is freed", || ledger.live_blocks() == 0);
    reached
}
