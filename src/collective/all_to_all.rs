//! An exchange in which each pair of members has tensors of its own, of any size.

use std::collections::VecDeque;

use futures_util::{StreamExt, TryStreamExt, future::try_join, stream};

use super::{
    agreement::Elements,
    segments::{PIECE, WINDOW},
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
    let mut sends = VecDeque::from([session.send(to, KEY, &info.into())?]);
    for start in (0..tensor.byte_len()).step_by(PIECE) {
        if sends.len() == WINDOW {
            sends.pop_front().expect("it is full").await?;
        }
        let mut piece = session.scratch(PIECE.min(tensor.byte_len() - start))?;
        tensor.read_at(start, piece.as_bytes_mut()?)?;
        sends.push_back(session.send(to, KEY, &piece)?);
    }
    for send in sends {
        send.await?;
    }
    Ok(())
}

async fn receive(session: &Session, from: usize, out: Option<Tensor>) -> Result<Tensor> {
    let info = session.recv(from, KEY)?.await?;
    let info = postcard::from_bytes(info.as_bytes()?).map_err(|_| session.violation(from))?;
    let mut out = destination(session, from, &info, out)?;
    let len = out.byte_len();
    let mut receives = VecDeque::new();
    let mut unasked = len.div_ceil(PIECE);
    for start in (0..len).step_by(PIECE) {
        while unasked > 0 && receives.len() < WINDOW {
            receives.push_back(session.recv(from, KEY)?);
            unasked -= 1;
        }
        let piece = receives.pop_front().expect("one is asked for").await?;
        out.write_at(start, session.check_len(from, piece, PIECE.min(len - start))?.as_bytes()?)?;
    }
    Ok(out)
}

fn destination(
    session: &Session,
    from: usize,
    sent: &TensorInfo,
    out: Option<Tensor>,
) -> Result<Tensor> {
    let Some(out) = out else {
        return Ok(session.node.alloc_unfilled(sent.dtype(), sent.shape())?.with_tag(sent.tag()));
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
