//! Names for which a receiver that fills its own tensors takes new ones.

use std::collections::HashSet;

/// Each stands for the tensor of that name, and for all whose names go on from it with `[`. That is
/// how Python names the arrays under a branch of a tree.
#[derive(Clone, Debug, Default)]
pub struct Placeholders(HashSet<String>);

impl Placeholders {
    pub(crate) fn cover(&self, name: &str) -> bool {
        let mut ends = name.match_indices('[').map(|(end, _)| end).chain([name.len()]);
        !self.0.is_empty() && ends.any(|end| self.0.contains(&name[..end]))
    }
}

impl FromIterator<String> for Placeholders {
    fn from_iter<I: IntoIterator<Item = String>>(names: I) -> Self {
        Self(names.into_iter().collect())
    }
}
