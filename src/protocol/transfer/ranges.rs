//! A set of a transfer's bytes.

use std::ops::Range;

use smallvec::SmallVec;

/// Sorted ranges, none of which is empty or touches another.
///
/// Only the reads in flight and the stripes leave gaps, so there are few. A tree would allocate for
/// each set of each transfer, which is a tenth of the time of a 1 MiB tensor within a host.
#[derive(Default)]
pub(super) struct Ranges(SmallVec<[Range<usize>; 1]>);

impl Ranges {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Range<usize>> {
        self.0.iter()
    }

    /// The range that has this byte.
    pub fn get(&self, byte: usize) -> Option<&Range<usize>> {
        let index = self.0.partition_point(|range| range.end <= byte);
        self.0.get(index).filter(|range| range.start <= byte)
    }

    /// Whether it has every byte of `range`.
    pub fn covers(&self, range: &Range<usize>) -> bool {
        range.is_empty() || self.get(range.start).is_some_and(|held| range.end <= held.end)
    }

    /// The ranges that have some byte of `range`.
    pub fn overlapping(&self, range: &Range<usize>) -> &[Range<usize>] {
        &self.0[self.overlapping_indices(range)]
    }

    fn overlapping_indices(&self, range: &Range<usize>) -> Range<usize> {
        if range.is_empty() {
            return 0..0;
        }
        let first = self.0.partition_point(|held| held.end <= range.start);
        first..self.0.partition_point(|held| held.start < range.end)
    }

    pub fn insert(&mut self, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        let first = self.0.partition_point(|held| held.end < range.start);
        let end = self.0.partition_point(|held| held.start <= range.end);
        if first == end {
            self.0.insert(first, range);
            return;
        }
        self.0[first] = range.start.min(self.0[first].start)..range.end.max(self.0[end - 1].end);
        self.0.drain(first + 1..end);
    }

    pub fn remove(&mut self, range: &Range<usize>) {
        let indices = self.overlapping_indices(range);
        if indices.is_empty() {
            return;
        }
        let before = self.0[indices.start].start..range.start;
        let after = range.end..self.0[indices.end - 1].end;
        self.0.drain(indices.clone());
        for rest in [after, before] {
            if !rest.is_empty() {
                self.0.insert(indices.start, rest);
            }
        }
    }
}

impl From<Range<usize>> for Ranges {
    fn from(range: Range<usize>) -> Self {
        Self::from_iter([range])
    }
}

impl Extend<Range<usize>> for Ranges {
    fn extend<I: IntoIterator<Item = Range<usize>>>(&mut self, ranges: I) {
        for range in ranges {
            self.insert(range);
        }
    }
}

impl FromIterator<Range<usize>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut set = Self::default();
        set.extend(ranges);
        set
    }
}

impl IntoIterator for Ranges {
    type Item = Range<usize>;
    type IntoIter = smallvec::IntoIter<[Range<usize>; 1]>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

#[cfg(test)]
mod tests {
    use rangemap::RangeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_tree_of_ranges() {
        let mut random = fastrand::Rng::with_seed(5);
        let (mut ours, mut tree) = (Ranges::default(), RangeSet::new());
        for _ in 0..20_000 {
            let start = random.usize(..60);
            let range = start..start + random.usize(1..12);
            assert_eq!(ours.get(start), tree.get(&start));
            assert_eq!(ours.covers(&range), tree.gaps(&range).next().is_none());
            assert!(ours.overlapping(&range).iter().eq(tree.overlapping(&range)));
            if random.bool() {
                ours.insert(range.clone());
                tree.insert(range);
            } else {
                ours.remove(&range);
                tree.remove(range);
            }
            ours.insert(start..start);
            ours.remove(&(start..start));
            assert!(ours.iter().eq(tree.iter()));
        }
    }
}
