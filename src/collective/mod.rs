//! Collectives, as a layer over sends and receives.
//!
//! Each is a `session`, which starts with an `agreement`. Large tensors then move in `segments`, along
//! the axes of a `grid`. On each axis, a team has an `exchange` of `pieces`.

mod agreement;
mod algorithms;
mod all_to_all;
mod exchange;
mod grid;
mod pieces;
mod reduce;
mod segments;
mod session;
pub(crate) mod transport;

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
pub use reduce::ReduceOp;

pub(crate) use self::session::Session;
use self::{agreement::Elements, reduce::Reducer};
use crate::{Error, Group, OperationKind, Result, Subject, Tensor, node::Task};

/// A collective that has started. Await it for its result.
///
/// It makes progress whether or not it is polled. Dropping it gives it up, and fails it on every member
/// that cannot finish without this one. The group's later collectives are not affected. Over tcp, the
/// drop waits for reads in flight: for a round trip, or up to the peer timeout if their sender is frozen.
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
        self.collective("barrier", Ok(()), |session, ()| session.barrier().boxed())
    }

    /// Combines the members' tensors element by element, in place. Every member gets the same bits, and
    /// so does another run with the same hosts. `f16` and `bf16` are accumulated in `f32`.
    pub fn all_reduce(&self, mut tensor: Tensor, op: ReduceOp) -> Collective<Tensor> {
        let prepared = prepare([], [&mut tensor]).and_then(|()| Reducer::new(tensor.dtype(), op));
        self.collective("all_reduce", prepared, move |session, _| {
            session.all_reduce(tensor, op).boxed()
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
        let prepared = self.destination(&tensor, out.into(), &shape).and_then(|out| {
            let is_in_place = self.is_our_part(&tensor, &out);
            Ok((if is_in_place { tensor } else { self.apart_from(tensor, [&out])? }, out))
        });
        self.collective("all_gather", prepared, |session, (tensor, out)| {
            Box::pin(async move { session.all_gather(&tensor, out).await })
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
        let prepared = out.and_then(|out| {
            Reducer::new(elements.dtype, op)?;
            let is_in_place = self.is_our_part(&out, &tensor);
            Ok((if is_in_place { tensor } else { self.apart_from(tensor, [&out])? }, out))
        });
        self.collective("reduce_scatter", prepared, move |session, (tensor, out)| {
            Box::pin(async move { session.reduce_scatter(&tensor, out, op).await })
        })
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
            prepare(&tensors, out.iter_mut().flatten()).and_then(|()| {
                let apart = |tensor| self.apart_from(tensor, out.iter().flatten());
                tensors.into_iter().map(apart).collect::<Result<Vec<_>>>()
            })
        } else {
            Err(Error::Invalid(format!("all_to_all needs a tensor for each of {size} members")))
        };
        self.collective("all_to_all", prepared, |session, tensors| {
            Box::pin(async move { session.all_to_all(&tensors, out).await })
        })
    }

    /// For bindings that make one of their calls out of a collective: members must agree on `label` too,
    /// and errors show it in place of that collective.
    #[doc(hidden)]
    pub fn labelled(&self, label: &str) -> Self {
        let mut group = self.clone();
        group.label = label.into();
        group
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

    /// Whether `part` lies just where `whole` has this member's part, which no other member's replaces.
    fn is_our_part(&self, part: &Tensor, whole: &Tensor) -> bool {
        let rank = self.node().rank();
        let me = || self.members().iter().take_while(|member| member.rank != rank).count();
        let (ours, all) = (part.addresses(), whole.addresses());
        part.is_contiguous()
            && whole.is_contiguous()
            && all.contains(&ours.start)
            && ours.start == all.start + me() * ours.len()
    }

    /// `source`, or a copy if filling the `destinations` could change it. A binding's arrays can overlap.
    fn apart_from<'a>(
        &self,
        source: Tensor,
        destinations: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Tensor> {
        let ours = source.addresses();
        let mut theirs = destinations.into_iter().map(Tensor::addresses);
        if !theirs.any(|theirs| ours.start.max(theirs.start) < ours.end.min(theirs.end)) {
            return Ok(source);
        }
        let mut copy = self.node().alloc_unfilled(source.dtype(), source.shape())?;
        copy.overwrite_with(&source)?;
        Ok(copy.with_tag(source.info().tag()))
    }

    /// A call that is refused still takes its turn, so that the others hear of it and later calls match.
    fn collective<P: Send + 'static, T: Send + 'static>(
        &self,
        name: &'static str,
        prepared: Result<P>,
        run: impl FnOnce(&mut Session, P) -> BoxFuture<'_, Result<T>> + Send + 'static,
    ) -> Collective<T> {
        let started = Session::open(self).and_then(|mut session| match prepared {
            Ok(prepared) => Ok((session, prepared)),
            Err(error) => Err(session.fail(error)),
        });
        let task = self.node().spawn(Box::pin(async move {
            let (mut session, prepared) = started?;
            let result = run(&mut session, prepared).await;
            session.conclude(result)
        }));
        Collective {
            task,
            subject: Subject::named(
                OperationKind::Collective,
                if self.label.is_empty() { name } else { &self.label },
            ),
        }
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
