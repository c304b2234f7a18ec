//! Finds out whether a relay holds a fetch back.
//!
//! A rate cannot tell, since nobody knows what the links can carry. So now and then a *rival* is asked
//! for chunks that are due from the relay. If it brings several for each of the relay's, and
//! keeps that up, the relay is slow.

use std::time::Duration;

/// The chunks with which a rival wins. A relay that has only waited for a core, or for its own
/// source, catches up before that. Leaving it would have two hosts share the rival's link for good.
const GOAL: usize = 32;
/// The relay wins once it has brought one chunk for so many of the rival's, and a few more.
const RATIO: usize = 4;
const LEAD: usize = 2;
/// The rest between races grows with each that the relay wins, since they load the rival's link.
const FIRST_REST: Duration = Duration::from_millis(200);
const LONGEST_REST: Duration = Duration::from_millis(12_800);

#[derive(Default)]
pub(crate) struct Races {
    pub current: Option<Race>,
    rested: Duration,
    /// Whether any chunk has come since the last race.
    pub has_progress: bool,
    /// The relay of the last race, and how many it has won.
    relay: Option<usize>,
    losses: u32,
}

pub(crate) struct Race {
    pub relay: usize,
    pub rival: usize,
    /// The number of the chunk that the rival has been asked for.
    pub chunk: Option<u64>,
    from_relay: usize,
    from_rival: usize,
}

pub(crate) enum Verdict {
    Open,
    /// The race has ended, and the relay stays for now.
    Over(Race),
    Slow(Race),
}

impl Race {
    /// How many of the chunks that are due first are left to the relay. A rival that is only one hop
    /// ahead would otherwise have each of them sooner.
    pub fn reserved(&self) -> usize {
        LEAD + GOAL / RATIO - self.from_relay
    }
}

impl Races {
    /// Says whether a race is due with `relay`, which the fetch now waits for.
    pub fn tick(&mut self, elapsed: Duration, relay: usize) -> bool {
        if self.current.is_some() {
            return false;
        }
        if self.relay.replace(relay) != Some(relay) {
            self.losses = 0;
        }
        self.rested += elapsed;
        self.rested >= LONGEST_REST.min(FIRST_REST * 4u32.pow(self.losses.min(3)))
    }

    /// Each of the `rivals` has its turn, in case the first is slow too.
    pub fn start(&mut self, relay: usize, rivals: &[usize]) {
        if !rivals.is_empty() {
            let rival = rivals[self.losses as usize % rivals.len()];
            self.current = Some(Race { relay, rival, chunk: None, from_relay: 0, from_rival: 0 });
        } else {
            self.end();
        }
    }

    /// The chunk of that number has come from `source`.
    pub fn score(&mut self, number: u64, source: usize) -> Verdict {
        self.has_progress = true;
        let Some(race) = &mut self.current else { return Verdict::Open };
        race.from_rival += usize::from(race.chunk.take_if(|it| *it == number).is_some());
        race.from_relay += usize::from(source == race.relay);
        if race.from_relay >= LEAD + race.from_rival / RATIO {
            return self.end().map_or(Verdict::Open, Verdict::Over);
        }
        let Some(race) = self.current.take_if(|race| race.from_rival == GOAL) else {
            return Verdict::Open;
        };
        *self = Self::default();
        Verdict::Slow(race)
    }

    /// Ends any race in the relay's favour.
    pub fn end(&mut self) -> Option<Race> {
        let (race, losses) = (self.current.take(), self.losses + 1);
        *self = Self { relay: self.relay, losses, ..Self::default() };
        race
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long it takes to leave a relay whose rival is `speed` times as fast, and the rival's chunks.
    fn run(speed: usize) -> (Option<Duration>, usize) {
        let (mut races, tick, mut chunks) = (Races::default(), Duration::from_millis(100), 0);
        for ticks in 1..=600 {
            if races.tick(tick, 0) {
                races.start(0, &[1]);
            }
            for _ in 0..speed {
                let Some(race) = &mut races.current else { break };
                (race.chunk, chunks) = (Some(1), chunks + 1);
                if matches!(races.score(1, 1), Verdict::Slow(_)) {
                    return (Some(tick * ticks), chunks);
                }
            }
            races.score(0, 0);
        }
        (None, chunks)
    }

    #[test]
    fn a_slow_relay_is_left_soon_and_an_equal_one_costs_its_rival_little() {
        assert_eq!(run(10), (Some(Duration::from_millis(500)), 32));
        let (left, chunks) = run(1);
        assert!(left.is_none() && chunks < 20, "{left:?} {chunks}");
        assert_eq!(run(2).0, None);
    }
}
