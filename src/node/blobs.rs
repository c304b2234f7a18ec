//! Versions that lie on disks, as those of [`files`](crate::files) do.

use std::sync::Arc;

use super::{Fetch, Node, Operation, Version};
use crate::{
    Result,
    protocol::PublishRequest,
    tensor::shard::{Blob, Publication, Storage},
};

impl Node {
    /// As [`publish`](Self::publish), for the `len` bytes of `storage`. They are read on demand.
    pub(crate) fn publish_blob(
        &self,
        name: &str,
        version: u64,
        storage: Arc<dyn Storage>,
        len: usize,
    ) -> Result<Version> {
        let publication = Publication::of_blob(storage, len)?;
        let request = PublishRequest::new(publication, vec![self.rank()], None, false)?;
        let lease = self.driver().try_call(|engine, _| engine.publish(name, version, request))?;
        Ok(Version::new(self, Some(name), lease))
    }

    /// As [`fetch`](Self::fetch), for what `blob` needs. It relays what that held before, too.
    pub(crate) fn fetch_blob(
        &self,
        name: &str,
        version: u64,
        blob: Blob,
    ) -> Operation<Result<Version>> {
        let mut fetch = Fetch::from(version);
        fetch.0.blob = Some(blob);
        self.fetch(name, fetch)
    }
}
