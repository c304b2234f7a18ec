//! `railcast topo`: which NICs each rank would get, and why.

mod report;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result};
use railcast::Rank;
use topology::{CpuList, Nic, Peer, Topology};

use self::report::Report;
use crate::{
    output::{self, misuse},
    path,
};

#[derive(clap::Args)]
pub struct Args {
    /// Show the machine in this file, written by `lstopo FILE.xml`, and not this host
    #[arg(long, value_name = "FILE")]
    xml: Option<PathBuf>,
    /// Add a rank bound to these CPUs, such as 0-3,8, or to `none`
    #[arg(long, value_name = "RANK=CPUS", value_parser = parse_binding)]
    bind: Vec<(Rank, Option<CpuList>)>,
    /// Give a rank a GPU, by index, hwloc name or PCI address
    #[arg(long, value_name = "RANK=GPU", value_parser = parse_assignment)]
    gpu: Vec<(Rank, String)>,
    /// Devices or interfaces for every rank to use, comma-separated [default: RAILCAST_NICS, else
    /// by placement]
    #[arg(long, value_name = "NAMES")]
    nics: Option<String>,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let topology = match &args.xml {
        Some(xml) => Topology::from_xml(&path::expand(xml, None)?)?,
        None => Topology::discover()?,
    };
    let peers = peers(&topology, &args)?;
    let named = named_nics(&topology, &args)?;
    let mut nics = named.as_ref().map_or_else(|| topology.fabric_nics(), |(_, nics)| nics.clone());
    // A file does not say what its ports are attached to.
    let mut passed_over = Vec::new();
    if named.is_none() && args.xml.is_none() {
        for slower in ofi::off_the_best_network(nics.iter().map(Nic::name)) {
            nics.retain(|nic| nic.name() != slower.name);
            passed_over.push(slower.why);
        }
    }

    let mut placements = topology::place(&topology, &nics, &peers);
    if let Some((setting, _)) = named {
        for placement in &mut placements {
            placement.nics.clone_from(&nics);
            placement.reason = format!("named by {setting}");
        }
    }
    output::print(&Report::new(&topology, &nics, placements, passed_over), json)
}

/// The ranks that the flags describe. Without any, one: this process, or an unbound one for a file.
fn peers(topology: &Topology, args: &Args) -> Result<Vec<Peer>> {
    let unbound = |rank| Peer { rank, package: None, gpu: None };
    if args.bind.is_empty() && args.gpu.is_empty() {
        let cpus = topology::current_cpus().ok().filter(|_| args.xml.is_none());
        let package = cpus.and_then(|cpus| topology.package_of(&cpus));
        let gpu = std::env::var("RAILCAST_GPU").ok().filter(|gpu| !gpu.trim().is_empty());
        if let Some(gpu) = &gpu {
            topology.gpu(gpu).map_err(|why| misuse("RAILCAST_GPU", why))?;
        }
        return Ok(vec![Peer { rank: 0, package, gpu }]);
    }

    let machine: CpuList = topology.packages().iter().flat_map(|each| each.cpus.iter()).collect();
    let mut peers = BTreeMap::new();
    for &(rank, ref cpus) in &args.bind {
        if let Some(cpus) = cpus.as_ref().filter(|cpus| !cpus.is_subset(&machine)) {
            let problem = format!("rank {rank} is bound to {cpus}, but the CPUs are {machine}");
            return Err(misuse("--bind", problem));
        }
        let package = cpus.as_ref().and_then(|cpus| topology.package_of(cpus));
        if peers.insert(rank, Peer { package, ..unbound(rank) }).is_some() {
            return Err(misuse("--bind", format!("rank {rank} is given twice")));
        }
    }
    for &(rank, ref gpu) in &args.gpu {
        topology.gpu(gpu).map_err(|unknown| misuse("--gpu", unknown))?;
        if peers.entry(rank).or_insert(unbound(rank)).gpu.replace(gpu.clone()).is_some() {
            return Err(misuse("--gpu", format!("rank {rank} is given twice")));
        }
    }
    Ok(peers.into_values().collect())
}

/// The NICs that override placement, and the setting that named them.
fn named_nics(topology: &Topology, args: &Args) -> Result<Option<(&'static str, Vec<Nic>)>> {
    const VARIABLE: &str = "RAILCAST_NICS";
    let (setting, names) = match (&args.nics, std::env::var(VARIABLE)) {
        (Some(names), _) => ("--nics", names.clone()),
        (None, Ok(names)) => (VARIABLE, names),
        (None, Err(_)) => return Ok(None),
    };
    let mut nics = Vec::new();
    for name in names.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        let nic = topology.nic(name).map_err(|unknown| misuse(setting, unknown))?;
        if !nics.contains(nic) {
            nics.push(nic.clone());
        }
    }
    Ok((!nics.is_empty()).then_some((setting, nics)))
}

fn parse_assignment(text: &str) -> Result<(Rank, String)> {
    let (rank, value) = text.split_once('=').context("there is no `=`")?;
    let rank = rank.trim().parse().with_context(|| format!("`{rank}` is not a rank"))?;
    Ok((rank, value.trim().to_owned()))
}

fn parse_binding(text: &str) -> Result<(Rank, Option<CpuList>)> {
    let (rank, cpus) = parse_assignment(text)?;
    Ok((rank, if cpus.eq_ignore_ascii_case("none") { None } else { Some(cpus.parse()?) }))
}
