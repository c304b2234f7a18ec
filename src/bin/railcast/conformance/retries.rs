//! Checks of receives that are dropped, time out or are repeated.

use std::time::Duration;

use anyhow::{Result, ensure};
use railcast::{Error, Failed};

use super::{BRIEFLY, Job, LARGE, SMALL, keyed::FLOOD, pattern};

pub async fn a_receive_that_is_given_up_loses_nothing(job: &Job) -> Result<()> {
    let Job { node, next, previous, .. } = job;
    let unused = node.recv_into(*previous, "kept", job.zeros(SMALL)?).timeout(BRIEFLY).await;
    ensure!(matches!(unused, Err(Failed { error: Error::Timeout { .. }, returned: Some(_), .. })));
    job.sync().await?;

    // Given up while their tensors are on the way, and after they have come.
    for (len, pause) in [SMALL, LARGE].into_iter().flat_map(|n| [(n, Duration::ZERO), (n, BRIEFLY)])
    {
        let sends = [0u8, 1, 2].map(|n| node.send(*next, "kept", &job.patterned(n, len)));
        job.sync().await?;
        let first = node.recv(*previous, "kept");
        let second = node.recv_into(*previous, "kept", job.zeros(len)?);
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        drop(first);
        drop(second);
        ensure!(
            node.recv_into(*previous, "kept", job.zeros(len)?).await? == job.patterned(0u8, len)
        );
        ensure!(node.recv(*previous, "kept").await? == job.patterned(1u8, len));
        ensure!(node.recv(*previous, "kept").await? == job.patterned(2u8, len));
        for send in sends {
            send.await?;
        }
    }
    Ok(())
}

pub async fn a_retry_never_takes_the_next_tensor(job: &Job) -> Result<()> {
    let Job { node, next, previous, .. } = job;
    for len in [SMALL, LARGE] {
        let id = node.request_id();
        let first = node.recv_into_as(id, *previous, "retried", job.zeros(len)?).timeout(BRIEFLY);
        ensure!(matches!(first.await, Err(Failed { error: Error::Timeout { .. }, .. })));
        let misused = node.recv_as(id, *previous, "another key").await;
        ensure!(matches!(misused, Err(Error::Invalid(_))), "one id named two receives");
        job.sync().await?;

        let sends = [0u8, 1, 2].map(|n| node.send(*next, "retried", &job.patterned(n, len)));
        ensure!(
            node.recv(*previous, "retried").await? == job.patterned(1u8, len),
            "the request lost its place"
        );
        let retry = node.recv_into_as(id, *previous, "retried", job.zeros(len)?);
        let rival = node.recv_as(id, *previous, "retried");
        ensure!(retry.await? == job.patterned(0u8, len));
        ensure!(matches!(rival.await, Err(Error::DuplicateRequest)));
        let late = node.recv_as(id, *previous, "retried").timeout(Duration::ZERO);
        ensure!(matches!(late.await, Err(Error::DuplicateRequest)));
        ensure!(node.recv(*previous, "retried").await? == job.patterned(2u8, len));
        for send in sends {
            send.await?;
        }
    }
    Ok(())
}

/// A sender without credit parts with a tensor only on request, so a second one would show.
pub async fn a_request_that_reaches_the_sender_twice_is_answered_once(job: &Job) -> Result<()> {
    let (Job { node, next, previous, .. }, (count, len)) = (job, FLOOD);
    // From the host, since a GPU's tensors take their credit only once they have been copied.
    let flood: Vec<_> =
        (0..count).map(|n| node.send(*next, "flood", &pattern(n, len).into())).collect();
    let [asked, unasked] = [0u8, 1].map(|n| node.send(*next, "asked", &job.patterned(n, len)));
    job.sync().await?;
    // The retry is on the wire before the first request can have been answered.
    let id = node.request_id();
    let [_first, retry] = [(); 2].map(|()| node.recv_as(id, *previous, "asked"));
    job.sync().await?;

    asked.await?;
    let unasked = unasked.timeout(Duration::ZERO).await;
    ensure!(matches!(unasked, Err(Error::Timeout { .. })), "one request took two tensors");
    job.sync().await?;

    ensure!(retry.await? == job.patterned(0u8, len));
    ensure!(node.recv(*previous, "asked").await? == job.patterned(1u8, len));
    for _ in 0..count {
        node.recv(*previous, "flood").await?;
    }
    for send in flood {
        send.await?;
    }
    Ok(())
}

pub async fn a_cancelled_request_gives_up_its_tensor(job: &Job) -> Result<()> {
    let Job { node, next, previous, .. } = job;
    let id = node.request_id();
    let request = node.recv_as(id, *previous, "cancelled");
    node.send(*next, "cancelled", &job.patterned(7u8, SMALL)).await?;
    job.sync().await?;
    node.cancel(id)?;
    ensure!(matches!(request.await, Err(Error::DuplicateRequest)));
    ensure!(matches!(node.recv_as(id, *previous, "cancelled").await, Err(Error::DuplicateRequest)));
    ensure!(node.recv(*previous, "cancelled").await? == job.patterned(7u8, SMALL));
    Ok(())
}
