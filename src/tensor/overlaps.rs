//! Destinations that share memory, as tied weights do. They must be given the same values there.

use std::{collections::HashMap, ops::Range, sync::Arc};

use super::{Layout, Repeat, Tensor, TensorSet};
use crate::{Error, Result};

/// The most bytes that one step of a check handles, so that it holds nothing up for long.
const STEP: usize = 4 << 20;

/// Which of some arrays may share memory, and how they lie in it.
#[derive(Debug, Default)]
pub struct Overlaps(Vec<Cluster>);

/// Arrays whose extents touch one another's.
#[derive(Debug)]
struct Cluster {
    addresses: Range<usize>,
    views: Vec<View>,
}

#[derive(Debug)]
struct View {
    name: String,
    /// The address that its layout counts from.
    base: usize,
    layout: Arc<Layout>,
    /// Where its bytes are among those that have come.
    place: usize,
}

/// Writes each cluster's bytes to a model of its memory, and then sees whether all are still there.
#[derive(Default)]
pub(crate) struct OverlapCheck {
    clusters: Vec<Cluster>,
    /// The memory of the last cluster, once that is being checked.
    model: Vec<u8>,
    /// The views are gone through twice: to write, and then to compare.
    visits: usize,
    offset: usize,
}

impl Overlaps {
    /// Looks only at where the `arrays` lie.
    pub fn find(arrays: &TensorSet) -> Self {
        let filled = arrays.iter().filter(|(_, tensor)| tensor.byte_len() > 0);
        let mut views = Vec::from_iter(filled.map(|(name, tensor)| View {
            name: name.into(),
            base: tensor.buffer.address(),
            layout: tensor.layout.clone(),
            place: 0,
        }));
        views.sort_by_key(|view| view.addresses().start);
        let mut clusters: Vec<Cluster> = Vec::new();
        for view in views {
            let addresses = view.addresses();
            match clusters.last_mut() {
                Some(last) if addresses.start < last.addresses.end => {
                    last.addresses.end = last.addresses.end.max(addresses.end);
                    last.views.push(view);
                }
                _ => clusters.push(Cluster { addresses, views: vec![view] }),
            }
        }
        clusters.retain(|cluster| cluster.views.len() > 1);
        Self(clusters)
    }

    /// The arrays that need memory of their own to receive into: all but one of each cluster.
    pub fn displaced(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|cluster| &cluster.views[1..]).map(|view| view.name.as_str())
    }

    /// Fails unless the tensors that `came` for the arrays agree wherever those share memory.
    pub fn verify(self, came: &TensorSet) -> Result<()> {
        let (names, tensors): (Vec<_>, Vec<_>) = came.iter().unzip();
        let mut check = self.check(names.into_iter());
        while !check.advance(|place| tensors[place])? {}
        Ok(())
    }

    /// Prepares to check tensors that come in the order of `names`, which must include ours.
    pub(crate) fn check<'a>(mut self, names: impl Iterator<Item = &'a str>) -> OverlapCheck {
        if !self.0.is_empty() {
            let places: HashMap<&str, usize> = names.zip(0..).collect();
            for view in self.0.iter_mut().flat_map(|cluster| &mut cluster.views) {
                view.place = places[view.name.as_str()];
            }
        }
        OverlapCheck { clusters: self.0, model: Vec::new(), visits: 0, offset: 0 }
    }
}

impl Tensor {
    pub(crate) fn addresses(&self) -> Range<usize> {
        let (base, extent) = (self.buffer.address(), self.layout.extent());
        base + extent.start..base + extent.end
    }

    /// Whether both are the same elements in the same memory, as two views of a caller's array can be.
    pub(super) fn is_same_view_as(&self, other: &Self) -> bool {
        self.addresses() == other.addresses()
            && self.info() == other.info()
            && self.strides() == other.strides()
    }
}

impl View {
    fn addresses(&self) -> Range<usize> {
        let extent = self.layout.extent();
        self.base + extent.start..self.base + extent.end
    }

    /// Calls `visit` with the addresses that hold `bytes` of the array.
    fn for_each_run(&self, bytes: Range<usize>, mut visit: impl FnMut(Range<usize>)) {
        self.layout
            .to_box()
            .for_each_run(bytes, |run| visit(self.base + run.start..self.base + run.end));
    }

    fn covers(&self, address: usize) -> bool {
        self.addresses().contains(&address) && self.layout.covers(address - self.base)
    }

    fn is_same_as(&self, other: &Self) -> bool {
        self.addresses() == other.addresses()
            && self.layout.info == other.layout.info
            && self.layout.strides == other.layout.strides
    }
}

impl OverlapCheck {
    pub fn is_empty(&self) -> bool {
        self.clusters.is_empty()
    }

    /// Those of the `repeats` whose arrays are tied here too, and were [displaced](Overlaps::displaced).
    /// Nobody needs a copy for them.
    pub fn tied(&self, repeats: &[Repeat]) -> Vec<Repeat> {
        let mut firsts = HashMap::new();
        for cluster in &self.clusters {
            let first = &cluster.views[0];
            let tied = cluster.views[1..].iter().filter(|view| view.is_same_as(first));
            firsts.extend(tied.map(|view| (view.place, first.place)));
        }
        repeats.iter().copied().filter(|it| firsts.get(&it.place) == Some(&it.of)).collect()
    }

    /// Takes one step, and says whether all is checked. `came` gives the tensor at a place.
    pub fn advance<'a>(&mut self, came: impl Fn(usize) -> &'a Tensor) -> Result<bool> {
        let mut budget = STEP;
        while let Some(cluster) = self.clusters.last_mut() {
            if self.model.is_empty() {
                // Weights that are tied at the root too have come as one tensor.
                cluster
                    .views
                    .dedup_by(|a, b| a.is_same_as(b) && std::ptr::eq(came(a.place), came(b.place)));
                if cluster.views.len() == 1 {
                    self.clusters.pop();
                    continue;
                }
                self.model = vec![0; cluster.addresses.len()];
            }
            if budget == 0 {
                return Ok(false);
            }
            let count = cluster.views.len();
            let index = self.visits % count;
            let tensor = came(cluster.views[index].place);
            let part = self.offset..tensor.byte_len().min(self.offset + budget);
            let mut bytes = Vec::new();
            tensor.read(part.clone(), &mut bytes)?;
            if self.visits < count {
                cluster.write(index, part.clone(), &bytes, &mut self.model);
            } else {
                cluster.compare(index, part.clone(), &bytes, &self.model)?;
            }
            budget -= part.len();
            self.offset = part.end;
            if self.offset == tensor.byte_len() {
                (self.visits, self.offset) = (self.visits + 1, 0);
            }
            if self.visits == 2 * count {
                self.clusters.pop();
                (self.model, self.visits) = (Vec::new(), 0);
            }
        }
        Ok(true)
    }
}

impl Cluster {
    fn write(&self, index: usize, part: Range<usize>, mut bytes: &[u8], model: &mut [u8]) {
        self.views[index].for_each_run(part, |run| {
            let ours = bytes.split_off(..run.len()).expect("runs add up to their range");
            model[run.start - self.addresses.start..][..run.len()].copy_from_slice(ours);
        });
    }

    /// Fails if a later view has written other values over `part` of this one.
    fn compare(
        &self,
        index: usize,
        part: Range<usize>,
        mut bytes: &[u8],
        model: &[u8],
    ) -> Result<()> {
        let mut changed = None;
        self.views[index].for_each_run(part, |run| {
            let ours = bytes.split_off(..run.len()).expect("runs add up to their range");
            let theirs = &model[run.start - self.addresses.start..][..run.len()];
            if changed.is_none() && ours != theirs {
                changed =
                    ours.iter().zip(theirs).position(|(a, b)| a != b).map(|at| run.start + at);
            }
        });
        let Some(address) = changed else { return Ok(()) };
        let other = self.views.iter().rfind(|view| view.covers(address));
        let other = other.unwrap_or(&self.views[index]);
        Err(Error::Overlap { names: [self.views[index].name.clone(), other.name.clone()].into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Views of one 4 x 6 matrix, each to be filled with its own values in `truth`.
    fn views(matrix: &Tensor) -> TensorSet {
        let columns = |range| matrix.clone().narrow(1, range).unwrap();
        TensorSet::from([
            ("left", columns(0..3)),
            ("right", columns(3..6)),
            ("turned", columns(4..6).transpose(0, 1).unwrap()),
            ("apart", Tensor::from(vec![0u8; 3])),
        ])
    }

    fn check(came: &TensorSet) -> Result<()> {
        let memory = Tensor::from(vec![0u32; 24]).reshape(&[4, 6]).unwrap();
        let overlaps = Overlaps::find(&views(&memory));
        assert_eq!(Vec::from_iter(overlaps.displaced()), ["right", "turned"]);
        overlaps.verify(came)
    }

    #[test]
    fn only_values_that_differ_in_the_same_memory_are_refused_and_by_both_names() {
        let truth = Tensor::from(Vec::from_iter(0..24u32)).reshape(&[4, 6]).unwrap();
        let mut came = views(&truth);
        check(&came).unwrap();
        came.insert("left", Tensor::from(vec![7u32; 12]));
        check(&came).unwrap();
        let mut turned = came["turned"].to_vec::<u32>().unwrap();
        turned[7] += 1 << 20;
        came.insert("turned", turned.into());
        let Err(Error::Overlap { names }) = check(&came) else { panic!("it was not noticed") };
        assert_eq!(*names, ["right", "turned"]);
    }
}
