//! Each guarantee of a feed, and each refusal, between real processes.

macro_rules! assert_refused {
    ($result:expr, $error:pat, $cure:literal) => {
        match $result {
            Err(error @ Error::Feed($error)) => {
                assert!(error.to_string().contains($cure), "{error}")
            }
            other => bail!("{other:?} is not {}", stringify!($error)),
        }
    };
}

mod batches;
mod membership;
mod trainers;

use std::{
    collections::BTreeSet,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use batches::*;
use futures_util::FutureExt;
use railcast::{
    Config, Error, Key, Node, OperationKind, Rank, Tensor,
    feed::{FeedError, Options, Reader, Sharding, Target, Worker},
};
use tokio::time::{sleep, timeout};

use crate::ranks::{self, Job, break_connections, die_or_freeze, reserve_port, round};

/// The nodes of an elastic job in this process, and the settings of any that join it later.
async fn elastic<const N: usize>(config: Config) -> Result<([Node; N], Config)> {
    let (_port, addr) = reserve_port();
    let config = config.addr(addr.to_string()).token("secret").elastic(true).world_size(N as u32);
    let joins = (0..N as Rank).map(|rank| config.clone().rank(rank).join());
    Ok((futures_util::future::try_join_all(joins).await?.try_into().unwrap(), config))
}

#[test]
fn trainers_of_one_job_get_each_batch_once_whatever_they_retry() {
    const SIZE: (u64, u64) = (25, 7);
    const RETRY: Id = [u64::MAX; 4];
    Job::of(6).run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[0, 1, 2], SIZE)?;
        let (options, mut ids) = (dynamic().job("train").epochs(2), Vec::new());
        if node.rank() >= 3 {
            let mut reader = feed.read(options.clone()).await?;
            let mut random = fastrand::Rng::with_seed(node.rank().into());
            loop {
                let attempt = match random.u64(..4) {
                    0 => timeout(Duration::from_micros(500), reader.next()).await.ok(),
                    _ => reader.next().now_or_never(),
                };
                match attempt.transpose()? {
                    Some(Some(batch)) => ids.push(identify(batch)),
                    Some(None) => break,
                    None if ids.last() != Some(&RETRY) => ids.push(RETRY),
                    None => {}
                }
            }
            ensure!(reader.cut_short().is_empty() && reader.next().await?.is_none());
            ensure!(read(&feed, options).await?.is_empty(), "a job that has ended stays ended");
        }
        let all = gather(&node, &[0, 1, 2, 3, 4, 5], &ids).await?.concat();
        let (retries, all): (Vec<_>, Vec<_>) = all.into_iter().partition(|&id| id == RETRY);
        ensure!(sorted(&all) == each_once(2, SIZE) && !retries.is_empty());
        Ok(node.close().await?)
    });
}

/// Over tcp, messages are then sent again and reads are retried. Over shm nothing can break.
#[test]
fn trainers_of_one_job_get_each_batch_once_though_their_connections_break() {
    const SIZE: (u64, u64) = (25, 14);
    Job::of(6).patient().run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[0, 1, 2], SIZE)?;
        let (all, mut ids) = ([0, 1, 2, 3, 4, 5], Vec::new());
        if node.rank() >= 3 {
            let mut reader = feed.read(dynamic().job("train")).await?;
            while let Some(batch) = reader.next().await? {
                ids.push(identify(batch));
                if ids.len() % 30 == 0 {
                    break_connections();
                }
            }
            ensure!(reader.cut_short().is_empty());
        }
        ensure!(sorted(&gather(&node, &all, &ids).await?.concat()) == each_once(1, SIZE));

        let retries = node.stats()?.peers.into_iter().map(|peer| {
            peer.resent_messages + peer.paths.iter().map(|path| path.retried_reads).sum::<u64>()
        });
        let retries = gather(&node, &all, &[[retries.sum(); 4]]).await?.concat();
        ensure!(retries.iter().any(|count| count[0] > 0) || !node.report().neighbours.is_empty());
        Ok(node.close().await?)
    });
}

#[tokio::test]
async fn a_worker_closes_without_waiting_for_an_idle_trainer() -> Result<()> {
    let ([trainer, worker], _) = elastic(Config::new()).await?;
    let (_, _serving) = serve(&worker, "data", &[1], (1, 50))?;
    let mut reader = trainer.feed("data", [1])?.read(Options::new()).await?;
    // Until its first `next`, the trainer takes none of the batches that it is offered.
    let start = std::time::Instant::now();
    while !worker.stats()?.waiting.iter().any(|wait| wait.operation == OperationKind::Send) {
        ensure!(start.elapsed() < Duration::from_secs(100), "no batch is offered");
        sleep(Duration::from_millis(1)).await;
    }
    timeout(Duration::from_secs(100), worker.close()).await??;
    ensure!(is_gone(read_all(&mut reader).await.unwrap_err().downcast()?));
    Ok(())
}

#[test]
fn each_kind_of_sharding_divides_the_splits_as_it_says() {
    const SIZE: (u64, u64) = (7, 3);
    Job::of(4).run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[2, 0], SIZE)?;
        // With no job name each rank has a pass of its own, the workers too.
        let off = read(&feed, Options::new().target(Target::Any)).await?;
        for worker in [0, 2] {
            let theirs = off.iter().filter(|id| id[0] == worker).map(|id| [id[1], id[2], id[3]]);
            ensure!(Vec::from_iter(theirs) == each_once(1, SIZE), "not everything, in order");
        }
        let fixed = read(&feed, Options::new().sharding(Sharding::Static).epochs(3)).await?;
        ensure!(sorted(&fixed) == each_once(3, SIZE));
        ensure!(fixed.iter().all(|&[worker, _, split, _]| worker == [2, 0][split as usize % 2]));
        ensure!(sorted(&read(&feed, dynamic().prefetch(1)).await?) == each_once(1, SIZE));

        let shared = read(&feed, Options::new().sharding(Sharding::Static).job("one")).await?;
        let (empty, _worker) = serve(&node, "empty", &[1], (0, 0))?;
        ensure!(read(&empty, dynamic()).await?.is_empty());
        let all = gather(&node, &[0, 1, 2, 3], &shared).await?.concat();
        ensure!(sorted(&all) == each_once(1, SIZE));
        Ok(node.close().await?)
    });
}

#[test]
fn targets_choose_workers_by_shared_memory() {
    const SIZE: (u64, u64) = (4, 2);
    Job::of(3).run(async |node| {
        let (feed, worker) = serve(&node, "data", &[0, 1], SIZE)?;
        let to = |target, sharding| Options::new().target(target).sharding(sharding);
        let has_neighbours = !node.report().neighbours.is_empty();
        let is_near =
            |&rank: &Rank| rank == node.rank() || node.report().neighbours.contains(&rank);
        let local = Vec::from_iter([0, 1].into_iter().filter(is_near).map(u64::from));
        if local.is_empty() {
            let refused = feed.read(to(Target::Local, Sharding::Off).job("a")).await;
            assert_refused!(refused, FeedError::NoLocalWorker, "set the target to `any`");
            let refused = feed.read(to(Target::Local, Sharding::Static)).await;
            assert_refused!(refused, FeedError::NoLocalShard, "a worker on each trainer's host");
            // A refusal has not started the job.
            ensure!(makers(&read(&feed, Options::new().job("a")).await?) == [0, 1]);
        } else {
            ensure!(makers(&read(&feed, to(Target::Local, Sharding::Off)).await?) == local);
            let shares = read(&feed, to(Target::Local, Sharding::Static)).await?;
            ensure!(makers(&shares) == local && shares.len() == 4 * local.len());
            let auto = read(&feed, to(Target::Auto, Sharding::Dynamic)).await?;
            ensure!(sorted(&auto) == each_once(1, SIZE));
            ensure!(makers(&auto).iter().all(|maker| local.contains(maker)));
        }
        ensure!(makers(&read(&feed, to(Target::Any, Sharding::Off)).await?) == [0, 1]);
        let all_shares = read(&feed, to(Target::Auto, Sharding::Static)).await?;
        ensure!(sorted(&all_shares) == each_once(1, SIZE));
        barrier(&node, &[0, 1, 2]).await?;

        if node.rank() == 1 && !has_neighbours {
            worker.unwrap().leave().await?;
            ensure!(makers(&read(&feed, Options::new()).await?) == [0], "`auto` turns to the rest");
            let stranded = feed.read(to(Target::Local, Sharding::Off)).await?.next().await;
            assert_refused!(stranded, FeedError::WorkerStopped { worker: 1, .. }, "has stopped");
        }
        barrier(&node, &[0, 1, 2]).await
    });
}

/// Checks that in each step the consumers have consecutive batches of one worker.
fn assert_in_step(consumers: &[Vec<Id>], steps: impl Iterator<Item = usize>, len: u64) {
    for step in steps {
        let place = |ids: &Vec<Id>| (ids[step][0], ids[step][2] * len + ids[step][3]);
        let (worker, first) = place(&consumers[0]);
        let expected = (first..).map(|place| (worker, place));
        assert!(consumers.iter().map(place).eq(expected.take(consumers.len())), "in step {step}");
    }
}

#[test]
fn coordinated_consumers_get_consecutive_batches_of_one_worker() {
    Job::of(4).run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[0, 1], (4, 5))?;
        let as_consumer = |job, index| Options::new().job(job).coordinated(index, 3);
        if node.rank() > 0 {
            let mut reader = feed.read(as_consumer("whole", node.rank() - 1)).await?;
            let ids = read_all(&mut reader).await?;
            ensure!(ids.iter().map(|id| id[0]).eq([0, 1].repeat(6)), "workers take turns");
            ensure!(reader.skipped() == 4, "each worker's 20 batches leave 2 over");
            assert_in_step(&gather(&node, &[1, 2, 3], &ids).await?, 0..12, 5);

            // The others go on when one leaves.
            let mut reader = feed.read(as_consumer("part", node.rank() - 1).prefetch(1)).await?;
            let count = if node.rank() == 2 { 1 } else { 99 };
            ensure!(read_some(&mut reader, count).await?.len() == count.min(12));
        }
        barrier(&node, &[0, 1, 2, 3]).await
    });
}

#[test]
fn coordinated_consumers_get_back_in_step_when_a_worker_dies_within_a_round() {
    Job::of(4).victim(|_| Some(1)).run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[1, 0], (1, 40))?;
        if node.rank() == 0 {
            return barrier(&node, &[0, 2, 3]).await;
        } else if node.rank() == 1 {
            node.recv(2, "die").await?;
            die_or_freeze();
        }
        let options = Options::new().job("a").coordinated(node.rank() - 2, 2);
        let (mut reader, is_ahead) = (feed.read(options.prefetch(1)).await?, node.rank() == 2);
        // One consumer gets two of the victim's rounds, and the other at most one.
        let mut ids = read_some(&mut reader, if is_ahead { 3 } else { 0 }).await?;
        if is_ahead {
            node.send(1, "die", &Tensor::scalar(0u8)).await?;
        }
        ensure!(node.recv(1, "never").await.is_err());
        // In step with the other, this one would be the first to miss a round.
        ids.extend(read_some(&mut reader, if is_ahead { 0 } else { 3 }).await?);
        barrier(&node, &[2, 3]).await?;
        ids.extend(read_all(&mut reader).await?);
        let both = gather(&node, &[2, 3], &ids).await?;
        ensure!(both[0].len() == both[1].len() && (reader.skipped() > 0) == is_ahead);
        assert_in_step(&both, 6..ids.len(), 40);
        barrier(&node, &[0, 2, 3]).await
    });
}

#[test]
fn cached_trainers_share_each_batch_and_a_slow_one_holds_nobody_back() {
    const ALL: [Rank; 5] = [0, 1, 2, 3, 4];
    Job::of(5).run(async |node| {
        let feed = node.feed("data", [0])?;
        if node.rank() == 0 {
            let _worker = feed.serve_endless(0..5, |split| Ok(batches(split, 10)))?;
            barrier(&node, &ALL).await?;
            let made = MADE.load(Relaxed);
            ensure!((60..80).contains(&made), "four trainers' 60 batches cost {made}");
            barrier(&node, &ALL).await?;
            return barrier(&node, &ALL).await;
        }
        let cache = |job, batches| Options::new().job(job).cache(batches * BATCH_BYTES);
        let place = |[_, epoch, split, index]: Id| (epoch * 5 + split) * 10 + index;
        let ids = read_some(&mut feed.read(cache("large", 100)).await?, 60).await?;
        ensure!(ids.into_iter().map(place).eq(0..60));
        barrier(&node, &ALL).await?;
        barrier(&node, &ALL).await?;

        if node.rank() == 1 {
            let mut slow = feed.read(cache("small", 6)).await?;
            let mut ids = read_some(&mut slow, 1).await?;
            barrier(&node, &[1, 2]).await?;
            barrier(&node, &[1, 2]).await?;
            ids.extend(read_some(&mut slow, 9).await?);
            ensure!(slow.skipped() > 80 && ids.iter().map(|&id| place(id)).is_sorted());
            ensure!(place(ids[9]) == 9 + slow.skipped());
        } else if node.rank() == 2 {
            barrier(&node, &[1, 2]).await?;
            let ids = read_some(&mut feed.read(cache("small", 6)).await?, 100).await?;
            // The slow one has been sent five batches at most. Past those, this one is the fastest.
            let first = place(ids[5]);
            ensure!(ids[5..].iter().map(|&id| place(id)).eq(first..first + 95));
            barrier(&node, &[1, 2]).await?;
        }
        barrier(&node, &ALL).await
    });
}

#[test]
fn options_that_cannot_work_are_refused_before_a_batch_is_made() {
    use FeedError::*;
    Job::of(2).run(async |node| {
        let (finite, _worker) = serve(&node, "finite", &[0], (3, 3))?;
        let endless = node.feed("endless", [0])?;
        if node.rank() == 0 {
            let _worker = endless.serve_endless(0..1, |split| Ok(batches(split, 1)))?;
            ensure!(serve(&node, "finite", &[0], (3, 3)).is_err(), "served twice");
            barrier(&node, &[0, 1]).await?;
            ensure!(MADE.load(Relaxed) == 0);
            barrier(&node, &[0, 1]).await?;
            return barrier(&node, &[0, 1]).await;
        }
        let (job, read) =
            (|| Options::new().job("job"), async |options| endless.read(options).await);
        let local = job().target(Target::Local);
        assert_refused!(read(local.coordinated(0, 2)).await, LocalCoordinated, "set it to `any`");
        assert_refused!(read(Options::new().cache(9)).await, CacheWithoutJob, "give the job one");
        assert_refused!(finite.read(job().cache(9)).await, CacheOfFiniteFeed, "as endless");
        assert_refused!(read(job().cache(9).epochs(2)).await, CacheWithEpochs, "epochs at 1");
        assert_refused!(read(job().cache(9).coordinated(0, 2)).await, CacheCoordinated, "off");
        let out_of_range = read(job().coordinated(2, 2)).await;
        assert_refused!(out_of_range, ConsumerOutOfRange { index: 2, consumers: 2, .. }, "from 0");
        let unnamed = read(Options::new().coordinated(0, 2)).await;
        assert_refused!(unnamed, CoordinatedWithoutJob, "give the job one");
        ensure!(matches!(read(job().epochs(0)).await, Err(Error::Invalid(_))));
        ensure!(matches!(read(job().prefetch(65)).await, Err(Error::Limit { .. })));
        for workers in [&[][..], &[0, 0], &[2]] {
            ensure!(matches!(node.feed("a", workers.to_vec()), Err(Error::Invalid(_))));
        }
        let unserved = node.feed("finite", [0, 1])?;
        ensure!(matches!(unserved.read(job()).await, Err(Error::Invalid(_))));
        let other = unserved.serve(0..4, |split| Ok(batches(split, 1)))?;
        assert_refused!(other.ready().await, FeedsDiffer { .. }, "[0, 1] (finite, 4 splits)");
        assert_refused!(unserved.read(job()).await, FeedsDiffer { .. }, "make them agree");
        barrier(&node, &[0, 1]).await?;
        barrier(&node, &[0, 1]).await?;

        let _first = read(job().coordinated(0, 2)).await?;
        assert_refused!(read(job().coordinated(0, 2)).await, ConsumerTaken { index: 0, .. }, "own");
        let differing = read(job().coordinated(1, 2).sharding(Sharding::Dynamic)).await;
        assert_refused!(differing, OptionsDiffer { .. }, "sharding `off`, and this trainer");
        let mut cramped = read(Options::new().job("cramped").cache(BATCH_BYTES - 1)).await?;
        let too_large = cramped.next().await;
        assert_refused!(
            too_large,
            BatchExceedsCache { batch: BATCH_BYTES, .. },
            "enlarge the cache"
        );
        barrier(&node, &[0, 1]).await
    });
}

#[test]
fn an_error_or_panic_in_the_function_reaches_the_trainer() {
    Job::of(3).run(async |node| {
        let (feed, barren) = (node.feed("data", [0, 1])?, node.feed("barren", [0])?);
        if node.rank() < 2 {
            let serve = || barren.serve_endless(0..3, |split| Ok(batches(split, 0)));
            let _barren = (node.rank() == 0).then(serve).transpose()?;
            let _worker = feed.serve(0..6, |split| {
                let last = (split == 2).then(|| Err("no such file".into()));
                if split == 5 {
                    std::panic::resume_unwind(Box::new("a bug"));
                }
                Ok(batches(split, 2).chain(last))
            })?;
            return barrier(&node, &[0, 1, 2]).await;
        }
        let mut reader = feed.read(Options::new().sharding(Sharding::Static)).await?;
        let (mut ids, mut errors) = (Vec::new(), BTreeSet::new());
        while let Some(next) = reader.next().await.transpose() {
            match next {
                Ok(batch) => ids.push(identify(batch)),
                Err(error) => ensure!(errors.insert(error.to_string())),
            }
        }
        let told = ["rank 0 failed on split 2: no such file", "rank 1 failed on split 5: a bug"];
        ensure!(errors.iter().eq(told), "{errors:?}");
        ensure!(sorted(&ids) == each_once(1, (4, 2)));
        ensure!([2, 4, 5].iter().all(|split| reader.cut_short().contains(split)));
        let mut reader = barren.read(Options::new()).await?;
        assert_refused!(reader.next().await, FeedError::SplitFailed { .. }, "no split yields");
        assert_refused!(reader.next().await, FeedError::WorkerStopped { .. }, "has stopped");
        barrier(&node, &[0, 1, 2]).await
    });
}

#[test]
fn neither_a_blocked_function_nor_an_idle_trainer_holds_up_others() {
    static IS_BLOCKED: AtomicU64 = AtomicU64::new(0);
    Job::of(2).run(async |node| {
        let feed = node.feed("data", [0])?;
        if node.rank() == 0 {
            let calls = AtomicU64::new(0);
            let _worker = feed.serve(0..1, move |split| {
                if calls.fetch_add(1, Relaxed) == 0 {
                    IS_BLOCKED.store(1, Relaxed);
                    loop {
                        std::thread::park();
                    }
                }
                Ok(batches(split, 100))
            })?;
            while IS_BLOCKED.load(Relaxed) == 0 {
                sleep(Duration::from_millis(1)).await;
            }
            barrier(&node, &[0, 1]).await?;
            // The worker goes on while its program's only thread is busy.
            while MADE.load(Relaxed) < 100 {
                std::thread::sleep(Duration::from_millis(1));
            }
            barrier(&node, &[0, 1]).await?;
            let ahead = MADE.load(Relaxed) - 100;
            ensure!(ahead <= 1 + 2 + 32 + 1, "{ahead} batches were made for a trainer that read 1");
            return Ok(());
        }
        let _blocked = feed.read(Options::new()).await?;
        barrier(&node, &[0, 1]).await?;
        let mut idle = feed.read(Options::new().prefetch(2)).await?;
        read_some(&mut idle, 1).await?;
        ensure!(read(&feed, Options::new()).await?.len() == 100);
        barrier(&node, &[0, 1]).await
    });
}

/// Round 0 kills the first worker, round 1 freezes it, and round 2 kills another.
#[test]
fn a_job_goes_on_without_a_lost_worker_and_its_trainers_learn_what_was_cut_short() {
    const SIZE: (u64, u64) = (12, 20);
    const VICTIMS: [Rank; 3] = [1, 1, 2];
    Job::of(5).rounds(3).victim(|round| Some(VICTIMS[round as usize])).run(async |node| {
        let (victim, trainers) = (VICTIMS[round() as usize], [0, 4]);
        let feed = node.feed("data", [1, 2, 3])?;
        let survivors = Vec::from_iter((0..5).filter(|&rank| rank != victim));
        if !trainers.contains(&node.rank()) {
            // The others take a split each, and make no batch of it while the victim lives.
            static START: OnceLock<()> = OnceLock::new();
            let _worker = feed.serve(0..SIZE.0, |split| {
                START.wait();
                Ok(batches(split, SIZE.1))
            })?;
            if node.rank() == victim {
                START.get_or_init(|| ());
                // Nothing is sent for it, since a send to a peer that then dies could fail `close`.
                ensure!(node.recv(0, Key::from("never").in_step(0)).await.is_err());
                die_or_freeze();
            }
            ensure!(node.recv(victim, "never").await.is_err());
            START.get_or_init(|| ());
            return barrier(&node, &survivors).await;
        }
        let mut readers = Vec::new();
        for sharding in [Sharding::Dynamic, Sharding::Static] {
            let mut reader =
                feed.read(dynamic().sharding(sharding).job(sharding.to_string())).await?;
            let ids = read_some(&mut reader, 13).await?;
            readers.push((sharding, reader, ids));
        }
        barrier(&node, &trainers).await?;
        if node.rank() == 0 {
            node.abort_step(0, "the victim is to die");
        }
        ensure!(node.recv(victim, "never").await.is_err());
        for (sharding, mut reader, mut ids) in readers {
            ids.extend(read_all(&mut reader).await?);
            let all = gather(&node, &trainers, &ids).await?.concat();
            let (got, cut) = (sorted(&all), BTreeSet::from_iter(reader.cut_short().to_vec()));
            ensure!(got.windows(2).all(|pair| pair[0] != pair[1]), "a batch came twice");
            let missing = each_once(1, SIZE).into_iter().filter(|id| !got.contains(id));
            let incomplete = BTreeSet::from_iter(missing.map(|id| id[1] as usize));
            ensure!(
                !incomplete.is_empty() && cut.is_superset(&incomplete),
                "{cut:?} {incomplete:?}"
            );
            let is_blameless =
                |id: &Id| id[0] == u64::from(victim) || !cut.contains(&(id[2] as usize));
            ensure!(all.iter().all(is_blameless), "{sharding}: {cut:?} has a survivor's split");
        }
        // A job that starts after the loss lacks nothing.
        ensure!(sorted(&read(&feed, dynamic()).await?) == each_once(1, SIZE));
        barrier(&node, &survivors).await?;
        Ok(node.close().await?)
    });
}

/// Whether rank 1 is. One that closes both stops its worker and leaves, in either order.
fn is_gone(error: Error) -> bool {
    use {Error::*, FeedError::WorkerStopped};
    matches!(error, PeerLost { peer: 1, .. } | Feed(WorkerStopped { worker: 1, .. }))
}

#[test]
fn a_job_outlives_a_trainer_but_not_its_last_worker() {
    const SIZE: (u64, u64) = (10, 10);
    Job::of(3).victim(|_| Some(2)).run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[1], SIZE)?;
        if node.rank() == 1 {
            node.recv(0, "exit").await?;
            ranks::pass();
        }
        let mut reader = feed.read(dynamic().job("shared").prefetch(2)).await?;
        if node.rank() == 2 {
            read_some(&mut reader, 3).await?;
            die_or_freeze();
        }
        ensure!(node.recv(2, "never").await.is_err());
        let count = read_all(&mut reader).await?.len();
        ensure!(
            (95..=97).contains(&count),
            "it took 3, and had up to 2 more, but {count} are left"
        );

        let mut reader = feed.read(dynamic()).await?;
        read_some(&mut reader, 1).await?;
        node.send(1, "exit", &Tensor::scalar(0u8)).await?;
        ensure!(node.recv(1, "never").await.is_err());
        ensure!(is_gone(read_all(&mut reader).await.unwrap_err().downcast()?));
        ensure!(is_gone(reader.next().await.unwrap_err()));
        ensure!(is_gone(feed.read(dynamic()).await.unwrap_err()));
        Ok(())
    });
}

#[tokio::test]
async fn a_shared_dynamic_job_reads_from_far_workers_too() -> Result<()> {
    let ([ours, theirs], _) = elastic(Config::new().set("provider", "tcp")?).await?;
    let (feed, _near) = serve(&ours, "data", &[0, 1], (6, 2))?;
    let _far = serve(&theirs, "data", &[0, 1], (6, 2))?;
    // Otherwise the splits that a far worker took for a trainer that left would go unread.
    let options = Options::new().sharding(Sharding::Dynamic).job("a").epochs(u32::MAX);
    let (mut reader, start) = (feed.read(options).await?, std::time::Instant::now());
    while makers(&read_some(&mut reader, 1).await?) != [1] {
        ensure!(start.elapsed() < Duration::from_secs(100), "it keeps to its own worker");
    }
    Ok(())
}

#[tokio::test]
async fn a_coordinated_read_that_times_out_leaves_its_index_free() -> Result<()> {
    let ([early, late], _) = elastic(Config::new()).await?;
    let (feed, _early) = serve(&early, "data", &[0, 1], (1, 4))?;
    let as_consumer = |index| Options::new().job("a").coordinated(index, 2);
    ensure!(timeout(Duration::from_millis(100), feed.read(as_consumer(0))).await.is_err());
    let _late = serve(&late, "data", &[0, 1], (1, 4))?;
    let (first, second) =
        tokio::try_join!(read(&feed, as_consumer(0)), read(&feed, as_consumer(1)))?;
    ensure!((first.len(), second.len()) == (4, 4));
    Ok(())
}
