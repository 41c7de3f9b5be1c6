//! A bounded queue that says where it has lost something.

use std::collections::VecDeque;

/// Stands for one or more items that are gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lost;

/// The latest `MAX` items, with a [`Lost`] wherever others are missing.
pub struct Unread<T, const MAX: usize> {
    /// Each with whether something is missing before it.
    items: VecDeque<(bool, T)>,
    /// Whether something is missing after the last.
    gap: bool,
}

impl<T, const MAX: usize> Default for Unread<T, MAX> {
    fn default() -> Self {
        Self { items: VecDeque::new(), gap: false }
    }
}

impl<T, const MAX: usize> Unread<T, MAX> {
    pub fn push(&mut self, item: T) {
        self.items.push_back((std::mem::take(&mut self.gap), item));
        if self.items.len() > MAX {
            self.items.pop_front();
            self.items[0].0 = true;
        }
    }

    /// Notes that items have been lost on their way here.
    pub fn push_gap(&mut self) {
        self.gap = true;
    }

    pub fn pop(&mut self) -> Option<Result<T, Lost>> {
        let gap = self.items.front_mut().map_or(&mut self.gap, |(gap, _)| gap);
        if std::mem::take(gap) {
            return Some(Err(Lost));
        }
        self.items.pop_front().map(|(_, item)| Ok(item))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_run_of_missing_items_is_reported_once_in_its_place() {
        let mut unread = Unread::<u8, 3>::default();
        (1..=4).for_each(|item| unread.push(item));
        unread.push_gap();
        unread.push_gap();
        unread.push(5);
        unread.push_gap();
        let all: Vec<_> = std::iter::from_fn(|| unread.pop()).collect();
        assert_eq!(all, [Err(Lost), Ok(3), Ok(4), Err(Lost), Ok(5), Err(Lost)]);
    }
}
