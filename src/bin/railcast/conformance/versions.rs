//! Checks of `publish` and `fetch`.

use anyhow::{Result, ensure};
use railcast::{Error, Tensor, TensorSet};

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
