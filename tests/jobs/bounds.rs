//! What a node holds stays bounded, however long it runs and whatever its peers leave unread.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};
use railcast::{Access, DType, Key, Node, Pages, Rank, RegionHandle, Tensor, TensorSet};

use crate::ranks::Job;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Debug)]
struct Footprint {
    resident: usize,
    /// Bytes that `malloc` has given out, to libfabric too.
    heap: usize,
    mappings: usize,
    descriptors: usize,
}

impl Footprint {
    fn now() -> Result<Self> {
        let pages: usize =
            fs::read_to_string("/proc/self/statm")?.split(' ').nth(1).unwrap().parse()?;
        // SAFETY: this only reads the allocator's books.
        let heap = unsafe { libc::mallinfo2() };
        Ok(Self {
            resident: pages * rustix::param::page_size(),
            heap: heap.uordblks + heap.hblkhd,
            mappings: fs::read_to_string("/proc/self/maps")?.lines().count(),
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
        })
    }
}

/// Sends a small and a large tensor each way between us and every other rank.
async fn talk_to_all(node: &Node) -> Result<()> {
    for peer in (0..node.world_size()).filter(|&peer| peer != node.rank()) {
        for len in [1, MIB] {
            let from = |rank: Rank| Tensor::from(vec![rank as u8; len]);
            let sent = node.send(peer, "talk", &from(node.rank()));
            ensure!(node.recv(peer, "talk").await? == from(peer));
            sent.await?;
        }
    }
    Ok(())
}

#[test]
fn a_receiver_that_never_receives_holds_little_and_starves_nobody() {
    // Over 1 GiB in all, of tensors that would travel by themselves and of those that are offered.
    let lens = || [32 * KIB; 99].into_iter().chain([8 * MIB]).cycle().take(10_000);
    Job::of(3).run(async |node| {
        talk_to_all(&node).await?;
        let before = Footprint::now()?;
        let bytes = Tensor::from(vec![7u8; 8 * MIB]);
        let send = |len| node.send(1, "unread", &bytes.clone().narrow(0, 0..len).unwrap());
        let sends = Vec::from_iter(lens().filter(|_| node.rank() == 0).map(send));
        for _ in 0..20 {
            talk_to_all(&node).await?;
        }

        let mut completed = 0;
        for send in sends {
            completed += usize::from(send.timeout(Duration::ZERO).await.is_ok());
        }
        ensure!(completed <= 4 * MIB / (32 * KIB), "{completed} sends were not held back");
        let after = Footprint::now()?;
        // The credit, our own tensor, and the rails' buffers as they come into use.
        let is_bounded = after.resident < before.resident + 48 * MIB;
        ensure!(node.rank() != 1 || is_bounded, "{before:?} grew to {after:?}");

        talk_to_all(&node).await?;
        for len in lens().take(500).filter(|_| node.rank() == 1) {
            ensure!(node.recv(0, "unread").await?.shape() == [len]);
        }
        talk_to_all(&node).await
    });
}

/// Makes a little over 1,000 operations of every kind, under keys and a step that never recur.
async fn work(node: &Node, step: u64) -> Result<()> {
    let (peer, is_root) = (1 - node.rank(), node.rank() == 0);
    let key = |number: u64| Key::from(format!("tensor {number} of step {step}")).in_step(step);
    let mut sends = Vec::new();
    for number in 0..400 {
        let tensor = if number == 0 { vec![step; 8 * KIB].into() } else { Tensor::scalar(number) };
        sends.push(node.send(peer, key(number), &tensor));
    }
    for number in 0..400 {
        match number % 4 {
            0 => drop(node.recv(peer, key(number))),
            // It waits for a repeat until its step ends.
            1 => drop(node.recv_as(node.request_id(), peer, key(number + 1000))),
            _ => {}
        }
        node.recv_as(node.request_id(), peer, key(number)).await?;
    }
    for send in sends {
        send.await?;
    }
    node.send(peer, key(2000), &Tensor::scalar(0u8)).await?;

    let fresh = || Tensor::from(vec![step; 8 * KIB]);
    let region = node.expose(node.alloc(DType::U8, &[64 * KIB])?, Access::ReadWrite)?;
    let version = is_root.then(|| node.publish("w", step, TensorSet::from([("w", fresh())])));
    node.send(peer, "handle", &region.handle().to_bytes().into()).await?;
    let theirs = RegionHandle::from_bytes(node.recv(peer, "handle").await?.as_bytes()?)?;
    node.write_pages(&theirs, Pages::new().add(0, 0, 64 * KIB), &fresh()).await?;
    node.fetch("w", step).await?;
    for root in 0..2 {
        node.broadcast(root, TensorSet::from([("w", fresh())])).await?;
    }
    drop(version.transpose()?);
    region.revoke().await?;
    node.close_step(step);
    Ok(())
}

#[test]
fn a_million_operations_leave_memory_and_descriptors_flat() {
    const WARM_UP: u64 = 100;
    Job::of(2).run(async |node| {
        let mut before = Footprint::now()?;
        // Each rank makes half of them.
        for step in 0..WARM_UP + 500 {
            if step == WARM_UP {
                before = Footprint::now()?;
            }
            work(&node, step).await?;
        }
        let after = Footprint::now()?;
        ensure!(
            after.heap < before.heap + 512 * KIB
                && after.resident < before.resident + 8 * MIB
                && after.mappings < before.mappings + 16
                && after.descriptors <= before.descriptors,
            "{before:?} grew to {after:?}"
        );
        talk_to_all(&node).await
    });
}
