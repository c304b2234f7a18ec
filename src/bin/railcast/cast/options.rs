//! The flags that `cast`, `serve` and `fetch` share.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use railcast::files::{Fetched, Options};

use crate::{output, signals::Interrupts};

#[derive(clap::Args)]
pub struct Globs {
    /// Copy only what matches, such as '*.safetensors'. It can be repeated
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// Leave out what matches, even if it is included. It can be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
}

/// Where and how the user wants the copy.
#[derive(clap::Args)]
pub struct Target {
    /// Where the copy goes. `{rank}`, `~` and `$NAME` are expanded, and a final `/` means inside
    /// that directory
    pub dest: PathBuf,
    #[command(flatten)]
    globs: Globs,
    /// Remove what the source lacks, once all else is in place. What the globs leave out stays
    #[arg(long)]
    delete: bool,
    /// Only say what would be fetched and deleted
    #[arg(long)]
    pub dry_run: bool,
    /// Flush the copy to disk before reporting success
    #[arg(long)]
    sync: bool,
    /// Go on relaying to other hosts for this long, such as 30s, once the copy is in place
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "0")]
    linger: Duration,
}

fn duration(text: &str) -> Result<Duration> {
    match text.parse() {
        Ok(seconds) => Ok(Duration::try_from_secs_f64(seconds)?),
        Err(_) => Ok(humantime::parse_duration(text)?),
    }
}

impl Globs {
    pub fn options(&self) -> Result<Options> {
        let options = self.include.iter().fold(Options::new(), Options::include);
        options.check().map_err(|error| output::misuse("--include", error))?;
        let options = self.exclude.iter().fold(options, Options::exclude);
        options.check().map_err(|error| output::misuse("--exclude", error))?;
        Ok(options)
    }
}

impl Target {
    pub fn options(&self) -> Result<Options> {
        Ok(self.globs.options()?.delete(self.delete).dry_run(self.dry_run).sync(self.sync))
    }

    /// A signal now only ends the relaying.
    pub async fn linger(&self, fetched: Fetched, interrupts: &mut Interrupts) -> Result<()> {
        tokio::select! {
            _ = interrupts.next() => Ok(()),
            ended = fetched.linger(self.linger) => Ok(ended?),
        }
    }
}
