//! How the ranks agree on the files that all of them hold already.
//!
//! In each of two rounds, the ranks send the root what they have, and it broadcasts what is common
//! to all. The first goes by size, so that only files which might be skipped are read for the
//! second, which goes by checksum. A rank that fails has no say.

use std::{path::Path, sync::Arc};

use anyhow::Result;
use futures_util::future::{OptionFuture, join};
use railcast::Rank;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Cast,
    files::{self, FileSet, Manifest},
    message::{self, Digests, HOLDINGS, ROOT},
    pipeline,
    replica::Replica,
};

/// The root's part. Returns the files to skip.
pub async fn decide(
    cast: &Cast,
    source: &Path,
    manifest: &Arc<Manifest>,
    own: Option<&mut Replica>,
) -> Result<FileSet> {
    let mut common = own.as_ref().and_then(|own| own.candidates.clone());
    for rank in cast.receivers() {
        if let Some(theirs) = recv_holdings::<FileSet>(cast, rank).await {
            common = Some(common.map(|common| &common & &theirs).unwrap_or(theirs));
        }
    }
    let candidates = announce(cast, common.unwrap_or_default()).await?;
    if candidates.is_empty() {
        return Ok(candidates);
    }

    let source = source.to_owned();
    let manifest = manifest.clone();
    let wanted = candidates.clone();
    let originals = pipeline::run(move || files::source_checksums(&manifest, &source, &wanted));
    let own = OptionFuture::from(own.map(|own| own.digests(&candidates)));
    let (mut matching, own) = join(originals, own).await;
    let mut narrow = |theirs: Option<Digests>| {
        if let Some(theirs) = theirs {
            matching.retain(|file, checksum| theirs.get(file) == Some(checksum));
        }
    };
    narrow(own.flatten());
    for rank in cast.receivers() {
        narrow(recv_holdings(cast, rank).await);
    }
    announce(cast, matching.into_keys().collect()).await
}

/// Every other rank's part. Returns the files that the root skips.
pub async fn learn(cast: &Cast, replica: &mut Replica) -> Result<FileSet> {
    let candidates = answer(cast, &replica.candidates).await?;
    if candidates.is_empty() {
        return Ok(candidates);
    }
    answer(cast, &replica.digests(&candidates).await).await
}

async fn recv_holdings<T: DeserializeOwned>(cast: &Cast, rank: Rank) -> Option<T> {
    let holdings = cast.node.recv(rank, HOLDINGS).await.ok()?;
    message::decode::<Option<T>>(&holdings).ok()?.ok()?
}

async fn announce(cast: &Cast, files: FileSet) -> Result<FileSet> {
    cast.broadcast(message::encode_header(Ok(&files))).await?;
    Ok(files)
}

async fn answer(cast: &Cast, holdings: &Option<impl Serialize>) -> Result<FileSet> {
    cast.node.send(ROOT, HOLDINGS, &message::encode(Ok(holdings))).await?;
    message::header(&cast.receive().await?)
}
