//! A feed beside plain `send` and `recv`, and what four trainers cost with and without a cache.
//! Nodes are threads of this process, over loopback tcp and shm, or over `RAILCAST_PROVIDER`.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use railcast::{
    Config, DType, Node, Provider, Tensor, TensorSet,
    feed::{Feed, Options},
};

const BYTES: usize = 1 << 20;
const BATCHES: usize = 4000;
const RUNS: usize = 15;
/// As many as a feed prefetches.
const IN_FLIGHT: usize = 4;
const CACHED_BATCHES: usize = 500;

/// Runs `body` as each rank of a job.
fn job(provider: Provider, ranks: u32, body: impl AsyncFn(&Node) -> Result<()> + Sync) {
    let addr = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let config = Config::new().world_size(ranks).addr(addr.to_string()).provider(provider);
    let run = |rank| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let node = config.clone().rank(rank).join().await?;
            body(&node).await?;
            barrier(&node).await
        })
    };
    thread::scope(|scope| (0..ranks).for_each(|rank| _ = scope.spawn(move || run(rank).unwrap())));
}

async fn barrier(node: &Node) -> Result<()> {
    for _ in 0..2 {
        node.broadcast(0, TensorSet::new()).await?;
    }
    Ok(())
}

/// Tensors that are sent in turn, each marked with its number.
fn payloads(node: &Node) -> Result<Vec<Tensor>> {
    let payload = |number| {
        let mut tensor = node.alloc(DType::U8, &[BYTES])?;
        tensor.as_bytes_mut()?.fill(number as u8);
        Ok(tensor)
    };
    (0..IN_FLIGHT).map(payload).collect()
}

fn check(tensor: &Tensor, index: usize) -> Result<()> {
    ensure!(tensor.as_bytes()?[BYTES - 1] as usize == index % IN_FLIGHT, "wrong data");
    Ok(())
}

/// Moves the batches from rank 0 to rank 1, with that many operations `in_flight` at each end.
async fn plain(node: &Node, payloads: &[Tensor], in_flight: usize) -> Result<()> {
    if node.rank() == 0 {
        let mut sends = payloads.iter().cycle().take(BATCHES).map(|p| node.send(1, "plain", p));
        let mut started = VecDeque::from_iter(sends.by_ref().take(in_flight));
        while let Some(send) = started.pop_front() {
            send.await?;
            started.extend(sends.next());
        }
    } else {
        let mut receives = (0..BATCHES).map(|index| (index, node.recv(0, "plain")));
        let mut started = VecDeque::from_iter(receives.by_ref().take(in_flight));
        while let Some((index, receive)) = started.pop_front() {
            check(&receive.await?, index)?;
            started.extend(receives.next());
        }
    }
    Ok(())
}

async fn read(feed: &Feed, options: Options, batches: usize) -> Result<u64> {
    let mut reader = feed.read(options).await?;
    for index in 0..batches {
        let batch = reader.next().await?.context("the feed has ended")?;
        check(&batch.tensors["data"], index + reader.skipped() as usize)?;
    }
    Ok(reader.skipped())
}

/// An endless feed of the `payloads`, and its count of the batches made.
fn serve(feed: &Feed, payloads: Vec<Tensor>) -> Result<(impl Send + use<>, Arc<AtomicUsize>)> {
    let made = Arc::new(AtomicUsize::new(0));
    let worker = feed.serve_endless([(payloads, made.clone())], |(payloads, made)| {
        Ok(payloads.into_iter().cycle().map(move |payload| {
            made.fetch_add(1, Relaxed);
            Ok(TensorSet::from([("data", payload)]))
        }))
    })?;
    Ok((worker, made))
}

async fn rate(node: &Node, work: impl Future<Output = Result<()>>) -> Result<f64> {
    barrier(node).await?;
    let start = Instant::now();
    work.await?;
    Ok((BATCHES * BYTES) as f64 / start.elapsed().as_secs_f64() / 1e9)
}

fn spread(values: impl Iterator<Item = f64>) -> String {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    format!("{:.2} ({:.2} to {:.2})", values[RUNS / 2], values[0], values[RUNS - 1])
}

async fn bandwidth(node: &Node, provider: Provider) -> Result<()> {
    let (feed, payloads) = (node.feed("bandwidth", [0])?, payloads(node)?);
    let _worker = (node.rank() == 0).then(|| serve(&feed, payloads.clone())).transpose()?;
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        let fed = async {
            if node.rank() == 1 {
                read(&feed, Options::new(), BATCHES).await?;
            }
            Ok(())
        };
        runs.push([
            rate(node, plain(node, &payloads, 1)).await?,
            rate(node, plain(node, &payloads, IN_FLIGHT)).await?,
            rate(node, fed).await?,
        ]);
    }
    if node.rank() == 1 {
        println!("{provider}: 1 MiB batches in GB/s, as the median of {RUNS} runs");
        for (column, name) in
            ["send, one at a time", "send, four at once", "feed"].iter().enumerate()
        {
            println!("  {name:24}{}", spread(runs.iter().map(|run| run[column])));
        }
        let ratios = runs.iter().map(|[one, four, feed]| feed / one.max(*four));
        println!("  {:24}{}", "feed over the faster", spread(ratios));
    }
    barrier(node).await
}

async fn production(node: &Node) -> Result<()> {
    let feed = node.feed("production", [0])?;
    let worker = (node.rank() == 0).then(|| serve(&feed, payloads(node)?)).transpose()?;
    let cached = Options::new().job("cached").cache(2 * CACHED_BATCHES * BYTES);
    for (name, options) in [("without a cache", Options::new()), ("with a cache", cached)] {
        if worker.is_none() {
            ensure!(read(&feed, options, CACHED_BATCHES).await? == 0, "a trainer has skipped");
        }
        barrier(node).await?;
        if let Some((_, made)) = &worker {
            let made = made.swap(0, Relaxed);
            println!("  4 trainers read {CACHED_BATCHES} batches each {name}: {made} are made");
        }
        barrier(node).await?;
    }
    Ok(())
}

fn main() {
    let providers = std::env::var("RAILCAST_PROVIDER").unwrap_or("tcp shm".into());
    for provider in providers.split_whitespace().map(|name| name.parse().unwrap()) {
        job(provider, 2, async |node| bandwidth(node, provider).await);
        job(provider, 5, production);
    }
}
