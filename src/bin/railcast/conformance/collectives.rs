//! Barriers, reductions and exchanges.

use anyhow::{Result, bail, ensure};
use railcast::{Error, ReduceOp, Tensor, bf16};

use super::{Job, pattern};

pub async fn small_and_large_tensors_are_reduced_and_gathered(job: &Job) -> Result<()> {
    let (world, size) = (job.node.world()?, job.size as usize);
    // Integers up to 256 are exact, but a sum that is rounded on its way would not be.
    let of = |rank: u32, at: usize| ((at * 7 + rank as usize * 37) % 256) as f32;
    let sum = |at| bf16::from_f32((0..job.size).map(|rank| of(rank, at)).sum());
    for share in [0, 3, 20_001] {
        let elements = |rank| (0..share * size).map(move |at| bf16::from_f32(of(rank, at)));
        let ours = || job.place(Vec::from_iter(elements(job.me)));
        // All are in flight at once, and the last is waited for first.
        let reduced = world.all_reduce(ours(), ReduceOp::Sum);
        let out = job.place(vec![bf16::ZERO; share]);
        let scattered = world.reduce_scatter(&ours(), out, ReduceOp::Sum);
        let gathered = world.all_gather(&ours(), None).await?;

        let sums = Vec::from_iter((0..share * size).map(sum));
        ensure!(reduced.await?.to_vec::<bf16>()? == sums, "a sum is wrong");
        let our_sums = &sums[job.me as usize * share..][..share];
        ensure!(scattered.await?.to_vec::<bf16>()? == our_sums, "our part of a sum is wrong");
        let all = Vec::from_iter((0..job.size).flat_map(elements));
        ensure!(gathered.shape() == [size, share * size] && gathered.to_vec::<bf16>()? == all);
    }
    Ok(())
}

pub async fn each_pair_exchanges_tensors_of_its_own(job: &Job) -> Result<()> {
    let between =
        |from: u32, to: u32| pattern(from << 16 | to, (from + 2 * to) as usize % 3 * 300_001);
    let ours = Vec::from_iter((0..job.size).map(|to| job.place(between(job.me, to))));
    let theirs = job.node.world()?.all_to_all(ours, None).await?;
    let expected = (0..job.size).map(|from| Tensor::from(between(from, job.me)));
    ensure!(theirs.into_iter().eq(expected), "an exchange has brought the wrong bytes");
    Ok(())
}

pub async fn a_disagreement_or_refusal_fails_all_and_spares_later_calls(job: &Job) -> Result<()> {
    let world = job.node.world()?;
    let ours = job.place(vec![1f32; if job.me == 0 { 1 } else { 100_000 }]);
    match world.all_reduce(ours, ReduceOp::Sum).await {
        Err(Error::Disagreement(why)) if why.contains("f32[1]") && why.contains("f32[100000]") => {}
        other => bail!("tensors of different sizes gave {other:?}"),
    }
    let op = if job.me == 0 { ReduceOp::Xor } else { ReduceOp::Sum };
    match world.all_reduce(job.place(vec![1f32]), op).await {
        Err(error) if error.to_string().contains("f32 cannot be reduced by xor") => {}
        other => bail!("a refusal gave {other:?}"),
    }
    Ok(world.barrier().await?)
}
