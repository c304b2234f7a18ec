//! The part of every rank but the root.

use std::{pin::pin, sync::Arc};

use anyhow::Result;
use futures_util::{StreamExt, stream};

use super::{
    Cast,
    files::{self, Checksums},
    message::{self, OUTCOME, ROOT},
    pipeline::{self, IN_FLIGHT},
    replica::{Replica, Staged, Target},
    report::{self, Summary, Totals},
    skip,
};
use crate::{output, signals::Interrupts};

pub async fn run(
    cast: &Cast,
    target: &Target,
    json: bool,
    interrupts: &mut Interrupts,
) -> Result<()> {
    let placed = async {
        let (totals, staged) = interrupts.guard(receive(cast, target)).await?;
        Ok((totals, staged.commit().await?))
    };
    let placed: Result<_> = placed.await;
    let told = cast.node.send(ROOT, OUTCOME, &message::encode(placed.as_ref().map(|_| &())));
    let told = interrupts.guard(async { Ok(told.await?) }).await;
    let (totals, path) = placed?;
    if let Err(error) = told {
        tracing::warn!("the files are in place, but the root could not be told: {error:#}");
    }
    output::print(&Summary::new(cast, totals, &path, None), json)
}

async fn receive(cast: &Cast, target: &Target) -> Result<(Totals, Staged)> {
    let manifest = Arc::new(message::decode_manifest(cast.receive().await?)?);
    let mut replica = Replica::inspect(target, cast.node.rank(), &manifest).await?;
    let skipped = skip::learn(cast, &mut replica).await?;
    let broadcasts = stream::iter(files::plan(&manifest, &skipped)).map(|pieces| {
        let received = cast.receive();
        async { message::decode_bundle(received.await?, pieces) }
    });
    let mut received = pin!(broadcasts.buffered(IN_FLIGHT));

    let (to_disk, bundles) = pipeline::queue();
    let mut checksums = Checksums::new(manifest.clone());
    let verified = pipeline::map(bundles, move |bundle| checksums.verify(bundle));
    let staged = replica.write(verified, &skipped);
    let totals = Totals::new(&manifest, &skipped);
    let progress = report::progress_bar(cast.node.rank(), totals);
    while let Some(bundle) = received.next().await.transpose()? {
        progress.inc(bundle.data.byte_len() as u64);
        if to_disk.send(Ok(bundle)).await.is_err() {
            break;
        }
    }
    drop(to_disk);
    Ok((totals, staged.await??))
}
