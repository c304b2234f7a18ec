//! Collectives: each member gets the right result, or an error that a fault accounts for.
//!
//! The production futures run here. Their transport leaves each call on a desk, from which the process
//! takes it to its engine.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{memory::blank, process::Process, world::World};
use crate::{
    DType, Error, Loss, Rank, ReduceOp, Result, Tensor, TensorInfo,
    collective::{
        Session,
        transport::{Started, Transport},
    },
    memory::Pool,
    node::GroupMember,
    protocol::{Handle, OwnedKey, Returned, Roster, Step},
};

/// The longest tensors then have several pieces, which are too long for frames.
const PIECE_LEN: usize = 140 << 10;

/// What all members call.
#[derive(Clone, Copy)]
pub struct Collective {
    kind: Kind,
    /// The elements for each member.
    share: usize,
    is_given_up: bool,
}

#[derive(Clone, Copy)]
enum Kind {
    Barrier,
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
}

/// One process's part in them.
#[derive(Default)]
pub struct Member {
    started: usize,
    running: Vec<Running>,
    operations: Vec<Operation>,
    desk: Arc<Mutex<Desk>>,
}

struct Running {
    number: usize,
    future: BoxFuture<'static, Result<Vec<Tensor>>>,
    sources: Vec<Tensor>,
}

struct Operation {
    handle: Handle,
    peer: Rank,
    reply: Reply,
}

type Reply = oneshot::Sender<Result<Option<Tensor>>>;

#[derive(Default)]
struct Desk {
    calls: Vec<Call>,
    roster: Option<Arc<Roster>>,
}

enum Call {
    Send(Rank, OwnedKey, Tensor, Reply),
    Recv(Rank, OwnedKey, Option<Tensor>, Reply),
    Abort(Step, String),
}

struct Clerk {
    desk: Arc<Mutex<Desk>>,
    pool: Arc<Pool>,
}

impl Clerk {
    fn leave(
        &self,
        step: u64,
        name: &str,
        call: impl FnOnce(OwnedKey, Reply) -> Call,
    ) -> Started<Option<Tensor>> {
        let (reply, outcome) = oneshot::channel();
        let key = OwnedKey { step: Some(Step::internal(step)), name: name.into() };
        self.desk.lock().calls.push(call(key, reply));
        outcome.map(|outcome| outcome.expect("its process lives")).boxed()
    }
}

impl Transport for Clerk {
    fn send(&self, peer: Rank, step: u64, key: &str, tensor: &Tensor) -> Started<()> {
        let call = |key, reply| Call::Send(peer, key, tensor.clone(), reply);
        self.leave(step, key, call).map_ok(drop).boxed()
    }

    fn recv(&self, peer: Rank, step: u64, key: &str, into: Option<Tensor>) -> Started<Tensor> {
        let call = |key, reply| Call::Recv(peer, key, into, reply);
        self.leave(step, key, call).map_ok(Option::unwrap).boxed()
    }

    fn abort_step(&self, step: u64, reason: &str) {
        self.desk.lock().calls.push(Call::Abort(Step::internal(step), reason.into()));
    }

    fn alloc(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::pooled(&self.pool, TensorInfo::new(dtype, shape)?)
    }

    fn incarnation_of(&self, rank: Rank) -> Option<u64> {
        Some(self.desk.lock().roster.as_ref()?.get(rank)?.incarnation)
    }

    fn pins_memory(&self) -> bool {
        false
    }

    fn has_shm(&self) -> bool {
        false
    }
}

/// An element of what `rank` brings.
fn value(number: usize, rank: usize, place: usize) -> u64 {
    (number << 48 | (rank + 1) << 24 | place) as u64
}

impl Collective {
    /// The elements that `me` is to get, one tensor after another.
    fn expected(self, number: usize, me: usize, size: usize) -> Vec<u64> {
        let (all, ours) = (0..size * self.share, me * self.share..(me + 1) * self.share);
        let sum = |place| (0..size).map(|rank| value(number, rank, place)).sum();
        let from_each = |places: std::ops::Range<usize>| {
            let of = |rank| places.clone().map(move |place| value(number, rank, place));
            (0..size).flat_map(of).collect()
        };
        match self.kind {
            Kind::Barrier => Vec::new(),
            Kind::AllReduce => all.map(sum).collect(),
            Kind::AllGather => from_each(0..self.share),
            Kind::ReduceScatter => ours.map(sum).collect(),
            Kind::AllToAll => from_each(ours),
        }
    }

    fn start(self, number: usize, mut session: Session, process: &Process, size: usize) -> Running {
        let Self { kind, share, .. } = self;
        let brought = |first: usize, len| {
            let mut tensor = blank(&process.pool, len);
            for (element, place) in tensor.as_mut_slice().unwrap().iter_mut().zip(first..) {
                *element = value(number, process.rank as usize, place);
            }
            tensor
        };
        let (sources, out) = match kind {
            Kind::Barrier => (Vec::new(), blank(&process.pool, 0)),
            Kind::AllReduce => (Vec::new(), brought(0, size * share)),
            Kind::AllGather => (vec![brought(0, share)], blank(&process.pool, size * share)),
            Kind::ReduceScatter => (vec![brought(0, size * share)], blank(&process.pool, share)),
            Kind::AllToAll => {
                ((0..size).map(|to| brought(to * share, share)).collect(), blank(&process.pool, 0))
            }
        };
        let (lent, one) = (sources.clone(), |tensor| vec![tensor]);
        let future = async move {
            let result = match kind {
                Kind::Barrier => session.barrier().await.map(|()| Vec::new()),
                Kind::AllReduce => session.all_reduce(out, ReduceOp::Sum).await.map(one),
                Kind::AllGather => session.all_gather(&lent[0], out).await.map(one),
                Kind::ReduceScatter => {
                    session.reduce_scatter(&lent[0], out, ReduceOp::Sum).await.map(one)
                }
                Kind::AllToAll => session.all_to_all(&lent, vec![None; size]).await,
            };
            session.conclude(result)
        };
        Running { number, future: future.boxed(), sources }
    }
}

impl Member {
    /// The peers that it waits for.
    pub fn needs(&self) -> impl Iterator<Item = Rank> {
        self.operations.iter().map(|operation| operation.peer)
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }
}

impl Process {
    /// Makes the calls that lie on the desk, and answers those that have ended. Says whether any has.
    fn clear_desk(&mut self) -> bool {
        let (Self { engine, rails, member, .. }, mut has_answered) = (self, false);
        for Operation { handle, .. } in member.operations.extract_if(.., |it| it.reply.is_closed())
        {
            engine.give_up(handle, true);
        }
        for call in std::mem::take(&mut member.desk.lock().calls) {
            let (peer, started, reply) = match call {
                Call::Send(peer, key, tensor, reply) => {
                    (peer, engine.send(peer, &key, &tensor, rails), reply)
                }
                Call::Recv(peer, key, mut into, reply) => {
                    (peer, engine.recv(peer, &key, None, &mut into), reply)
                }
                Call::Abort(step, reason) => {
                    engine.end_step(step, &reason);
                    continue;
                }
            };
            match started {
                Ok(handle) => member.operations.push(Operation { handle, peer, reply }),
                Err(error) => has_answered |= reply.send(Err(error)).is_ok(),
            }
        }
        for operation in std::mem::take(&mut member.operations) {
            let Some(outcome) = engine.collect(operation.handle) else {
                member.operations.push(operation);
                continue;
            };
            let (result, tensor) = match outcome.unpack() {
                (result, Returned::Tensor(came) | Returned::Pair(came, _)) => (result, Some(came)),
                (result, _) => (result, None),
            };
            has_answered |= operation.reply.send(result.map(|()| tensor)).is_ok();
        }
        has_answered
    }
}

impl World {
    /// Starts the next that another rank has started, or else a new one.
    pub fn start_collective(&mut self, process: &mut Process) {
        let Some(founders) = &process.founders else { return };
        let number = process.member.started;
        process.member.started += 1;
        if number == self.collectives.len() {
            let kinds = [
                Kind::Barrier,
                Kind::AllReduce,
                Kind::AllGather,
                Kind::ReduceScatter,
                Kind::AllToAll,
            ];
            let (kind, share) = (self.die.choice(kinds).unwrap(), self.any_len());
            self.collectives.push(Collective { kind, share, is_given_up: false });
        }
        let members = GroupMember::all(founders);
        let (size, desk) = (members.len(), process.member.desk.clone());
        let clerk = Box::new(Clerk { desk, pool: process.pool.clone() });
        let session = Session::new(clerk, process.rank, members, number as u64, PIECE_LEN);
        let running = self.collectives[number].start(number, session, process, size);
        process.member.running.push(running);
    }

    pub fn give_up_a_collective(&mut self, process: &mut Process) {
        let Some(index) = self.die.choice(0..process.member.running.len()) else { return };
        let Running { number, future, sources } = process.member.running.remove(index);
        self.collectives[number].is_given_up = true;
        drop(future);
        process.clear_desk();
        sources.into_iter().for_each(|source| self.memory.take_back(source));
    }

    /// Starts those that `process` is behind with. Says whether all have ended.
    pub fn drain_collectives(&mut self, process: &mut Process) -> bool {
        while process.founders.is_some() && process.member.started < self.collectives.len() {
            self.start_collective(process);
        }
        process.member.is_idle()
    }

    pub fn advance_collectives(&mut self, process: &mut Process) {
        process.member.desk.lock().roster = Some(process.engine.roster().clone());
        loop {
            let mut ended = Vec::new();
            for mut running in std::mem::take(&mut process.member.running) {
                match running.future.poll_unpin(&mut Context::from_waker(Waker::noop())) {
                    Poll::Ready(result) => ended.push((running.number, result, running.sources)),
                    Poll::Pending => process.member.running.push(running),
                }
            }
            let has_answered = process.clear_desk();
            for (number, result, sources) in ended {
                self.check_collective(process, number, result);
                sources.into_iter().for_each(|source| self.memory.take_back(source));
            }
            // A stream of futures may yield with work left.
            if !has_answered && (process.member.is_idle() || !process.engine.is_closed()) {
                return;
            }
        }
    }

    fn check_collective(&mut self, process: &Process, number: usize, result: Result<Vec<Tensor>>) {
        let (collective, rank) = (self.collectives[number], process.rank);
        let error = match result {
            Ok(tensors) => {
                let expected = collective.expected(number, rank as usize, self.size() as usize);
                let elements = tensors.iter().flat_map(|it| it.as_slice::<u64>().unwrap());
                assert!(elements.eq(&expected), "wrong bytes were delivered");
                return tensors.into_iter().for_each(|tensor| self.memory.take_back(tensor));
            }
            Err(error) => error,
        };
        // Members pass on what has failed them.
        let is_passed_on = match &error {
            Error::PeerLost { cause: Loss::Protocol(_), .. } => false,
            Error::PeerLost { peer, cause: Loss::GaveUp, .. } => {
                self.contact.may_be_lost(rank) || self.contact.may_be_lost(*peer)
            }
            Error::PeerLost { peer, .. } => self.contact.may_be_lost(*peer),
            Error::PeerFailed { peer, .. } => {
                collective.is_given_up || self.contact.may_be_lost(*peer)
            }
            _ => false,
        };
        if !is_passed_on {
            self.check_error(process, &error);
        }
    }
}
