//! A receiver's arrays by name, as a broadcast fills them.

use std::collections::{HashMap, HashSet};

use pyo3::prelude::*;
use railcast::{Node, Result, TensorSet, foreign::Overlaps};

use crate::view::{Sink, View};

/// An array to be filled: its name, where to receive it, and where it lies if that is elsewhere.
#[derive(FromPyObject)]
pub struct Destination(pub String, pub View, pub Option<View>);

/// What has become of a receiver's arrays.
pub struct Settled {
    pub arrays: Vec<(String, View)>,
    /// What came for its placeholders.
    pub new: TensorSet,
}

impl Destination {
    pub fn is_staged(&self) -> bool {
        self.2.is_some()
    }

    pub fn overlaps(py: Python<'_>, arrays: &[Self]) -> Result<Overlaps> {
        let mut places = TensorSet::new();
        for Self(name, view, place) in arrays {
            places.insert(name, place.as_ref().unwrap_or(view).source_by_address(py)?);
        }
        Ok(Overlaps::find(&places))
    }
}

#[derive(Default)]
pub struct Sinks {
    sinks: HashMap<String, Sink>,
    /// Those that are the same elements as another, and so need no filling of their own.
    tied: HashSet<String>,
}

impl Sinks {
    /// Tensors for an operation to fill, and the arrays to settle with them. With `may_relay`,
    /// peers are to read the tensors too.
    ///
    /// Of arrays that share memory, all but one get memory of their own, to be compared.
    pub fn lend(
        py: Python<'_>,
        node: &Node,
        arrays: Vec<Destination>,
        may_relay: bool,
    ) -> Result<(TensorSet, Overlaps, Self)> {
        let overlaps = Destination::overlaps(py, &arrays)?;
        let displaced = HashSet::<&str>::from_iter(overlaps.displaced());
        let (mut tensors, mut sinks, mut seen) =
            (TensorSet::new(), Self::default(), HashSet::new());
        for Destination(name, view, _) in arrays {
            let is_repeat = !displaced.is_empty() && !seen.insert(view.identity());
            let (sink, tensor) = if displaced.contains(&*name) {
                view.displaced_sink(node)?
            } else if may_relay {
                view.relay_sink(node)?
            } else {
                view.sink()?
            };
            if is_repeat {
                sinks.tied.insert(name.clone());
            }
            tensors.insert(&name, tensor);
            sinks.sinks.insert(name, sink);
        }
        drop(displaced);
        Ok((tensors, overlaps, sinks))
    }

    /// Takes the arrays back, with the elements of the tensors that the operation has returned.
    pub fn settle(mut self, filled: TensorSet) -> Result<Settled> {
        let (mut arrays, mut new) = (Vec::new(), TensorSet::new());
        // A tied array's tensor may share another's memory, which would then seem to be in use.
        let needed = |(name, tensor)| {
            let tensor = (!self.tied.contains(&name)).then_some(tensor);
            (name, tensor)
        };
        for (name, tensor) in Vec::from_iter(filled.into_iter().map(needed)) {
            let Some(sink) = self.sinks.remove(&name) else {
                new.insert(name, tensor.expect("only arrays are tied"));
                continue;
            };
            let array = match tensor {
                Some(tensor) => sink.settle(tensor)?,
                None => sink.into_view(),
            };
            arrays.push((name, array));
        }
        Ok(Settled { arrays, new })
    }
}
