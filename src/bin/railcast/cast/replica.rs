//! One rank's copy: what it holds already, then the writing of the rest.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Result, ensure};
use railcast::Rank;
use tokio::{
    sync::mpsc::Receiver,
    task::{JoinHandle, spawn_blocking},
};

use super::{
    files::{self, Destination, FileSet, Fingerprints, Manifest, Window, Writer},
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
    pub async fn survey(target: &Target, rank: Rank, manifest: &Arc<Manifest>) -> Result<Self> {
        let (Target { dest, sync }, manifest) = (target.clone(), manifest.clone());
        pipeline::run(move || {
            let destination = Destination::new(&dest, rank, manifest.clone(), sync)?;
            let candidates = || files::candidates(&manifest, &destination.path);
            let candidates = (!destination.is_source()).then(candidates).transpose()?;
            Ok(Self { destination, candidates, fingerprints: Fingerprints::new() })
        })
        .await
    }

    /// Reads those of `files` that are candidates here.
    pub async fn digests(&mut self, files: &FileSet) -> Option<Digests> {
        let files = self.candidates.as_ref()? & files;
        let (manifest, top) = (self.destination.manifest.clone(), self.destination.path.clone());
        self.fingerprints =
            pipeline::run(move || files::fingerprint(&manifest, &top, &files)).await;
        Some(message::digests(&self.fingerprints))
    }

    /// Stages all but the `skipped` files. The runtime waits for this step's thread, so an
    /// abandoned copy is always removed.
    pub fn write(
        self,
        mut windows: Receiver<Result<Window>>,
        skipped: &FileSet,
    ) -> JoinHandle<Result<Staged>> {
        let Self { destination, candidates, fingerprints: mut held } = self;
        held.retain(|file, _| skipped.contains(file));
        let is_covered = held.len() == skipped.len();
        spawn_blocking(move || {
            let path = destination.path.clone();
            let start = |_| {
                ensure!(is_covered, "the root skips files that this rank lacks");
                Writer::new(destination, held)
            };
            let mut writer = candidates.map(start).transpose()?;
            while let Some(window) = windows.blocking_recv().transpose()? {
                if let Some(writer) = &mut writer {
                    writer.write(&window)?;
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
        spawn_blocking(|| self.writer.map_or(Ok(()), Writer::commit).map(|()| self.path)).await?
    }
}
