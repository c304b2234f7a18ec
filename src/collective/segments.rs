//! Reductions and gathers of large tensors, a **segment** at a time.
//!
//! A segment has a piece of one length for each slot of the [grid](super::grid). Only copies in the
//! pool are ever sent, so a collective that is dropped is done with its caller's tensors at once.

use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::{
    grid::{Grid, Team},
    reduce::{Reducer, Terms},
    session::Session,
};
use crate::{DType, Result, Tensor};

/// Long beside the cost of a message, and short enough to stay in the cache.
pub(super) const PIECE: usize = 512 << 10;
/// Larger groups have shorter pieces.
const MAX_SEGMENT: usize = 8 << 20;
/// Segments in flight, so that some are on the wire while another is reduced.
pub(super) const WINDOW: usize = 4;
/// No element, and no cache line, lies in two pieces.
const ALIGNMENT: usize = 64;

pub(super) struct Segments<'a> {
    session: &'a Session,
    grid: Grid,
}

impl<'a> Segments<'a> {
    pub fn new(session: &'a Session) -> Self {
        Self { session, grid: Grid::new(session.members.iter().map(|it| it.host), session.me) }
    }

    pub async fn all_reduce(&self, tensor: Tensor, reducer: Reducer) -> Result<Tensor> {
        let (size, len, dtype) = (self.session.size(), tensor.byte_len(), tensor.dtype());
        let locked = Mutex::new(tensor);
        let tensor = &locked;
        let share = len.div_ceil(size).next_multiple_of(ALIGNMENT);
        self.for_each(share, |piece| async move {
            // The last segment may reach past the tensor's end.
            let (first, end) = ((piece.start * size).min(len), (piece.end * size).min(len));
            let mut segment = self.session.scratch(piece.len() * size)?;
            let (bytes, padding) = segment.as_bytes_mut()?.split_at_mut(end - first);
            tensor.lock().read_at(first, bytes)?;
            padding.fill(0);

            let ours = self.scatter(piece.start, segment, dtype, reducer).await?;
            let mut at = first;
            for part in self.gather(piece.start, ours).await? {
                let bytes = &part.as_bytes()?[..part.byte_len().min(end - at)];
                tensor.lock().write_at(at, bytes)?;
                at += bytes.len();
            }
            Ok(())
        })
        .await?;
        Ok(locked.into_inner())
    }

    pub async fn reduce_scatter(
        &self,
        tensor: &Tensor,
        out: Tensor,
        reducer: Reducer,
    ) -> Result<Tensor> {
        let (share, locked) = (out.byte_len(), Mutex::new(out));
        let out = &locked;
        self.for_each(share, |piece| async move {
            let mut segment = self.session.scratch(piece.len() * self.session.size())?;
            let slots = segment.as_bytes_mut()?.chunks_mut(piece.len());
            for (slot, member) in slots.zip(&self.grid.members) {
                tensor.read_at(member * share + piece.start, slot)?;
            }
            let ours = self.scatter(piece.start, segment, tensor.dtype(), reducer).await?;
            out.lock().write_at(piece.start, ours.as_bytes()?)
        })
        .await?;
        Ok(locked.into_inner())
    }

    pub async fn all_gather(&self, tensor: &Tensor, out: Tensor) -> Result<Tensor> {
        let (share, locked) = (tensor.byte_len(), Mutex::new(out));
        let out = &locked;
        self.for_each(share, |piece| async move {
            let mut ours = self.session.scratch(piece.len())?;
            tensor.read_at(piece.start, ours.as_bytes_mut()?)?;
            let mut members = self.grid.members.iter();
            for part in self.gather(piece.start, ours).await? {
                for (slot, member) in part.as_bytes()?.chunks(piece.len()).zip(&mut members) {
                    out.lock().write_at(member * share + piece.start, slot)?;
                }
            }
            Ok(())
        })
        .await?;
        Ok(locked.into_inner())
    }

    /// Calls `run` with the pieces of a member's `share` of the bytes.
    async fn for_each<F>(&self, share: usize, run: impl Fn(Range<usize>) -> F) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        let len = PIECE.min(MAX_SEGMENT / self.session.size()).next_multiple_of(ALIGNMENT);
        let pieces = (0..share).step_by(len).map(move |start| start..share.min(start + len));
        stream::iter(pieces).map(Ok).try_for_each_concurrent(WINDOW, run).await
    }

    /// Reduces a segment, and returns the piece of our slot.
    async fn scatter(
        &self,
        id: usize,
        mut ours: Tensor,
        dtype: DType,
        reducer: Reducer,
    ) -> Result<Tensor> {
        let mut from_type = dtype;
        for (axis, team) in self.grid.teams.iter().enumerate() {
            let len = ours.byte_len() / team.members.len();
            let part = |place: usize| ours.clone().narrow(0, place * len..(place + 1) * len);
            let parts = self.exchange(team, &format!("scatter {id} {axis}"), part).await?;

            let is_last = axis + 1 == self.grid.teams.len();
            let to_type = if is_last { dtype } else { reducer.accumulator };
            ours = self.session.scratch(len / from_type.width() * to_type.width())?;
            let bytes = parts.iter().map(Tensor::as_bytes).collect::<Result<_>>()?;
            let members = is_last.then_some(self.session.size());
            reducer.reduce(
                Terms { bytes, dtype: from_type },
                ours.as_bytes_mut()?,
                to_type,
                members,
            );
            from_type = to_type;
        }
        Ok(ours)
    }

    /// Gives all the piece of our slot. Returns the whole segment, in a few parts.
    async fn gather(&self, id: usize, piece: Tensor) -> Result<Vec<Tensor>> {
        let mut parts = vec![piece];
        for (axis, team) in self.grid.teams.iter().enumerate().rev() {
            let ours = self.concatenate(parts)?;
            parts =
                self.exchange(team, &format!("gather {id} {axis}"), |_| Ok(ours.clone())).await?;
        }
        Ok(parts)
    }

    /// Sends each of a team the `part` for its place. Returns their parts for us, our own among them.
    async fn exchange(
        &self,
        team: &Team,
        key: &str,
        part: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (session, ours) = (self.session, part(team.me)?);
        let mut operations = Vec::new();
        for place in team.others() {
            let member = team.members[place];
            let receive = session.recv(member, key)?;
            operations.push((place, receive, session.send(member, key, &part(place)?)?));
        }
        let (len, mut parts) = (ours.byte_len(), vec![ours; team.members.len()]);
        for (place, receive, send) in operations {
            parts[place] = session.check_len(team.members[place], receive.await?, len)?;
            send.await?;
        }
        Ok(parts)
    }

    fn concatenate(&self, mut parts: Vec<Tensor>) -> Result<Tensor> {
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        let len = parts[0].byte_len();
        let mut whole = self.session.scratch(len * parts.len())?;
        for (to, part) in whole.as_bytes_mut()?.chunks_mut(len).zip(parts) {
            to.copy_from_slice(part.as_bytes()?);
        }
        Ok(whole)
    }
}
