//! Every workload at every size, between nodes on threads of this process: over loopback tcp and
//! shm, or over `RAILCAST_PROVIDER`. The other `RAILCAST_*` settings apply too.

#[path = "../src/bin/railcast/bench/workload.rs"]
mod workload;

use std::{
    net::TcpListener,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, Throughput, measurement::WallTime};
use railcast::{Config, Node, Provider, Tensor};
use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Runtime};
use workload::{Memory, Rounds, Workload};

const SIZES: [usize; 9] =
    [8, 512, 4 << 10, 32 << 10, 256 << 10, 1 << 20, 8 << 20, 64 << 20, 256 << 20];

/// What the other ranks are to do next.
type Order = Box<dyn FnOnce(&Node, &Runtime) -> Result<()> + Send>;

/// Rank 0 of a job, whose other ranks take orders.
struct Job {
    node: Node,
    runtime: Runtime,
    followers: Vec<mpsc::Sender<Order>>,
}

impl Job {
    fn start(provider: Provider, ranks: u32) -> Result<Self> {
        let runtime = || Builder::new_current_thread().enable_all().build();
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let config = Config::new().world_size(ranks).provider(provider);
        let config = config.addr(listener.local_addr()?.to_string());
        let follower = |rank| {
            let ((orders, next), config) = (mpsc::channel::<Order>(), config.clone().rank(rank));
            thread::spawn(move || {
                let runtime = runtime().unwrap();
                let node = runtime.block_on(config.join()).unwrap();
                next.into_iter().for_each(|order| order(&node, &runtime).unwrap());
            });
            orders
        };
        let (followers, runtime) = (Vec::from_iter((1..ranks).map(follower)), runtime()?);
        let node = runtime.block_on(config.rank(0).listener(listener).join())?;
        Ok(Self { node, runtime, followers })
    }

    fn order(&self, order: impl AsyncFnOnce(&Node) -> Result<()> + Clone + Send + 'static) {
        for follower in &self.followers {
            let order = order.clone();
            follower.send(Box::new(|node, runtime| runtime.block_on(order(node)))).unwrap();
        }
    }

    /// Times rounds of a workload, each after a `pause` that does not count.
    fn measure(&self, group: &mut Group, id: BenchmarkId, workload: Workload, pause: Duration) {
        // Set up only if the command line selects this benchmark.
        let (mut rounds, (pieces, bytes)) = (None, workload.shape());
        group.throughput(Throughput::Bytes((pieces * bytes) as u64));
        group.bench_function(id, |bencher| {
            let rounds = rounds.get_or_insert_with(|| {
                self.order(async move |node| {
                    Rounds::new(node, workload, Memory::Pool).await?.follow().await
                });
                self.runtime.block_on(Rounds::new(&self.node, workload, Memory::Pool)).unwrap()
            });
            bencher.iter_custom(|count| self.runtime.block_on(time(rounds, count, pause)).unwrap());
        });
        rounds.into_iter().for_each(|rounds| self.runtime.block_on(rounds.finish()).unwrap());
    }
}

type Group<'a> = BenchmarkGroup<'a, WallTime>;

async fn time(rounds: &mut Rounds, count: u64, pause: Duration) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for _ in 0..rounds.agree(count).await? {
        thread::sleep(pause);
        let start = Instant::now();
        rounds.run_one().await?;
        total += start.elapsed();
    }
    Ok(total)
}

/// Starts a receive for each of `count` keys, then has them all sent, in another order.
fn outstanding_keys(job: &Job, count: usize) -> Result<()> {
    let key = |index: usize| format!("layer.{index}.weight");
    job.order(async move |node| {
        let tensor = node.recv(0, "go").await?;
        let sends = (0..count).map(|index| node.send(0, key(index * 7919 % count), &tensor));
        for send in Vec::from_iter(sends) {
            send.await?;
        }
        Ok(())
    });
    job.runtime.block_on(async {
        let receives = Vec::from_iter((0..count).map(|index| job.node.recv(1, key(index))));
        job.node.send(1, "go", &Tensor::scalar(0u64)).await?;
        for receive in receives {
            receive.await?;
        }
        Ok(())
    })
}

/// The share of a core that each of two linked nodes takes while neither has anything to do.
fn idle_load(pair: &Job) -> Result<f64> {
    const IDLE: Duration = Duration::from_secs(3);
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    outstanding_keys(pair, 1)?;
    let before = cpu_time()?;
    thread::sleep(IDLE);
    Ok((cpu_time()? - before).div_duration_f64(2 * IDLE))
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    let providers = match std::env::var("RAILCAST_PROVIDER") {
        Ok(name) => vec![name.parse()?],
        Err(_) => vec![Provider::Tcp, Provider::Shm],
    };
    for provider in providers {
        let mut group = criterion.benchmark_group(provider.to_string());
        let mut sweep = |job: &Job, name, workload: fn(usize) -> Workload| {
            for bytes in SIZES {
                job.measure(
                    &mut group,
                    BenchmarkId::new(name, bytes),
                    workload(bytes),
                    Duration::ZERO,
                );
            }
        };
        // A batch is cut short where it would pass the largest size.
        fn pieces(most: usize, bytes: usize) -> usize {
            most.min(SIZES[SIZES.len() - 1] / bytes)
        }
        let pair = Job::start(provider, 2)?;
        println!("{provider}: an idle node takes {:.2}% of a core", 100.0 * idle_load(&pair)?);
        let four = Job::start(provider, 4)?;
        sweep(&pair, "send", |bytes| Workload::Send { pieces: 1, bytes });
        sweep(&pair, "burst", |bytes| Workload::Send { pieces: pieces(64, bytes), bytes });
        sweep(&pair, "pages", |bytes| Workload::Pages { pieces: pieces(1024, bytes), bytes });
        sweep(&four, "broadcast", |bytes| Workload::Broadcast { bytes });

        let (ping, pause) = (Workload::Send { pieces: 1, bytes: 8 }, Duration::from_millis(20));
        pair.measure(&mut group, BenchmarkId::new("after idling", 8), ping, pause);
        for count in [100, 1_000, 10_000, 100_000] {
            group.throughput(Throughput::Elements(count as u64));
            group.bench_function(BenchmarkId::new("keys", count), |bencher| {
                bencher.iter(|| outstanding_keys(&pair, count).unwrap());
            });
        }
    }
    criterion.final_summary();
    Ok(())
}
