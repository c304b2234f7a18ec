//! Tries CUDA IPC and GPUDirect, where a rank has either: a pattern goes from GPU to GPU round the
//! ring. A NIC can accept a GPU's memory and still move wrong bytes.

use anyhow::{Result, ensure};
use futures_util::future::join;
use railcast::{DType, Device, Node, Rank, Tensor};

use super::probe;

const KEY: &str = "doctor/direct";
/// Several slots.
const WORDS: usize = 3 << 20;

/// The GPU on which this rank has a direct path.
pub fn device(node: &Node) -> Result<Option<Device>> {
    Ok(node.report().gpu.map(Device::cuda).transpose()?)
}

/// Every rank calls this. If it takes part, it says how many of its bytes took a direct path.
pub async fn check(node: &Node) -> Option<Result<u64, String>> {
    let previous = (node.rank() + node.world_size() - 1) % node.world_size();
    // A path that is broken has been reported already.
    let (to_next, from_previous) =
        join(agree(node, probe::next(node), ">", "<"), agree(node, previous, "<", ">")).await;
    let sending = async { if to_next { send(node).await } else { Ok(()) } };
    let receiving = async { if from_previous { receive(node, previous).await } else { Ok(()) } };
    let (sent, received) = join(sending, receiving).await;
    let moved = received.and(sent).and_then(|()| direct_bytes(node));
    (to_next || from_previous).then(|| moved.map_err(|error| format!("{error:#}")))
}

fn direct_bytes(node: &Node) -> Result<u64> {
    Ok(node.stats()?.peers.iter().map(|peer| peer.direct_bytes).sum())
}

/// Whether this rank or `peer` has a direct path.
async fn agree(node: &Node, peer: Rank, way: &str, back: &str) -> bool {
    let has_gpu = node.report().gpu.is_some();
    let told = node.send(peer, format!("{KEY}{way}"), &Tensor::scalar(u8::from(has_gpu)));
    match join(told, node.recv(peer, format!("{KEY}{back}"))).await {
        (Ok(()), Ok(theirs)) => has_gpu || theirs == Tensor::scalar(1u8),
        _ => false,
    }
}

fn pattern(rank: Rank) -> Tensor {
    Vec::from_iter((0..WORDS as u32).map(|word| word.wrapping_mul(0x9e37_79b9) ^ rank)).into()
}

fn zeros(node: &Node) -> Result<Tensor> {
    Ok(match device(node)? {
        Some(device) => node.alloc_on(device, DType::U32, &[WORDS])?,
        None => node.alloc(DType::U32, &[WORDS])?,
    })
}

async fn send(node: &Node) -> Result<()> {
    let filled =
        zeros(node).and_then(|mut it| Ok(it.copy_from(&pattern(node.rank())).map(|()| it)?));
    // The peer waits for something.
    let tensor = filled.as_ref().map_or_else(|_| Tensor::scalar(0u8), Tensor::clone);
    let sent = node.send(probe::next(node), KEY, &tensor).await;
    filled.and(sent.map_err(Into::into))
}

async fn receive(node: &Node, from: Rank) -> Result<()> {
    let into = match zeros(node) {
        Ok(into) => into,
        Err(error) => {
            // The peer waits until its tensor is taken.
            _ = node.recv(from, KEY).await;
            return Err(error);
        }
    };
    let came = node.recv_into(from, KEY, into).await.map_err(railcast::Error::from)?;
    ensure!(
        came.to_vec::<u32>()? == pattern(from).to_vec::<u32>()?,
        "wrong bytes came from rank {from}"
    );
    Ok(())
}
