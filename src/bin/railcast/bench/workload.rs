//! What is measured. A round moves a workload's pieces from rank 0, and ends when rank 0 holds an
//! 8-byte acknowledgement from every other rank.

use anyhow::{Context, Result, ensure};
use railcast::{Access, DType, Node, Operation, Pages, Region, RegionHandle, Tensor, TensorSet};

#[derive(Clone, Copy, Debug)]
pub enum Workload {
    /// That many tensors of that many bytes, from rank 0 to rank 1.
    Send {
        pieces: usize,
        bytes: usize,
    },
    Broadcast {
        bytes: usize,
    },
    /// That many pages of that many bytes, scattered at both ends, written to a region of rank 1.
    Pages {
        pieces: usize,
        bytes: usize,
    },
}

impl Workload {
    /// The number of pieces, and the bytes in each.
    pub fn shape(self) -> (usize, usize) {
        match self {
            Self::Send { pieces, bytes } | Self::Pages { pieces, bytes } => (pieces, bytes),
            Self::Broadcast { bytes } => (1, bytes),
        }
    }
}

/// Where the pieces lie.
#[derive(Clone, Copy, Debug)]
pub enum Memory {
    Pool,
    #[allow(dead_code, reason = "`cargo bench` shares this file")]
    Heap,
}

/// One rank's part in the rounds of a workload.
pub struct Rounds {
    node: Node,
    workload: Workload,
    pieces: Vec<Tensor>,
    /// For pages: rank 0's batch, and rank 1's region.
    batch: Option<(RegionHandle, Pages)>,
    region: Option<Region>,
    /// One for each rank that acknowledges to this one, or the one that it acknowledges with.
    acks: Vec<Tensor>,
    sends: Vec<Operation<railcast::Result<()>>>,
    receives: Vec<Operation<Result<Tensor, railcast::Failed<Tensor>>>>,
}

fn pattern(piece: usize, bytes: usize) -> impl Iterator<Item = u64> {
    let first = (piece * bytes / 8) as u64;
    (first + 1..).take(bytes / 8).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Where each page lies at its source and at its target: shuffled, with no two adjacent.
fn scattered(pages: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..pages).map(move |page| (page * 389 % pages * 2, page * 613 % pages * 2 + 1))
}

impl Rounds {
    pub async fn new(node: &Node, workload: Workload, memory: Memory) -> Result<Self> {
        let mut rounds = match workload {
            Workload::Pages { pieces, bytes } => {
                Self::allocate(node, (workload, memory), (1, 2 * pieces * bytes))?
            }
            _ => return Self::allocate(node, (workload, memory), workload.shape()),
        };
        if node.rank() == 0 {
            let ((pieces, bytes), mut pages) = (workload.shape(), Pages::new());
            scattered(pieces).for_each(|(from, to)| _ = pages.add(from * bytes, to * bytes, bytes));
            pages.notify("landed", &rounds.acks[0].to_bytes().into());
            let handle = RegionHandle::from_bytes(node.recv(1, "handle").await?.as_bytes()?)?;
            rounds.batch = Some((handle, pages));
        } else {
            let region = node.expose(rounds.pieces.remove(0), Access::ReadWrite)?;
            node.send(0, "handle", &region.handle().to_bytes().into()).await?;
            rounds.region = Some(region);
        }
        Ok(rounds)
    }

    fn allocate(
        node: &Node,
        (workload, memory): (Workload, Memory),
        (count, bytes): (usize, usize),
    ) -> Result<Self> {
        let piece = |piece| {
            let mut tensor = match memory {
                Memory::Pool => node.alloc(DType::U64, &[bytes / 8])?,
                Memory::Heap => vec![0u64; bytes / 8].into(),
            };
            if node.rank() == 0 {
                let words = tensor.as_mut_slice()?.iter_mut();
                words.zip(pattern(piece, bytes)).for_each(|(word, value)| *word = value);
            }
            Ok(tensor)
        };
        let acks = if node.rank() == 0 { node.world_size() - 1 } else { 1 };
        Ok(Self {
            node: node.clone(),
            workload,
            pieces: (0..count).map(piece).collect::<Result<_>>()?,
            acks: (0..acks).map(|_| node.alloc(DType::U64, &[1])).collect::<Result<_, _>>()?,
            batch: None,
            region: None,
            sends: Vec::new(),
            receives: Vec::new(),
        })
    }

    pub async fn run_one(&mut self) -> Result<()> {
        let Self { node, pieces, acks, sends, receives, .. } = self;
        match (self.workload, node.rank()) {
            (Workload::Send { .. }, 0) => {
                sends.extend(pieces.iter().map(|piece| node.send(1, "piece", piece)));
                for send in sends.drain(..) {
                    send.await?;
                }
            }
            (Workload::Send { .. }, _) => {
                receives.extend(pieces.drain(..).map(|piece| node.recv_into(0, "piece", piece)));
                for receive in receives.drain(..) {
                    pieces.push(receive.await?);
                }
            }
            (Workload::Pages { .. }, _) => match &self.batch {
                Some((region, pages)) => node.write_pages(region, pages, &pieces[0]).await?,
                None => _ = node.recv(0, "landed").await?,
            },
            (Workload::Broadcast { .. }, _) => {
                let set = TensorSet::from([("piece", pieces.pop().context("a round has failed")?)]);
                pieces.extend(node.broadcast(0, set).await?.swap_remove("piece"));
            }
        }
        if node.rank() > 0 {
            return Ok(node.send(0, "ack", &acks[0]).await?);
        }
        receives
            .extend((1..).zip(acks.drain(..)).map(|(peer, ack)| node.recv_into(peer, "ack", ack)));
        for receive in receives.drain(..) {
            acks.push(receive.await?);
        }
        Ok(())
    }

    /// Rank 0 says how many rounds come next. Every rank gets that number back.
    pub async fn agree(&self, rounds: u64) -> Result<u64> {
        if self.node.rank() > 0 {
            return Ok(self.node.recv(0, "rounds").await?.to_vec()?[0]);
        }
        for peer in 1..self.node.world_size() {
            self.node.send(peer, "rounds", &Tensor::scalar(rounds)).await?;
        }
        Ok(rounds)
    }

    /// Takes part in the rounds that rank 0 asks for, until it asks for none. Then checks the data.
    pub async fn follow(&mut self) -> Result<()> {
        while let rounds @ 1.. = self.agree(0).await? {
            for _ in 0..rounds {
                self.run_one().await?;
            }
        }
        if let Some(region) = self.region.take() {
            let ((pages, bytes), tensor) = (self.workload.shape(), region.revoke().await?);
            let words = tensor.as_slice::<u64>()?;
            let is_right = |(from, to): (usize, usize)| {
                words[to * bytes / 8..][..bytes / 8].iter().copied().eq(pattern(from, bytes))
            };
            ensure!(scattered(pages).all(is_right), "rank 1 received wrong pages");
        }
        for (index, piece) in self.pieces.iter().enumerate() {
            let is_right =
                piece.as_slice::<u64>()?.iter().copied().eq(pattern(index, piece.byte_len()));
            ensure!(is_right, "rank {} received wrong data", self.node.rank());
        }
        Ok(self.node.send(0, "verified", &self.acks[0]).await?)
    }

    /// On rank 0, ends the rounds, and waits for the others to vouch for their data.
    pub async fn finish(self) -> Result<()> {
        self.agree(0).await?;
        for peer in 1..self.node.world_size() {
            self.node.recv(peer, "verified").await?;
        }
        Ok(())
    }
}
