//! What a set of tensors is, apart from its bytes.

use std::sync::Arc;

use smol_str::SmolStr;

use super::frame::Violation;
use crate::{Error, Result, Tensor, TensorInfo, TensorSet, limits, memory::Pool};

/// Each tensor's name, type and shape, in the order of their bytes.
#[derive(Default)]
pub(crate) struct Manifest(Vec<(SmolStr, TensorInfo)>);

impl Manifest {
    pub fn of(set: &TensorSet) -> Self {
        Self(set.iter().map(|(name, tensor)| (name.into(), tensor.info().clone())).collect())
    }

    pub fn encode(set: &TensorSet) -> Result<Vec<u8>> {
        let longest = set.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        Error::check_limit(longest, limits::TEXT, "bytes in a tensor's name")?;
        let manifest = Self::of(set);
        Error::check_limit(manifest.byte_len(), isize::MAX as usize, "bytes in a set")?;
        let encoded = postcard::to_stdvec(&manifest.0).expect("a vector can grow");
        Error::check_limit(encoded.len(), limits::MANIFEST, "bytes of names and shapes in a set")?;
        Ok(encoded)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        let manifest = postcard::from_bytes(bytes).ok().map(Self);
        manifest
            .filter(|manifest| manifest.byte_len() <= isize::MAX as usize)
            .filter(|manifest| manifest.iter().all(|(name, _)| name.len() <= limits::TEXT))
            .ok_or("a bad manifest")
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &TensorInfo)> {
        self.0.iter().map(|(name, info)| (name.as_str(), info))
    }

    pub fn byte_len(&self) -> usize {
        self.iter().fold(0, |sum, (_, info)| sum.saturating_add(info.byte_len()))
    }

    pub fn allocate(&self, pool: &Arc<Pool>) -> Result<Vec<Tensor>> {
        self.iter().map(|(_, info)| Tensor::pooled(pool, info.clone())).collect()
    }

    pub fn into_names(self) -> Vec<SmolStr> {
        self.0.into_iter().map(|(name, _)| name).collect()
    }
}
