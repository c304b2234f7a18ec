//! The part of every rank but the root.

use std::{pin::pin, sync::Arc};

use anyhow::{Error, Result};
use futures_util::{StreamExt, stream};
use railcast::{Node, TensorSet};

use super::{
    Cast,
    files::{self, Checksums, Manifest},
    message::{self, OUTCOME, ROOT},
    pipeline::{self, IN_FLIGHT, Staged},
    report,
};
use crate::signals::Interrupts;

pub async fn run(cast: &Cast, interrupts: &mut Interrupts) -> Result<()> {
    let placed = async {
        let (manifest, staged) = interrupts.guard(receive(cast)).await?;
        Ok((manifest, staged.commit().await?))
    };
    let placed: Result<_> = placed.await;
    let told = cast.node.send(ROOT, OUTCOME, &message::encode(placed.as_ref().map(|_| &())));
    let told = interrupts.guard(async { Ok(told.await?) }).await;
    let (manifest, path) = placed?;
    if let Err(error) = told {
        tracing::warn!("the files are in place, but the root could not be told: {error:#}");
    }
    cast.print_summary(&manifest, &path, None)
}

async fn receive(cast: &Cast) -> Result<(Arc<Manifest>, Staged)> {
    let manifest = Arc::new(message::decode_manifest(broadcast(&cast.node).await?)?);
    let broadcasts = stream::iter(files::plan(&manifest)).map(|pieces| {
        let received = broadcast(&cast.node);
        async { message::decode_window(received.await?, pieces) }
    });
    let mut received = pin!(broadcasts.buffered(IN_FLIGHT));

    let (to_disk, windows) = pipeline::queue();
    let mut checksums = Checksums::new(manifest.clone());
    let staged =
        cast.write(pipeline::map(windows, move |window| checksums.verify(window)), &manifest);
    let progress = report::progress_bar(cast.node.rank(), &manifest);
    while let Some(window) = received.next().await.transpose()? {
        progress.inc(window.data.byte_len() as u64);
        if to_disk.send(Ok(window)).await.is_err() {
            break;
        }
    }
    drop(to_disk);
    Ok((manifest.clone(), staged.await??))
}

fn broadcast(node: &Node) -> impl Future<Output = Result<TensorSet>> + use<> {
    let received = node.broadcast(ROOT, None);
    async { received.await.map_err(|failed| Error::new(failed.error)) }
}
