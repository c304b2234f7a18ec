//! From a configuration to a running node.

use super::Node;
use crate::{Config, Result, join};

impl Config {
    /// Waits for all ranks to start, and joins them. It needs a tokio runtime with I/O and time.
    pub async fn join(self) -> Result<Node> {
        let joined = join::run(self.into_settings()?).await?;
        let (node, admitter) =
            Node::start(joined.parts, joined.report, joined.world_size, joined.role)?;
        if let Some(arrivals) = joined.arrivals {
            arrivals.follow(move |rank, member| admitter.admit(rank, member))?;
        }
        Ok(node)
    }

    /// Joins an [elastic](Self::elastic) job once it is running, under a rank that it assigns.
    pub async fn join_late(self) -> Result<Node> {
        self.late().join().await
    }
}
