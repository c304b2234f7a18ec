//! Checks of `publish` and `fetch`.

use anyhow::{Result, ensure};
use railcast::{DType, Error, Fetch, Publish, Shard, Tensor, TensorSet};

use super::{Job, LARGE, SMALL, erase};

fn weights(job: &Job, version: u64) -> TensorSet {
    let sizes = [("bias", SMALL), ("none", 0), ("matrix", 3 * LARGE)];
    sizes.into_iter().map(|(name, len)| (name, job.patterned(version, len))).collect()
}

pub async fn a_fetch_gets_one_whole_version(job: &Job) -> Result<()> {
    let node = &job.node;
    // Both start before anything is published.
    let (latest, third) = (node.fetch("model", None), node.fetch("model", 3));
    job.barrier().await?;
    let mut published = Vec::new();
    for version in [1, 3, 4].into_iter().filter(|_| job.me == 0) {
        published.push(node.publish("model", version, weights(job, version))?);
    }
    let (latest, third, again) = (latest.await?, third.await?, node.fetch("model", 3).await?);
    ensure!(*latest.tensors() == weights(job, latest.number()));
    ensure!(
        third.number() == 3
            && *third.tensors() == weights(job, 3)
            && again.tensors() == third.tensors()
    );
    let skipped = node.fetch("model", 2).await;
    ensure!(matches!(skipped, Err(Error::NoSuchVersion { version: 2, .. })), "{skipped:?}");
    job.barrier().await?;

    ensure!(node.fetch("model", None).await?.number() == 4);
    ensure!(
        job.me > 0 || node.publish("model", 4, weights(job, 4)).is_err(),
        "a version was reused"
    );
    job.barrier().await
}

pub async fn a_fetch_fills_tensors_that_fit_and_others_get_their_own(job: &Job) -> Result<()> {
    let node = &job.node;
    let _published = (job.me == 0).then(|| node.publish("own", 1, weights(job, 1))).transpose()?;
    if job.me > 0 {
        let mut short = weights(job, 2);
        short.insert("bias", job.patterned(2u8, SMALL - 1));
        let refused = node.fetch_into("own", 1, short).await.unwrap_err();
        ensure!(matches!(refused.error, Error::Mismatch(_)), "{refused:?}");
        ensure!(refused.returned.is_some_and(|set| set["matrix"] == weights(job, 2)["matrix"]));
    }
    let (ours, spare) = (weights(job, 2), weights(job, 3));
    let places = [place(&ours), place(&spare)];
    let (first, second) = (node.fetch_into("own", 1, ours), node.fetch_into("own", 1, spare));
    let plain = node.fetch("own", 1).await?;
    let (first, second) = (first.await?, second.await?);
    ensure!([place(first.tensors()), place(second.tensors())] == places);
    ensure!(!places.contains(&place(plain.tensors())));
    ensure!([&first, &second, &plain].iter().all(|it| *it.tensors() == weights(job, 1)));
    job.barrier().await
}

pub async fn shards_from_every_rank_fill_other_shards_and_then_only_changes_travel(
    job: &Job,
) -> Result<()> {
    const COLUMNS: usize = 600;
    let (node, me, rows) = (&job.node, job.me as usize, 100 * job.size as usize);
    // The second version differs in its first column.
    let whole = |version: u64| {
        let value =
            |place: usize| if place.is_multiple_of(COLUMNS) { version } else { place as u64 % 251 };
        Tensor::from(Vec::from_iter((0..rows * COLUMNS).map(|place| value(place) as f32)))
            .reshape(&[rows, COLUMNS])
    };
    let theirs = Shard::at(&[100 * me, 0]).within(&[rows, COLUMNS]);
    let publish = Publish::new().ranks(0..job.size).dtype(DType::BF16).delta().shard("w", theirs);
    let columns = me % 2 * 200..COLUMNS;
    let blank = job.patterned(0u8, 4 * rows * columns.len());
    let mut ours = TensorSet::from([("w", blank.reinterpret(DType::F32, &[rows, columns.len()])?)]);
    for version in 1..=2 {
        let part = TensorSet::from([("w", whole(version)?.narrow(0, 100 * me..100 * (me + 1))?)]);
        let published = node.publish_with("sharded", version, part, &publish)?;
        let received =
            || anyhow::Ok(node.stats()?.peers.iter().map(|it| it.bytes_received).sum::<u64>());
        let before = received()?;
        let fetch =
            Fetch::after(version - 1).base(version - 1).shard("w", Shard::at(&[0, columns.start]));
        ours =
            node.fetch_into("sharded", fetch, ours).await.map_err(Error::from)?.withdraw().await?;
        ensure!(ours["w"] == whole(version)?.narrow(1, columns.clone())?);
        ensure!(version == 1 || received()? - before < ours.byte_len() as u64 / 8);
        job.barrier().await?;
        published.withdraw().await?;
    }
    Ok(())
}

/// Where a set's matrix lies.
fn place(set: &TensorSet) -> Option<u64> {
    let on_host = set["matrix"].as_bytes().map(|bytes| bytes.as_ptr().addr() as u64);
    on_host.ok().or(set["matrix"].device_address())
}

pub async fn withdrawing_waits_for_readers_or_fails_them(job: &Job) -> Result<()> {
    let node = &job.node;
    for (version, is_patient) in [(1, true), (2, false)] {
        if job.me == 0 {
            let published = node.publish("brief", version, weights(job, version))?;
            for rank in 1..job.size {
                node.send(rank, "published", &Tensor::scalar(0u8)).await?;
            }
            for rank in 1..job.size {
                node.recv(rank, "asked").await?;
            }
            if is_patient {
                let mut tensors = published.withdraw().await?;
                tensors.iter_mut().try_for_each(|(_, tensor)| erase(tensor))?;
            }
        } else {
            node.recv(0, "published").await?;
            let fetch = node.fetch("brief", version);
            node.send(0, "asked", &Tensor::scalar(0u8)).await?;
            match fetch.await {
                Ok(fetched) => ensure!(fetched.withdraw().await? == weights(job, version)),
                Err(error) => ensure!(
                    !is_patient && matches!(error, Error::PeerFailed { peer: 0, .. }),
                    "{error}"
                ),
            }
        }
        job.barrier().await?;
        ensure!(matches!(node.fetch("brief", version).await, Err(Error::NoSuchVersion { .. })));
    }
    Ok(())
}
