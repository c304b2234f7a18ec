//! Trainers that break off, idle or die, and what becomes of their batches.

use super::*;

const LONG: Duration = Duration::from_secs(100);

/// Checks that no batch came twice, and that each which never came is of a split in `cut_short`.
fn assert_read_or_reported(ids: &[Id], size: (u64, u64), cut_short: &[usize]) {
    let got = sorted(ids);
    assert!(got.windows(2).all(|pair| pair[0] != pair[1]), "a batch came twice");
    for id in each_once(1, size).into_iter().filter(|id| !got.contains(id)) {
        assert!(cut_short.contains(&(id[1] as usize)), "{id:?} is lost, but not in {cut_short:?}");
    }
}

fn shared(sharding: Sharding) -> Options {
    dynamic().sharding(sharding).job(sharding.to_string())
}

#[test]
fn the_others_get_what_a_trainer_that_breaks_off_had_prefetched() {
    const SIZE: (u64, u64) = (6, 10);
    const ALL: [Rank; 3] = [0, 1, 2];
    Job::of(3).run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[0, 1], SIZE)?;
        for sharding in [Sharding::Off, Sharding::Dynamic, Sharding::Static] {
            let mut ids = Vec::new();
            // One of these is its own worker.
            for count in 0..4 * usize::from(node.rank() > 0) {
                ids.extend(read_some(&mut feed.read(shared(sharding)).await?, count).await?);
            }
            barrier(&node, &ALL).await?;
            if node.rank() == 0 {
                ids = read(&feed, shared(sharding)).await?;
            }
            let all = sorted(&gather(&node, &ALL, &ids).await?.concat());
            let copies = if sharding == Sharding::Off { 2 } else { 1 };
            let expected = each_once(1, SIZE).into_iter().flat_map(|id| vec![id; copies]);
            ensure!(all.into_iter().eq(expected), "under {sharding}");
        }
        Ok(node.close().await?)
    });
}

/// The idle one never leaves, so it could break off at any time after the other has finished.
#[test]
fn a_trainer_that_runs_out_gets_what_an_idle_one_has_prefetched() {
    const SIZE: (u64, u64) = (6, 10);
    const ALL: [Rank; 3] = [0, 1, 2];
    Job::of(3).run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[0, 1], SIZE)?;
        let mut reader = feed.read(shared(Sharding::Dynamic)).await?;
        let mut ids = read_some(&mut reader, 1).await?;
        let offer = reader.offer().await?.expect("most batches are left");
        barrier(&node, &ALL).await?;
        if node.rank() == 2 {
            ids.extend(read_all(&mut reader).await?);
        }
        ensure!(sorted(&gather(&node, &ALL, &ids).await?.concat()) == each_once(1, SIZE));
        ensure!(offer.accept().is_none() && reader.next().await?.is_none());
        ensure!(reader.cut_short().is_empty());
        barrier(&node, &ALL).await
    });
}

#[test]
fn the_others_get_what_a_trainer_had_prefetched_when_it_exits() {
    const SIZE: (u64, u64) = (4, 10);
    Job::of(2).run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[0], SIZE)?;
        if node.rank() == 1 {
            let mut reader = feed.read(shared(Sharding::Dynamic)).await?;
            read_some(&mut reader, 3).await?;
            ranks::pass();
        }
        ensure!(node.recv(1, "never").await.is_err());
        ensure!(sorted(&read(&feed, shared(Sharding::Dynamic)).await?) == each_once(1, SIZE)[3..]);
        Ok(())
    });
}

#[test]
fn the_others_are_told_what_a_lost_trainer_had_prefetched() {
    const SIZE: (u64, u64) = (4, 10);
    Job::of(3).rounds(2).victim(|_| Some(2)).run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[0], SIZE)?;
        if node.rank() == 2 {
            let mut reader = feed.read(shared(Sharding::Static)).await?;
            read_some(&mut reader, 3).await?;
            // Makes sure that it has one more.
            reader.offer().await?;
            barrier(&node, &[1, 2]).await?;
            sleep(Duration::from_millis(100)).await;
            die_or_freeze();
        } else if node.rank() == 1 {
            _ = barrier(&node, &[1, 2]).await;
            ensure!(node.recv(2, "never").await.is_err());
            let mut reader = feed.read(shared(Sharding::Static)).await?;
            let victims = (0..3).map(|index| [0, 0, 0, index]);
            let ids = Vec::from_iter(victims.chain(read_all(&mut reader).await?));
            assert_read_or_reported(&ids, SIZE, reader.cut_short());
            ensure!(reader.cut_short() == [0]);
        }
        barrier(&node, &[0, 1]).await
    });
}

#[tokio::test]
async fn a_batch_from_a_trainers_own_worker_can_be_written() -> Result<()> {
    let ([node], _) = elastic(Config::new()).await?;
    let (feed, _worker) = serve(&node, "data", &[0], (3, 10))?;
    let mut reader = feed.read(shared(Sharding::Dynamic)).await?;
    while let Some(mut batch) = reader.next().await? {
        batch.tensors.get_mut("data").unwrap().as_bytes_mut()?.fill(0);
    }
    Ok(())
}

#[tokio::test]
async fn jobs_that_are_broken_off_are_freed_and_say_so_to_a_later_trainer() -> Result<()> {
    const SIZE: (u64, u64) = (3, 50);
    let ([trainer, worker], _) = elastic(Config::new()).await?;
    // Each split that is being made holds a clone.
    let makers = std::sync::Arc::new(());
    let counted = std::sync::Arc::downgrade(&makers);
    let _worker = worker.feed("data", [1])?.serve(0..SIZE.0, move |split| {
        let maker = counted.upgrade();
        Ok(batches(split, SIZE.1).inspect(move |_| _ = &maker))
    })?;
    let feed = trainer.feed("data", [1])?;
    let mut first = Vec::new();
    for job in 0..20 {
        let options = dynamic().job(job.to_string());
        let options = if job % 2 == 1 { options.coordinated(0, 2) } else { options };
        first.push(read_some(&mut feed.read(options).await?, 5).await?);
    }
    let start = std::time::Instant::now();
    while std::sync::Arc::strong_count(&makers) > 1 + 4 {
        ensure!(start.elapsed() < LONG, "more than four jobs are kept");
        sleep(Duration::from_millis(1)).await;
    }

    let kept = read(&feed, dynamic().job("18")).await?;
    ensure!(sorted(&[&first[18][..], &kept].concat()) == each_once(1, SIZE));
    let mut freed = feed.read(dynamic().job("0")).await?;
    let ids = [first[0].clone(), read_all(&mut freed).await?].concat();
    ensure!(freed.cut_short() == [0] && ids.len() == 5 + 100);
    assert_read_or_reported(&ids, SIZE, freed.cut_short());
    let mut rounds = feed.read(dynamic().job("1").coordinated(1, 2)).await?;
    ensure!(timeout(LONG, read_all(&mut rounds)).await??.len() == 50);
    ensure!(rounds.cut_short() == [0, 1, 2]);
    Ok(())
}

#[tokio::test]
async fn consumers_are_told_of_the_batches_of_one_that_has_left() -> Result<()> {
    let ([trainer, worker], _) = elastic(Config::new()).await?;
    let _worker = serve(&worker, "data", &[1], (3, 50))?;
    let feed = trainer.feed("data", [1])?;
    drop(feed.read(dynamic().job("a").coordinated(0, 2)).await?);
    let mut stayer = feed.read(dynamic().job("a").coordinated(1, 2)).await?;
    ensure!(read_all(&mut stayer).await?.len() == 75 && stayer.cut_short() == [0, 1, 2]);
    Ok(())
}

/// In rounds 0 and 1 the victim has read a job, and in 2 and 3 it has not.
#[test]
fn consumers_do_not_wait_for_one_that_is_lost_before_it_comes() {
    const SIZE: (u64, u64) = (2, 50);
    Job::of(3).rounds(4).victim(|_| Some(2)).run(async |node| {
        let (feed, _worker) = serve(&node, "data", &[0], SIZE)?;
        if node.rank() == 0 {
            return barrier(&node, &[0, 1]).await;
        }
        let as_consumer = |job, index| dynamic().job(job).coordinated(index, 2);
        if round() < 2 {
            read(&feed, as_consumer("first", node.rank() - 1)).await?;
        }
        if node.rank() == 2 {
            die_or_freeze();
        }
        let mut reader = feed.read(as_consumer("second", 0)).await?;
        let mut ids = Vec::new();
        let failure = loop {
            match reader.next().await {
                Ok(Some(batch)) => ids.push(identify(batch)),
                other => break other,
            }
        };
        assert_refused!(failure, FeedError::ConsumerLost { index: 1, rank: 2, .. }, "read on");

        let (rest, replacement) =
            tokio::try_join!(read_all(&mut reader), read(&feed, as_consumer("second", 1)))?;
        ensure!(sorted(&[ids, rest, replacement].concat()) == each_once(1, SIZE));
        barrier(&node, &[0, 1]).await
    });
}

#[tokio::test]
async fn a_coordinated_read_that_is_given_up_at_any_point_leaves_its_index_free() -> Result<()> {
    let ([trainer, worker], _) = elastic(Config::new()).await?;
    let _worker = serve(&worker, "data", &[1], (1, 4))?;
    let feed = trainer.feed("data", [1])?;
    let as_consumer = |index| dynamic().job("a").coordinated(index, 2);
    // Each attempt is polled once more than the last.
    let mut polls = 0;
    let mut reader = 'attempts: loop {
        polls += 1;
        let mut attempt = std::pin::pin!(feed.read(as_consumer(0)));
        for _ in 0..polls {
            if let Some(reader) = attempt.as_mut().now_or_never() {
                break 'attempts reader?;
            }
            sleep(Duration::from_millis(5)).await;
        }
    };
    let (first, second) = tokio::try_join!(read_all(&mut reader), read(&feed, as_consumer(1)))?;
    ensure!(polls > 1 && sorted(&[first, second].concat()) == each_once(1, (1, 4)));
    Ok(())
}

#[tokio::test]
async fn a_local_trainer_is_told_of_the_splits_that_are_stranded_on_another_host() -> Result<()> {
    const SIZE: (u64, u64) = (4, 50);
    for is_host_lost in [false, true] {
        let ([near, far], _) = elastic(Config::new().set("provider", "tcp")?).await?;
        let (ours, _near) = serve(&near, "data", &[0, 1], SIZE)?;
        let (theirs, far_worker) = serve(&far, "data", &[0, 1], SIZE)?;
        let options = dynamic().target(Target::Local).job("a");
        let mut far_reader = theirs.read(options.clone()).await?;
        let mut ids = read_some(&mut far_reader, 1).await?;
        if is_host_lost {
            _ = far.close().await;
        } else {
            drop(far_reader);
            far_worker.unwrap().leave().await?;
        }
        let mut reader = ours.read(options).await?;
        ids.extend(read_all(&mut reader).await?);
        assert_read_or_reported(&ids, SIZE, reader.cut_short());
        ensure!(reader.cut_short() == [0]);
    }
    Ok(())
}

#[tokio::test]
async fn a_later_trainer_is_told_what_an_unlisted_worker_left_unread() -> Result<()> {
    const SIZE: (u64, u64) = (20, 50);
    let ([first, helper], config) = elastic(Config::new().set("provider", "tcp")?).await?;
    let (_, _first) = serve(&first, "data", &[0], SIZE)?;
    let feed = helper.feed("data", [0])?;
    let worker = feed.serve(0..SIZE.0, |split| Ok(batches(split, SIZE.1)))?;
    worker.ready().await?;
    let mut reader = feed.read(dynamic().job("a")).await?;
    let mut ids = Vec::new();
    while !makers(&ids).contains(&1) {
        ids.push(identify(reader.next().await?.expect("the worker is used before the end")));
    }
    drop(reader);
    worker.leave().await?;
    helper.close().await?;
    let mut reader = config.join_late().await?.feed("data", [0])?.read(dynamic().job("a")).await?;
    ids.extend(timeout(LONG, read_all(&mut reader)).await??);
    assert_read_or_reported(&ids, SIZE, reader.cut_short());
    ensure!(reader.cut_short().len() == 1);
    Ok(())
}
