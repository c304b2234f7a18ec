//! Workers and trainers that come, go and return.

use railcast::Key;

use super::*;

#[tokio::test]
async fn workers_and_trainers_come_and_go_and_nothing_is_lost() -> Result<()> {
    const SIZE: (u64, u64) = (100, 5);
    let ([trainer, first, second], config) = elastic(Config::new()).await?;
    // Workers pause after a quota of splits, so that some are left for all, however late.
    static ALL_HAVE_COME: OnceLock<()> = OnceLock::new();
    let start = |node: &Node, quota: u64| {
        let started = AtomicU64::new(0);
        node.feed("data", [1, 2])?.serve(0..SIZE.0, move |split| {
            if started.fetch_add(1, Relaxed) >= quota {
                ALL_HAVE_COME.wait();
            }
            Ok(batches(split, SIZE.1))
        })
    };
    let (leaver, _stayer) = (start(&first, SIZE.0)?, start(&second, 10)?);
    let options = dynamic().job("a");
    let mut reader = trainer.feed("data", [1, 2])?.read(options.clone()).await?;
    let mut ids = Vec::new();
    let mut read_until_from = async |reader: &mut Reader, node: &Node| {
        let known = ids.len();
        while !makers(&ids[known..]).contains(&node.rank().into()) {
            ids.push(identify(reader.next().await?.expect("the worker is used before the end")));
        }
        anyhow::Ok(())
    };
    read_until_from(&mut reader, &first).await?;

    // The first worker leaves. Its rank returns as a new process, and so does a new rank.
    let mut drained = Vec::new();
    let drain = async {
        loop {
            drained.extend(read_some(&mut reader, 1).await.unwrap());
        }
    };
    tokio::select! { left = leaver.leave() => left?, () = drain => {} }
    first.close().await?;
    let mut workers = Vec::new();
    for node in [config.clone().rank(1).join().await?, config.clone().join_late().await?] {
        ensure!(trainer.next_arrival().await? == node.rank(), "feeds take nobody's arrivals");
        workers.push(start(&node, 10)?);
        workers.last().unwrap().ready().await?;
        read_until_from(&mut reader, &node).await?;
    }
    ALL_HAVE_COME.get_or_init(|| ());
    let late = config.join_late().await?;
    let late_ids = read(&late.feed("data", [1, 2])?, options).await?;
    let all = [ids, drained, late_ids, read_all(&mut reader).await?].concat();
    ensure!(sorted(&all) == each_once(1, SIZE) && reader.cut_short().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_reader_does_not_wait_for_the_new_process_of_a_lost_workers_rank() -> Result<()> {
    let ([trainer, old], config) = elastic(Config::new()).await?;
    let (feed, _ours) = serve(&trainer, "data", &[0, 1], (2, 50))?;
    let (_, _theirs) = serve(&old, "data", &[0, 1], (2, 50))?;
    let mut reader = feed.read(Options::new().sharding(Sharding::Static)).await?;
    while makers(&read_some(&mut reader, 1).await?) != [1] {}
    // Lets every receive that the reader has started get its tensor.
    sleep(Duration::from_millis(50)).await;
    _ = old.close().await;
    let _new = config.rank(1).join().await?;
    trainer.next_arrival().await?;
    timeout(Duration::from_secs(100), read_all(&mut reader)).await??;
    ensure!(reader.cut_short().iter().eq(&[1]));
    Ok(())
}

#[tokio::test]
async fn nobody_waits_for_a_rank_that_was_a_worker_and_returns_as_none() -> Result<()> {
    let count = async |reader: &mut Reader| {
        anyhow::Ok(timeout(Duration::from_secs(100), read_all(reader)).await??.len())
    };
    let ([trainer, first, second, third], config) = elastic(Config::new()).await?;
    let mut workers = Vec::new();
    for node in [&first, &second, &third] {
        workers.push(node.feed("data", [1, 2, 3])?.serve(0..4, |split| Ok(batches(split, 50)))?);
    }
    futures_util::future::try_join_all(workers.iter().map(Worker::ready)).await?;
    let feed = trainer.feed("data", [1, 2, 3])?;
    let mut running = feed.read(dynamic()).await?;
    _ = second.close().await;
    let _successor = config.rank(2).join().await?;
    trainer.next_arrival().await?;
    third.next_arrival().await?;
    ensure!(count(&mut feed.read(dynamic()).await?).await? == 200);

    // The ledger passes from the first worker to the third.
    _ = first.close().await;
    ensure!(count(&mut running).await? >= 100, "the other two took one split each at most");
    let mut later = timeout(Duration::from_secs(100), feed.read(dynamic())).await??;
    ensure!(count(&mut later).await? == 200);
    Ok(())
}

#[tokio::test]
async fn a_latecomer_serves_and_reads_though_a_listed_worker_went_before_it() -> Result<()> {
    const SIZE: (u64, u64) = (4, 5);
    let ([stayer, leaver], config) = elastic(Config::new()).await?;
    let (_, _stayer) = serve(&stayer, "data", &[1, 0], SIZE)?;
    serve(&leaver, "data", &[1, 0], SIZE)?.1.unwrap().ready().await?;
    _ = leaver.close().await;
    let late = loop {
        // Rank 0 names the leaver until it has seen its connection end.
        let late = config.clone().join_late().await?;
        if !late.ranks()?.contains(&1) {
            break late;
        }
    };
    ensure!(late.feed("data", [1, 0, late.rank() + 1]).is_err(), "that rank never joined");
    let feed = late.feed("data", [1, 0])?;
    let worker = feed.serve(0..SIZE.0, |split| Ok(batches(split, SIZE.1)))?;
    worker.ready().await?;
    ensure!(sorted(&read(&feed, dynamic()).await?) == each_once(1, SIZE));
    let mut shares = feed.read(Options::new().sharding(Sharding::Static)).await?;
    ensure!(makers(&read_all(&mut shares).await?) == [0] && shares.cut_short() == [0, 2]);
    Ok(())
}

#[test]
fn a_restarted_worker_has_its_share_in_later_jobs_only() {
    const SIZE: (u64, u64) = (4, 50);
    Job::of(3).elastic().victim(|_| Some(1)).run(async |node| {
        let (feed, worker) = serve(&node, "data", &[1, 2], SIZE)?;
        if let Some(worker) = worker {
            worker.ready().await?;
            node.send(0, "ready", &Tensor::scalar(0u8)).await?;
            if (node.rank(), round()) == (1, 0) {
                ensure!(node.recv(0, Key::from("never").in_step(1)).await.is_err());
                ranks::restart();
            }
            node.recv(0, "done").await?;
            return Ok(node.close().await?);
        }
        let shares = |job| Options::new().sharding(Sharding::Static).job(job);
        tokio::try_join!(node.recv(1, "ready"), node.recv(2, "ready"))?;
        let mut earlier = feed.read(shares("earlier")).await?;
        while makers(&read_some(&mut earlier, 1).await?) != [1] {}
        node.abort_step(1, "the victim is to die");
        node.next_arrival().await?;
        node.recv(1, "ready").await?;

        ensure!(sorted(&read(&feed, shares("later")).await?) == each_once(1, SIZE));
        let in_turns = read(&feed, shares("in turns").coordinated(0, 1)).await?;
        ensure!(in_turns.iter().map(|id| id[0]).eq([1, 2].repeat(100)));
        let mut joiner = feed.read(shares("earlier")).await?;
        ensure!(!makers(&read_all(&mut joiner).await?).contains(&1));
        ensure!(joiner.cut_short() == [0, 2]);
        for worker in [1, 2] {
            node.send(worker, "done", &Tensor::scalar(0u8)).await?;
        }
        Ok(node.close().await?)
    });
}

#[test]
fn a_job_that_has_lost_all_its_workers_takes_in_a_new_one() {
    Job::of(3).run(async |node| {
        let (feed, all) = (node.feed("data", [0])?, [0, 1, 2]);
        if node.rank() == 0 {
            // It keeps the ledger, but fails on its first split.
            let _worker = feed.serve(0..4, |_| Err::<[_; 0], _>("no disk".into()))?;
            barrier(&node, &all).await?;
        } else if node.rank() == 1 {
            barrier(&node, &[1, 2]).await?;
            let _worker = feed.serve(0..4, |split| Ok(batches(split, 3)))?;
            barrier(&node, &all).await?;
        } else {
            let mut reader = feed.read(dynamic()).await?;
            assert_refused!(reader.next().await, FeedError::SplitFailed { .. }, "no disk");
            assert_refused!(reader.next().await, FeedError::WorkerStopped { .. }, "has stopped");
            barrier(&node, &[1, 2]).await?;
            let first = loop {
                match reader.next().await {
                    Ok(batch) => break Vec::from_iter(batch.map(identify)),
                    Err(_) => sleep(Duration::from_millis(1)).await,
                }
            };
            let ids = [first, read_all(&mut reader).await?].concat();
            ensure!(sorted(&ids) == each_once(1, (4, 3))[3..] && reader.cut_short() == [0]);
            barrier(&node, &all).await?;
        }
        Ok(())
    });
}

#[tokio::test]
async fn auto_turns_to_a_far_worker_when_the_near_one_stops_in_its_last_split() -> Result<()> {
    const SIZE: (u64, u64) = (1, 100);
    let ([far, ours], _) = elastic(Config::new().set("provider", "tcp")?).await?;
    let _far = serve(&far, "data", &[0, 1], SIZE)?;
    let (feed, near) = serve(&ours, "data", &[0, 1], SIZE)?;
    let mut reader = feed.read(Options::new()).await?;
    ensure!(makers(&read_some(&mut reader, 1).await?) == [1]);
    drop(near);
    let mut ids = timeout(Duration::from_secs(100), read_all(&mut reader)).await??;
    ids.retain(|id| id[0] == 0);
    ensure!(sorted(&ids) == each_once(1, SIZE));
    Ok(())
}

#[tokio::test]
async fn a_trainer_may_hear_of_a_latecomer_from_the_ledger_first() -> Result<()> {
    let (alone, introduce) = (
        async |rank| Config::new().rank(rank).elastic(true).join().await,
        |a: &Node, b: &Node| a.connect(&b.address()).and(b.connect(&a.address())),
    );
    let (first, trainer, late) = (alone(0).await?, alone(1).await?, alone(2).await?);
    introduce(&first, &trainer)?;
    introduce(&first, &late)?;
    ensure!(late.feed("data", [0, 1]).is_err(), "a rank that is yet to be connected is not lost");
    let _first = serve(&first, "data", &[0], (1, 1))?;
    let worker = late.feed("data", [0])?.serve(0..1, |split| Ok(batches(split, 1)))?;
    worker.ready().await?;
    let mut reader = trainer.feed("data", [0])?.read(Options::new().target(Target::Any)).await?;
    introduce(&trainer, &late)?;
    ensure!(makers(&read_all(&mut reader).await?) == [0, 2]);
    Ok(())
}

#[tokio::test]
async fn jobs_outlive_a_restart_of_every_worker_in_turn() -> Result<()> {
    const SIZE: (u64, u64) = (40, 5);
    let ([trainer, first, second], config) = elastic(Config::new()).await?;
    let mut workers = Vec::new();
    for node in [first, second] {
        workers.push((serve(&node, "data", &[1, 2], SIZE)?.1.unwrap(), node));
    }
    let feed = trainer.feed("data", [1, 2])?;
    ensure!(sorted(&read(&feed, dynamic().job("over")).await?) == each_once(1, SIZE));
    // It is too long to end, however slowly the workers leave.
    let mut reader = feed.read(dynamic().job("running").epochs(u32::MAX)).await?;
    let mut ids = read_some(&mut reader, 1).await?;
    for _ in 0..4 {
        let (worker, old) = workers.remove(0);
        let mut leaving = std::pin::pin!(worker.leave());
        while leaving.as_mut().now_or_never().transpose()?.is_none() {
            ids.extend(read_some(&mut reader, 1).await?);
        }
        old.close().await?;
        let new = config.clone().rank(old.rank()).join().await?;
        let worker = serve(&new, "data", &[1, 2], SIZE)?.1.unwrap();
        worker.ready().await?;
        trainer.next_arrival().await?;
        workers.push((worker, new));
    }
    let epoch = ids.iter().map(|id| id[1]).max().unwrap() + 1;
    let expected = each_once(epoch, SIZE);
    while ids.iter().filter(|id| id[1] < epoch).count() < expected.len() {
        ids.extend(read_some(&mut reader, 1).await?);
    }
    ids.retain(|id| id[1] < epoch);
    ensure!(sorted(&ids) == expected && reader.cut_short().is_empty());
    ensure!(read(&feed, dynamic().job("over")).await?.is_empty());
    ensure!(sorted(&read(&feed, dynamic().job("new")).await?) == each_once(1, SIZE));
    Ok(())
}

#[tokio::test]
async fn a_job_that_is_lost_with_all_its_workers_does_not_start_over() -> Result<()> {
    const SIZE: (u64, u64) = (4, 50);
    let ([trainer, old], config) = elastic(Config::new()).await?;
    let _old = serve(&old, "data", &[1], SIZE)?;
    let feed = trainer.feed("data", [1])?;
    read_some(&mut feed.read(dynamic().job("a")).await?, 5).await?;
    drop(_old);
    _ = old.close().await;
    let _new = serve(&config.rank(1).join().await?, "data", &[1], SIZE)?;
    trainer.next_arrival().await?;
    assert_refused!(feed.read(dynamic().job("a")).await, FeedError::JobForgotten, "another name");
    ensure!(sorted(&read(&feed, dynamic().job("b")).await?) == each_once(1, SIZE));
    Ok(())
}

/// The rank that is frozen is the first worker in round 0, and the second in round 1.
#[test]
fn a_worker_that_wakes_after_it_was_given_up_does_not_go_on_alone() {
    use rustix::process::{Pid, Signal, kill_process};
    const SIZE: (u64, u64) = (30, 10);
    Job::of(2).rounds(2).run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[0, 1], SIZE)?;
        let (sleeper, mut reader) = (round(), feed.read(dynamic().job("a")).await?);
        let ids = gather(&node, &[0, 1], &[[std::process::id().into(); 4]]).await?;
        if node.rank() == sleeper {
            ensure!(node.recv(1 - sleeper, "never").await.is_err());
            let mut count = 0;
            while reader.next().await.is_ok_and(|batch| batch.is_some()) {
                count += 1;
            }
            ensure!(count <= 50, "it has read {count} batches, which is more than it had made");
            return Ok(());
        }
        let pid = Pid::from_raw(ids[sleeper as usize][0][0] as i32).unwrap();
        sleep(Duration::from_millis(100)).await;
        kill_process(pid, Signal::STOP)?;
        let count = read_all(&mut reader).await.map(|ids| ids.len());
        kill_process(pid, Signal::CONT)?;
        ensure!(count? >= 250);
        // It can hear that it was given up only while this process lives.
        while rustix::process::test_kill_process(pid).is_ok() {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    });
}
