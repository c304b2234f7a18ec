//! Copies of files.

use std::path::PathBuf;

use parking_lot::Mutex;
use pyo3::prelude::*;
use railcast::files::{self, Options, Summary, Totals};

use crate::{
    node::{Node, Peer},
    operation::Operation,
};

/// Options as `files.py` describes them.
#[derive(FromPyObject)]
pub struct Flags(Vec<String>, Vec<String>, bool, bool, bool);

/// Dropping it ends the relaying.
#[pyclass(frozen)]
pub struct Fetched {
    summary: Summary,
    relay: Mutex<Option<files::Fetched>>,
}

#[pyclass(frozen)]
pub struct FileServer(Mutex<Option<files::Server>>);

impl From<Flags> for Options {
    fn from(Flags(included, excluded, delete, dry_run, sync): Flags) -> Self {
        let options = included.into_iter().fold(Self::new(), Self::include);
        excluded.into_iter().fold(options, Self::exclude).delete(delete).dry_run(dry_run).sync(sync)
    }
}

impl From<files::Fetched> for Fetched {
    fn from(fetched: files::Fetched) -> Self {
        Self { summary: fetched.summary.clone(), relay: Some(fetched).into() }
    }
}

#[pyfunction]
pub fn cast_files(node: &Node, source: PathBuf, dest: PathBuf, flags: Flags) -> Operation {
    let (node, options) = (node.0.clone(), flags.into());
    let cast = async move { Ok(Fetched::from(files::cast(&node, source, dest, &options).await?)) };
    Operation::new(cast).going_on(false)
}

#[pyfunction]
pub fn fetch_files(node: &Node, server: Peer, dest: PathBuf, flags: Flags) -> Operation {
    let (node, options) = (node.0.clone(), flags.into());
    let fetch =
        async move { files::fetch(&node, server.0, dest, &options).await.map(Fetched::from) };
    Operation::new(fetch).going_on(false)
}

#[pyfunction]
pub fn serve_files(node: &Node, source: PathBuf, flags: Flags) -> Operation {
    let (node, options) = (node.0.clone(), flags.into());
    Operation::new(async move {
        let server = files::serve(&node, source, &options).await?;
        Ok(FileServer(Some(server).into()))
    })
}

#[pymethods]
impl Fetched {
    #[getter]
    fn paths(&self) -> (&PathBuf, &Vec<PathBuf>, &Vec<PathBuf>) {
        (&self.summary.dest, &self.summary.lacking, &self.summary.deleted)
    }

    #[getter]
    fn counts(&self) -> (usize, u64, u64, u64, u64) {
        let Totals { files, bytes, bytes_sent, bytes_skipped, .. } = self.summary.totals;
        (files, bytes, bytes_sent, bytes_skipped, self.summary.bytes_received)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.relay.lock().take()));
    }
}

#[pymethods]
impl FileServer {
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.lock().take()));
    }
}
