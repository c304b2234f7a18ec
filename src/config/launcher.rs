//! The rank and size that a launcher has given this process.

use crate::{Rank, Result};

/// Launchers nest, so the one that is usually innermost comes first. A Slurm batch shell has a
/// rank but no peers, which is why the step's size is asked for.
const LAUNCHERS: [(&str, &str); 5] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("LWS_WORKER_INDEX", "LWS_GROUP_SIZE"),
];

/// Both come from one launcher, or there is none.
pub(super) fn rank_and_size(
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<(Rank, u32)>> {
    for (rank_name, size_name) in LAUNCHERS {
        if let (Some(rank), Some(size)) = (variable(rank_name), variable(size_name)) {
            return Ok(Some((super::number(rank_name, &rank)?, super::number(size_name, &size)?)));
        }
    }
    Ok(None)
}
