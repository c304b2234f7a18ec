//! Tensors on a GPU, between real processes. `./dev test-gpu` runs these on the GPU if there is one,
//! and otherwise on the test driver.

#[path = "../../src/bin/railcast/conformance/mod.rs"]
mod conformance;
mod direct;
mod faults;
mod ordering;
mod program;
#[path = "../ranks/mod.rs"]
mod ranks;

use anyhow::{Result, ensure};
use railcast::{Access, DType, Device, Error, Node, Tensor, TensorSet};
use ranks::Job;

use crate::program::Stream;

const MIB: usize = 1 << 20;
/// Sizes that travel in a frame, in one slot, and in more slots than a peer can have.
const SIZES: [usize; 3] = [100, 100_000, 20 * MIB];

fn filled(node: &Node, stream: &Stream, len: usize, byte: u8) -> Result<Tensor> {
    let tensor = node.alloc_on(stream.device, DType::U8, &[len])?;
    stream.fill(&tensor, byte);
    Ok(tensor)
}

fn is_all(tensor: &Tensor, byte: u8) -> bool {
    tensor.to_bytes() == vec![byte; tensor.byte_len()]
}

/// Returns when every rank has come here.
async fn barrier(node: &Node) -> Result<()> {
    let group = node.named_group("barrier", 0..node.world_size())?;
    for _ in 0..2 {
        group.broadcast(0, TensorSet::new()).await?;
    }
    Ok(())
}

/// Round the ring, tensors go from GPU to GPU, from GPU to host, and from host to GPU.
#[test]
#[ignore = "./dev test-gpu runs it"]
fn ranks_conform_with_a_gpu_at_either_end_or_both() {
    Job::of(3).run(async |node| {
        let device = (node.rank() < 2).then(|| Device::cuda(0)).transpose()?;
        conformance::run(&node, device, drop).await?;
        Ok(node.close().await?)
    });
}

#[test]
#[ignore = "./dev test-gpu runs it"]
fn the_cpu_is_refused_a_gpus_bytes_and_bad_requests_say_why() {
    Job::of(1).run(async |node| {
        let device = Device::cuda(0)?;
        let mut tensor = node.alloc_on(device, DType::F32, &[3])?;
        ensure!(tensor.device() == Some(device) && tensor.to_vec::<f32>()? == [0.0; 3]);
        let refusal = tensor.as_slice::<f32>().unwrap_err().to_string();
        ensure!(refusal.contains("f32[3] on cuda:0 is not in host memory"), "{refusal}");
        ensure!(tensor.as_bytes_mut().is_err());

        let address = tensor.device_address().unwrap();
        tensor.copy_from(&vec![1f32, 2.0, 3.0].into())?;
        // SAFETY: the owner keeps those two elements, and nothing writes them.
        let tail =
            unsafe { Tensor::from_device_owner(tensor, device, address + 4, DType::F32, &[2])? };
        ensure!(tail.to_vec::<f32>()? == [2.0, 3.0]);
        ensure!(node.expose(tail, Access::Read)?.as_ptr().is_err());

        let host = vec![0u8; 8];
        let address = host.as_ptr().addr() as u64;
        // SAFETY: the owner keeps the bytes, and nothing writes them.
        let wrong = unsafe { Tensor::from_device_owner(host, device, address, DType::U8, &[8]) };
        ensure!(wrong.unwrap_err().to_string().contains("is not memory of cuda:0"));
        ensure!(Device::cuda(99).unwrap_err().to_string().starts_with("there is no GPU 99"));
        let huge = node.alloc_on(device, DType::U8, &[1 << 50]);
        ensure!(matches!(huge, Err(Error::Device(why)) if why.contains("OUT_OF_MEMORY")));
        Ok(())
    });
}

#[test]
#[ignore = "./dev test-gpu runs it"]
fn views_with_any_strides_agree_with_those_on_the_host() {
    const LEN: usize = 1 << 20;
    Job::of(2).run(async |node| {
        let (device, mut random) = (Device::cuda(0)?, fastrand::Rng::with_seed(7));
        let numbers = Tensor::from(Vec::from_iter(0..LEN as u32));
        let mut source = node.alloc_on(device, DType::U32, &[LEN])?;
        source.copy_from(&numbers)?;
        for _ in 0..24 {
            let shape = [random.usize(1..6), random.usize(1..30), random.usize(1..900)];
            let mut strides = [1 << 17, 1 << 12, random.isize(1..4)];
            let mut offset = random.usize(..100);
            let flipped = random.usize(..2);
            if random.bool() {
                offset += (shape[flipped] - 1) * strides[flipped] as usize;
                strides[flipped] *= -1;
            }
            let turned = random.usize(..3);
            let view =
                |whole: Tensor| whole.as_strided(&shape, &strides, offset)?.transpose(turned, 2);
            if node.rank() == 0 {
                node.send(1, "view", &view(source.clone())?).await?;
                continue;
            }
            let into = view(node.alloc_on(device, DType::U32, &[LEN])?)?;
            let came = node.recv_into(0, "view", into).await?;
            let mut expected = view(vec![0u32; LEN].into())?;
            expected.copy_from(&view(numbers.clone())?)?;
            let whole = |view: Tensor| view.as_strided(&[LEN], &[1], 0);
            ensure!(whole(came)? == whole(expected)?, "{shape:?} with {strides:?} is wrong");
        }
        Ok(node.close().await?)
    });
}

fn peak_resident_bytes() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    Ok(line.trim_end_matches("kB").trim().parse::<usize>()? << 10)
}

/// `RAILCAST_TEST_MODEL_MIB=4096` makes it a larger model.
#[test]
#[ignore = "./dev test-gpu runs it"]
fn a_model_is_broadcast_in_bounded_host_memory() {
    let mib = std::env::var("RAILCAST_TEST_MODEL_MIB").map_or(512, |mib| mib.parse().unwrap());
    Job::of(3).run(async |node| {
        let stream = Stream::new();
        let before = peak_resident_bytes()?;
        let mut model = TensorSet::new();
        for layer in 0..mib / 8 {
            let byte = if node.rank() == 0 { layer as u8 } else { 255 };
            model.insert(format!("{layer}.weight"), filled(&node, &stream, 8 * MIB, byte)?);
            model.insert(format!("{layer}.bias"), filled(&node, &stream, 100, byte)?);
        }
        let model = node.broadcast(0, model).await?;

        let mut host = peak_resident_bytes()? - before;
        if let Some(pinned) = program::most_pinned() {
            ensure!(pinned <= 256 * MIB, "{pinned} bytes were pinned");
            // The test driver keeps a GPU's bytes on the host, the slots that it maps among them.
            host = host.saturating_sub(model.byte_len() + program::open_imports() * 128 * MIB);
        }
        eprintln!("rank {} took {} MiB of host memory", node.rank(), host / MIB);
        ensure!(host <= 256 * MIB);
        for (index, (name, tensor)) in model.iter().enumerate() {
            ensure!(is_all(tensor, (index / 2) as u8), "{name} is wrong");
        }
        Ok(node.close().await?)
    });
}
