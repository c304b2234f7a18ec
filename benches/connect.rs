//! How long it takes to connect to another process of this host, and to disconnect, beside the
//! start of a job of two. It uses shared memory, and then tcp on loopback.

use std::{
    env,
    io::{BufRead, BufReader},
    net::TcpListener,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::Result;
use railcast::{Config, Provider};

const ROUNDS: usize = 500;
/// Long enough for both nodes to fall asleep, as they are when a new peer comes.
const PAUSE: Duration = Duration::from_millis(5);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if let [_, flag, provider] = &Vec::from_iter(env::args())[..]
        && flag == "--listen"
    {
        return listen(provider.parse()?).await;
    }
    println!("| Over | Work | Median, ms | 99th percentile |\n|---|---|---|---|");
    for provider in [Provider::Shm, Provider::Tcp] {
        measure(provider).await?;
    }
    Ok(())
}

/// Prints where it listens, and ends when its parent closes its input.
async fn listen(provider: Provider) -> Result<()> {
    let node = Config::new().provider(provider).start().await?;
    println!("{}", node.listen("127.0.0.1:0").await?);
    println!("{}", serde_json::to_string(&node.address())?);
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}

async fn measure(provider: Provider) -> Result<()> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--listen", &provider.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn()?;
    let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines().take(2);
    let lines: Vec<String> = lines.collect::<Result<_, _>>()?;
    let (addr, address): (_, Vec<u8>) = (&lines[0], serde_json::from_str(&lines[1])?);

    let node = Config::new().provider(provider).start().await?;
    let mut times: [Vec<Duration>; 4] = Default::default();
    for _ in 0..ROUNDS {
        let by_address = async {
            let peer = node.connect(&address)?;
            node.connected(peer).await.map(|()| peer)
        };
        let peer = timed(&mut times[0], by_address).await?;
        timed(&mut times[1], async { node.disconnect(peer).await }).await?;
        let peer = timed(&mut times[2], node.connect_to(addr)).await?;
        node.disconnect(peer).await?;
    }
    for _ in 0..ROUNDS / 10 {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let config = Config::new().provider(provider).world_size(2);
        let config = config.addr(listener.local_addr()?.to_string());
        let (first, second) = (config.clone().rank(0).listener(listener), config.rank(1));
        timed(&mut times[3], async { tokio::try_join!(first.join(), second.join()) }).await?;
    }
    drop(child.stdin.take());
    child.wait()?;

    let works =
        ["Connect to an address", "Disconnect", "Connect to `host:port`", "Join a job of two"];
    for (work, mut times) in works.into_iter().zip(times) {
        times.sort();
        let at = |percent: usize| times[times.len() * percent / 100].as_secs_f64() * 1e3;
        println!("| {provider} | {work} | {:.2} | {:.2} |", at(50), at(99));
    }
    Ok(())
}

async fn timed<T>(times: &mut Vec<Duration>, work: impl Future<Output = T>) -> T {
    tokio::time::sleep(PAUSE).await;
    let start = Instant::now();
    let output = work.await;
    times.push(start.elapsed());
    output
}
