//! Raw bytes into a port that parses them, while the QPs behind it post and poll.

mod frames;
mod victim;

use iba::packet::write_crcs;

use self::victim::Victim;
pub use self::victim::with_victim;
use crate::Reached;
use crate::input::Input;

/// A stranger on the wire sends any bytes. Gives the kinds of work that it has made succeed.
pub fn wire(data: &[u8]) -> Reached {
    with_victim(|victim| play(victim, Input::new(data)))
}

fn play(victim: &mut Victim<'_>, mut input: Input) {
    while !input.is_empty() {
        let qp = usize::from(input.below(victim::QPS));
        match input.byte() {
            ..168 => victim.inject(&frames::build(victim, qp, None, &mut input)),
            168..176 => {
                let length = input.byte().into();
                let mut bytes = input.bytes(length).to_vec();
                // No fuzzer guesses a checksum. Bytes that are too few for one go as they are.
                let _ = write_crcs(&mut bytes);
                victim.inject(&bytes);
            }
            176..216 => {
                let answer = victim.post_send(qp, &mut input);
                if input.one_in(2) {
                    victim.inject(&frames::build(victim, qp, Some(answer), &mut input));
                }
            }
            216..252 => victim.post_receive(qp, &mut input),
            252.. => victim.reconnect(qp, &mut input),
        }
        if victim.has_failed(qp) {
            victim.reconnect(qp, &mut input);
        }
    }
}
