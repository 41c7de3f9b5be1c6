//! Views of memory that others may write.

#![forbid(unsafe_code)]

use std::thread;

use complib_kmode::mem::{SharedBuffer, SharedBytes, SharedBytesMut, Tag};
use proptest::prelude::*;

const TAG: Tag = Tag::new(b"Test");
const ROUNDS: u64 = 200_000;

#[test]
fn views_stay_within_their_bounds() {
    let buffer = SharedBuffer::try_zeroed(TAG, 20).unwrap();
    let (all, mut copy) = (buffer.view(), [9; 22]);
    all.slice(2, 3).unwrap().write(b"abc").unwrap();
    assert_eq!(all.read_into(&mut copy).unwrap().len(), 20);
    assert_eq!((&copy[..6], &copy[19..]), (&b"\0\0abc\0"[..], &[0, 9, 9][..]));
    assert!(all.read_into(&mut copy[..19]).is_none());
    assert!(all.slice(20, 0).is_some() && all.slice(20, 1).or(all.slice(1, usize::MAX)).is_none());
    assert!(all.atomic_u64(8).is_some() && all.atomic_u64(4).or(all.atomic_u64(16)).is_none());
    assert!(SharedBytes::default().read(&mut []).is_some());
}

proptest! {
    #[test]
    fn overlapping_copies_move(from in 0..600usize, to in 0..600usize, length in 0..5000usize) {
        let mut bytes: Vec<u8> = (0..5600).map(|index| (index % 251) as u8).collect();
        let mut expected = bytes.clone();
        expected.copy_within(from..from + length, to);
        let all = SharedBytesMut::from(&mut bytes[..]);
        all.slice(to, length).unwrap().copy_from(*all.slice(from, length).unwrap()).unwrap();
        prop_assert!(bytes == expected);
    }
}

#[test]
fn racing_writes_leave_bytes_that_one_of_them_wrote() {
    let mut bytes = [1; 100];
    let view = SharedBytesMut::from(&mut bytes[..]);
    thread::scope(|scope| {
        for value in [1, 2] {
            scope.spawn(move || (0..ROUNDS).for_each(|_| view.write(&[value; 100]).unwrap()));
        }
        for _ in 0..ROUNDS {
            let mut seen = [0; 100];
            view.read(&mut seen).unwrap();
            assert!(seen.iter().all(|byte| matches!(byte, 1 | 2)), "{seen:?}");
        }
    });
}

#[test]
fn atomics_lose_no_update_while_copies_touch_the_same_bytes() {
    let buffer = SharedBuffer::try_zeroed(TAG, 16).unwrap();
    let (view, mut bytes) = (buffer.view(), [0; 16]);
    let word = view.atomic_u64(0).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| (0..ROUNDS).for_each(|_| _ = word.fetch_add(1)));
        scope.spawn(|| {
            let (mut expected, mut done) = (0, 0);
            while done < ROUNDS {
                let found = word.compare_swap(expected, expected + 1);
                done += u64::from(found == expected);
                expected = found;
            }
        });
        for _ in 0..ROUNDS {
            view.slice(8, 8).unwrap().copy_from(*view.slice(0, 8).unwrap()).unwrap();
        }
    });
    view.read(&mut bytes).unwrap();
    assert_eq!(bytes[..8], (2 * ROUNDS).to_ne_bytes());
    assert_eq!((word.fetch_add(u64::MAX), word.compare_swap(0, 7)), (2 * ROUNDS, 2 * ROUNDS - 1));
}
