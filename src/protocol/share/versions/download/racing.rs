//! Runs a download's [races](crate::protocol::share::plan::race).

use std::time::Duration;

use super::{Download, InFlight, Mail, State};
use crate::{
    Result,
    protocol::{
        Context,
        share::plan::race::{Race, Verdict},
    },
};

impl InFlight {
    /// Whether it has been asked of its relay, and asking another instead would waste nothing.
    fn is_due_from_relay(&self) -> bool {
        matches!(self.state, State::Wanted | State::Offered(_))
            && self.chunk.relay() == Some(self.source)
    }
}

impl Download {
    pub(super) fn start_race_if_due(&mut self, elapsed: Duration) {
        if let Some(due) = self.chunks.values().find(|it| it.is_due_from_relay())
            && self.races.tick(elapsed, due.source)
        {
            // Bytes are to enter a host once, so a neighbour is left only if it brings nothing.
            let rivals = self.schedule.rivals(&due.chunk, self.races.has_progress);
            self.races.start(due.source, &rivals);
        }
    }

    /// Sees to it that the rival has a chunk to bring.
    pub(super) fn advance_race(&mut self, mail: &mut Mail, cx: &mut Context) -> Result<()> {
        let Some(race @ &Race { relay, rival, chunk, .. }) = self.races.current.as_ref() else {
            return Ok(());
        };
        if let Some(number) = chunk {
            let has_relay = self.chunks.values().any(|it| it.source == relay);
            if !has_relay || !self.chunks.contains_key(&number) {
                self.abandon_race(mail, cx);
            } else if let Some(len) = self.offered.remove(&number) {
                // A slow relay may have filled the window.
                self.start_reading(number, len, cx)?;
            }
            return Ok(());
        }
        let due = self.chunks.iter().filter(|(_, it)| it.source == relay && it.is_due_from_relay());
        let due = due.take(race.reserved() + 1).last();
        let due = due.filter(|(_, it)| self.schedule.rivals(&it.chunk, false).contains(&rival));
        let asked = due.map(|(&number, _)| number).and_then(|number| {
            let InFlight { chunk, .. } = self.remove(number, mail, cx);
            self.schedule.engage(rival);
            self.request(chunk, rival, mail, cx)
        });
        match (&mut self.races.current, asked) {
            (Some(race), Some(_)) => race.chunk = asked,
            _ => self.abandon_race(mail, cx),
        }
        Ok(())
    }

    pub(super) fn score(&mut self, number: u64, source: usize, mail: &mut Mail, cx: &mut Context) {
        match self.races.score(number, source) {
            Verdict::Open => {}
            Verdict::Over(race) => self.recall(&race, mail, cx),
            Verdict::Slow(Race { relay, .. }) => {
                tracing::debug!(peer = self.schedule.holder(relay).rank, "leaving a slow relay");
                self.retry_where(
                    |schedule, it, _| it.source == relay && schedule.stall(relay, &it.chunk),
                    mail,
                    cx,
                );
            }
        }
    }

    fn abandon_race(&mut self, mail: &mut Mail, cx: &mut Context) {
        if let Some(race) = self.races.end() {
            self.recall(&race, mail, cx);
        }
    }

    /// Gives the relay its chunk back, unless the rival has begun to send it.
    fn recall(&mut self, race: &Race, mail: &mut Mail, cx: &mut Context) {
        let has_begun =
            |it: &InFlight| matches!(it.state, State::Reading(_) | State::Unpacking(..));
        if let Some(number) = race.chunk
            && self.chunks.get(&number).is_some_and(|it| !has_begun(it))
        {
            self.retry(number, mail, cx);
        }
    }
}
