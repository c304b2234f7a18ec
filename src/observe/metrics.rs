//! A node's figures as Prometheus text, and the server that a scraper asks for them.

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    time::Instant,
};

use prometheus::{
    HistogramOpts, HistogramVec, IntCounterVec, IntGaugeVec, Opts, Registry, TEXT_FORMAT,
    TextEncoder, exponential_buckets,
};

use super::{
    Span,
    server::{PATIENCE, Server},
};
use crate::{Error, Health, PeerStats, Rank, Result, Stats, config::HubAddress, driver::Driver};

/// How many ports are tried, so that the ranks of a host can share one setting.
const PORTS: u16 = 64;
const MAX_REQUEST: usize = 16 << 10;

pub(crate) struct Metrics {
    rank: Rank,
    durations: HistogramVec,
}

type PeerCounter = (&'static str, &'static str, fn(&PeerStats) -> u64);

const PEER_COUNTERS: [PeerCounter; 4] = [
    ("sent_bytes_total", "Bytes sent to a peer", |peer| peer.bytes_sent),
    ("received_bytes_total", "Bytes received from a peer", |peer| peer.bytes_received),
    ("resent_messages_total", "Messages sent to a peer again", |peer| peer.resent_messages),
    ("path_failures_total", "Failures of paths to a peer", |peer| {
        peer.paths.iter().map(|path| path.failures).sum()
    }),
];

impl Metrics {
    pub(super) fn new(rank: Rank) -> Self {
        let help = "How long operations have taken";
        // From a microsecond to 268 s.
        let durations = exponential_buckets(1e-6, 4.0, 15).and_then(|buckets| {
            let options = HistogramOpts::new("operation_duration_seconds", help).buckets(buckets);
            HistogramVec::new(options, &["operation", "outcome"])
        });
        Self { rank, durations: durations.expect("the names and buckets are valid") }
    }

    pub(super) fn record(&self, span: &Span<'_>) {
        let labels = [span.subject.operation().name(), span.ending.name()];
        self.durations.with_label_values(&labels).observe((span.end - span.start).as_secs_f64());
    }

    pub fn render(&self, stats: &Stats) -> String {
        self.try_render(stats).expect("the names are valid, and each is used once")
    }

    fn try_render(&self, stats: &Stats) -> prometheus::Result<String> {
        let ours = [("rank".into(), self.rank.to_string())].into();
        let registry = Registry::new_custom(Some("railcast".into()), Some(ours))?;
        registry.register(Box::new(self.durations.clone()))?;
        for (name, help, count) in PEER_COUNTERS {
            let counters = IntCounterVec::new(Opts::new(name, help), &["peer"])?;
            for peer in &stats.peers {
                counters.with_label_values(&[peer.rank.to_string()]).inc_by(count(peer));
            }
            registry.register(Box::new(counters))?;
        }
        let gauges = |name: &str, help: &str, label: &str| -> prometheus::Result<IntGaugeVec> {
            let gauges = IntGaugeVec::new(Opts::new(name, help), &[label])?;
            registry.register(Box::new(gauges.clone()))?;
            Ok(gauges)
        };
        let up = gauges("peer_up", "Whether a peer answers", "peer")?;
        let unread = gauges("unread_tensors", "Tensors that no receive has asked for", "peer")?;
        for peer in &stats.peers {
            let label = [peer.rank.to_string()];
            up.with_label_values(&label).set((peer.health <= Health::Doubted).into());
            unread.with_label_values(&label).set(peer.unreceived_tensors as i64);
        }
        let count = gauges("waiting_operations", "Operations that have not finished", "operation")?;
        let oldest = gauges("oldest_wait_seconds", "The age of the oldest of them", "operation")?;
        for waiting in &stats.waiting {
            let label = [waiting.operation.name()];
            count.with_label_values(&label).inc();
            let oldest = oldest.with_label_values(&label);
            oldest.set(oldest.get().max(waiting.age.as_secs() as i64));
        }
        let memory = gauges("memory_bytes", "Memory of each kind. The kinds overlap.", "kind")?;
        for (kind, bytes) in [
            ("pool", stats.pool_bytes),
            ("pinned", stats.pinned_bytes),
            ("registered", stats.registered_bytes),
            ("quarantined", stats.quarantined_bytes),
        ] {
            memory.with_label_values(&[kind]).set(bytes as i64);
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

pub(super) fn serve(
    at: &HubAddress,
    driver: &Arc<Driver>,
    metrics: &Arc<Metrics>,
) -> Result<Server> {
    let failed = |error| Error::os(format!("serve RAILCAST_METRICS at {at}"), error);
    let listener = bind(at).map_err(failed)?;
    tracing::info!("metrics are at http://{}/metrics", listener.local_addr().map_err(failed)?);
    let (driver, metrics) = (Arc::downgrade(driver), metrics.clone());
    let answer = move |mut scraper: TcpStream| {
        skip_request(&mut scraper)?;
        let driver = driver.upgrade().ok_or(io::ErrorKind::NotFound)?;
        let text = metrics.render(&driver.stats().map_err(io::Error::other)?);
        let head = format!("Content-Type: {TEXT_FORMAT}\r\nContent-Length: {}", text.len());
        scraper.set_write_timeout(Some(PATIENCE))?;
        scraper.write_all(format!("HTTP/1.0 200 OK\r\n{head}\r\n\r\n{text}").as_bytes())
    };
    Server::start("railcast-metrics", listener, move |caller| answer(caller.into())).map_err(failed)
}

fn bind(at: &HubAddress) -> io::Result<TcpListener> {
    let first = *at.ports().start();
    for port in first..=first.saturating_add(PORTS - 1) {
        match TcpListener::bind((at.host(), port)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            bound => return bound,
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}

/// Every request has the same answer, so only its end is looked for.
fn skip_request(scraper: &mut TcpStream) -> io::Result<()> {
    let (deadline, mut request, mut len) = (Instant::now() + PATIENCE, [0; MAX_REQUEST], 0);
    while !request[..len].ends_with(b"\r\n\r\n") {
        // A timeout of zero is an error too.
        scraper.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        match scraper.read(&mut request[len..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => len += read,
        }
    }
    Ok(())
}
