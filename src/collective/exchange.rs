//! The two ways in which a team exchanges the parts of a segment.
//!
//! Directly takes one step. A ring takes one for each member, but has one flow on each link. Flows
//! that meet on a link over tcp leave a quarter of it unused.

use futures_util::future::try_join_all;

use super::{grid::Team, session::Session};
use crate::{Result, Tensor};

pub(super) struct Exchange<'a> {
    pub session: &'a Session,
    pub team: &'a Team,
    pub key: String,
}

impl Exchange<'_> {
    /// Sends each member the `part` for its place. Returns their parts for us, our own among them.
    pub async fn directly(&self, part: impl Fn(usize) -> Result<Tensor>) -> Result<Vec<Tensor>> {
        let (Self { session, team, key }, mut operations) = (self, Vec::new());
        for place in team.others() {
            let member = team.members[place];
            let receive = session.recv(member, key, None)?;
            operations.push((place, receive, session.send(member, key, &part(place)?)?));
        }
        let ours = part(team.me)?;
        let (len, mut parts) = (ours.byte_len(), vec![ours; team.members.len()]);
        for (place, receive, send) in operations {
            parts[place] = session.check_len(team.members[place], receive.await?, len)?;
            send.await?;
        }
        Ok(parts)
    }

    /// Passes `first` to the next member. Each tensor that comes from the one before goes through
    /// `step`, with how many have come, and is passed on. Returns what `step` makes of the last.
    pub async fn in_a_ring(
        &self,
        first: Tensor,
        mut step: impl FnMut(usize, Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Self { session, team, key } = self;
        let size = team.members.len();
        let (from, to) = (team.members[team.before(1)], team.members[team.before(size - 1)]);
        let (len, mut passing, mut sends) = (first.byte_len(), first, Vec::new());
        for count in 1..size {
            let receive = session.recv(from, key, None)?;
            sends.push(session.send(to, key, &passing)?);
            passing = step(count, session.check_len(from, receive.await?, len)?)?;
        }
        try_join_all(sends).await?;
        Ok(passing)
    }
}
