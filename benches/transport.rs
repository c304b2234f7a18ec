//! Latency, bandwidth and broadcast between nodes on threads of this process, over loopback tcp
//! and shm, or over `RAILCAST_PROVIDER`.

#[path = "../src/bin/railcast/bench/workload.rs"]
mod workload;

use std::{
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use criterion::{BenchmarkId, Criterion, Throughput};
use railcast::{Config, Provider};
use tokio::runtime::{Builder, Runtime};
use workload::{Rounds, Workload};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn measure(criterion: &mut Criterion, name: &str, ranks: u32, workloads: &[Workload]) {
    let providers = std::env::var("RAILCAST_PROVIDER").unwrap_or("tcp shm".into());
    let mut group = criterion.benchmark_group(name);
    group
        .sample_size(20)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(2));
    for provider in providers.split_whitespace().map(|name| name.parse::<Provider>().unwrap()) {
        let addr = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let config = Config::new().world_size(ranks).addr(addr.to_string()).provider(provider);
        let follower = |rank| {
            let ((orders, next), config) = (mpsc::channel(), config.clone().rank(rank));
            thread::spawn(move || {
                runtime().block_on(async {
                    let node = config.join().await.unwrap();
                    for workload in next {
                        Rounds::new(&node, workload).await.unwrap().follow().await.unwrap();
                    }
                });
            });
            orders
        };
        let (followers, runtime) = (Vec::from_iter((1..ranks).map(follower)), runtime());
        let node = runtime.block_on(config.rank(0).join()).unwrap();

        for &workload in workloads {
            // Set up only if the command line selects this benchmark.
            let (mut rounds, (pieces, bytes)) = (None, workload.shape());
            group.throughput(Throughput::Bytes((pieces * bytes) as u64));
            group.bench_function(BenchmarkId::new(provider.to_string(), bytes), |bencher| {
                let rounds = rounds.get_or_insert_with(|| {
                    followers.iter().for_each(|orders| orders.send(workload).unwrap());
                    runtime.block_on(Rounds::new(&node, workload)).unwrap()
                });
                bencher.iter_custom(|count| runtime.block_on(time(rounds, count)).unwrap());
            });
            rounds.into_iter().for_each(|rounds| runtime.block_on(rounds.finish()).unwrap());
        }
    }
}

async fn time(rounds: &mut Rounds, count: u64) -> anyhow::Result<Duration> {
    rounds.agree(count).await?;
    let start = Instant::now();
    for _ in 0..count {
        rounds.run_one().await?;
    }
    Ok(start.elapsed())
}

fn transport(criterion: &mut Criterion) {
    let send = |bytes| Workload::Send { pieces: 1, bytes };
    measure(criterion, "round trip", 2, &[8, 4 << 10].map(send));
    measure(criterion, "bandwidth", 2, &[64 << 10, 1 << 20, 64 << 20].map(send));
    measure(criterion, "1,024 pages", 2, &[Workload::Pages { pieces: 1024, bytes: 32 << 10 }]);
    measure(criterion, "burst of 64", 2, &[Workload::Send { pieces: 64, bytes: 4 << 10 }]);
    measure(
        criterion,
        "broadcast to 3",
        4,
        &[8, 1 << 20, 64 << 20].map(|bytes| Workload::Broadcast { bytes }),
    );
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    transport(&mut criterion);
    criterion.final_summary();
}
