//! Where frames name nodes. They use their sender's numbers, which the receiver turns into its own.

use super::{
    frame::{BroadcastStatus, Frame, TransferId},
    versions::{Unavailable, VersionFrame},
};
use crate::Rank;

impl Frame {
    /// The nodes that it names, which its receiver may not know. Transfers name only their two ends.
    pub fn third_parties(&self) -> Vec<Rank> {
        let mut named = Vec::new();
        match self {
            Self::Plan { part, restarted, .. } => {
                named.extend(part.stripes.iter().flat_map(|stripe| &stripe.sources));
                named.extend(part.dependants.iter().chain(restarted));
            }
            Self::Bypass { rank, .. }
            | Self::Report { status: BroadcastStatus::OtherGroup { restarted: rank }, .. }
            | Self::Version(
                VersionFrame::Publishes { coordinator: rank, .. }
                | VersionFrame::PublisherLost { publisher: rank, .. }
                | VersionFrame::Disagrees { coordinator: rank, .. }
                | VersionFrame::FounderLost { rank, .. }
                | VersionFrame::Found { version: Err(Unavailable::Lost(rank)), .. },
            ) => named.push(*rank),
            Self::Version(
                VersionFrame::Part { ranks, .. } | VersionFrame::Found { publishers: ranks, .. },
            ) => named.extend(ranks),
            Self::Version(VersionFrame::Relays { relays, .. }) => {
                named.extend(relays.iter().map(|relay| relay.rank));
            }
            _ => {}
        }
        named.sort_unstable();
        named.dedup();
        named
    }

    /// Calls `renumber` on each number of a node in it.
    pub fn renumber(&mut self, mut renumber: impl FnMut(&mut Rank)) {
        match self {
            Self::Pull { attempt, .. }
            | Self::Grant { attempt, .. }
            | Self::IpcGrant { attempt, .. }
            | Self::Bytes { attempt, .. }
            | Self::Check { attempt, .. }
            | Self::Confirm { attempt, .. }
            | Self::Recall { attempt }
            | Self::Refuse { attempt } => attempt.id.renumber(renumber),
            Self::Done { id, .. } => id.renumber(renumber),
            Self::Plan { part, restarted, .. } => {
                let sources = part.stripes.iter_mut().flat_map(|stripe| &mut stripe.sources);
                sources.chain(&mut part.dependants).chain(restarted).for_each(renumber);
            }
            Self::Bypass { rank, .. }
            | Self::Report { status: BroadcastStatus::OtherGroup { restarted: rank }, .. }
            | Self::Version(
                VersionFrame::Publishes { coordinator: rank, .. }
                | VersionFrame::PublisherLost { publisher: rank, .. }
                | VersionFrame::Disagrees { coordinator: rank, .. }
                | VersionFrame::FounderLost { rank, .. }
                | VersionFrame::Found { version: Err(Unavailable::Lost(rank)), .. },
            ) => renumber(rank),
            Self::Version(VersionFrame::Part { ranks, .. }) => {
                ranks.iter_mut().for_each(renumber);
                ranks.sort_unstable();
            }
            Self::Version(VersionFrame::Found { publishers, .. }) => {
                publishers.iter_mut().for_each(renumber);
            }
            Self::Version(VersionFrame::Relays { relays, .. }) => {
                relays.iter_mut().map(|relay| &mut relay.rank).for_each(renumber);
            }
            _ => {}
        }
    }
}

impl TransferId {
    fn renumber(&mut self, mut renumber: impl FnMut(&mut Rank)) {
        match self {
            Self::Tensor { sender: rank, .. } | Self::Pages { initiator: rank, .. } => {
                renumber(rank)
            }
            Self::Chunk(id) => renumber(&mut id.reader.rank),
            Self::Broadcast { .. } => {}
        }
    }
}
