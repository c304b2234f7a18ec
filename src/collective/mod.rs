//! Collectives, as a layer over sends and receives.
//!
//! Each is a `session`, which starts with an `agreement`. Large tensors then move in `segments`, along
//! the axes of a `grid`.

mod agreement;
mod all_to_all;
mod grid;
mod reduce;
mod segments;
mod session;

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
pub use reduce::ReduceOp;

use self::{
    agreement::{Call, Elements, agree},
    reduce::{Reducer, Terms},
    segments::Segments,
    session::Session,
};
use crate::{Error, Group, OperationKind, Result, Subject, Tensor, node::Task};

/// A collective that has started. Await it for its result.
///
/// It makes progress whether or not it is polled. Dropping it gives it up, and fails it on every member
/// that cannot finish without this one. The group's later collectives are not affected.
#[must_use = "dropping a collective gives it up"]
pub struct Collective<T> {
    task: Task<T>,
    subject: Subject,
}

/// Every member of the group must call the same collectives in the same order. Many can be in flight.
///
/// If the members' calls differ, each gets [`Error::Disagreement`]. If one is lost, all that cannot
/// finish get [`Error::PeerLost`]. A collective that fails drops the tensors that it was to fill.
///
/// Results have the members in the order of their ranks. [`Node::world`](crate::Node::world) is the
/// group of a whole job.
///
/// ```
/// # async fn example(node: railcast::Node) -> railcast::Result<()> {
/// let gradients = railcast::Tensor::from(vec![node.rank() as f32; 1024]);
/// let mean = node.world()?.all_reduce(gradients, railcast::ReduceOp::Avg).await?;
/// # Ok(()) }
/// ```
impl Group {
    /// Ends when every member has called it.
    pub fn barrier(&self) -> Collective<()> {
        self.collective(Call::Barrier, Ok(()), |session, call, ()| {
            agree(session, call, None).map(|agreed| agreed.map(drop)).boxed()
        })
    }

    /// Combines the members' tensors element by element, in place. Every member gets the same bits, and
    /// so does another run with the same hosts. `f16` and `bf16` are accumulated in `f32`.
    pub fn all_reduce(&self, mut tensor: Tensor, op: ReduceOp) -> Collective<Tensor> {
        let call = Call::AllReduce(Elements::of(&tensor), op);
        let prepared = prepare([], [&mut tensor]).and_then(|()| Reducer::new(tensor.dtype(), op));
        self.collective(call, prepared, |session, call, reducer| {
            Box::pin(async move {
                let Some(inline) = agree(session, call, Some(&tensor)).await? else {
                    return Segments::new(session).all_reduce(tensor, reducer).await;
                };
                reduce_into(tensor, inline.tensors().collect(), reducer)
            })
        })
    }

    /// Gives every member the tensors of all, one after another. A new result has a first axis that
    /// counts members. An `out` may have any shape with as many elements.
    pub fn all_gather(
        &self,
        tensor: &Tensor,
        out: impl Into<Option<Tensor>>,
    ) -> Collective<Tensor> {
        let (tensor, size) = (tensor.clone(), self.ranks().len());
        let shape = [&[size], tensor.shape()].concat();
        let out = self.destination(&tensor, out.into(), &shape);
        self.collective(Call::AllGather(Elements::of(&tensor)), out, |session, call, mut out| {
            Box::pin(async move {
                let Some(inline) = agree(session, call, Some(&tensor)).await? else {
                    return Segments::new(session).all_gather(&tensor, out).await;
                };
                out.write_at(0, &Vec::from_iter(inline.tensors()).concat())?;
                Ok(out)
            })
        })
    }

    /// As [`all_reduce`](Self::all_reduce), but the n-th member gets only the n-th of equal parts. Without
    /// `out`, the tensor's first axis must count members.
    pub fn reduce_scatter(
        &self,
        tensor: &Tensor,
        out: impl Into<Option<Tensor>>,
        op: ReduceOp,
    ) -> Collective<Tensor> {
        let (tensor, out, size) = (tensor.clone(), out.into(), self.ranks().len());
        let elements = Elements::of(&tensor);
        let shape = match tensor.shape() {
            [first, rest @ ..] if *first == size => Ok(rest.to_vec()),
            _ if out.is_some() && elements.count.is_multiple_of(size) => {
                Ok(vec![elements.count / size])
            }
            _ => Err(Error::Invalid(format!(
                "{tensor:?} does not have a part for each of {size} members"
            ))),
        };
        let out = shape.and_then(|shape| self.destination(&tensor, out, &shape));
        let prepared = out.and_then(|out| Ok((out, Reducer::new(elements.dtype, op)?)));
        self.collective(
            Call::ReduceScatter(elements, op),
            prepared,
            |session, call, (out, reducer)| {
                Box::pin(async move {
                    let Some(inline) = agree(session, call, Some(&tensor)).await? else {
                        return Segments::new(session).reduce_scatter(&tensor, out, reducer).await;
                    };
                    let ours = session.me * out.byte_len()..(session.me + 1) * out.byte_len();
                    reduce_into(
                        out,
                        inline.tensors().map(|whole| &whole[ours.clone()]).collect(),
                        reducer,
                    )
                })
            },
        )
    }

    /// Sends the n-th tensor to the n-th member, and returns what each has sent to this one. The tensors
    /// may differ in type and shape. Each of `out` needs the type and number of the elements that come.
    pub fn all_to_all(
        &self,
        tensors: Vec<Tensor>,
        out: impl Into<Option<Vec<Tensor>>>,
    ) -> Collective<Vec<Tensor>> {
        let size = self.ranks().len();
        let mut out =
            out.into().map_or(vec![None; size], |out| out.into_iter().map(Some).collect());
        let prepared = if [tensors.len(), out.len()] == [size; 2] {
            prepare(&tensors, out.iter_mut().flatten())
        } else {
            Err(Error::Invalid(format!("all_to_all needs a tensor for each of {size} members")))
        };
        self.collective(Call::AllToAll, prepared, |session, call, ()| {
            Box::pin(async move {
                agree(session, call, None).await?;
                all_to_all::run(session, &tensors, out).await
            })
        })
    }

    /// For bindings: takes this member's turn in a collective that it cannot start, and tells the others
    /// why.
    #[doc(hidden)]
    pub fn refuse_collective(&self, error: Error) {
        if let Ok(mut session) = Session::open(self) {
            session.fail(error);
        }
    }

    /// `out` if it has as many elements as `shape`, of the type of `source`, or else a new tensor.
    fn destination(&self, source: &Tensor, out: Option<Tensor>, shape: &[usize]) -> Result<Tensor> {
        let node = self.node();
        node.check()?;
        let mut out = match out {
            Some(out) => out,
            None => node.alloc_unfilled(source.dtype(), shape)?.with_tag(source.info().tag()),
        };
        let needed = Elements { dtype: source.dtype(), count: shape.iter().product() };
        if Elements::of(&out) != needed {
            return Err(Error::Invalid(format!(
                "the result is {needed}, which does not fit {out:?}"
            )));
        }
        prepare([source], [&mut out])?;
        Ok(out)
    }

    /// A call that is refused still takes its turn, so that the others hear of it and later calls match.
    fn collective<P: Send + 'static, T: Send + 'static>(
        &self,
        call: Call,
        prepared: Result<P>,
        run: impl FnOnce(&mut Session, Call, P) -> BoxFuture<'_, Result<T>> + Send + 'static,
    ) -> Collective<T> {
        let started = Session::open(self).and_then(|mut session| match prepared {
            Ok(prepared) => Ok((session, prepared)),
            Err(error) => Err(session.fail(error)),
        });
        let task = self.node().spawn(Box::pin(async move {
            let (mut session, prepared) = started?;
            let result = run(&mut session, call, prepared).await;
            let value = result.map_err(|error| session.fail(error))?;
            session.finish();
            Ok(value)
        }));
        Collective { task, subject: Subject::named(OperationKind::Collective, call.name()) }
    }
}

/// Checks the destinations, and has all that are on a GPU follow their streams.
fn prepare<'a>(
    sources: impl IntoIterator<Item = &'a Tensor>,
    destinations: impl IntoIterator<Item = &'a mut Tensor>,
) -> Result<()> {
    for destination in destinations {
        destination.check_writable()?;
        Tensor::order_after_callers([&*destination])?;
    }
    Tensor::order_after_callers(sources)
}

fn reduce_into(mut out: Tensor, bytes: Vec<&[u8]>, reducer: Reducer) -> Result<Tensor> {
    let (dtype, members, mut total) = (out.dtype(), bytes.len(), vec![0; out.byte_len()]);
    reducer.reduce(Terms { bytes, dtype }, &mut total, dtype, Some(members));
    out.write_at(0, &total)?;
    Ok(out)
}

impl<T> Collective<T> {
    /// What it is, as its errors name it.
    pub fn subject(&self) -> &Subject {
        &self.subject
    }
}

impl<T: Send + 'static> Future for Collective<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.task.poll_unpin(cx).map_err(|mut error| {
            error.note_subject(&self.subject);
            error
        })
    }
}

impl<T> fmt::Debug for Collective<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collective").field("subject", &self.subject).finish_non_exhaustive()
    }
}
