//! From a configuration to a running node.

use std::sync::Arc;

use super::Node;
use crate::{Config, Result, join};

impl Config {
    /// Waits for all ranks to start, and joins them. It needs a tokio runtime with I/O and time.
    pub async fn join(self) -> Result<Node> {
        let joined = join::run(self.into_settings()?).await?;
        let node = Node::start(joined.parts, joined.report, joined.settings, joined.role)?;
        if let Some(mut membership) = joined.membership {
            // The hub's announcements must not keep the node open.
            let driver = Arc::downgrade(&node.0.driver);
            membership.follow(move |member| {
                let Some(driver) = driver.upgrade() else { return };
                if let Err(error) = driver.try_call(|engine, _| engine.admit(member)) {
                    tracing::warn!("a process was not admitted: {error}");
                }
            })?;
            node.driver().keep(membership)?;
        }
        if let Some(listener) = joined.listener {
            node.listen_on(listener)?;
        }
        Ok(node)
    }

    /// Joins an [elastic](Self::elastic) job once it is running, under a rank that it assigns.
    pub async fn join_late(self) -> Result<Node> {
        self.late().join().await
    }

    /// Starts a node that has no job, to [connect](Node::connect) to others. It needs no settings
    /// within a host, and only the [token](Self::token) across hosts.
    ///
    /// It ignores launchers' variables, and `RAILCAST_RANK` and `RAILCAST_ADDR` too. It
    /// [listens](Node::listen) at [`addr`](Self::addr) if that is given here.
    pub async fn start(self) -> Result<Node> {
        self.alone()?.join().await
    }
}
