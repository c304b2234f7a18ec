//! Finds which blocks of a host's own files are the source's.

use std::{collections::HashMap, ops::Range};

use futures_util::future::try_join;

use super::{
    blocking,
    blocks::{Block, Blocks, Digest, Run},
    channel::{Channel, Request},
    existing::{self, Candidate},
    failure,
    stamp::Stamp,
};
use crate::Result;

/// The source reads this many blocks for one fetcher before the next has its turn.
const BLOCKS_PER_REQUEST: usize = 1024;

/// What a candidate has of the source's bytes.
pub struct Match {
    pub entry: usize,
    pub ranges: Vec<Range<usize>>,
    /// Its stamp, if every block matches.
    pub whole: Option<Stamp>,
}

/// Both ends read the candidates' blocks at once. Those that match are recorded.
pub async fn compare(
    channel: &Channel,
    blocks: &Blocks,
    candidates: Vec<Candidate>,
) -> Result<Vec<Match>> {
    let blocks_of =
        |candidate: &Candidate| Vec::from_iter(candidate.run.iter().flat_map(Run::blocks));
    let mut asked = Vec::from_iter(candidates.iter().flat_map(blocks_of));
    asked.sort_unstable_by_key(|block| block.number);
    asked.dedup_by_key(|block| block.number);
    let ours = blocking::read(|is_wanted| Ok((existing::read(&candidates, is_wanted), candidates)));
    let ((readings, candidates), theirs) = try_join(ours, source_digests(channel, asked)).await?;

    let mut matches = Vec::new();
    for (candidate, reading) in candidates.iter().zip(readings) {
        let Some(reading) = reading else { continue };
        let mut ranges = Vec::new();
        for (block, (digest, checksum)) in blocks_of(candidate).into_iter().zip(&reading.blocks) {
            if theirs.get(&block.number) == Some(digest) {
                blocks.record(block.number, *checksum).map_err(failure)?;
                ranges.push(block.range);
            }
        }
        let whole = (ranges.len() == reading.blocks.len()).then_some(reading.stamp);
        matches.push(Match { entry: candidate.entry, ranges, whole });
    }
    Ok(matches)
}

async fn source_digests(channel: &Channel, blocks: Vec<Block>) -> Result<HashMap<usize, Digest>> {
    let mut digests = HashMap::new();
    for blocks in blocks.chunks(BLOCKS_PER_REQUEST) {
        let request = Request::Digests(blocks.iter().map(|block| block.range.clone()).collect());
        let reply: Vec<Digest> = channel.ask(&request).await?;
        digests.extend(blocks.iter().map(|block| block.number).zip(reply));
    }
    Ok(digests)
}
