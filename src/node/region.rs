//! One-sided access: memory that peers read and write in pages, while its owner does other things.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

use super::{Key, Node, Operation, operation};
use crate::{
    Error, Failed, Rank, Result, Tensor, limits,
    protocol::{self, Handle, Notification, PageBatch},
    tensor::{Exposed, Payload, StridedBox},
};

/// What peers may do to a [`Region`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Access {
    /// Only read it.
    Read,
    /// Read and write it.
    ReadWrite,
}

/// A tensor that peers can use through its [`handle`](Self::handle). Dropping it revokes that,
/// fails the batches under way, and frees the memory when it is quiet.
pub struct Region {
    node: Node,
    handle: RegionHandle,
    is_revoked: bool,
}

/// Names a [`Region`] to its owner's peers. Send it as a tensor, or any other way as bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegionHandle(Fields);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Fields {
    owner: Rank,
    incarnation: u64,
    number: u64,
    len: usize,
    access: Access,
}

/// A batch of pages to move between a tensor and a peer's region, all counted in bytes.
#[derive(Clone, Debug, Default)]
pub struct Pages {
    local: Vec<Range<usize>>,
    remote: Vec<Range<usize>>,
    notification: Option<Notification>,
}

impl Pages {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `len` bytes, at `local` in the tensor and at `remote` in the region. A page that
    /// follows the last one on both sides merges with it.
    pub fn add(&mut self, local: usize, remote: usize, len: usize) -> &mut Self {
        // A sum that saturates is out of range, and refused as such.
        let local = local..local.saturating_add(len);
        let remote = remote..remote.saturating_add(len);
        match (self.local.last_mut(), self.remote.last_mut()) {
            _ if len == 0 => {}
            (Some(a), Some(b)) if (a.end, b.end) == (local.start, remote.start) => {
                a.end = local.end;
                b.end = remote.end;
            }
            _ => {
                self.local.push(local);
                self.remote.push(remote);
            }
        }
        self
    }

    /// Has `tensor` sent to the region's owner under `key`, once, when all the batch's bytes have
    /// landed. The owner gets it with [`Node::recv`].
    pub fn notify(&mut self, key: impl Into<Key>, tensor: &Tensor) -> &mut Self {
        self.notification = Some((key.into().0, tensor.clone()));
        self
    }

    /// Refuses pages that would put different bytes in one place.
    fn check_destinations(&self, is_write: bool) -> Result<()> {
        let (to, from) =
            if is_write { (&self.remote, &self.local) } else { (&self.local, &self.remote) };
        let mut pages =
            Vec::from_iter(to.iter().zip(from).map(|(to, from)| (to.start, to.end, from.start)));
        pages.sort_unstable();
        let mut furthest: (usize, usize, usize) = (0, 0, 0);
        for page @ (start, end, source) in pages {
            let (other_start, other_end, other_source) = furthest;
            if start < other_end && source != other_source.wrapping_add(start - other_start) {
                return Err(Error::Invalid(format!(
                    "the pages from bytes {other_source} and {source} would both be put at byte {start}"
                )));
            }
            if end > other_end {
                furthest = page;
            }
        }
        Ok(())
    }
}

impl Node {
    /// Lets peers use a contiguous `tensor`. For writing, it must share its memory with nothing.
    pub fn expose(&self, tensor: Tensor, access: Access) -> Result<Region, Failed<Tensor>> {
        let len = tensor.byte_len();
        let mut tensor = Some(tensor);
        let exposed = Tensor::order_after_callers(&tensor).and_then(|()| {
            let is_writable = access == Access::ReadWrite;
            self.driver().try_call(|engine, _| engine.expose(&mut tensor, is_writable))
        });
        let number = exposed.map_err(|error| Failed { error, returned: tensor })?;
        let fields = Fields {
            owner: self.rank(),
            incarnation: self.0.member.incarnation,
            number,
            len,
            access,
        };
        Ok(Region { node: self.clone(), handle: RegionHandle(fields), is_revoked: false })
    }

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
        Operation::new(
            self,
            self.start_batch(region, pages, &mut Some(tensor.clone()), true),
            operation::nothing,
        )
    }

    /// Reads `pages` of a peer's region into a contiguous `tensor`, which must share its memory
    /// with nothing. Ranges are checked before anything moves.
    ///
    /// Dropping the operation does not stop it, and `tensor` is freed only when it ends.
    pub fn read_pages(
        &self,
        region: &RegionHandle,
        pages: &Pages,
        tensor: Tensor,
    ) -> Operation<Result<Tensor, Failed<Tensor>>> {
        let mut tensor = Some(tensor);
        let started = self.start_batch(region, pages, &mut tensor, false);
        Operation::new(self, started, operation::own_tensor).with_spare(tensor)
    }

    fn start_batch(
        &self,
        RegionHandle(region): &RegionHandle,
        pages: &Pages,
        tensor: &mut Option<Tensor>,
        is_write: bool,
    ) -> Result<Handle> {
        if is_write && region.access == Access::Read {
            return Err(Error::Invalid("the region is read-only".into()));
        }
        Error::check_limit(pages.remote.len(), limits::PAGES, "pages in a batch")?;
        for page in &pages.remote {
            Exposed::check_page(page, region.len, "the region")?;
        }
        pages.check_destinations(is_write)?;
        let len = tensor.as_ref().map_or(0, Tensor::byte_len);
        for page in &pages.local {
            Exposed::check_page(page, len, "the tensor")?;
        }
        let notification = pages.notification.iter().map(|(_, tensor)| tensor);
        Tensor::order_after_callers(tensor.iter().chain(notification))?;
        let batch = PageBatch {
            owner: region.owner,
            incarnation: region.incarnation,
            access: protocol::Access {
                region: region.number,
                is_write,
                boxes: StridedBox::of_pages(&pages.remote),
            },
            local: StridedBox::of_pages(&pages.local),
            notification: pages.notification.clone(),
        };
        self.driver().try_call(|engine, _| engine.access(batch, tensor))
    }
}

impl Region {
    /// What a peer needs in order to use the region.
    pub fn handle(&self) -> &RegionHandle {
        &self.handle
    }

    /// Copies the bytes at `offset` out of the region. Bytes that a peer is writing may be torn.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.page(offset, bytes.len(), false)?.read(0, bytes)
    }

    /// Copies `bytes` into a writable region at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.page(offset, bytes.len(), true)?.write(0, bytes)
    }

    fn page(&self, offset: usize, len: usize, is_sink: bool) -> Result<Payload> {
        let page = offset..offset.saturating_add(len);
        Exposed::check_page(&page, self.handle.byte_len(), "the region")?;
        let region = self.handle.0.number;
        let boxes = [page.into()];
        let driver = self.node.driver();
        let page = driver.try_call(|engine, _| engine.exposed(region).payload(&boxes, is_sink))?;
        page.order_after_callers()?;
        Ok(page)
    }

    /// The region's first byte, for use without a copy. It is valid for as long as `self`, and
    /// peers may be using any page that they have not been told to leave alone. A GPU's has none.
    pub fn as_ptr(&self) -> Result<*mut u8> {
        self.node.driver().try_call(|engine, _| engine.exposed(self.handle.0.number).as_ptr())
    }

    /// Makes the handle stale, and returns the tensor when the batches under way have ended. If a
    /// read from a lost peer could still land in it, it stays in quarantine and the error is
    /// [`Error::Shared`].
    ///
    /// Dropping the operation fails those batches, and loses the tensor.
    pub fn revoke(mut self) -> Operation<Result<Tensor>> {
        self.start_revoking()
    }

    fn start_revoking(&mut self) -> Operation<Result<Tensor>> {
        self.is_revoked = true;
        let started = self.node.driver().tell(|engine| engine.revoke(self.handle.0.number));
        Operation::new(&self.node, started, |outcome, node| {
            Ok(operation::own_tensor(outcome, node)?)
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.is_revoked {
            drop(self.start_revoking());
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.handle).finish()
    }
}

impl RegionHandle {
    /// The rank that owns the region.
    pub fn owner(&self) -> Rank {
        self.0.owner
    }

    /// The region's size.
    pub fn byte_len(&self) -> usize {
        self.0.len
    }

    /// The handle as bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.0).expect("a vector can grow")
    }

    /// The handle that [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid = |_| Error::Invalid("that is not a region's handle".into());
        postcard::from_bytes(bytes).map(Self).map_err(invalid)
    }
}
