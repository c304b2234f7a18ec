//! Offers a source to any peer, at any time.

use std::{
    collections::HashSet,
    fmt,
    future::ready,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Instant,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::sync::{Mutex, mpsc};

use super::{
    Options, Served, blocking,
    channel::{Hello, Mode, decode},
    filter::Filter,
    scan::{Scan, scan},
    session::{Offer, Session, total_len},
    source::Source,
};
use crate::{Error, Node, Rank, Result, config::path, node::Task};

/// The reports that wait for [`Server::next`]. Further ones are dropped.
const UNREAD_REPORTS: usize = 1 << 16;

/// Answers every [`fetch`](super::fetch) from this node, in the background. Dropping it fails the
/// fetches that are under way.
pub struct Server {
    task: Option<Task<()>>,
    reports: mpsc::Receiver<Served>,
}

/// Starts to offer the file or directory `source`. It fails if that cannot be listed now.
///
/// The source is listed again for each fetch. Fetchers that find it unchanged relay to each other.
pub async fn serve(node: &Node, source: impl AsRef<Path>, options: &Options) -> Result<Server> {
    let publisher = Publisher::new(node, source.as_ref(), options)?;
    publisher.scan().await?;
    let (sender, reports) = mpsc::channel(UNREAD_REPORTS);
    let task = node.spawn(Box::pin(async move { publisher.listen(sender).await }));
    Ok(Server { task: Some(task), reports })
}

impl Server {
    /// Waits for the next fetch to end. It fails once the node has closed.
    pub async fn next(&mut self) -> Result<Served> {
        if let Some(served) = self.reports.recv().await {
            return Ok(served);
        }
        if let Some(task) = self.task.take() {
            task.await?;
        }
        Err(Error::Closed)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}

/// Publishes a source as it is at the time.
pub(super) struct Publisher {
    node: Node,
    top: PathBuf,
    filter: Filter,
    latest: Mutex<Option<Latest>>,
}

struct Latest {
    /// It lasts for as long as any of its fetchers does.
    offer: Weak<Offer>,
    fingerprint: blake3::Hash,
    /// When the last scan began that found it unchanged.
    scanned_at: Instant,
}

impl Publisher {
    pub fn new(node: &Node, source: &Path, options: &Options) -> Result<Self> {
        let top = path::expand(source, None).map_err(|error| Error::Invalid(error.to_string()))?;
        let filter = Filter::new(&options.globs)?;
        Ok(Self { node: node.clone(), top, filter, latest: Mutex::default() })
    }

    async fn scan(&self) -> Result<Scan> {
        let (top, filter) = (self.top.clone(), self.filter.clone());
        blocking::read(move |_| scan(&top, &filter)).await
    }

    /// A crowd that comes together shares a scan or two.
    pub async fn offer(&self) -> Result<Arc<Offer>> {
        let asked_at = Instant::now();
        let mut latest = self.latest.lock().await;
        let current = latest.as_ref().and_then(|it| it.offer.upgrade());
        let mut current = current.filter(|offer| !offer.source.has_failed());
        if let Some(offer) = current.take_if(|_| latest.iter().any(|it| it.scanned_at > asked_at)) {
            return Ok(offer);
        }
        let scanned_at = Instant::now();
        let Scan { manifest, fingerprint } = self.scan().await?;
        let offer = match current.filter(|_| latest.iter().any(|it| it.fingerprint == fingerprint))
        {
            Some(unchanged) => unchanged,
            None => {
                let top = self.top.clone();
                let source = blocking::read(move |_| Source::new(top, manifest)).await?;
                Arc::new(Offer::new(&self.node, source, &self.filter.globs)?)
            }
        };
        *latest = Some(Latest { offer: Arc::downgrade(&offer), fingerprint, scanned_at });
        Ok(offer)
    }

    /// Ends only with the node.
    async fn listen(&self, reports: mpsc::Sender<Served>) -> Result<()> {
        let (mut changes, mut heeded) = (self.node.admissions(), HashSet::new());
        let (mut greetings, mut sessions) = (FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            changes.mark_unchanged();
            for peer in self.node.present()?.into_iter().filter(|&peer| heeded.insert(peer)) {
                let greeting = self.node.recv(peer, Mode::Serve.key());
                greetings.push(async move { (peer, greeting.await) });
            }
            tokio::select! {
                Some((peer, greeting)) = greetings.next() => {
                    heeded.remove(&peer);
                    match greeting.and_then(|greeting| decode(peer, &greeting)) {
                        Ok(hello) => sessions.push(self.serve(peer, hello, &reports)),
                        Err(Error::PeerLost { .. }) => {}
                        Err(error) => return Err(error),
                    }
                }
                Some(()) = sessions.next() => {}
                _ = changes.changed() => {}
            }
        }
    }

    async fn serve(&self, peer: Rank, hello: Hello, reports: &mpsc::Sender<Served>) {
        let mut session = Session::new(&self.node, peer, hello);
        let offer = self.offer().await;
        let served = session.run(&offer, |ranges| ready(total_len(ranges))).await;
        let is_relay = served.outcome.is_ok();
        _ = reports.try_send(served);
        if is_relay {
            // Later fetchers are sent to it only while its version stays.
            _ = session.channel.next_request().await;
        }
    }
}
