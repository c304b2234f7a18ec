//! Checks of `broadcast`.

use anyhow::{Result, bail, ensure};
use railcast::{DType, Error, Failed, Rank, Tensor, TensorSet};

use super::{BRIEFLY, Job, LARGE, SMALL};

/// Enough for a plan with relays.
const PIPELINED: usize = 2 << 20;

fn one(tensor: Tensor) -> TensorSet {
    TensorSet::from([("data", tensor)])
}

impl Job {
    /// Broadcasts `set` from `root` into new memory, and checks it.
    async fn spread(&self, root: Rank, set: TensorSet) -> Result<()> {
        let received = self.node.broadcast(root, (self.me == root).then(|| set.clone())).await?;
        ensure!(received.iter().eq(set.iter()), "the set from rank {root} arrived wrong");
        Ok(())
    }
}

pub async fn broadcasts_from_all_roots_run_at_once(job: &Job) -> Result<()> {
    let roots = (0..job.size).step_by(job.size.div_ceil(4) as usize);
    let cases =
        roots.flat_map(|root| [SMALL, PIPELINED].map(|len| (root, one(job.patterned(root, len)))));
    let start = |(root, set): (Rank, TensorSet)| {
        (job.node.broadcast(root, (job.me == root).then(|| set.clone())), set)
    };
    for (broadcast, set) in Vec::from_iter(cases.map(start)).into_iter().rev() {
        ensure!(broadcast.await? == set);
    }
    Ok(())
}

pub async fn empty_and_tiny_tensors_arrive_by_name(job: &Job) -> Result<()> {
    let empties = TensorSet::from([
        ("none", job.node.alloc(DType::BF16, &[0])?),
        ("", job.node.alloc(DType::F8E4M3, &[4, 0, 2])?),
    ]);
    let len = |n: u32| if n % 500 == 7 { LARGE } else { n as usize % 40 };
    let tiny = (0..2000).map(|n| (format!("layer.{n}"), job.patterned(n, len(n))));
    job.spread(0, TensorSet::new()).await?;
    job.spread(0, empties.clone()).await?;
    job.spread(job.size - 1, empties.into_iter().chain(tiny).collect()).await
}

pub async fn ranks_may_describe_the_bytes_differently(job: &Job) -> Result<()> {
    for (turn, rows) in [(0, 1), (1, 819), (2, 820), (3, 1_639), (4, 30_000)] {
        let values = Vec::from_iter(0..rows as i32 * 10);
        let ours = if job.me == 0 { values.clone() } else { vec![0; values.len()] };
        let spaced = job.place(Vec::from_iter(ours.iter().flat_map(|&value| [value, -1])));
        let described = match (job.me + turn) % 5 {
            0 => job.place(ours),
            1 => job.place(ours).reshape(&[rows, 10])?,
            2 => job.place(ours).reshape(&[1, rows * 10])?,
            3 => spaced.as_strided(&[rows, 10], &[20, 2], 0)?,
            _ => job.place(ours).reinterpret(DType::U8, &[rows * 40])?,
        };
        let info = described.info().clone();
        let received = job.node.broadcast(0, one(described)).await?;
        ensure!(*received["data"].info() == info);
        ensure!(received["data"].to_bytes() == Tensor::from(values).to_bytes(), "{info} is wrong");
    }
    Ok(())
}

/// Rank 1 is the first relay, if there are any.
pub async fn a_mismatched_receiver_fails_alone(job: &Job) -> Result<()> {
    for expected in [PIPELINED - 1, PIPELINED + 1] {
        let ours = job.patterned(job.me, if job.me == 1 { expected } else { PIPELINED });
        match (job.me, job.node.broadcast(0, one(ours)).await) {
            (0, Err(Failed { error: Error::Incomplete { failures, .. }, .. })) => {
                ensure!(matches!(failures[..], [(1, Error::PeerFailed { .. })]), "{failures:?}");
            }
            (1, Err(Failed { error: error @ Error::Mismatch(_), returned: Some(ours), .. })) => {
                ensure!(
                    [expected, PIPELINED]
                        .iter()
                        .all(|n| error.to_string().contains(&n.to_string()))
                );
                ensure!(ours == one(job.patterned(job.me, expected)), "the buffer was touched");
            }
            (2.., Ok(received)) => ensure!(received == one(job.patterned(0u8, PIPELINED))),
            (_, outcome) => bail!("unexpected: {outcome:?}"),
        }
    }
    Ok(())
}

pub async fn a_late_rank_holds_up_only_the_root(job: &Job) -> Result<()> {
    if job.me == 1 {
        for other in 2..job.size {
            job.node.recv(other, "finished").await?;
        }
    }
    job.spread(0, one(job.patterned(5u8, PIPELINED))).await?;
    if job.me > 1 {
        job.node.send(1, "finished", &Tensor::scalar(0u8)).await?;
    }
    Ok(())
}

pub async fn ranks_that_disagree_about_the_root_are_told(job: &Job) -> Result<()> {
    let nobody = job.node.broadcast(job.next, None).await.map_err(Error::from);
    ensure!(matches!(nobody, Err(Error::WrongRoot { .. })), "with no root: {nobody:?}");
    let everybody =
        job.node.broadcast(job.me, one(job.patterned(job.me, SMALL))).await.map_err(Error::from);
    let Err(Error::Incomplete { failures, .. }) = everybody else {
        bail!("with many roots: {everybody:?}")
    };
    let is_told = |(_, error): &&(Rank, Error)| matches!(error, Error::WrongRoot { .. });
    ensure!(failures.iter().filter(is_told).count() as u32 == job.size - 1);
    job.spread(0, one(job.patterned(6u8, SMALL))).await
}

pub async fn groups_broadcast_independently(job: &Job) -> Result<()> {
    let parity = job.me % 2;
    let group = job.node.group((parity..job.size).step_by(2).rev())?;
    // The two groups do not even agree on how many there are.
    for round in 0..=parity {
        let (root, set) =
            (group.ranks()[group.ranks().len() - 1], one(job.patterned(parity + round, LARGE)));
        ensure!(group.broadcast(root, (job.me == root).then(|| set.clone())).await? == set);
    }
    Ok(())
}

pub async fn a_refused_call_still_counts(job: &Job) -> Result<()> {
    // Rank 1 keeps a clone, so its tensor cannot be filled.
    let ours = job.patterned(job.me, SMALL);
    let _clone = (job.me == 1).then(|| ours.clone());
    match (job.me, job.node.broadcast(0, one(ours)).await.map_err(Error::from)) {
        (0, Err(Error::Incomplete { .. })) | (1, Err(Error::Shared)) | (2.., Ok(_)) => {}
        (_, outcome) => bail!("with a refused receiver: {outcome:?}"),
    }
    match (job.me, job.node.broadcast(0, None).await.map_err(Error::from)) {
        (0, Err(Error::Invalid(_))) | (1.., Err(Error::PeerFailed { peer: 0, .. })) => {}
        (_, outcome) => bail!("with a refused root: {outcome:?}"),
    }
    job.spread(0, one(job.patterned(8u8, SMALL))).await
}

pub async fn a_transposed_destination_is_a_mismatch(job: &Job) -> Result<()> {
    let shape = if job.me == 1 { [3, 2] } else { [2, 3] };
    let ours = one(Tensor::from(vec![job.me; 6]).reshape(&shape)?);
    match (job.me, job.node.broadcast(0, ours).await.map_err(Error::from)) {
        (0, Err(Error::Incomplete { .. })) | (1, Err(Error::Mismatch(_))) | (2.., Ok(_)) => Ok(()),
        (_, outcome) => bail!("unexpected: {outcome:?}"),
    }
}

pub async fn steps_match_in_any_order_and_can_be_repeated(job: &Job) -> Result<()> {
    let group = job.node.named_group("steps", 0..job.size)?;
    let data = |step: u64| one(job.patterned(step, PIPELINED));
    // Other checks end the low steps.
    let steps = [1 << 40, 2 << 40];
    for step in steps.into_iter().filter(|_| job.me > 0) {
        let early = group.broadcast_step(step, 0, None).timeout(BRIEFLY).await.map_err(Error::from);
        ensure!(matches!(early, Err(Error::Timeout { goes_on: true, .. })), "{early:?}");
    }
    job.barrier().await?;
    for step in steps.into_iter().filter(|_| job.me == 0) {
        group.broadcast_step(step, 0, data(step)).await?;
    }
    for step in steps.into_iter().rev().filter(|_| job.me > 0) {
        ensure!(group.broadcast_step(step, 0, one(job.zeros(PIPELINED)?)).await? == data(step));
    }
    Ok(())
}

pub async fn a_call_after_a_timeout_must_resume_or_skip(job: &Job) -> Result<()> {
    let group = job.node.named_group("timeouts", 0..job.size)?;
    let data = |turn: u8| one(job.patterned(turn, LARGE));
    if job.me > 0 {
        ensure!(group.broadcast(0, None).timeout(BRIEFLY).await.is_err());
        let next = group.broadcast(0, None).await.map_err(Error::from);
        ensure!(matches!(next, Err(Error::BroadcastGivenUp)), "{next:?}");
    }
    job.barrier().await?;
    match job.me {
        0 => ensure!(group.broadcast(0, data(1)).await? == data(1)),
        1 => ensure!(group.resume_broadcast(0, None).await? == data(1)),
        _ => ensure!(group.skip_broadcast()?),
    }
    ensure!(group.broadcast(0, (job.me == 0).then(|| data(2))).await? == data(2));
    Ok(())
}

pub async fn tied_tensors_travel_once(job: &Job) -> Result<()> {
    let received = || anyhow::Ok(job.node.stats()?.peers.iter().map(|p| p.bytes_received).sum());
    let (tied, other) = (job.patterned(9u8, LARGE), job.patterned(10u8, LARGE));
    let half = tied.clone().narrow(0, 0..LARGE / 2)?;
    let all = [&tied, &other, &tied, &half].into_iter().chain([&tied; 10]);
    let set = all.enumerate().map(|(place, tensor)| (place.to_string(), tensor.clone()));
    let before: u64 = received()?;
    job.spread(0, set.collect()).await?;
    ensure!(received()? - before < 10 * LARGE as u64, "a tied tensor came again");
    Ok(())
}
