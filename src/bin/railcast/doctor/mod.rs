//! `railcast doctor`: checks this host and, run as a job, the paths between ranks.

mod crossing;
mod direct;
mod finding;
mod host;
mod job;
mod limits;
mod probe;

use anyhow::Result;
use railcast::{Error, GpuDirect};

use self::{finding::Finding, host::Host};
use crate::{output, settings::JobSettings};

#[derive(clap::Args)]
pub struct Args {
    /// Also run the conformance suite. It needs a job of two or more ranks
    #[arg(long)]
    conformance: bool,
    #[command(flatten)]
    settings: JobSettings,
}

impl Args {
    pub fn may_use_gpudirect(&self) -> bool {
        let setting = self.settings.shared.value("gpudirect").and_then(|text| text.parse().ok());
        matches!(setting, Some(GpuDirect::Auto | GpuDirect::On))
    }
}

pub async fn run(args: Args, json: bool) -> Result<()> {
    // Whatever keeps a rank from joining, the state of its host is the next thing to know.
    let failure = match args.settings.join().await {
        Ok(node) if node.world_size() > 1 => return job::run(&node, &args, json).await,
        Ok(_) if args.conformance => {
            let cure = "try `railcast launch -n 2 -- railcast doctor --conformance`";
            return Err(output::misuse("--conformance", format!("it needs a job; {cure}")));
        }
        Ok(_) => None,
        Err(error) if is_wrong_usage(&error) => return Err(error),
        Err(error) => Some(format!("{error:#}")),
    };
    let library = args.settings.shared.value("libfabric").map(std::path::PathBuf::from);
    // A path that does not expand has failed the join, which is reported below.
    let library = library.map(|library| crate::path::expand(&library, None).unwrap_or(library));
    let mut host = Host::examine(library.as_deref())?;
    if let Some(failure) = failure.filter(|failure| !host.explains(failure)) {
        host.findings.push(Finding::problem(failure));
    }
    output::print(&host, json)?;
    finding::verdict(&host.findings)
}

/// A libfabric that does not load is a finding, even if a setting named it.
fn is_wrong_usage(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Setting { name, .. }) if *name != "RAILCAST_LIBFABRIC")
}
