//! CUDA IPC and GPUDirect. `tests/gpu/run` and the cluster's checks also run the other tests on them.

use std::{env, time::Instant};

use anyhow::{Result, ensure};
use railcast::{DType, Device, DevicePath, Error, Node, PeerStats, Tensor, TensorSet};

use crate::{
    MIB, barrier, filled, is_all,
    program::{self, Stream},
    ranks::{self, Job},
};

fn of_peer(node: &Node) -> Result<PeerStats> {
    Ok(node.stats()?.peers.remove(0))
}

#[test]
#[ignore = "./dev test-gpu runs it"]
fn bytes_take_the_path_that_was_asked_for_and_is_reported() {
    Job::of(2).run(async |node| {
        let (report, peer) = (node.report(), 1 - node.rank());
        let expected = if env::var_os("RAILCAST_CUDA_IPC").is_some() && report.neighbours == [peer]
        {
            DevicePath::Ipc
        } else if env::var("RAILCAST_GPUDIRECT").is_ok_and(|setting| setting == "on") {
            DevicePath::GpuDirect
        } else {
            DevicePath::Staged
        };
        ensure!((report.ipc_neighbours == [peer]) == (expected == DevicePath::Ipc));
        ensure!(report.gpudirect == (expected == DevicePath::GpuDirect));

        let (stream, len) = (Stream::new(), ranks::scaled(160 * MIB));
        let tensor = filled(&node, &stream, len, 1 - node.rank() as u8)?;
        let came = node.broadcast(0, TensorSet::from([("weights", tensor)])).await?;
        let (stats, is_direct) = (of_peer(&node)?, expected != DevicePath::Staged);
        ensure!(stats.device_path == expected);
        ensure!(stats.direct_bytes == if is_direct { len as u64 } else { 0 }, "{stats:?}");
        ensure!(stats.bytes_sent.max(stats.bytes_received) >= len as u64, "{stats:?}");
        ensure!(program::most_pinned().is_none_or(|pinned| (pinned == 0) == is_direct));
        ensure!(is_all(&came["weights"], 1));
        Ok(node.close().await?)
    });
}

/// Tensors of the host and of two GPUs share slots, in another order at each end.
#[test]
#[ignore = "./dev test-gpu runs it"]
fn on_the_test_driver_a_set_may_lie_in_several_places() {
    Job::of(2).run(async |node| {
        let mut random = fastrand::Rng::with_seed(node.rank().into());
        let values = |index: u32| Tensor::from(Vec::from_iter(index..index * 4000));
        let mut set = TensorSet::new();
        for index in 1..40 {
            let values = values(index);
            let mut tensor = match random.usize(..4) {
                0 => node.alloc(DType::U32, values.shape())?,
                place => node.alloc_on(Device::cuda(place / 3)?, DType::U32, values.shape())?,
            };
            if node.rank() == 0 {
                tensor.copy_from(&values)?;
            }
            set.insert(index.to_string(), tensor);
        }
        let set = node.broadcast(0, set).await?;
        ensure!((1..40).all(|index| set[&*index.to_string()] == values(index)));
        Ok(node.close().await?)
    });
}

#[test]
#[ignore = "./dev test-gpu runs it"]
fn on_the_test_driver_a_neighbours_memory_is_mapped_until_it_is_lost() {
    Job::of(2).rounds(2).victim(|_| Some(0)).over_ipc().run(async |node| {
        let tensor = filled(&node, &Stream::new(), MIB, 1)?;
        if node.rank() == 0 {
            node.send(1, "key", &tensor).await?;
            barrier(&node).await?;
            node.recv(1, "mapped").await?;
            ranks::die_or_freeze();
        }
        let tensor = node.recv_into(0, "key", tensor).await?;
        barrier(&node).await?;
        ensure!(program::open_imports() == 1);
        node.send(0, "mapped", &Tensor::scalar(0u8)).await?;
        ensure!(matches!(node.recv(0, "key").await, Err(Error::PeerLost { .. })));
        let lost = Instant::now();
        while program::open_imports() > 0 {
            ensure!(lost.elapsed() < ranks::longest_wait(), "the mapping is kept");
            tokio::task::yield_now().await;
        }
        ensure!(is_all(&tensor, 1));
        Ok(())
    });
}

#[test]
#[ignore = "./dev test-gpu runs it"]
fn on_the_test_driver_memory_that_cannot_be_mapped_is_an_error_at_both_ends() {
    Job::of(2).over_ipc().run(async |node| {
        let tensor = filled(&node, &Stream::new(), MIB, 1)?;
        program::refuse_imports();
        if node.rank() == 0 {
            ensure!(matches!(node.send(1, "key", &tensor).await, Err(Error::PeerLost { .. })));
            return Ok(());
        }
        let error = node.recv_into(0, "key", tensor).await.unwrap_err().error.to_string();
        ensure!(error.contains("RAILCAST_CUDA_IPC: cuIpcOpenMemHandle"), "{error}");
        Ok(())
    });
}
