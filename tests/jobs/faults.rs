//! The promises, with real processes that die, freeze, stall, fork and exit.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use railcast::{
    Access, DType, Error, Failed, Loss, Node, Pages, Rank, RegionHandle, Tensor, TensorSet,
};
use rustix::process::{Pid, Signal, kill_process, test_kill_process};

use crate::ranks::{
    self, Job, die_or_freeze, die_or_freeze_soon, fate, longest_wait, peer_timeout, round, scaled,
    signal_self, trials,
};

const MIB: usize = 1 << 20;

fn filled(node: &Node, byte: u8, len: usize) -> Result<Tensor> {
    let mut tensor = node.alloc(DType::U8, &[len])?;
    tensor.as_bytes_mut()?.fill(byte);
    Ok(tensor)
}

fn is_all(tensor: &Tensor, byte: u8) -> bool {
    tensor.as_bytes().unwrap().chunks(4096).all(|chunk| chunk == &[byte; 4096][..chunk.len()])
}

/// Returns once each of the two has seen the other come here.
async fn meet(node: &Node, peer: Rank) -> Result<()> {
    node.send(peer, "meet", &Tensor::scalar(0u8)).await?;
    node.recv(peer, "meet").await?;
    Ok(())
}

#[track_caller]
fn assert_lost<T: std::fmt::Debug>(result: Result<T, impl Into<Error>>, rank: Rank) {
    let result = result.map_err(Into::into);
    assert!(matches!(result, Err(Error::PeerLost { peer, .. }) if peer == rank), "{result:?}");
}

#[test]
fn a_peer_lost_with_our_queue_full_fails_every_operation_on_it_and_no_other() {
    Job::of(3).rounds(2).victim(|_| Some(1)).run(async |node| {
        match node.rank() {
            0 => {
                let (small, large) = (filled(&node, 1, 32 << 10)?, filled(&node, 2, MIB)?);
                let mut sends: Vec<_> = (0..400).map(|_| node.send(1, "small", &small)).collect();
                sends.extend((0..20).map(|_| node.send(1, "large", &large)));
                let (receive, broadcast) = (node.recv(1, "never"), node.broadcast(1, None));
                node.send(1, "die", &Tensor::scalar(0u8)).await?;
                let since = Instant::now();
                // Those within the credit completed at once.
                for send in sends.drain(128..) {
                    assert_lost(send.await, 1);
                }
                assert!(since.elapsed() < longest_wait());
                assert_lost(receive.await, 1);
                assert_lost(broadcast.await, 1);
                assert_lost(node.send(1, "new", &small).timeout(Duration::ZERO).await, 1);
                assert_lost(node.recv(1, "new").timeout(Duration::ZERO).await, 1);
                node.send(2, "large", &large).await?;
            }
            1 => {
                node.recv(0, "die").await?;
                die_or_freeze();
            }
            _ => ensure!(is_all(&node.recv(0, "large").await?, 2)),
        }
        Ok(())
    });
}

#[test]
fn a_tensor_of_more_than_4_gib_arrives() {
    const LEN: usize = (4 << 30) + 3;
    let marks = || (0..LEN).step_by(MIB + 4099).chain([(1 << 31) - 1, 1 << 32, LEN - 1]);
    let mark = |at: usize| (at % 251) as u8 + 1;
    Job::of(2).run(async |node| {
        if node.rank() == 0 {
            // Pages that are never written take no memory.
            let mut bytes = vec![0u8; LEN];
            marks().for_each(|at| bytes[at] = mark(at));
            return Ok(node.send(1, "huge", &bytes.into()).await?);
        }
        let mut huge = node.recv(0, "huge").await?;
        ensure!(huge.shape() == [LEN]);
        let bytes = huge.as_bytes_mut()?;
        ensure!(marks().all(|at| std::mem::take(&mut bytes[at]) == mark(at)) && is_all(&huge, 0));
        Ok(())
    });
}

#[test]
fn a_busy_peer_is_alive_and_its_memory_stays_readable() {
    Job::of(2).run(async |node| {
        if node.rank() == 0 {
            let sent = node.send(1, "large", &filled(&node, 3, 8 * MIB)?);
            thread::sleep(peer_timeout() * 2);
            // Both were done with no help from this thread.
            sent.timeout(Duration::ZERO).await?;
            node.recv(1, "got it").timeout(Duration::ZERO).await?;
        } else {
            ensure!(is_all(&node.recv(0, "large").await?, 3));
            node.send(0, "got it", &Tensor::scalar(0u8)).await?;
        }
        meet(&node, 1 - node.rank()).await
    });
}

#[test]
fn a_rank_that_exits_does_not_lose_what_it_sent() {
    Job::of(2).rounds(3).run(async |node| {
        if node.rank() == 1 {
            for n in 0..100 {
                node.send(0, "last words", &filled(&node, n, 20_000)?).await?;
            }
            match round() {
                0 => node.close().await?,
                1 => drop(node),
                _ => ranks::pass(),
            }
            return Ok(());
        }
        let gone = node.recv(1, "never").await;
        ensure!(matches!(gone, Err(Error::PeerLost { cause: Loss::Left, .. })), "{gone:?}");
        for n in 0..100 {
            ensure!(is_all(&node.recv(1, "last words").await?, n));
        }
        assert_lost(node.recv(1, "last words").await, 1);
        Ok(())
    });
}

#[test]
fn closing_waits_for_what_was_sent_but_not_for_a_peer_that_closes_too() {
    Job::of(2).run(async |node| {
        let peer = 1 - node.rank();
        let unwanted = node.send(peer, "unwanted", &filled(&node, 4, MIB)?);
        if node.rank() == 0 {
            drop(node.send(1, "wanted", &filled(&node, 5, MIB)?));
        } else {
            assert_lost(node.recv(0, "never").await, 0);
            ensure!(is_all(&node.recv(0, "wanted").await?, 5));
        }
        node.close().await?;
        assert_lost(unwanted.await, peer);
        ensure!(matches!(node.recv(peer, "late").await, Err(Error::Closed)));
        Ok(())
    });
}

#[test]
fn a_closing_sender_without_credit_says_what_it_lacks_and_reports_what_was_not_taken() {
    Job::of(2).run(async |node| {
        if node.rank() == 0 {
            let small = filled(&node, 1, 32 << 10)?;
            (0..200).for_each(|_| drop(node.send(1, "unread", &small)));
            assert_lost(node.close().await, 1);
        } else {
            assert_lost(node.recv(0, "never").await, 0);
            ensure!(is_all(&node.recv(0, "unread").await?, 1));
        }
        Ok(())
    });
}

#[test]
fn the_owner_of_a_tensor_may_use_the_node_as_it_is_dropped() {
    struct Owner(Node, Vec<u8>);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.1
        }
    }
    impl Drop for Owner {
        fn drop(&mut self) {
            drop(self.0.send(1, "freed", &Tensor::scalar(0u8)));
        }
    }
    Job::of(2).run(async |node| {
        if node.rank() == 0 {
            let owner = Owner(node.clone(), vec![1; MIB]);
            drop(node.send(1, "owned", &Tensor::from_owner(owner, DType::U8, &[MIB])?));
        } else {
            node.recv(0, "owned").await?;
            node.recv(0, "freed").await?;
        }
        meet(&node, 1 - node.rank()).await
    });
}

#[test]
fn a_region_is_not_handed_back_while_a_lost_peer_can_write_to_it() {
    let len = scaled(256 * MIB);
    Job::of(2).victim(|_| Some(1)).run(async |node| {
        if node.rank() == 1 {
            let region = RegionHandle::from_bytes(node.recv(0, "handle").await?.as_bytes()?)?;
            node.send(0, "pid", &Tensor::scalar(std::process::id())).await?;
            let batch =
                node.write_pages(&region, Pages::new().add(0, 0, len), &filled(&node, 1, len)?);
            _ = batch.timeout(Duration::from_millis(5)).await;
            signal_self(Signal::STOP);
            assert_lost(node.recv(0, "never").await, 0);
            return Ok(());
        }
        let region = node.expose(node.alloc(DType::U8, &[len])?, Access::ReadWrite)?;
        node.send(1, "handle", &region.handle().to_bytes().into()).await?;
        assert_lost(node.recv(1, "never").await, 1);
        match region.revoke().await {
            Ok(mut tensor) => {
                tensor.as_bytes_mut()?.fill(8);
                let pid = node.recv(1, "pid").await?.to_vec::<u32>()?[0];
                kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::CONT)?;
                tokio::time::sleep(Duration::from_millis(500)).await;
                ensure!(is_all(&tensor, 8), "it was written after it had come back");
            }
            Err(error) => ensure!(matches!(error, Error::Shared), "{error}"),
        }
        Ok(())
    });
}

#[test]
fn a_tensor_lost_with_its_sender_is_reported_in_its_turn() {
    Job::of(2).victim(|_| Some(1)).run(async |node| {
        if node.rank() == 1 {
            for len in [10, MIB, 20] {
                drop(node.send(0, "key", &filled(&node, 6, len)?));
            }
            meet(&node, 0).await?;
            die_or_freeze();
        }
        node.recv(1, "meet").await?;
        node.send(1, "meet", &Tensor::scalar(0u8)).await?;
        assert_lost(node.recv(1, "never").await, 1);
        ensure!(node.recv(1, "key").await?.shape() == [10]);
        // Nor can a receive that is dropped swallow the report.
        drop(node.recv(1, "key"));
        assert_lost(node.recv(1, "key").await, 1);
        ensure!(node.recv(1, "key").await?.shape() == [20]);
        Ok(())
    });
}

/// The sender freezes with reads outstanding, is given up on, and then wakes.
#[test]
fn a_peer_that_wakes_cannot_touch_memory_that_was_handed_back() {
    let len = scaled(64 * MIB);
    Job::of(2).run(async |node| {
        if node.rank() == 1 {
            node.send(0, "pid", &Tensor::scalar(std::process::id())).await?;
            let sent = node.send(0, "large", &filled(&node, 7, len)?);
            meet(&node, 0).await?;
            signal_self(Signal::STOP);
            assert_lost(sent.await.and(node.recv(0, "never").await), 0);
            return Ok(());
        }
        let pid = Pid::from_raw(node.recv(1, "pid").await?.to_vec::<u32>()?[0] as i32).unwrap();
        let into = node.alloc(DType::U8, &[len])?;
        meet(&node, 1).await?;
        let outcome = node.recv_into(1, "large", into).await;
        assert_lost(node.recv(1, "never").await, 1);
        let mut ours = Vec::from_iter(outcome.map_or_else(|failed| failed.returned, Some));
        ours.push(node.alloc(DType::U8, &[len])?);
        for tensor in &mut ours {
            tensor.as_bytes_mut()?.fill(8);
        }
        kill_process(pid, Signal::CONT)?;
        tokio::time::sleep(Duration::from_millis(500)).await;
        ensure!(ours.iter().all(|tensor| is_all(tensor, 8)));
        Ok(())
    });
}

#[test]
fn a_broadcast_finishes_on_the_survivors_of_a_relay() {
    Job::of(4).rounds(2).victim(|_| Some(1)).run(async |node| {
        let ours = filled(&node, 9 + node.rank() as u8, scaled(128 * MIB))?;
        node.broadcast(0, TensorSet::new()).await?;
        if node.rank() == 1 {
            // Long enough to be passing data on; and the root waits for it in the next one.
            _ = node.broadcast(0, None).timeout(Duration::from_millis(15)).await;
            die_or_freeze();
        }
        let mut set = Some(TensorSet::from([("w", ours)]));
        for is_first in [true, false] {
            let data = match node.broadcast(0, set.take()).await {
                Ok(data) if node.rank() > 0 || is_first => data,
                Err(Failed {
                    error: Error::Incomplete { failures, .. },
                    returned: Some(data),
                    ..
                }) => {
                    ensure!(matches!(failures[..], [(1, Error::PeerLost { peer: 1, .. })]));
                    data
                }
                outcome => bail!("{outcome:?}"),
            };
            ensure!(is_all(&data["w"], 9));
            set = Some(data);
        }
        Ok(())
    });
}

/// No peer timeout can help here, as none is reached. Each relay freezes in its round.
#[test]
fn a_frozen_relay_holds_up_only_the_root() {
    Job::of(4).rounds(2).patient().run(async |node| {
        let victim = 1 + round();
        let pid = TensorSet::from([("pid", Tensor::scalar(std::process::id()))]);
        let pid = node.broadcast(victim, pid).await?["pid"].to_vec::<u32>()?[0];
        let ours = || {
            Ok::<_, anyhow::Error>(TensorSet::from([(
                "w",
                filled(&node, 9 + node.rank() as u8, scaled(128 * MIB))?,
            )]))
        };
        node.broadcast(0, ours()?).await?;
        let broadcast = node.broadcast(0, ours()?);
        if node.rank() == victim {
            thread::sleep(Duration::from_millis(15));
            signal_self(Signal::STOP);
            ensure!(is_all(&broadcast.await?["w"], 9));
            node.send(0, "done", &Tensor::scalar(0u8)).await?;
        } else if node.rank() == 0 {
            node.recv(3 - victim, "done").await?;
            node.recv(3, "done").await?;
            // It may have yet to freeze.
            let pid = Pid::from_raw(pid as i32).unwrap();
            while node.recv(victim, "done").timeout(Duration::from_millis(10)).await.is_err() {
                _ = kill_process(pid, Signal::CONT);
            }
            broadcast.await?;
        } else {
            ensure!(is_all(&broadcast.timeout(Duration::from_secs(60)).await?["w"], 9));
            node.send(0, "done", &Tensor::scalar(0u8)).await?;
        }
        Ok(())
    });
}

#[test]
fn a_sender_has_its_tensor_back_as_soon_as_its_step_ends() {
    Job::of(2).run(async |node| {
        let mut ours = filled(&node, 1, scaled(4 * MIB))?;
        for step in 0..300 {
            let key = railcast::Key::from("x").in_step(step);
            if node.rank() == 1 {
                let received = node.recv(0, key);
                node.send(0, "go", &Tensor::scalar(0u8)).await?;
                match received.await {
                    Ok(tensor) => ensure!(is_all(&tensor, 1), "it has bytes that were never sent"),
                    Err(error) => ensure!(matches!(error, Error::StepEnded { .. }), "{error}"),
                }
                continue;
            }
            ours.as_bytes_mut()?.fill(1);
            node.recv(1, "go").await?;
            let sent = node.send(1, key, &ours);
            thread::sleep(Duration::from_micros(step % 10 * 100));
            node.abort_step(step, "stop");
            _ = sent.await;
            ours.as_bytes_mut()?.iter_mut().rev().step_by(4096).for_each(|byte| *byte = 2);
        }
        meet(&node, 1 - node.rank()).await
    });
}

#[test]
fn a_late_rank_does_not_wait_for_relays_that_have_left() {
    Job::of(4).run(async |node| {
        if node.rank() == 3 {
            node.recv(0, "the relays have left").await?;
        }
        let ours = TensorSet::from([("w", filled(&node, node.rank() as u8, 8 * MIB)?)]);
        let broadcast = node.broadcast(0, ours);
        if node.rank() == 0 {
            assert_lost(node.recv(1, "never").await, 1);
            assert_lost(node.recv(2, "never").await, 2);
            node.send(3, "the relays have left", &Tensor::scalar(0u8)).await?;
        }
        ensure!(is_all(&broadcast.await?["w"], 0));
        if node.rank() == 3 && node.report().neighbours.is_empty() {
            let relay = node.recv(2, "never").await;
            ensure!(matches!(relay, Err(Error::PeerLost { cause: Loss::Left, .. })), "{relay:?}");
        }
        Ok(node.close().await?)
    });
}

#[test]
fn a_broadcast_whose_root_is_lost_fails_everywhere() {
    Job::of(4).rounds(2).victim(|_| Some(0)).run(async |node| {
        if node.rank() == 0 {
            // Strided, so that nobody can read it without the root's help.
            let endless = Tensor::from(vec![1u8; 4096]).as_strided(&[1 << 20, 4096], &[0, 1], 0)?;
            let endless = TensorSet::from([("w", endless)]);
            _ = node.broadcast(0, endless).timeout(Duration::from_millis(50)).await;
            die_or_freeze();
        }
        assert_lost(node.broadcast(0, None).await, 0);
        Ok(())
    });
}

#[test]
fn a_rank_that_is_killed_and_restarted_returns_as_a_new_process() {
    Job::of(2).elastic().victim(|_| Some(1)).run(async |node| {
        if node.rank() == 1 {
            let region = node.expose(node.alloc(DType::U8, &[MIB])?, Access::ReadWrite)?;
            node.send(0, "handle", &region.handle().to_bytes().into()).await?;
            node.recv(0, "go on").await?;
            if round() == 0 {
                ranks::restart();
            }
            return Ok(());
        }
        let old = RegionHandle::from_bytes(node.recv(1, "handle").await?.as_bytes()?)?;
        let pending = node.recv(1, "handle");
        node.send(1, "go on", &Tensor::scalar(0u8)).await?;
        ensure!(node.next_arrival().await? == 1);
        assert_lost(pending.await, 1);
        let new = RegionHandle::from_bytes(node.recv(1, "handle").await?.as_bytes()?)?;
        let data = filled(&node, 1, MIB)?;
        let write = |region| node.write_pages(region, Pages::new().add(0, 0, MIB), &data);
        ensure!(matches!(write(&old).await, Err(Error::StaleHandle { peer: 1, .. })));
        write(&new).await?;
        Ok(node.send(1, "go on", &Tensor::scalar(0u8)).await?)
    });
}

#[test]
fn a_fork_during_a_transfer_harms_neither_side() {
    Job::of(2).run(async |node| {
        let peer = 1 - node.rank();
        let sent = node.send(peer, "large", &filled(&node, 10, 32 * MIB)?);
        let received = node.recv(peer, "large");
        // SAFETY: the child only uses and drops the node's handles, which must take no lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let mut outcome = std::pin::pin!(node.recv(peer, "large"));
            let outcome = outcome
                .as_mut()
                .poll(&mut std::task::Context::from_waker(std::task::Waker::noop()));
            let is_refused = matches!(outcome, std::task::Poll::Ready(Err(Error::Forked)))
                && matches!(node.alloc(DType::U8, &[1]), Err(Error::Forked));
            drop((sent, received, node));
            // SAFETY: this ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(i32::from(!is_refused)) };
        }
        let exit =
            rustix::process::waitpid(Pid::from_raw(child), rustix::process::WaitOptions::empty())?;
        ensure!(exit.unwrap().1.exit_status() == Some(0));
        ensure!(is_all(&received.await?, 10));
        sent.await?;
        meet(&node, peer).await
    });
}

#[test]
fn two_ranks_go_on_talking_whenever_the_third_is_lost() {
    Job::of(3).rounds(trials(6)).victim(|round| Some(round % 3)).run(async |node| {
        let (me, victim) = (node.rank(), round() % 3);
        node.broadcast(0, TensorSet::new()).await?;
        node.broadcast(0, TensorSet::new()).await?;
        if me == victim {
            die_or_freeze_soon();
            _ = tokio::join!(
                chatter(&node, (me + 1) % 3, None),
                chatter(&node, (me + 2) % 3, None)
            );
            bail!("the victim has outlived its peers");
        }
        let (friend, is_lost) = (3 - me - victim, std::cell::Cell::new(false));
        let (lost, went_on) = tokio::join!(
            async { chatter(&node, victim, None).await.inspect_err(|_| is_lost.set(true)) },
            chatter(&node, friend, Some(&is_lost))
        );
        assert_lost(lost, victim);
        Ok(went_on?)
    });
}

/// Exchanges tensors of many sizes with `peer`, until both ends say that they have had enough.
async fn chatter(
    node: &Node,
    peer: Rank,
    enough: Option<&std::cell::Cell<bool>>,
) -> Result<(), Error> {
    for (turn, len) in
        (0u64..).zip([8, scaled(4 * MIB), 20_000, scaled(300_000)].into_iter().cycle())
    {
        let has_enough = enough.is_some_and(std::cell::Cell::get);
        let received = ["data", "enough"].map(|key| node.recv(peer, key).timeout(longest_wait()));
        let sent = node.send(peer, "data", &filled(node, turn as u8, len).unwrap());
        let sent = sent.timeout(longest_wait());
        node.send(peer, "enough", &Tensor::scalar(u8::from(has_enough))).await?;
        let [data, theirs] = received;
        assert!(is_all(&data.await?, turn as u8));
        let both_have_enough = is_all(&theirs.await?, 1) && has_enough;
        sent.await?;
        if both_have_enough {
            break;
        }
        // Lets the other conversation in, however fast this one goes.
        tokio::task::yield_now().await;
    }
    Ok(())
}

/// The victim is the root and rank 0, then each relay, then the last of the chain. A frozen one is
/// woken once the others have given up on it and have reused all the memory that they can.
#[test]
fn broadcasts_outlast_the_loss_of_any_rank_at_any_moment() {
    let killed = |round: u32| round.is_multiple_of(2).then_some(round / 2 % 4);
    Job::of(4).rounds(trials(8)).victim(killed).run(async |node| {
        let victim = round() / 2 % 4;
        let ours = TensorSet::from([("pid", Tensor::scalar(std::process::id()))]);
        let pid = node.broadcast(victim, ours).await?["pid"].to_vec::<u32>()?[0];
        if node.rank() == victim {
            die_or_freeze_soon();
            // What it is given after waking must be right too.
            return broadcast_until_a_loss(&node, victim).await.map(drop);
        }
        let mut ours = broadcast_until_a_loss(&node, victim).await?;
        assert_lost(node.recv(victim, "never").timeout(longest_wait()).await, victim);
        ours.retain_mut(|tensor| tensor.as_bytes_mut().map(|bytes| bytes.fill(0xee)).is_ok());
        for _ in 0..3 {
            ours.push(filled(&node, 0xee, scaled(8 * MIB))?);
        }
        for peer in (0..4).filter(|&peer| peer != victim && peer != node.rank()) {
            meet(&node, peer).await?;
        }
        let pid = Pid::from_raw(pid as i32).unwrap();
        while fate() == Signal::STOP && test_kill_process(pid).is_ok() {
            _ = kill_process(pid, Signal::CONT);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        ensure!(ours.iter().all(|tensor| is_all(tensor, 0xee)));
        Ok(())
    });
}

/// Returns the tensors that the last two broadcasts have handed back.
async fn broadcast_until_a_loss(node: &Node, victim: Rank) -> Result<Vec<Tensor>> {
    const LAST: u8 = 255;
    let (mut returned, mut is_lost) = (Vec::new(), false);
    let patience = if node.rank() == victim { Duration::MAX } else { longest_wait() };
    for turn in (0..100).cycle() {
        // Receivers bring other bytes, and the root tells them which broadcast is the last.
        let byte = [100, if is_lost { LAST } else { turn }][usize::from(node.rank() == 0)];
        let ours = TensorSet::from([("w", filled(node, byte, scaled(8 * MIB))?)]);
        let (result, set) = match node.broadcast(0, ours).timeout(patience).await {
            Ok(set) => (Ok(()), Some(set)),
            Err(Failed { error, returned, .. }) => (Err(error), returned),
        };
        returned.drain(..returned.len().saturating_sub(1));
        returned.extend(set.into_iter().flatten().map(|(_, tensor)| tensor));
        match result {
            Ok(()) if is_all(returned.last().unwrap(), turn) => {}
            Ok(()) if is_all(returned.last().unwrap(), LAST) => break,
            Ok(()) => bail!("a broadcast has delivered wrong bytes"),
            Err(Error::Incomplete { failures, .. }) => {
                let is_named =
                    matches!(failures[..], [(rank, Error::PeerLost { .. })] if rank == victim);
                ensure!(is_named || victim == 0, "{failures:?}");
                if std::mem::replace(&mut is_lost, true) || victim == 0 {
                    break;
                }
            }
            Err(Error::PeerLost { peer: 0, .. }) if [0, node.rank()].contains(&victim) => break,
            Err(error) => bail!(error),
        }
    }
    Ok(returned)
}
