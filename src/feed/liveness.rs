//! Which processes a worker has lost. It listens to every rank, so it learns of each loss.

use std::collections::BTreeMap;

use tokio::sync::watch;

use crate::{Loss, Node, Rank};

#[derive(Clone)]
pub(super) struct Liveness {
    node: Node,
    /// The latest incarnation of each rank to have been lost.
    lost: watch::Sender<BTreeMap<Rank, (u64, Loss)>>,
}

impl Liveness {
    pub fn new(node: &Node) -> Self {
        Self { node: node.clone(), lost: watch::Sender::default() }
    }

    pub fn record(&self, rank: Rank, incarnation: u64, cause: Loss) {
        self.lost.send_modify(|lost| {
            if self.node.incarnation_of(rank) == Some(incarnation) {
                lost.insert(rank, (incarnation, cause));
            }
        });
    }

    pub fn changes(&self) -> watch::Receiver<impl Sized + use<>> {
        self.lost.subscribe()
    }

    /// Whether that process is lost or, with no incarnation, the one that has the rank now.
    pub fn is_lost(&self, rank: Rank, incarnation: Option<u64>) -> bool {
        self.loss(rank, incarnation).is_some()
    }

    /// Whether the rank is lost in such a way that it could be running beyond a network partition.
    pub fn is_unreachable(&self, rank: Rank) -> bool {
        self.loss(rank, None).is_some_and(|cause| self.may_be_partition(rank, &cause))
    }

    pub fn may_be_partition(&self, rank: Rank, cause: &Loss) -> bool {
        !matches!(cause, Loss::Left | Loss::Replaced) && !self.node.shares_host_with(rank)
    }

    fn loss(&self, rank: Rank, incarnation: Option<u64>) -> Option<Loss> {
        // A latecomer is not told of the ranks that went before it came.
        let Some(current) = self.node.incarnation_of(rank) else { return Some(Loss::Left) };
        if incarnation.is_some_and(|incarnation| incarnation != current) {
            return Some(Loss::Replaced);
        }
        let (lost, cause) = self.lost.borrow().get(&rank).cloned()?;
        (lost == current).then_some(cause)
    }
}
