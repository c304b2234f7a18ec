//! A node as others see it: its status, its metrics and its trace.

mod metrics;
mod server;
pub mod status;
mod trace;

use std::{sync::Arc, time::Instant};

use crate::{Error, Rank, Result, Subject, config::Settings, driver::Driver};
use metrics::Metrics;
use trace::Trace;

pub(crate) struct Observer {
    pub metrics: Arc<Metrics>,
    trace: Option<Trace>,
}

/// An operation that has ended, or whose caller has given it up.
pub(crate) struct Span<'a> {
    pub subject: &'a Subject,
    pub start: Instant,
    pub end: Instant,
    /// For a send or a receive.
    pub bytes: Option<usize>,
    pub ending: Ending<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Ending<'a> {
    Succeeded,
    Failed(&'a Error),
    GivenUp,
}

impl Observer {
    /// Starts the node's servers, which end when it closes.
    pub fn start(driver: &Arc<Driver>, rank: Rank, settings: &Settings) -> Result<Self> {
        match status::serve(driver, rank) {
            Ok(server) => driver.keep(server)?,
            Err(error) => tracing::info!("`railcast status` will not show this node: {error}"),
        }
        let metrics = Arc::new(Metrics::new(rank));
        if let Some(at) = &settings.metrics {
            driver.keep(metrics::serve(at, driver, &metrics)?)?;
        }
        let trace =
            settings.trace.as_deref().map(|folder| Trace::create(folder, rank)).transpose()?;
        if settings.metrics.is_some() || trace.is_some() {
            driver.start_timing();
        }
        Ok(Self { metrics, trace })
    }

    pub fn record(&self, span: &Span<'_>) {
        self.metrics.record(span);
        if let Some(trace) = &self.trace {
            trace.record(span);
        }
    }
}

impl Ending<'_> {
    fn name(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::Failed(Error::Timeout { .. }) | Self::GivenUp => "given_up",
            Self::Failed(_) => "failed",
        }
    }
}
