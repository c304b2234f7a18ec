//! Reductions and gathers of large tensors, a **segment** at a time.
//!
//! A segment has a piece of one length for each slot of the [grid](super::grid).

use std::ops::Range;

use super::{
    exchange::Exchange,
    grid::{Grid, Team},
    pieces::{Runs, Sink, WINDOW, for_each_piece},
    reduce::{Reducer, Stage, Terms},
    session::Session,
};
use crate::{Result, Tensor};

/// Larger groups have shorter pieces.
const MAX_SEGMENT: usize = 16 << 20;
/// No element, and no cache line, lies in two pieces.
const ALIGNMENT: usize = 64;

pub(super) struct Segments<'a> {
    session: &'a Session,
    grid: Grid,
    /// A member's part of the bytes.
    share: usize,
    piece_len: usize,
}

/// Where a segment's pieces lie in a tensor.
struct Segment {
    /// The same on all members.
    id: usize,
    /// By slot.
    pieces: Runs,
}

impl Segment {
    /// The pieces for that place in the first team.
    fn part(&self, team: &Team, place: usize) -> Runs {
        let slots = self.pieces.starts.len() / team.members.len();
        Runs { starts: self.pieces.starts[place * slots..][..slots].into(), len: self.pieces.len }
    }
}

impl<'a> Segments<'a> {
    /// `len` is that of the whole tensor that is reduced or gathered.
    pub fn new(session: &'a Session, len: usize) -> Self {
        let grid = Grid::new(session.members.iter().map(|it| it.host), session.me);
        let (share, most) = (len.div_ceil(session.size()), session.piece_len);
        // A ring needs several segments to keep its links busy.
        let piece_len =
            share.div_ceil(WINDOW).clamp(most / 16, most).min(MAX_SEGMENT / session.size());
        Self { session, grid, share, piece_len: piece_len.next_multiple_of(ALIGNMENT) }
    }

    pub async fn all_reduce(&self, tensor: Tensor, reducer: Reducer) -> Result<Tensor> {
        let (size, share) = (self.session.size(), self.share.next_multiple_of(ALIGNMENT));
        let sink = Sink::new(tensor)?;
        for_each_piece(share, self.piece_len, async |piece| {
            let starts = (0..size).map(|slot| piece.start * size + slot * piece.len()).collect();
            let segment = Segment { id: piece.start, pieces: Runs { starts, len: piece.len() } };
            let ours = if self.is_better_in_place(reducer) {
                // SAFETY: segments do not overlap.
                unsafe { self.scatter_in_place(&segment, &sink, reducer) }.await?
            } else {
                self.scatter(&segment, sink.tensor(), reducer).await?
            };
            // SAFETY: segments do not overlap, and the scatter has ended its use of this one.
            unsafe { self.gather(&segment, ours, &sink) }.await
        })
        .await?;
        Ok(sink.into_tensor())
    }

    pub async fn reduce_scatter(
        &self,
        tensor: &Tensor,
        out: Tensor,
        reducer: Reducer,
    ) -> Result<Tensor> {
        let sink = Sink::new(out)?;
        for_each_piece(self.share, self.piece_len, async |piece| {
            let ours = self.scatter(&self.of_shares(&piece), tensor, reducer).await?;
            // SAFETY: pieces do not overlap.
            unsafe { sink.write(&piece.into(), &ours) }
        })
        .await?;
        Ok(sink.into_tensor())
    }

    pub async fn all_gather(&self, tensor: &Tensor, out: Tensor) -> Result<Tensor> {
        let sink = Sink::new(out)?;
        for_each_piece(self.share, self.piece_len, async |piece| {
            // It may lie in `out`, and neighbours read a copy in the pool sooner.
            let ours = Runs::from(piece.clone()).copy_of(tensor, self.session)?;
            let segment = self.of_shares(&piece);
            // SAFETY: segments do not overlap.
            unsafe { self.gather(&segment, ours, &sink) }.await
        })
        .await?;
        Ok(sink.into_tensor())
    }

    /// That `piece` of each member's share of a tensor.
    fn of_shares(&self, piece: &Range<usize>) -> Segment {
        let starts = self.grid.members.iter().map(|member| member * self.share + piece.start);
        Segment { id: piece.start, pieces: Runs { starts: starts.collect(), len: piece.len() } }
    }

    fn exchange(&self, phase: &str, segment: &Segment, axis: usize) -> Exchange<'_> {
        let key = format!("{phase} {} {axis}", segment.id);
        Exchange { session: self.session, team: &self.grid.teams[axis], key }
    }

    fn is_ring(&self, team: &Team) -> bool {
        team.spans_hosts && team.members.len() > 2 && self.share >= 2 * self.piece_len
    }

    /// It saves a copy if one exchange does it all. But neighbours read the pool faster.
    fn is_better_in_place(&self, reducer: Reducer) -> bool {
        let [team] = &self.grid.teams[..] else { return false };
        let is_read_from_pool = !team.spans_hosts && self.session.transport.has_shm();
        !self.is_ring(team) && !reducer.widens() && !is_read_from_pool
    }

    /// As [`Self::scatter`] with one team, and to the same bits. The piece may lie in `sink`.
    ///
    /// # Safety
    /// Nothing else may use that segment of the sink meanwhile.
    async unsafe fn scatter_in_place(
        &self,
        segment: &Segment,
        sink: &Sink,
        reducer: Reducer,
    ) -> Result<Tensor> {
        let exchange = self.exchange("scatter", segment, 0);
        let part = |place| segment.part(exchange.team, place).of(sink.tensor(), self.session);
        let mut others = exchange.directly(part).await?;
        let ours = others.remove(exchange.team.me);
        let others = others.iter().map(Tensor::as_bytes).collect::<Result<Vec<_>>>()?;
        let (before, after) = others.split_at(exchange.team.me);
        // SAFETY: the caller's promise, and this part was sent to nobody.
        reducer.reduce_in_place(before, unsafe { &mut *ours.bytes_to_fill()? }, after);
        Ok(ours)
    }

    /// Reduces a segment of `tensor`, and returns the piece of our slot.
    async fn scatter(
        &self,
        segment: &Segment,
        tensor: &Tensor,
        reducer: Reducer,
    ) -> Result<Tensor> {
        let mut totals = None::<Tensor>;
        for (axis, team) in self.grid.teams.iter().enumerate() {
            let part = |place: usize| match &totals {
                None => segment.part(team, place).of(tensor, self.session),
                Some(totals) => {
                    let len = totals.byte_len() / team.members.len();
                    totals.clone().narrow(0, place * len..(place + 1) * len)
                }
            };
            let stage = if axis == 0 { Stage::Elements } else { Stage::Totals };
            let is_last = axis + 1 == self.grid.teams.len();
            let exchange = self.exchange("scatter", segment, axis);
            // A ring passes on totals, which may be longer than the elements.
            let is_ring =
                self.is_ring(team) && reducer.width(stage) == reducer.width(Stage::Totals);
            totals = Some(if is_ring {
                let add_ours = |count: usize, came| {
                    let place = team.before(count + 1);
                    self.reduce(reducer, &[came, part(place)?], stage, is_last && place == team.me)
                };
                exchange.in_a_ring(part(team.before(1))?, add_ours).await?
            } else {
                self.reduce(reducer, &exchange.directly(part).await?, stage, is_last)?
            });
        }
        Ok(totals.expect("a grid has an axis"))
    }

    /// With `is_final`, the `terms` stand for all members.
    fn reduce(
        &self,
        reducer: Reducer,
        terms: &[Tensor],
        stage: Stage,
        is_final: bool,
    ) -> Result<Tensor> {
        let members = is_final.then_some(self.session.size());
        let count = terms[0].byte_len() / reducer.width(stage);
        let mut reduced = self.session.scratch(count * reducer.width(Stage::of_result(members)))?;
        let bytes = terms.iter().map(Tensor::as_bytes).collect::<Result<_>>()?;
        reducer.reduce(&Terms { bytes, stage }, reduced.as_bytes_mut()?, members);
        Ok(reduced)
    }

    /// Gives all the piece of our slot, and fills the segment in `sink`.
    ///
    /// # Safety
    /// Nothing else may use that segment of the sink meanwhile.
    async unsafe fn gather(&self, segment: &Segment, mut ours: Tensor, sink: &Sink) -> Result<()> {
        for axis in (1..self.grid.teams.len()).rev() {
            ours = self.concatenate(self.gather_parts(segment, axis, ours).await?)?;
        }
        let Exchange { session, team, key } = self.exchange("gather", segment, 0);
        if self.is_ring(team) {
            for (place, part) in self.gather_parts(segment, 0, ours).await?.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { sink.write(&segment.part(team, place), part)? };
            }
            return Ok(());
        }
        let mut operations = Vec::new();
        for place in team.others() {
            let member = team.members[place];
            // SAFETY: the caller's promise, and the parts do not overlap.
            let filling = unsafe { sink.recv(session, member, &key, segment.part(team, place))? };
            operations.push((filling, session.send(member, &key, &ours)?));
        }
        // SAFETY: likewise.
        unsafe { sink.write(&segment.part(team, team.me), &ours)? };
        for (filling, send) in operations {
            filling.finish(session).await?;
            send.await?;
        }
        Ok(())
    }

    /// What each member of the team along that axis has, in their order.
    async fn gather_parts(
        &self,
        segment: &Segment,
        axis: usize,
        ours: Tensor,
    ) -> Result<Vec<Tensor>> {
        let exchange @ Exchange { team, .. } = self.exchange("gather", segment, axis);
        if !self.is_ring(team) {
            return exchange.directly(|_| Ok(ours.clone())).await;
        }
        let mut parts = vec![ours.clone(); team.members.len()];
        let keep = |count, came: Tensor| {
            parts[team.before(count)] = came.clone();
            Ok(came)
        };
        exchange.in_a_ring(ours, keep).await?;
        Ok(parts)
    }

    fn concatenate(&self, parts: Vec<Tensor>) -> Result<Tensor> {
        let len = parts[0].byte_len();
        let mut whole = self.session.scratch(len * parts.len())?;
        for (to, part) in whole.as_bytes_mut()?.chunks_mut(len).zip(parts) {
            to.copy_from_slice(part.as_bytes()?);
        }
        Ok(whole)
    }
}
