//! The promises, for tensors on a GPU.

use std::{thread, time::Duration};

use anyhow::ensure;
use railcast::{DType, Device, Error, Failed, Key, Tensor, TensorSet};

use crate::{
    MIB, SIZES, barrier, filled, is_all,
    program::{self, Stream},
    ranks::{self, Job, longest_wait},
};

/// Either rank ends each step, at a random moment, and both then use their tensors at once.
#[test]
#[ignore = "./dev test-gpu runs it"]
fn memory_that_is_handed_back_is_the_callers_alone() {
    Job::of(2).run(async |node| {
        let (stream, mut random) = (Stream::new(), fastrand::Rng::with_seed(3));
        let mut cut_short = 0;
        for step in 0..24 {
            let key = Key::from("key").in_step(step);
            let tensor = filled(&node, &stream, 8 * MIB, 1 - node.rank() as u8)?;
            stream.synchronize();
            barrier(&node).await?;
            program::set_delay(20_000);
            let moment = Duration::from_micros(random.u64(..30_000));
            let abort = async {
                tokio::time::sleep(moment).await;
                if step % 2 == u64::from(node.rank()) {
                    node.abort_step(step, "test");
                }
                program::set_delay(0);
            };
            if node.rank() == 0 {
                _ = tokio::join!(node.send(1, key, &tensor), abort);
                stream.fill(&tensor, 7);
                continue;
            }
            match tokio::join!(node.recv_into(0, key, tensor), abort).0 {
                Ok(came) => ensure!(is_all(&came, 1), "a receive succeeded with wrong bytes"),
                Err(Failed { returned: Some(ours), .. }) => {
                    stream.fill(&ours, 9);
                    thread::sleep(Duration::from_millis(30));
                    ensure!(is_all(&ours, 9), "a copy landed after its tensor was handed back");
                    cut_short += 1;
                }
                Err(_) => {}
            }
        }
        ensure!(node.rank() == 0 || cut_short > 0 || program::most_pinned().is_none());
        barrier(&node).await?;
        Ok(node.close().await?)
    });
}

/// The root, or one of the others, is killed or frozen.
#[test]
#[ignore = "./dev test-gpu runs it"]
fn broadcasts_are_right_or_fail_in_time_when_a_rank_is_lost() {
    let victim = |round| Some(round / 2 % 3);
    Job::of(3).rounds(ranks::trials(4)).victim(victim).run(async |node| {
        let stream = Stream::new();
        let lost = victim(ranks::round()).unwrap();
        let mut weights = filled(&node, &stream, ranks::scaled(24 * MIB), 0)?;
        let spare = filled(&node, &stream, ranks::scaled(24 * MIB), node.rank() as u8)?;
        barrier(&node).await?;
        if node.rank() == lost {
            ranks::die_or_freeze_soon();
        }
        for turn in (1..=u8::MAX).cycle() {
            stream.fill(&weights, if node.rank() == 0 { turn } else { 0 });
            let set = TensorSet::from([("weights", weights)]);
            match node.broadcast(0, set).timeout(longest_wait()).await {
                Ok(mut set) => weights = set.swap_remove("weights").unwrap(),
                Err(Failed { error: Error::Incomplete { failures, .. }, .. }) => {
                    ensure!(matches!(failures[..], [(rank, _)] if rank == lost), "{failures:?}");
                    node.abort_step(0, "stop");
                    break;
                }
                Err(Failed { error: Error::PeerLost { peer: 0, .. }, .. }) if lost == 0 => break,
                Err(failed) => return Err(failed.error.into()),
            }
            ensure!(is_all(&weights, turn), "turn {turn} is wrong");
            // A receiver hears from the root whether there is another turn.
            if lost != 0 && node.rank() == 0 {
                node.send(3 - lost, Key::from("more").in_step(0), &Tensor::scalar(0u8)).await?;
            } else if node.rank() == 3 - lost
                && node.recv(0, Key::from("more").in_step(0)).await.is_err()
            {
                break;
            }
        }
        let other = 3 - lost - node.rank();
        let send = node.send(other, "after", &spare);
        ensure!(is_all(&node.recv(other, "after").await?, other as u8));
        send.await?;
        Ok(node.close().await?)
    });
}

/// Only one end has a GPU. Either end is killed or frozen.
#[test]
#[ignore = "./dev test-gpu runs it"]
fn sends_between_a_gpu_and_a_host_are_right_or_fail_in_time() {
    let victim = |round| Some(round / 2 % 2);
    Job::of(2).rounds(ranks::trials(8)).victim(victim).run(async |node| {
        let len = ranks::scaled(8 * MIB);
        let mut tensor = if node.rank() == ranks::round() / 4 % 2 {
            node.alloc_on(Device::cuda(0)?, DType::U8, &[len])?
        } else {
            node.alloc(DType::U8, &[len])?
        };
        let is_victim = Some(node.rank()) == victim(ranks::round());
        if is_victim {
            node.recv(1 - node.rank(), "ready").await?;
            ranks::die_or_freeze_soon();
        } else {
            node.send(1 - node.rank(), "ready", &Tensor::scalar(0u8)).await?;
        }
        for turn in (1..=u8::MAX).cycle() {
            let moved = if node.rank() == 0 {
                tensor.copy_from(&vec![turn; len].into())?;
                node.send(1, "key", &tensor).timeout(longest_wait()).await.map(|()| tensor)
            } else {
                node.recv_into(0, "key", tensor).timeout(longest_wait()).await.map_err(Error::from)
            };
            tensor = match moved {
                Err(Error::PeerLost { .. }) if !is_victim => break,
                moved => moved?,
            };
            ensure!(is_all(&tensor, turn), "turn {turn} is wrong");
        }
        Ok(())
    });
}

/// What a failed read was to bring comes in frames.
#[test]
#[ignore = "./dev test-gpu runs it"]
fn tensors_outlast_broken_connections() {
    Job::of(2).patient().run(async |node| {
        let stream = Stream::new();
        let mut tensor = filled(&node, &stream, SIZES[2], 0)?;
        for turn in 1..=8 {
            let moment = Duration::from_millis(turn.into());
            let breaking = thread::spawn(move || {
                thread::sleep(moment);
                ranks::break_connections();
            });
            if node.rank() == 0 {
                stream.fill(&tensor, turn);
                node.send(1, "key", &tensor).await?;
            } else {
                tensor = node.recv_into(0, "key", tensor).await?;
                ensure!(is_all(&tensor, turn), "turn {turn} is wrong");
            }
            breaking.join().unwrap();
        }
        barrier(&node).await?;
        Ok(node.close().await?)
    });
}

/// The GPU of the sender, and then of the receiver, fails while its operations wait for it.
#[test]
#[ignore = "./dev test-gpu runs it"]
fn on_the_test_driver_a_gpu_that_fails_fails_its_operations_and_hangs_nobody() {
    Job::of(2).rounds(2).run(async |node| {
        let (stream, is_ours) = (Stream::new(), node.rank() == ranks::round());
        let [small, large, weights] = SIZES.map(|len| filled(&node, &stream, len, 1).unwrap());
        let _held = is_ours.then(|| stream.hold());
        let broadcast = node.broadcast(0, TensorSet::from([("weights", weights)]));
        let fail = async || {
            if is_ours {
                program::fail_for_good();
            }
            barrier(&node).await
        };
        let mut results = Vec::new();
        if node.rank() == 0 {
            let sends = [node.send(1, "small", &small), node.send(1, "large", &large)];
            fail().await?;
            let [small, large] = sends;
            let small = small.await;
            // A small send is over once the receiver's host has the bytes.
            if is_ours {
                results.push(small);
            }
            results.push(large.await);
            results.push(broadcast.await.map(drop).map_err(Error::from));
            node.close().await?;
        } else {
            let receives = [node.recv_into(0, "small", small), node.recv_into(0, "large", large)];
            fail().await?;
            for receive in receives {
                results.push(receive.await.map(drop).map_err(Error::from));
            }
            results.push(broadcast.await.map(drop).map_err(Error::from));
        }
        for result in results {
            ensure!(result.is_err(), "an operation succeeded without its GPU");
            let is_named = matches!(&result, Err(Error::Device(why)) if why.contains("ILLEGAL"));
            ensure!(is_named == is_ours, "{result:?}");
        }
        Ok(node.close().await?)
    });
}

/// The test driver aborts on any call in a child.
#[test]
#[ignore = "./dev test-gpu runs it"]
fn a_forked_child_never_calls_cuda() {
    Job::of(1).run(async |node| {
        let device = Device::cuda(0)?;
        let tensor = node.alloc_on(device, DType::U8, &[100])?;
        ensure!(is_all(&tensor, 0));
        // SAFETY: the child takes no lock that another thread can hold, and ends with `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_refused = matches!(tensor.to_vec::<u8>(), Err(Error::Forked))
                && matches!(Device::cuda(0), Err(Error::Forked))
                && matches!(node.alloc_on(device, DType::U8, &[1]), Err(Error::Forked));
            drop(tensor);
            // SAFETY: it ends the process, and runs nothing.
            unsafe { libc::_exit(i32::from(!is_refused)) };
        }
        let mut status = -1;
        // SAFETY: the call only writes the status.
        unsafe { libc::waitpid(child, &mut status, 0) };
        ensure!(status == 0 && is_all(&tensor, 0), "the child ended with {status}");
        Ok(())
    });
}
