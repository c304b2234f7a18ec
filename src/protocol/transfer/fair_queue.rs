//! Keeps a small transfer from waiting behind a large one.

use std::collections::VecDeque;

/// Work for one peer. Transfers of about one size go in order, so that the first ends soonest. The
/// classes of size take turns.
pub(super) struct FairQueue<T> {
    /// None is empty, and the first has the next turn.
    classes: VecDeque<(u32, VecDeque<T>)>,
    /// The last class to become empty, which spares the next transfer an allocation.
    spare: VecDeque<T>,
}

/// What has come of an item's turn.
pub(super) enum Progress {
    /// Some of it is done, and it wants another turn.
    Partial,
    Finished,
    /// It cannot go on for now, and holds up its class.
    Blocked,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { classes: VecDeque::new(), spare: VecDeque::new() }
    }
}

impl<T> FairQueue<T> {
    pub fn is_empty(&self) -> bool {
        self.classes.is_empty()
    }

    /// Adds work of a transfer that has `len` bytes in all. A class spans a factor of four.
    pub fn push(&mut self, len: usize, item: T) {
        let class = len.max(1).ilog(4);
        match self.classes.iter_mut().find(|(other, _)| *other == class) {
            Some((_, items)) => items.push_back(item),
            None => {
                self.spare.push_back(item);
                self.classes.push_front((class, std::mem::take(&mut self.spare)));
            }
        }
    }

    /// Gives out turns until every class is blocked or has finished.
    pub fn take_turns(&mut self, mut work: impl FnMut(&mut T) -> Progress) {
        let mut blocked = 0;
        while blocked < self.classes.len() {
            let (_, items) = &mut self.classes[0];
            match work(&mut items[0]) {
                Progress::Partial => blocked = 0,
                Progress::Finished => {
                    items.pop_front();
                    blocked = 0;
                }
                Progress::Blocked => blocked += 1,
            }
            if items.is_empty() {
                self.spare = std::mem::take(items);
                self.classes.pop_front();
            } else {
                self.classes.rotate_left(1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order in which transfers of these sizes end, with room for one MiB at a time.
    fn order_of_ending(mib: &[usize]) -> Vec<(usize, usize)> {
        let mut queue = FairQueue::default();
        for (index, &size) in mib.iter().enumerate() {
            queue.push(size << 20, (index, size));
        }
        let (mut ended, mut time) = (Vec::new(), 0);
        while !queue.is_empty() {
            let mut has_room = true;
            time += 1;
            queue.take_turns(|(index, left)| {
                if !std::mem::take(&mut has_room) {
                    return Progress::Blocked;
                }
                *left -= 1;
                if *left > 0 {
                    return Progress::Partial;
                }
                ended.push((*index, time));
                Progress::Finished
            });
        }
        ended
    }

    #[test]
    fn equals_go_in_order_and_neither_small_nor_large_is_starved() {
        assert_eq!(order_of_ending(&[8, 8, 8]), [(0, 8), (1, 16), (2, 24)]);
        assert_eq!(order_of_ending(&[2048, 1]), [(1, 1), (0, 2049)]);
        let crowd = order_of_ending(&[&[16][..], &[1; 100]].concat());
        assert!(crowd.contains(&(0, 32)));
    }
}
