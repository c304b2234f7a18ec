//! A node's rails, as the protocol's wire.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use foldhash::HashSet;

use super::{Event, Port, Rail, Registered, Rest, Watch};
use crate::{
    Rank,
    memory::Span,
    protocol::{Engine, Map, Member, Refusal, Registration, Remote, Route, StickyMap, Wire},
};

/// How long to sleep on a rail that must be polled, while no bulk data is moving.
const NAP: Duration = Duration::from_millis(1);

/// A rail that has no peers is polled only once in this many times, to spare the others its cost.
const IDLE_POLLS: u8 = 16;

pub(crate) struct Rails {
    /// The peers that have links.
    members: Map<Rank, Arc<Member>>,
    rails: Vec<Box<dyn Rail>>,
    /// Those of each rail, until it has forgotten them.
    rails_ports: Vec<HashSet<Port>>,
    /// Counts up to [`IDLE_POLLS`].
    polls: u8,
    /// Peers are made known to a rail at first use, so these grow with the peers in use.
    ports: StickyMap<Route, Port>,
    routes: Map<(u8, Port), Route>,
    /// A peer that wakes is told that it was given up, through a new port that must go in its turn.
    abandoned: HashSet<Rank>,
    /// How many messages the rails have accepted.
    pub sent: u64,
}

impl Rails {
    pub fn new(rails: Vec<Box<dyn Rail>>) -> Self {
        let (members, ports, routes, abandoned) = Default::default();
        let rails_ports = vec![HashSet::default(); rails.len()];
        Self { members, rails, rails_ports, polls: 0, ports, routes, abandoned, sent: 0 }
    }

    pub fn close(&mut self) {
        *self = Self::new(Vec::new());
    }

    fn resolve(&mut self, route: Route) -> Result<(&mut dyn Rail, Port), Refusal> {
        let rail = self.rails.get_mut(usize::from(route.ours));
        let rail = &mut **rail.ok_or_else(|| Refusal::Dead("this node is closed".into()))?;
        if let Some(index) = self.ports.find(&route) {
            return Ok((rail, self.ports[index]));
        }
        let card = &self.members[&route.peer].rails[usize::from(route.theirs)];
        let port = rail.connect(&card.address).map_err(Refusal::Dead)?;
        if self.abandoned.contains(&route.peer) {
            rail.abandon(port);
        }
        self.rails_ports[usize::from(route.ours)].insert(port);
        self.ports.insert(route, port);
        self.routes.insert((route.ours, port), route);
        Ok((rail, port))
    }

    fn post(
        &mut self,
        route: Route,
        post: impl FnOnce(&mut dyn Rail, Port) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let answer = self.resolve(route).and_then(|(rail, port)| post(rail, port));
        answer.map_err(|refusal| at_far_end(&self.members, route, refusal))
    }

    /// Feeds the engine what has happened, and says whether anything has.
    pub fn poll(&mut self, engine: &mut Engine) -> bool {
        let mut is_eventful = false;
        let is_for_all = self.polls == 0 || self.routes.is_empty();
        self.polls = (self.polls + 1) % IDLE_POLLS;
        for ((index, rail), its_ports) in (0..).zip(&mut self.rails).zip(&mut self.rails_ports) {
            if its_ports.is_empty() && !is_for_all {
                continue;
            }
            rail.poll(&mut |event| {
                is_eventful = true;
                let (port, trouble) = match event {
                    Event::Message(message) => return engine.handle_message(index, message),
                    Event::Read(token) => return engine.handle_read(token, false),
                    Event::ConfirmedRead(token) => return engine.handle_read(token, true),
                    Event::ReadStopped(token) => return engine.handle_read_stopped(token),
                    // The engine asks again at its next flush.
                    Event::Registered | Event::Served => return,
                    Event::Blocked(waited) => {
                        for peer in
                            BTreeSet::from_iter(self.routes.values().map(|route| route.peer))
                        {
                            engine.handle_no_answer(peer, waited);
                        }
                        return;
                    }
                    Event::Broken(port, why) => (port, Refusal::Broken(why)),
                    Event::Closed(port) => (port, Refusal::Closed),
                    Event::NotListening(port, why) => (port, Refusal::NotListening(why)),
                    Event::Dead(port, why) => (port, Refusal::Dead(why)),
                    Event::Forgotten(port) => {
                        its_ports.remove(&port);
                        if let Some(route) = self.routes.remove(&(index, port)) {
                            self.ports.swap_remove(&route);
                        }
                        return;
                    }
                };
                if let Some(&route) = self.routes.get(&(index, port)) {
                    engine.handle_trouble(route, at_far_end(&self.members, route, trouble));
                }
            });
        }
        is_eventful
    }

    /// Has every rail register the start of `span`, and says how far the slowest has come.
    pub fn register_on_all(&mut self, span: &Span) -> Registration {
        let (mut common, mut is_pending) = (span.len(), false);
        for rail in &mut self.rails {
            match rail.register(span) {
                Registration::Ready(len) => common = common.min(len),
                Registration::Pending(len) => {
                    common = common.min(len);
                    is_pending = true;
                }
                Registration::Refused => return Registration::Refused,
            }
        }
        if is_pending { Registration::Pending(common) } else { Registration::Ready(common) }
    }

    /// The sum over all rails.
    pub fn registered(&self) -> Registered {
        let mut total = Registered::default();
        for registered in self.rails.iter().map(|rail| rail.registered()) {
            total.registrations += registered.registrations;
            total.bytes += registered.bytes;
        }
        total
    }

    pub fn set_streaming(&mut self, is_streaming: bool) {
        for rail in &mut self.rails {
            rail.set_streaming(is_streaming);
        }
    }

    /// Prepares to sleep: adds what to wait on to `watch`, and returns for how long at most.
    pub fn rest(&mut self, watch: &mut Watch, are_bytes_moving: bool) -> Duration {
        self.polls = 0;
        let limits = self.rails.iter_mut().map(|rail| match rail.rest(watch) {
            Rest::NotYet => Duration::ZERO,
            Rest::Polled if are_bytes_moving => Duration::ZERO,
            Rest::Polled => NAP,
            Rest::For(nap) => nap,
            Rest::OnWatch => Duration::MAX,
        });
        limits.min().unwrap_or(Duration::MAX)
    }
}

/// Adds the peer's NIC and address to a rail's reason, as the rail knows only a port.
fn at_far_end(members: &Map<Rank, Arc<Member>>, route: Route, mut refusal: Refusal) -> Refusal {
    if let Refusal::Broken(why) | Refusal::NotListening(why) | Refusal::Dead(why) = &mut refusal
        && let Some(member) = members.get(&route.peer)
    {
        *why = format!("{}: {why}", member.rails[usize::from(route.theirs)].label);
    }
    refusal
}

impl Wire for Rails {
    fn send(&mut self, route: Route, message: &[u8]) -> Result<(), Refusal> {
        self.post(route, |rail, port| rail.send(port, message))?;
        self.sent += 1;
        Ok(())
    }

    fn register(&mut self, route: Route, span: &Span) -> Registration {
        let rail = self.rails.get_mut(usize::from(route.ours));
        rail.map_or(Registration::Refused, |rail| rail.register(span))
    }

    fn chunk(&self, route: Route, planned: usize, speed: Option<f64>) -> usize {
        let rail = self.rails.get(usize::from(route.ours));
        rail.map_or(planned, |rail| rail.chunk(planned, speed))
    }

    fn expose(&mut self, route: Route, span: &Span) -> Option<Remote> {
        let (rail, port) = self.resolve(route).ok().filter(|_| !span.is_borrowed())?;
        rail.expose(port, span)
    }

    fn fit_read(&self, route: Route, len: usize) -> usize {
        let port = self.ports.get(&route);
        port.map_or(len, |&port| self.rails[usize::from(route.ours)].fit_read(port, len))
    }

    fn map(&mut self, route: Route, from: Remote, len: usize) -> Option<Span> {
        let (rail, port) = self.resolve(route).ok()?;
        rail.map(port, from, len)
    }

    fn read(&mut self, route: Route, from: Remote, into: &Span, token: u64) -> Result<(), Refusal> {
        self.post(route, |rail, port| rail.read(port, from, into, token))
    }

    fn is_sending(&self, route: Route) -> bool {
        let port = self.ports.get(&route);
        port.is_some_and(|&port| self.rails[usize::from(route.ours)].is_sending(port))
    }

    fn renew(&mut self, peer: Rank, member: Option<Arc<Member>>) {
        self.abandoned.remove(&peer);
        if let Some(old) = self.members.remove(&peer) {
            let pairs =
                (0..self.rails.len()).flat_map(|a| (0..old.rails.len()).map(move |b| (a, b)));
            for (ours, theirs) in pairs {
                let route = Route { peer, ours: ours as u8, theirs: theirs as u8 };
                if let Some(port) = self.ports.swap_remove(&route) {
                    self.routes.remove(&(route.ours, port));
                    self.rails[ours].abandon(port);
                }
            }
        }
        self.members.extend(member.map(|member| (peer, member)));
    }

    fn revive(&mut self, route: Route) {
        if let Some(&port) = self.ports.get(&route) {
            self.rails[usize::from(route.ours)].revive(port);
        }
    }

    fn abandon(&mut self, route: Route) {
        self.abandoned.insert(route.peer);
        if let Some(&port) = self.ports.get(&route) {
            self.rails[usize::from(route.ours)].abandon(port);
        }
    }
}
