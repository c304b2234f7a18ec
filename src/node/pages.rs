//! Batches of pages: ranges of bytes, between one contiguous tensor and a peer's.

use std::sync::Arc;

use super::{
    Key, Node, Operation, RegionHandle,
    batch::{Batch, Collision, Sides, find_collision},
    operation,
};
use crate::{
    Error, Failed, Result, Tensor,
    protocol::Notification,
    tensor::{Lengths, Selection},
};

/// A batch of pages to move between a tensor and a peer's region, all counted in bytes.
#[derive(Clone, Debug, Default)]
pub struct Pages {
    /// Where each page starts.
    local: Vec<usize>,
    remote: Vec<usize>,
    lengths: Vec<Lengths>,
    notification: Option<Notification>,
}

impl Pages {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty batch with room for that many pages.
    pub fn with_capacity(pages: usize) -> Self {
        Self { local: Vec::with_capacity(pages), remote: Vec::with_capacity(pages), ..Self::new() }
    }

    /// Adds `len` bytes, at `local` in the tensor and at `remote` in the region. A page that
    /// follows the last one on both sides merges with it.
    #[inline]
    pub fn add(&mut self, local: usize, remote: usize, mut len: usize) -> &mut Self {
        if len == 0 {
            return self;
        }
        match self.lengths.last_mut() {
            Some(last)
                if follows(local, &self.local, last) && follows(remote, &self.remote, last) =>
            {
                // A sum that saturates is out of range, and refused as such.
                len = len.saturating_add(last.len);
                last.count -= 1;
                self.lengths.pop_if(|last| last.count == 0);
            }
            _ => {
                self.local.push(local);
                self.remote.push(remote);
            }
        }
        match self.lengths.last_mut() {
            Some(last) if last.len == len => last.count += 1,
            _ => self.lengths.push(Lengths { len, count: 1 }),
        }
        self
    }

    /// Has `tensor` sent to the region's owner under `key`, once, when all the batch's bytes have
    /// landed. The owner gets it with [`Node::recv`].
    pub fn notify(&mut self, key: impl Into<Key>, tensor: &Tensor) -> &mut Self {
        self.notification = Some((key.into().0, tensor.clone()));
        self
    }

    /// Refuses pages that would put different bytes in one place. They must be in range.
    fn check_destinations(&self, from: &[usize], to: &[usize]) -> Result<()> {
        let lengths = self.lengths.iter().flat_map(|it| std::iter::repeat_n(it.len, it.count));
        let to = to.iter().zip(lengths).map(|(&start, len)| start..start + len);
        let Some(Collision { sources: [a, b], place }) = find_collision(from, to) else {
            return Ok(());
        };
        let why = format!("the pages from bytes {a} and {b} would both be put at byte {place}");
        Err(Error::Invalid(why))
    }
}

/// Whether a page at `start` follows the last of `starts`.
#[inline]
fn follows(start: usize, starts: &[usize], last: &Lengths) -> bool {
    starts.last().and_then(|last_start| last_start.checked_add(last.len)) == Some(start)
}

impl Batch for Pages {
    fn select(&self, region: &RegionHandle, tensors: &[Tensor], is_write: bool) -> Result<Sides> {
        let lengths: Arc<[Lengths]> = self.lengths[..].into();
        let side =
            |starts: &[usize]| Selection::Pages { starts: starts.into(), lengths: lengths.clone() };
        let sides = Sides { local: side(&self.local), remote: side(&self.remote) };
        sides.check(region, tensors, "the tensor")?;
        if is_write {
            self.check_destinations(&self.local, &self.remote)?;
        } else {
            self.check_destinations(&self.remote, &self.local)?;
        }
        Ok(sides)
    }

    fn notification(&self) -> &Option<Notification> {
        &self.notification
    }
}

impl Node {
    /// Writes `pages` of a contiguous `tensor` to a peer's region. It completes when all have
    /// landed. Ranges and rights are checked before anything moves.
    ///
    /// Dropping the operation does not stop it, and the tensor stays shared until it ends.
    pub fn write_pages(
        &self,
        region: &RegionHandle,
        pages: &Pages,
        tensor: &Tensor,
    ) -> Operation<Result<()>> {
        let started = self.start_batch(region, pages, &mut vec![tensor.clone()], true);
        Operation::new(self, self.batch_subject(region), started, operation::nothing)
    }

    /// Reads `pages` of a peer's region into a contiguous `tensor`, which must share its memory
    /// with nothing. Ranges are checked before anything moves.
    ///
    /// Dropping the operation does not stop it, and `tensor` is freed only when it ends.
    /// It then sends no notification, unless it had all its bytes already.
    pub fn read_pages(
        &self,
        region: &RegionHandle,
        pages: &Pages,
        tensor: Tensor,
    ) -> Operation<Result<Tensor, Failed<Tensor>>> {
        let started = self.start_read(region, pages, vec![tensor]);
        Operation::new(self, self.batch_subject(region), started, operation::only_tensor)
    }
}
