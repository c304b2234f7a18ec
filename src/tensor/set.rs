//! Named tensors.

use std::ops::Index;

use indexmap::IndexMap;
use safetensors::SafeTensors;

use super::{DType, Tensor};
use crate::{Error, Result};

/// Tensors by name, in the order in which they were added: a model's weights, for example.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TensorSet(IndexMap<String, Tensor>);

impl TensorSet {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// The tensors of a safetensors file, as read-only views of its bytes, in the file's order.
    pub fn from_safetensors(file: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        let len = file.as_ref().len();
        let file = Tensor::from_owner(file, DType::U8, &[len])?;
        let (header, metadata) = SafeTensors::read_metadata(file.as_bytes()?)
            .map_err(|error| Error::Invalid(format!("not a safetensors file: {error}")))?;
        let data = size_of::<u64>() + header;
        let mut entries: Vec<_> = metadata.tensors().into_iter().collect();
        entries.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
        let view = |(name, entry): (String, &safetensors::tensor::TensorInfo)| {
            let unknown = || Error::Invalid(format!("{name:?} has unknown type {}", entry.dtype));
            let dtype = DType::from_safetensors(entry.dtype).ok_or_else(unknown)?;
            let (start, end) = entry.data_offsets;
            let bytes = file.clone().narrow(0, data + start..data + end)?;
            Ok((name, bytes.reinterpret(dtype, &entry.shape)?))
        };
        entries.into_iter().map(view).collect()
    }

    /// Adds a tensor, and returns the one that had its name.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) -> Option<Tensor> {
        self.0.insert(name.into(), tensor)
    }

    /// The tensor of that name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    /// The tensor of that name, to write to.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Tensor> {
        self.0.get_mut(name)
    }

    /// Takes out the tensor of that name. The last tensor moves into its place.
    pub fn swap_remove(&mut self, name: &str) -> Option<Tensor> {
        self.0.swap_remove(name)
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no tensors.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The size of all the tensors' elements together.
    pub fn byte_len(&self) -> usize {
        self.0.values().map(Tensor::byte_len).sum()
    }

    /// The names and tensors, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The names and tensors, in order, to write to.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = (&str, &mut Tensor)> {
        self.0.iter_mut().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Fails unless the tensors can be written, and share their memory only with each other.
    pub(crate) fn check_writable(&mut self) -> Result<()> {
        let views = Tensor::count_views(self.0.values());
        self.0.iter().try_for_each(|(name, tensor)| {
            tensor.check_writable_among(views(tensor)).map_err(|error| match error {
                Error::Invalid(why) => Error::Invalid(format!("{name:?} cannot be filled: {why}")),
                other => other,
            })
        })
    }
}

/// Panics if no tensor has the name.
impl Index<&str> for TensorSet {
    type Output = Tensor;

    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|| panic!("no tensor is named {name:?}"))
    }
}

impl<N: Into<String>> FromIterator<(N, Tensor)> for TensorSet {
    fn from_iter<I: IntoIterator<Item = (N, Tensor)>>(tensors: I) -> Self {
        Self(tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect())
    }
}

impl<N: Into<String>, const LEN: usize> From<[(N, Tensor); LEN]> for TensorSet {
    fn from(tensors: [(N, Tensor); LEN]) -> Self {
        tensors.into_iter().collect()
    }
}

impl IntoIterator for TensorSet {
    type Item = (String, Tensor);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        Vec::from_iter(self.0).into_iter()
    }
}
