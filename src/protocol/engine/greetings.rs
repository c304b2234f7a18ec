//! How other nodes become known through the network: by their own greetings, and by introduction.

use super::Engine;
use crate::{
    Loss, Rank,
    protocol::{
        Member, Route, is_outsider,
        link::session::{Verdict, stamp},
        wire::{
            frame::{Frame, Violation},
            greeting::Greeting,
            header::{Header, Kind},
        },
    },
};

impl Engine {
    /// Takes a message whose stamp no link has. One may have it afterwards.
    #[cold]
    pub(super) fn handle_greeting(&mut self, rail: u8, header: Header, body: &[u8]) {
        let Some((greeting, member)) = self.open_greeting(header, body) else { return };
        let Some(peer) = self.find_session(greeting, member, header.kind) else { return };
        self.cx.links.learn(peer, greeting);
        let link = self.cx.links.open(peer);
        if greeting.to != link.session.greeting.from {
            link.greet_back(Route { peer, ours: rail, theirs: header.rail });
        }
        self.react();
    }

    /// A greeting counts only if a holder of the token has made it for us.
    fn open_greeting(&mut self, header: Header, body: &[u8]) -> Option<(Greeting, Member)> {
        if !header.kind.has_greeting() {
            return None;
        }
        let (greeting, address) = self.greetings.add(header.stamp, body)?;
        let roster = self.roster();
        let member: Member = roster.secret.open(&address).ok()?;
        let ends @ [theirs, ours] = [member.incarnation, roster.ours().incarnation];
        let is_genuine = theirs != ours && header.stamp == stamp(roster, ends, greeting);
        (is_genuine && greeting.from != 0).then_some((greeting, member.checked().ok()?))
    }

    /// The peer whose link is for the greeting's session. That may be a new link.
    fn find_session(&mut self, greeting: Greeting, member: Member, kind: Kind) -> Option<Rank> {
        let incarnation = member.incarnation;
        let known = self.roster().find(member.seat.rank, incarnation);
        let is_first_call = kind == Kind::Probe && greeting.to == 0;
        if let Some(peer) = known
            && let Some(link) = self.cx.links.get(peer)
        {
            // A peer that we gave up before it had answered may connect in its turn.
            let may_return = is_first_call && (is_outsider(peer) || greeting.is_wanted);
            let is_unanswered = link.lost.is_some() && link.session.peers_tag() == 0;
            match link.session.judge(greeting, link.lost.is_some()) {
                Verdict::Stale => return None,
                Verdict::Current if is_unanswered && may_return => {}
                Verdict::Current => return Some(peer),
                Verdict::Newer if kind != Kind::Probe => return None,
                Verdict::Newer => {}
            }
            if !is_outsider(peer) {
                self.replace(peer, member, Loss::GaveUp);
                return Some(peer);
            }
            self.forget(peer, Loss::GaveUp);
            return self.add_outsider(member).ok();
        }
        if is_first_call && !self.cx.links.has_ended(incarnation, greeting.from) {
            let peer = self.meet(member).ok()?;
            return (self.roster().member(peer).incarnation == incarnation).then_some(peer);
        }
        if kind == Kind::Probe && greeting.to != 0 && known.is_none_or(is_outsider) {
            // We have forgotten that session. The peer gets a lost link, to be told through.
            let peer = known.or_else(|| self.add_outsider(member).ok())?;
            self.cx.links.open(peer).session.greeting.from = greeting.to;
            self.cx.links.lose(peer, Loss::Dismissed);
            return Some(peer);
        }
        None
    }

    /// The peer's next frame names `member` by that `number`.
    pub(super) fn handle_introduction(
        &mut self,
        peer: Rank,
        number: Rank,
        member: Option<Box<Member>>,
    ) -> Result<(), Violation> {
        let introducer = self.roster().member(peer).incarnation;
        if member.as_ref().is_some_and(|member| member.incarnation == introducer) {
            return Err("it has introduced itself");
        }
        let ours = match member.and_then(|member| self.meet(*member).ok()) {
            Some(ours) => ours,
            None => self.cx.links.roster_mut().new_number(),
        };
        // An outsider stays in the roster for as long as it has a link.
        if is_outsider(ours) && !self.cx.is_closing {
            self.cx.links.watch(ours);
        }
        let introduced = &mut self.cx.links.open(peer).introduced;
        introduced.insert(number, ours);
        if introduced.len() > 2 * crate::limits::RANKS {
            Err("too many introductions")
        } else {
            Ok(())
        }
    }

    /// Turns the numbers in a frame from `peer` into ours.
    pub(super) fn renumber(&mut self, peer: Rank, frame: &mut Frame) -> Result<(), Violation> {
        let me = self.cx.me;
        let sender = self.roster().member(peer);
        let (its_own, is_in_job) = (sender.seat.rank, self.roster().rank_in_job(sender).is_some());
        let link = self.cx.links.open(peer);
        let introduced = std::mem::take(&mut link.introduced);
        let mut is_understood = true;
        frame.renumber(|number| {
            if *number == its_own {
                *number = peer;
            } else if *number == link.session.our_number {
                *number = me;
            } else if let Some(&ours) = introduced.get(number) {
                *number = ours;
            } else {
                is_understood &= is_in_job && !is_outsider(*number);
            }
        });
        if is_understood { Ok(()) } else { Err("a frame names a node that was not introduced") }
    }
}
