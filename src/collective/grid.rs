//! Who exchanges with whom when tensors are large.
//!
//! The members stand on a grid, and each has a **slot** there. Those along one axis are a **team**.
//! A reduction is scattered along each axis in turn, and gathered back in the opposite order, so each
//! member sends as little as in a ring. The first axis runs within a host, so most bytes stay there.

use indexmap::IndexMap;

/// Larger teams would make pieces short, and have too many senders meet at one NIC.
const MAX_TEAM: usize = 16;

pub(super) struct Grid {
    /// The member in each slot.
    pub members: Vec<usize>,
    /// Ours, along each axis. There is at least one.
    pub teams: Vec<Team>,
}

pub(super) struct Team {
    pub members: Vec<usize>,
    /// Our place among them.
    pub me: usize,
    pub spans_hosts: bool,
}

impl Grid {
    /// `hosts` has that of each member.
    pub fn new(hosts: impl Iterator<Item = u64>, me: usize) -> Self {
        let hosts = Vec::from_iter(hosts);
        let mut by_host = IndexMap::<u64, Vec<usize>>::new();
        for (member, &host) in hosts.iter().enumerate() {
            by_host.entry(host).or_default().push(member);
        }
        // Hosts with different numbers of members are cut into equal parts.
        let locals = by_host.values().map(Vec::len).fold(0, gcd);
        let parts = Vec::from_iter(by_host.values().flat_map(|members| members.chunks(locals)));
        let members = (0..locals).flat_map(|local| parts.iter().map(move |part| part[local]));
        let members = Vec::from_iter(members);

        let slot = members.iter().position(|&member| member == me).expect("we are a member");
        let (mut teams, mut stride) = (Vec::new(), members.len());
        for size in factors(locals).into_iter().chain(factors(parts.len())) {
            stride /= size;
            let me = slot / stride % size;
            let first = slot - me * stride;
            let members = Vec::from_iter((0..size).map(|at| members[first + at * stride]));
            let spans_hosts = members.iter().any(|&member| hosts[member] != hosts[members[0]]);
            teams.push(Team { members, me, spans_hosts });
        }
        if teams.is_empty() {
            teams.push(Team { members: vec![me], me: 0, spans_hosts: false });
        }
        Self { members, teams }
    }
}

impl Team {
    /// The place that lies so many before ours, round the team.
    pub fn before(&self, steps: usize) -> usize {
        let size = self.members.len();
        (self.me + size - steps % size) % size
    }

    /// The others' places, in an order in which no two members start with the same one.
    pub fn others(&self) -> impl Iterator<Item = usize> {
        (1..self.members.len()).map(|shift| (self.me + shift) % self.members.len())
    }
}

/// Sizes of teams that multiply to `count`. They pass [`MAX_TEAM`] only if its factors do.
fn factors(mut count: usize) -> Vec<usize> {
    let mut factors = Vec::new();
    while count > 1 {
        let mut sizes = (2..=MAX_TEAM).rev().chain(MAX_TEAM..=count);
        let factor = sizes.find(|&size| count.is_multiple_of(size)).expect("it divides itself");
        factors.push(factor);
        count /= factor;
    }
    factors
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn teams_agree_and_the_first_stay_within_hosts() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..200 {
            let locals = random.usize(1..=8);
            let sizes =
                Vec::from_iter((0..random.u64(1..20)).map(|host| (host, random.usize(1..3))));
            let hosts = sizes.iter().flat_map(|&(host, parts)| vec![host; parts * locals]);
            let mut hosts = Vec::from_iter(hosts);
            random.shuffle(&mut hosts);

            let me = random.usize(..hosts.len());
            let grid = Grid::new(hosts.iter().copied(), me);
            let sizes = grid.teams.iter().map(|team| team.members.len());
            assert_eq!(sizes.product::<usize>(), hosts.len());
            for (axis, team) in grid.teams.iter().enumerate() {
                assert_eq!(team.members[team.me], me);
                assert!(
                    axis > 0
                        || locals == 1
                        || team.members.iter().all(|&it| hosts[it] == hosts[me])
                );
                let theirs =
                    Grid::new(hosts.iter().copied(), *random.choice(&team.members).unwrap());
                assert_eq!(theirs.teams[axis].members, team.members);
            }
        }
    }
}
