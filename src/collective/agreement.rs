//! The start of every collective: each member learns what all the others have called.
//!
//! This is Bruck's all-gather, which takes log2(n) rounds. It is all that a barrier needs. Small
//! tensors travel with it, so they need no more either.

use std::fmt;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{ReduceOp, session::Session};
use crate::{DType, Error, Result, Tensor, inert::inert};

/// The members' tensors travel with their calls if together they have at most this many bytes.
const INLINE: usize = 64 << 10;

/// All that the members must agree on.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Call {
    Barrier,
    AllReduce(Elements, ReduceOp),
    AllGather(Elements),
    ReduceScatter(Elements, ReduceOp),
    AllToAll,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Elements {
    pub dtype: DType,
    pub count: usize,
}

/// What each member has sent, in their order.
pub(super) struct Inline {
    bytes: Vec<u8>,
    records: Vec<Record>,
}

#[derive(Clone)]
struct Record {
    call: Call,
    label: SmolStr,
    data: std::ops::Range<usize>,
}

impl Elements {
    pub fn of(tensor: &Tensor) -> Self {
        Self { dtype: tensor.dtype(), count: tensor.shape().iter().product() }
    }
}

impl Call {
    pub fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::AllReduce(..) => "all_reduce",
            Self::AllGather(_) => "all_gather",
            Self::ReduceScatter(..) => "reduce_scatter",
            Self::AllToAll => "all_to_all",
        }
    }
}

impl Inline {
    pub fn tensors(&self) -> impl Iterator<Item = &[u8]> {
        self.records.iter().map(|record| &self.bytes[record.data.clone()])
    }

    fn push(&mut self, call: Call, label: SmolStr, len: usize) -> &mut [u8] {
        self.bytes.extend(postcard::to_stdvec(&(call, &label, len)).expect("a vector can grow"));
        let data = self.bytes.len()..self.bytes.len() + len;
        self.bytes.resize(data.end, 0);
        self.records.push(Record { call, label, data: data.clone() });
        &mut self.bytes[data]
    }

    /// Adds exactly `count` records.
    fn extend(&mut self, mut message: &[u8], count: usize) -> Option<()> {
        for _ in 0..count {
            let ((call, label, len), rest) = postcard::take_from_bytes(message).ok()?;
            let (data, rest) = rest.split_at_checked(len)?;
            self.push(call, label, len).copy_from_slice(data);
            message = rest;
        }
        message.is_empty().then_some(())
    }
}

/// Returns when every member has made the same call, with their tensors if those are small.
pub(super) async fn agree(
    session: &mut Session,
    call: Call,
    tensor: Option<&Tensor>,
) -> Result<Option<Inline>> {
    let (me, size) = (session.me, session.size());
    let small = tensor.filter(|tensor| tensor.byte_len() <= INLINE / size);
    let len = small.map_or(0, Tensor::byte_len);
    // These start with our own, and go on round the group.
    let mut known = Inline { bytes: Vec::new(), records: Vec::with_capacity(size) };
    let ours = known.push(call, session.label.clone(), len);
    small.map_or(Ok(()), |tensor| tensor.read_at(0, ours))?;

    while known.records.len() < size {
        let distance = known.records.len();
        let (count, from) = (distance.min(size - distance), (me + distance) % size);
        let message = Tensor::from(known.bytes[..known.records[count - 1].data.end].to_vec());
        let send = session.send((me + size - distance) % size, "collective", &message)?;
        let theirs = session.recv(from, "collective", None)?.await?;
        known.extend(theirs.as_bytes()?, count).ok_or_else(|| session.violation(from))?;
        send.await?;
    }
    known.records.rotate_right(me);

    if let Some(other) =
        known.records.iter().position(|it| it.call != call || it.label != session.label)
    {
        // Every member sees this, and ending the step could keep one from learning why.
        session.finish();
        let [us, them] = [me, other].map(|index| session.members[index].rank);
        let [ours, theirs] = [me, other].map(|index| &known.records[index]);
        return Err(Error::Disagreement(format!(
            "rank {us} has called {ours}, but rank {them} {theirs}"
        )));
    }
    if let Some(other) = known.records.iter().position(|record| record.data.len() != len) {
        return Err(session.violation(other));
    }
    Ok(small.map(|_| known))
}

impl fmt::Display for Elements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, self.count)
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.label.is_empty() { self.call.fmt(f) } else { f.write_str(&inert(&self.label)) }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name();
        match self {
            Self::Barrier | Self::AllToAll => f.write_str(name),
            Self::AllGather(elements) => write!(f, "{name} of {elements}"),
            Self::AllReduce(elements, op) | Self::ReduceScatter(elements, op) => {
                write!(f, "{name} by {op} of {elements}")
            }
        }
    }
}
