//! One rank's copy: what it holds already, then the writing of the rest.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Result, ensure};
use railcast::Rank;
use tokio::{
    sync::mpsc::Receiver,
    task::{JoinHandle, spawn_blocking},
};

use super::{
    files::{self, Bundle, Destination, FileSet, Fingerprints, Manifest, Writer},
    message::{self, Digests},
    pipeline,
};

/// Where and how the user wants the copy.
#[derive(Clone, clap::Args)]
pub struct Target {
    /// Where the copy goes. `{rank}`, `~` and `$NAME` are expanded, and a final `/` means inside
    /// that directory
    pub dest: PathBuf,
    /// Flush the copy to disk before reporting success
    #[arg(long)]
    sync: bool,
}

pub struct Replica {
    destination: Destination,
    /// None where the destination is the source, which needs nothing and so has no say.
    pub candidates: Option<FileSet>,
    fingerprints: Fingerprints,
}

impl Replica {
    pub async fn inspect(target: &Target, rank: Rank, manifest: &Arc<Manifest>) -> Result<Self> {
        let Target { dest, sync } = target.clone();
        let manifest = manifest.clone();
        pipeline::run(move || {
            let destination = Destination::new(&dest, rank, manifest.clone(), sync)?;
            let candidates = if destination.is_source() {
                None
            } else {
                Some(files::candidates(&manifest, &destination.path)?)
            };
            Ok(Self { destination, candidates, fingerprints: Fingerprints::new() })
        })
        .await
    }

    /// Reads those of `files` that are candidates here.
    pub async fn digests(&mut self, files: &FileSet) -> Option<Digests> {
        let files = self.candidates.as_ref()? & files;
        let manifest = self.destination.manifest.clone();
        let top = self.destination.path.clone();
        self.fingerprints =
            pipeline::run(move || files::fingerprint(&manifest, &top, &files)).await;
        Some(message::digests(&self.fingerprints))
    }

    /// Stages all but the `skipped` files. The runtime waits for this step's thread, so an
    /// abandoned copy is always removed.
    pub fn write(
        self,
        mut bundles: Receiver<Result<Bundle>>,
        skipped: &FileSet,
    ) -> JoinHandle<Result<Staged>> {
        let Self { destination, candidates, fingerprints: mut existing } = self;
        existing.retain(|file, _| skipped.contains(file));
        let is_covered = existing.len() == skipped.len();
        spawn_blocking(move || {
            let path = destination.path.clone();
            let mut writer = None;
            if candidates.is_some() {
                ensure!(is_covered, "the root skips files that this rank lacks");
                writer = Some(Writer::new(destination, existing)?);
            }
            while let Some(bundle) = bundles.blocking_recv().transpose()? {
                if let Some(writer) = &mut writer {
                    writer.write(&bundle)?;
                }
            }
            Ok(Staged { path, writer })
        })
    }
}

/// A rank's copy, ready to be moved into place.
pub struct Staged {
    path: PathBuf,
    /// None where the destination is the source.
    writer: Option<Writer>,
}

impl Staged {
    /// Returns where the copy is. Not to be interrupted, since it cannot be undone.
    pub async fn commit(self) -> Result<PathBuf> {
        let commit = || {
            if let Some(writer) = self.writer {
                writer.commit()?;
            }
            Ok(self.path)
        };
        spawn_blocking(commit).await?
    }
}
