//! Three engines run a script in which any of them may lie. No script may make one panic.
//!
//! Honest calls lead deep into the protocol, and there the script forges frames or damages
//! messages.

use std::{
    collections::VecDeque,
    sync::{Arc, LazyLock},
    time::Duration,
};

use super::{Engine, Handle};
use crate::{
    Provider, Rank, Tensor, TensorSet,
    memory::{Pool, PoolOptions, Span},
    protocol::{
        Access, BroadcastRequest, FetchRequest, Flush, Lease, Matching, Member, Members, OwnedKey,
        Owner, PageBatch, PublishRequest, RailCard, Refusal, Registration, Remote, Roster, Route,
        Seat, Step, Wanted, Wire,
        wire::{
            eager::Eager,
            frame::{
                Attempt, BroadcastId, BroadcastStatus, Descriptor, Frame, GroupId, Part, Stripe,
                TransferId, Turn,
            },
            manifest::Manifest,
            versions::{ChunkId, Holder, Unavailable, VersionFrame},
        },
    },
    tensor::{
        Cut, Selection,
        shard::{Bounds, Piece, PieceHeader, Publication, TensorKey},
    },
};

const RANKS: Rank = 3;
const REGION: usize = 40 << 10;

/// Keeps what an engine sends and reads, for the script to deliver.
#[derive(Default)]
struct Mock {
    messages: VecDeque<(Route, Vec<u8>)>,
    reads: VecDeque<u64>,
}

impl Wire for Mock {
    fn send(&mut self, route: Route, message: &[u8]) -> Result<(), Refusal> {
        self.messages.push_back((route, message.into()));
        Ok(())
    }

    fn register(&mut self, _: Route, span: &Span) -> Registration {
        Registration::Ready(span.len())
    }

    fn chunk(&self, _: Route, planned: usize, _: Option<f64>) -> usize {
        planned
    }

    fn fit_read(&self, _: Route, len: usize) -> usize {
        len
    }

    fn expose(&mut self, _: Route, span: &Span) -> Option<Remote> {
        Some(Remote::new(0, span.offset() as u64))
    }

    fn map(&mut self, _: Route, _: Remote, _: usize) -> Option<Span> {
        None
    }

    fn read(&mut self, _: Route, _: Remote, _: &Span, token: u64) -> Result<(), Refusal> {
        // A forged tensor may be of terabytes.
        (self.reads.len() < 64).then(|| self.reads.push_back(token)).ok_or(Refusal::Busy)
    }

    fn is_sending(&self, _: Route) -> bool {
        false
    }

    fn revive(&mut self, _: Route) {}

    fn abandon(&mut self, _: Route) {}

    fn renew(&mut self, _: Rank, _: Option<Arc<Member>>) {}
}

struct Actor {
    engine: Engine,
    wire: Mock,
    handles: Vec<Handle>,
    leases: Vec<Lease>,
}

/// Once it has run out, it gives zeros.
struct Script<'a>(&'a [u8]);

impl<'a> Script<'a> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte() % 64).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    fn rank(&mut self) -> Rank {
        Rank::from(self.byte()) % RANKS
    }

    fn key(&mut self) -> OwnedKey {
        OwnedKey { step: (self.byte() % 2 == 1).then_some(Step::callers(0)), name: "".into() }
    }

    /// On either side of the sizes at which the protocol changes its ways.
    fn tensor(&mut self) -> Tensor {
        vec![0u8; [0, 1, 2000, REGION, 600 << 10][usize::from(self.byte() % 5)]].into()
    }
}

/// Frames whose numbers are likely to be those of something under way.
impl Script<'_> {
    fn number(&mut self) -> u64 {
        (self.byte() % 3).into()
    }

    fn size(&mut self) -> usize {
        [0, 0, 1, 2000, REGION, 600 << 10, usize::MAX][usize::from(self.byte() % 7)]
    }

    fn frame(&mut self, group: GroupId) -> Frame {
        let (kind, number, rank) = (self.byte(), self.number(), self.rank());
        let (range, is_so) = (self.size()..self.size(), kind >= 128);
        let group = GroupId { processes: group.processes ^ u64::from(kind % 64 > 55), ..group };
        let turn = if number == 2 { Turn::Step(0) } else { Turn::Nth(number) };
        let (round, serial) = (BroadcastId { group, turn }, number + 1);
        let id = match self.byte() % 4 {
            0 => TransferId::Tensor { sender: rank, number },
            1 => TransferId::Broadcast { id: round, root: rank.into() },
            2 => TransferId::Pages { initiator: rank, number: serial },
            _ => TransferId::Chunk(ChunkId { reader: Holder { rank, holding: serial }, number }),
        };
        let descriptor = Descriptor::from_iter(is_so.then_some((0, Remote::new(0, 0))));
        let attempt = Attempt { id, number: self.number() };
        match kind % 17 {
            0 => Frame::Offer {
                key: self.key(),
                info: self.tensor().info().clone(),
                number,
                descriptor,
            },
            1 => Frame::Pull { attempt, range, is_inline: is_so },
            2 if number == 2 => Frame::IpcGrant { attempt, offset: range.start, range },
            2 => Frame::Grant { attempt, range, descriptor, is_slot: number == 1 },
            3 => Frame::Bytes { attempt, offset: range.start, is_confirmed: is_so },
            4 => Frame::Refuse { attempt },
            5 => Frame::Done { id, complete: is_so },
            6 => {
                let stripes =
                    vec![Stripe { range, sources: [rank, self.rank()].into_iter().collect() }];
                Frame::Plan {
                    repeats: Vec::new(),
                    restarted: None,
                    id: round,
                    chunk: self.size(),
                    part: Part { stripes, dependants: Vec::new() },
                }
            }
            7 => Frame::Bypass { id: round, rank },
            8 => Frame::Report { id: round, status: BroadcastStatus::Received },
            9 => Frame::Access {
                number: serial,
                region: 1,
                is_write: is_so,
                selection: match self.size() {
                    0 => range.into(),
                    step => Selection::Blocks {
                        numbers: [self.size(), self.size()].into(),
                        cuts: vec![Cut { dim: 0, range, step }],
                    },
                },
            },
            10 if is_so => {
                let seat = Seat { job: number, rank, issuer: (number == 0).then_some(1) };
                let member = Member { incarnation: self.number() + 2, seat, ..Member::default() };
                Frame::Introduce { number: self.rank(), member: Some(member.into()) }
            }
            11 => Frame::Check { attempt, range },
            12 => Frame::Confirm { attempt, range },
            13 => Frame::Recall { attempt },
            14 => {
                Frame::Report { id: round, status: BroadcastStatus::OtherGroup { restarted: rank } }
            }
            _ => Frame::Version(self.version_frame()),
        }
    }

    fn version_frame(&mut self) -> VersionFrame {
        let (kind, rank, number) = (self.byte(), self.rank(), self.number());
        let (name, is_so, fetch, holding) =
            ("".into(), kind >= 128, self.number() + 1, self.number() + 1);
        match kind % 11 {
            0 if is_so && rank == 0 => VersionFrame::Unheard { holding },
            0 if is_so => VersionFrame::FounderLost { holding, rank },
            0 => VersionFrame::PublisherLost { name, publisher: rank, incarnation: number },
            1 => VersionFrame::Part {
                name,
                version: number,
                ranks: vec![rank, self.rank()],
                holding,
            },
            2 => VersionFrame::Fetch {
                holding,
                name,
                wanted: Wanted::After(number),
                is_probe: is_so,
            },
            3 => VersionFrame::Found {
                holding,
                version: is_so.then_some(number).ok_or(Unavailable::Lost(rank)),
                publishers: vec![rank],
            },
            4 if is_so => VersionFrame::Join { holding, version: number },
            4 if rank == 0 => VersionFrame::Awaits { name, version: number },
            4 => VersionFrame::Disagrees { name, version: number, coordinator: rank },
            5 => VersionFrame::Relays {
                holding,
                relays: Vec::from_iter(is_so.then_some(Holder { rank, holding: fetch })),
            },
            6 if is_so => VersionFrame::Whole { holding },
            6 => VersionFrame::Leave { holding },
            7 if is_so => VersionFrame::Settled { holding },
            7 => VersionFrame::Release { holding },
            8 => {
                let bounds = Bounds::at(&[self.size()], &[self.size()]);
                let pieces =
                    vec![Piece { tensor: TensorKey::of(""), bounds, dtype: crate::DType::U8 }];
                VersionFrame::Want { fetch, number, holding, pieces, is_delta: is_so }
            }
            9 => {
                let header = PieceHeader { checksum: 0, patch_len: is_so.then(|| self.size()) };
                VersionFrame::Chunk { fetch, number, headers: Ok(vec![header]) }
            }
            _ => VersionFrame::Cancel { fetch, number },
        }
    }
}

impl Actor {
    fn new(me: Rank) -> Self {
        static POOL: LazyLock<Arc<Pool>> = LazyLock::new(|| Pool::new(PoolOptions::default()));
        let card = RailCard {
            provider: Provider::Tcp,
            max_message: 1024,
            max_chunk: 64 << 10,
            min_read: 16 << 10,
            min_private_read: 16 << 10,
            pins_memory: true,
            ..RailCard::default()
        };
        let member = |rank: Rank| {
            let (id, peer_timeout) = (rank.into(), Duration::from_secs(2));
            let rails = vec![card.clone(); 2];
            Member {
                incarnation: id,
                host: id,
                neighbourhood: id,
                package: None,
                rails,
                peer_timeout,
                ..Member::default()
            }
        };
        let roster = Roster::of_job(me, (0..RANKS).map(|rank| (rank, member(rank))));
        let mut engine = Engine::new(roster.into(), POOL.clone(), Arc::default());
        let region = Tensor::from(vec![0u8; REGION]).reshape(&[4, REGION / 4]).expect("it divides");
        engine.expose(&mut vec![region], true).expect("there is room");
        Self { engine, wire: Mock::default(), handles: Vec::new(), leases: Vec::new() }
    }

    /// Does something that an application might.
    fn call(&mut self, script: &mut Script<'_>) -> crate::Result<()> {
        let Self { engine, wire, handles, leases } = self;
        let (kind, peer) = (script.byte(), script.rank());
        let (key, tensor, is_given) = (script.key(), script.tensor(), kind & 16 != 0);
        let set = |tensor| TensorSet::from([("", tensor)]);
        match kind % 16 {
            0 | 1 => handles.push(engine.send(peer, &key, &tensor, wire)?),
            2 | 3 => {
                handles.push(engine.recv(peer, &key, None, &mut is_given.then_some(tensor))?)
            }
            4 | 5 => {
                let mut set = (is_given || peer == engine.cx.me).then(|| set(tensor));
                let group = Members::new(engine.roster(), None, 0..RANKS)?;
                let matching = [Matching::Next, Matching::Resume, Matching::Step(0)]
                    [usize::from(kind / 32 % 3)];
                handles.push(
                    engine.broadcast(BroadcastRequest::new(&group, matching, peer), &mut set)?,
                );
            }
            6 => {
                let publication = Publication::new(set(tensor), &Default::default(), None)?;
                let ranks = vec![engine.cx.me, if is_given { peer } else { engine.cx.me }];
                let request = PublishRequest::new(publication, ranks, None, false)?;
                leases.push(engine.publish("", peer.into(), request)?);
            }
            7 => {
                let wanted = if is_given { Wanted::Exactly(peer.into()) } else { Wanted::Latest };
                let request = FetchRequest { wanted, ..FetchRequest::default() };
                handles.push(engine.fetch("", request, &mut None, false)?);
            }
            8 => {
                let local = Selection::from(0..REGION);
                let access = Access { region: 1, is_write: is_given, selection: local.clone() };
                let owner = Owner { rank: peer, incarnation: peer.into(), address: [].into() };
                let batch = PageBatch { access, local, notification: None };
                handles.push(engine.access(&owner, batch, &mut vec![vec![0u8; REGION].into()])?);
            }
            9 => engine.end_step(Step::callers(0), ""),
            10 => {
                handles.pop().into_iter().for_each(|handle| drop(engine.give_up(handle, is_given)))
            }
            11 => handles.extend(leases.pop().map(|lease| engine.withdraw(lease))),
            12 if is_given => handles.push(engine.close()),
            12 if kind >= 192 => handles.push(engine.disconnect(peer)?),
            12 if kind >= 128 => {
                _ = engine.connect_to(Member::clone(engine.roster().member(peer)))?
            }
            13 => {
                for Handle { op, .. } in handles {
                    if let Some(lent) = engine.lent(*op) {
                        let copy = if is_given {
                            lent.snapshot(&engine.cx.pool)
                        } else {
                            Err(crate::Error::Closed)
                        };
                        engine.end_loan(*op, copy);
                    }
                }
            }
            _ => handles.retain(|&handle| engine.collect(handle).is_none()),
        }
        Ok(())
    }

    /// Puts a frame into a link's stream: a plausible one, or any that can be decoded.
    fn forge(&mut self, script: &mut Script<'_>, is_plausible: bool) -> Option<()> {
        let peer = Some(script.rank()).filter(|&peer| peer != self.engine.cx.me)?;
        let group = Members::new(self.engine.roster(), None, 0..RANKS).ok()?.id();
        let link = self.engine.cx.links.open(peer);
        if is_plausible {
            let tail = Manifest::encode(&TensorSet::from([("", script.tensor())])).ok()?;
            link.push(&script.frame(group), |stream| stream.extend(tail));
        } else {
            let decodes = |it: &&[u8]| Frame::decode(it).is_ok() || Eager::decode(it).is_ok();
            let frame = Some(script.bytes()).filter(decodes)?;
            link.push_with(|stream| stream.extend(frame));
        }
        Some(())
    }
}

/// Delivers the oldest message of `from`, after `damage`.
fn deliver(actors: &mut [Actor], from: usize, damage: impl FnOnce(&mut Vec<u8>)) -> Option<()> {
    let (route, mut message) = actors[from].wire.messages.pop_front()?;
    damage(&mut message);
    actors[route.peer as usize].engine.handle_message(route.theirs, &message);
    Some(())
}

/// Lets everything in flight arrive, and the answers to that, a few times over.
fn settle(actors: &mut [Actor], now: Duration, rounds: u8) {
    for from in (0..rounds).flat_map(|_| 0..RANKS as usize) {
        take_turn(actors, from, now);
    }
}

/// Ends the reads of `from`, and delivers all that it has to send.
fn take_turn(actors: &mut [Actor], from: usize, now: Duration) {
    let Actor { engine, wire, .. } = &mut actors[from];
    wire.reads.drain(..).for_each(|token| engine.handle_read(token, false));
    if let Some(job) = engine.poll_job() {
        job.step();
        engine.handle_job(job);
    }
    engine.flush(now, Flush::Everything, wire);
    engine.drain_finished().for_each(drop);
    while deliver(actors, from, |_| ()).is_some() {}
}

/// Runs `input` as a script.
pub fn engine(input: &[u8]) {
    _ = Manifest::decode(input).map(|manifest| manifest.byte_len());
    let (mut script, mut now) = (Script(input), Duration::ZERO);
    let mut actors = Vec::from_iter((0..RANKS).map(Actor::new));
    while !script.0.is_empty() {
        let (step, rank) = (script.byte(), script.rank() as usize);
        let actor = &mut actors[rank];
        match step % 8 {
            0 | 1 => _ = actor.call(&mut script),
            2 | 3 => _ = actor.forge(&mut script, step % 16 != 3),
            4 => settle(&mut actors, now, step / 32 + 1),
            5 => now += Duration::from_millis(step.into()),
            6 => {
                actor.engine.flush(now, Flush::Everything, &mut actor.wire);
                let (at, bytes) = (usize::from(script.byte()), script.bytes());
                deliver(&mut actors, rank, |message| {
                    message.iter_mut().skip(at).zip(bytes).for_each(|(old, new)| *old ^= new);
                });
            }
            _ => actor.engine.handle_message(step / 8 % 2, script.bytes()),
        }
    }
    settle(&mut actors, now, 4);
    actors.iter_mut().for_each(|actor| actor.engine.close_now());
    settle(&mut actors, now, 4);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Error, Loss, limits, protocol::link::Link};

    /// Has rank 1 `push` a frame to rank 0 `count` times, and returns how that broke the protocol.
    fn breach(push: impl Fn(&mut Link), count: usize) -> Option<&'static str> {
        let mut actors = Vec::from_iter((0..RANKS).map(Actor::new));
        for _ in 0..count {
            push(actors[1].engine.cx.links.open(0));
            settle(&mut actors, Duration::ZERO, 4);
        }
        match actors[0].engine.cx.links.open(1).lost.clone()? {
            Loss::Protocol(violation) => Some(violation),
            other => panic!("{other}"),
        }
    }

    /// Random faults seldom hold a confirmation up for as long as the next reader needs.
    #[test]
    fn a_relay_confirms_nothing_before_its_own_source_has() {
        const LEN: usize = 600 << 10;
        let mut actors = Vec::from_iter((0..RANKS).map(Actor::new));
        for Actor { engine, .. } in &mut actors {
            engine.roster().peers().into_iter().for_each(|peer| engine.cx.links.watch(peer));
        }
        settle(&mut actors, Duration::ZERO, 4);
        let mut handles = Vec::new();
        for (rank, Actor { engine, .. }) in actors.iter_mut().enumerate() {
            let mut set =
                (rank == 0).then(|| TensorSet::from([("", Tensor::from(vec![0u8; LEN]))]));
            let group = Members::new(engine.roster(), None, 0..RANKS).unwrap();
            let request = BroadcastRequest::new(&group, Matching::Next, 0);
            handles.push(engine.broadcast(request, &mut set).unwrap());
        }
        // The root sends its plans, grants to the first receiver, and then stalls.
        for from in [0, 1, 0].into_iter().chain([1, 2].repeat(20)) {
            take_turn(&mut actors, from, Duration::ZERO);
        }
        let peers = actors[2].engine.stats().peers;
        assert!(peers.iter().any(|peer| peer.rank == 1 && peer.bytes_received >= LEN as u64));
        assert!(actors[2].engine.collect(handles[2]).is_none(), "unconfirmed bytes were delivered");

        settle(&mut actors, Duration::ZERO, 4);
        assert!(actors[2].engine.collect(handles[2]).unwrap().result.is_ok());
    }

    #[test]
    fn a_greeting_counts_only_with_the_token_and_at_the_node_that_it_is_for() {
        let mut actors = Vec::from_iter((0..RANKS).map(Actor::new));
        let key = OwnedKey { step: None, name: "".into() };
        for (secret, to, is_heard) in [([1; 32], 1, false), ([0; 32], 2, false), ([0; 32], 1, true)]
        {
            let mut roster = Roster::clone(actors[0].engine.roster());
            roster.secret.0 = secret;
            let mut engine =
                Engine::new(roster.into(), actors[0].engine.cx.pool.clone(), Arc::default());
            // It has the right address, which anyone may have seen.
            engine.cx.links.address = actors[0].engine.address().clone();
            let mut wire = Mock::default();
            engine.recv(1, &key, None, &mut None).unwrap();
            engine.flush(Duration::ZERO, Flush::Everything, &mut wire);
            for (route, message) in wire.messages {
                actors[to].engine.handle_message(route.theirs, &message);
            }
            assert_eq!(actors[to].engine.cx.links.get(0).is_some(), is_heard);
        }
    }

    #[test]
    fn a_sender_that_ignores_its_credit_is_lost() {
        let (key, bytes) = (OwnedKey { step: None, name: "".into() }, vec![0u8; 16 << 10]);
        let push = |link: &mut Link| link.push_eager(&key, &bytes.clone().into());
        let fitting = limits::CREDIT / (bytes.len() + 512);
        assert_eq!(breach(push, fitting), None);
        assert!(breach(push, fitting + 1).unwrap().contains("credit"));
    }

    #[test]
    fn a_sender_that_makes_one_offer_twice_is_lost() {
        let mut actors = Vec::from_iter((0..RANKS).map(Actor::new));
        let key = OwnedKey { step: None, name: "".into() };
        let info = Tensor::from(vec![0u8; REGION]).info().clone();
        let offer =
            Frame::Offer { key: key.clone(), info, number: 1, descriptor: Descriptor::new() };
        (0..2).for_each(|_| actors[1].engine.cx.links.push(0, &offer));
        settle(&mut actors, Duration::ZERO, 4);
        let receives = [(); 2].map(|()| actors[0].engine.recv(1, &key, None, &mut None));
        settle(&mut actors, Duration::ZERO, 4);
        for receive in receives {
            let result = actors[0].engine.collect(receive.unwrap()).unwrap().unpack().0;
            assert!(matches!(result, Err(Error::PeerLost { cause: Loss::Protocol(_), .. })));
        }
    }

    #[test]
    fn a_small_tensor_whose_key_is_not_text_loses_its_sender() {
        let named = |byte| {
            let eager = [0xff, crate::DType::U8 as u8, 0, 0, 4, byte, 7];
            breach(|link| link.push_with(|stream| stream.extend(eager)), 1)
        };
        assert_eq!([b'k', 0xc0].map(named), [None, Some("a key is not text")]);
    }

    #[test]
    fn a_name_past_the_limit_is_not_kept() {
        let frame = |len| {
            Frame::Version(VersionFrame::Publishes { name: "x".repeat(len).into(), coordinator: 1 })
        };
        let naming = |len| breach(|link| link.push(&frame(len), |_| ()), 1);
        assert_eq!(naming(limits::TEXT), None);
        assert_eq!(naming(limits::TEXT + 1), Some("a name is too long"));
    }

    #[test]
    fn plans_that_come_early_are_bounded_in_bytes() {
        let (Actor { mut engine, .. }, manifest) = (Actor::new(0), vec![0; limits::MANIFEST]);
        let is_kept = |&number: &u64| {
            let id =
                BroadcastId { group: GroupId { label: 0, processes: 0 }, turn: Turn::Nth(number) };
            let plan = Frame::Plan {
                id,
                chunk: 1,
                part: Part::default(),
                repeats: Vec::new(),
                restarted: None,
            };
            engine.broadcasts.handle(1, plan, &manifest, &mut engine.cx).is_ok()
        };
        assert_eq!((0..20).take_while(is_kept).count(), limits::EARLY_PLANS / manifest.len() - 1);
    }
}
