//! An exchange in which each pair of members has tensors of its own, of any size.

use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, future::try_join, stream};

use super::{
    agreement::Elements,
    pieces::{Runs, Sink, for_each_piece},
    session::Session,
};
use crate::{Error, Result, Tensor, TensorInfo};

const KEY: &str = "all_to_all";
/// Peers that a member sends to at once.
const PEERS: usize = 4;

/// `tensors` and `out` have an entry for each member.
pub(super) async fn run(
    session: &Session,
    tensors: &[Tensor],
    mut out: Vec<Option<Tensor>>,
) -> Result<Vec<Tensor>> {
    let (me, size) = (session.me, session.size());
    let own = &tensors[me];
    let mut own_copy = destination(session, me, own.info(), out[me].take())?;
    own_copy.overwrite_with(own)?;

    // Whoever we send to in a turn receives from us in the same one, so no two wait for each other.
    let turns = (1..size).map(|shift| {
        let (to, from) = ((me + shift) % size, (me + size - shift) % size);
        try_join(send(session, to, &tensors[to]), receive(session, from, out[from].take()))
    });
    let turns = Vec::from_iter(turns);
    let done: Vec<_> = stream::iter(turns).buffered(PEERS).try_collect().await?;

    let mut received = Vec::from_iter(done.into_iter().map(|((), tensor)| tensor));
    received.reverse();
    received.insert(0, own_copy);
    received.rotate_right(me);
    Ok(received)
}

async fn send(session: &Session, to: usize, tensor: &Tensor) -> Result<()> {
    let info = postcard::to_stdvec(tensor.info()).expect("a vector can grow");
    session.send(to, KEY, &info.into())?.await?;
    for_each_piece(tensor.byte_len(), session.piece_len, async |piece| {
        let key = key(&piece);
        session.send(to, &key, &Runs::from(piece).of(tensor, session)?)?.await
    })
    .await
}

async fn receive(session: &Session, from: usize, out: Option<Tensor>) -> Result<Tensor> {
    let info = session.recv(from, KEY, None)?.await?;
    let info = postcard::from_bytes(info.as_bytes()?).map_err(|_| session.violation(from))?;
    let sink = Sink::new(destination(session, from, &info, out)?)?;
    for_each_piece(info.byte_len(), session.piece_len, async |piece| {
        // SAFETY: pieces do not overlap.
        let filling = unsafe { sink.recv(session, from, &key(&piece), piece.into())? };
        filling.finish(session).await
    })
    .await?;
    Ok(sink.into_tensor())
}

fn key(piece: &Range<usize>) -> String {
    format!("{KEY} {}", piece.start)
}

fn destination(
    session: &Session,
    from: usize,
    sent: &TensorInfo,
    out: Option<Tensor>,
) -> Result<Tensor> {
    let Some(out) = out else {
        return Ok(session.transport.alloc(sent.dtype(), sent.shape())?.with_tag(sent.tag()));
    };
    if (out.dtype(), out.byte_len()) != (sent.dtype(), sent.byte_len()) {
        let [them, us] = [from, session.me].map(|index| session.members[index].rank);
        let expected = Elements::of(&out);
        return Err(Error::Disagreement(format!(
            "in all_to_all, rank {them} sends {sent}, but rank {us} expects {expected}"
        )));
    }
    Ok(out)
}
