//! A fuzzer's bytes, read as choices. Past its end, every choice is the first.

use arbitrary::{Arbitrary, Unstructured};

/// Values around the limits of fields, tables and sizes.
const EDGES: [u64; 24] = [
    0,
    1,
    2,
    7,
    31,
    32,
    63,
    64,
    0x7F,
    0xFF,
    0x100,
    0x101,
    0x1000,
    0x4000,
    0x7FFF,
    0xBFFF,
    0xC000,
    0xFFFF,
    0xFF_FFFF,
    0x7FFF_FFFF,
    0x8000_0000,
    0xFFFF_FFFF,
    1 << 63,
    u64::MAX,
];

pub struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    pub fn new(data: &'a [u8]) -> Self {
        Self(Unstructured::new(data))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    pub fn byte(&mut self) -> u8 {
        self.any()
    }

    pub fn below(&mut self, limit: u8) -> u8 {
        self.byte() % limit
    }

    pub fn one_in(&mut self, times: u8) -> bool {
        self.below(times) == times - 1
    }

    /// One of `choices`, which are not empty.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// One of `history`, most often the newest.
    pub fn recent<T: Copy>(&mut self, history: &[T]) -> Option<T> {
        let age = usize::from(self.byte().saturating_sub(112)).checked_rem(history.len())?;
        history.iter().rev().nth(age).copied()
    }

    /// Most often `usual`, and otherwise a value at some limit.
    pub fn mostly(&mut self, usual: u32) -> u32 {
        if self.one_in(8) { self.edge() as u32 } else { usual }
    }

    pub fn edge(&mut self) -> u64 {
        self.pick(&EDGES)
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        self.0.bytes(most.min(self.0.len())).unwrap_or_default()
    }

    /// Most often nothing, and otherwise up to three edits. Some write one of `words`.
    pub fn edits(&mut self, words: &[u64]) -> Vec<Edit> {
        let count = self.pick(&[0, 0, 0, 0, 1, 1, 2, 3]);
        let mut edit = || {
            let (offset, width) = (self.any::<u16>().into(), self.pick(&[1, 2, 4, 8]));
            let value = match self.below(4) {
                0 => self.edge(),
                1 => self.edge().swap_bytes() >> (64 - 8 * width),
                2 => self.recent(words).unwrap_or(0),
                _ => self.bytes(width).iter().fold(0, |value, &byte| value << 8 | u64::from(byte)),
            };
            Edit { offset, width, value }
        };
        (0..count).map(|_| edit()).collect()
    }
}

/// Replaces one aligned word.
pub struct Edit {
    offset: usize,
    width: usize,
    value: u64,
}

impl Edit {
    pub fn apply(&self, bytes: &mut [u8]) {
        let index = self.offset.checked_rem(bytes.len() / self.width);
        if let Some(word) = index.and_then(|index| bytes.chunks_exact_mut(self.width).nth(index)) {
            word.copy_from_slice(&self.value.to_le_bytes()[..self.width]);
        }
    }
}
