//! A cast: rank 0 is the source for every rank of the job, itself included.

use std::{collections::HashSet, ops::Range, path::Path, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{join, join_all},
};
use rangemap::RangeSet;
use tokio::sync::watch;

use super::{
    Fetched, Options, blocking,
    channel::{Channel, Mode, decode, explain},
    fetch,
    server::Publisher,
    session::{Offer, Session, total_len},
};
use crate::{Error, Failed, Node, Rank, Result};

const ROOT: Rank = 0;
/// How long the first rank that knows what it lacks waits for the others to know.
const PATIENCE: Duration = Duration::from_secs(10);

/// Copies rank 0's file or directory `source` to `dest` on every rank that started the job. All of
/// them call this, in order with their collectives. Only rank 0 reads `source`. [`fetch`](super::fetch) says how `dest` is filled.
///
/// A rank that fails holds up no other. Rank 0 then gets [`Error::Incomplete`], with its own copy if
/// it has one.
pub async fn cast(
    node: &Node,
    source: impl AsRef<Path>,
    dest: impl AsRef<Path>,
    options: &Options,
) -> Result<Fetched, Failed<Fetched>> {
    let failed = |error| Failed { error, returned: None };
    let world = node.world().map_err(failed)?;
    let ranks = world.ranks();
    let step = world.next_step().map_err(failed)?;
    let fetching = fetch::run(node, ROOT, Mode::Cast { step }, dest.as_ref(), options);
    if node.rank() != ROOT {
        return fetching.await.map_err(failed);
    }
    // If we are dropped, this fails the ranks that have no session yet.
    let mut everybody = Channel::accept(node, ROOT, step);
    let offer = async { Publisher::new(node, source.as_ref(), options)?.offer().await }.await;
    let (fetched, failures) = join(fetching, serve_all(node, ranks, step, &offer)).await;
    everybody.is_over = true;
    offer.map_err(failed)?;
    if failures.is_empty() || ranks.len() == 1 {
        return fetched.map_err(failed);
    }
    Err(Failed { error: Error::Incomplete { failures }, returned: fetched.ok() })
}

/// What the ranks lack. They start together, so that each knows how much the cast sends, and so that
/// none changes a destination that another has yet to compare.
struct Tally {
    unheard: HashSet<Rank>,
    lacking: RangeSet<usize>,
}

/// Returns the ranks that lack the files.
async fn serve_all(
    node: &Node,
    ranks: &[Rank],
    step: u64,
    offer: &Result<Arc<Offer>>,
) -> Vec<(Rank, Error)> {
    let unheard = ranks.iter().copied().collect();
    let tally = &watch::Sender::new(Tally { unheard, lacking: RangeSet::new() });
    let hear = |rank, ranges: Vec<Range<usize>>| {
        tally.send_if_modified(|tally| {
            tally.lacking.extend(ranges.into_iter().filter(|range| !range.is_empty()));
            tally.unheard.remove(&rank) && tally.unheard.is_empty()
        });
    };
    let all_heard = async {
        let mut tally = tally.subscribe();
        tokio::select! {
            _ = tally.wait_for(|tally| tally.unheard.is_empty()).map(drop) => {}
            _ = blocking::sleep(PATIENCE) => {}
        }
    };
    let all_heard = &all_heard.shared();
    let serve = |rank: Rank| async move {
        let count = |ranges| async move {
            hear(rank, ranges);
            all_heard.clone().await;
            total_len(tally.borrow().lacking.iter().cloned())
        };
        let outcome = async {
            let hello = node.recv(rank, Mode::Cast { step }.key()).await;
            let hello = decode(rank, &hello.map_err(|error| explain(node, rank, error))?)?;
            Session::new(node, rank, hello).run(offer, count).await.outcome
        };
        let failure = outcome.await.err();
        hear(rank, Vec::new());
        failure.map(|error| (rank, error))
    };
    join_all(ranks.iter().copied().map(serve)).await.into_iter().flatten().collect()
}
