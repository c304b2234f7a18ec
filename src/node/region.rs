//! One-sided access: memory that peers read and write, while its owner does other things.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Node, Operation, operation};
use crate::{
    Error, Failed, OperationKind, Rank, Result, Subject, Tensor, TensorInfo, limits,
    protocol::{Handle, Owner},
    tensor::{Lengths, Payload, Selection},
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

/// Many arrays behind one handle, which peers use in [`Blocks`](crate::Blocks). It ends as a
/// [`Region`] does.
#[derive(Debug)]
pub struct BlockRegion(Region);

/// Names a region, and is enough to reach its owner. Send it as a tensor, or any other way as bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegionHandle(pub(super) Fields);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Fields {
    pub owner: Owner,
    pub number: u64,
    pub access: Access,
    arrays: Vec<TensorInfo>,
    pub are_contiguous: bool,
}

impl Node {
    /// Lets peers use `tensor` in blocks, and in pages if it is contiguous. For writing, it must
    /// share its memory with nothing.
    pub fn expose(&self, tensor: Tensor, access: Access) -> Result<Region, Failed<Tensor>> {
        let mut tensors = vec![tensor];
        self.open_region(&mut tensors, access)
            .map_err(|error| Failed { error, returned: tensors.pop() })
    }

    /// Lets peers use `arrays` of any strides in blocks. For writing, they may be views of one
    /// tensor, if they have no element in common and nothing else shares it.
    pub fn expose_blocks(
        &self,
        mut arrays: Vec<Tensor>,
        access: Access,
    ) -> Result<BlockRegion, Failed<Vec<Tensor>>> {
        let region = self.open_region(&mut arrays, access);
        region.map(BlockRegion).map_err(|error| Failed { error, returned: Some(arrays) })
    }

    /// Takes the tensors, unless it fails.
    fn open_region(&self, tensors: &mut Vec<Tensor>, access: Access) -> Result<Region> {
        if tensors.is_empty() {
            return Err(Error::Invalid("a region needs at least one array".into()));
        }
        Error::check_limit(tensors.len(), limits::REGION_ARRAYS, "arrays in a region")?;
        let is_writable = access == Access::ReadWrite;
        if is_writable {
            Tensor::check_disjoint(tensors)?;
        }
        Tensor::order_after_callers(tensors.iter())?;
        let fields = Fields {
            owner: self.driver().tell(|engine| engine.as_owner())?,
            access,
            arrays: tensors.iter().map(|tensor| tensor.info().clone()).collect(),
            are_contiguous: tensors.iter().all(Tensor::is_contiguous),
            number: self.driver().try_call(|engine, _| engine.expose(tensors, is_writable))?,
        };
        Ok(Region { node: self.clone(), handle: RegionHandle(fields), is_revoked: false })
    }
}

impl Region {
    /// What a peer needs in order to use the region.
    pub fn handle(&self) -> &RegionHandle {
        &self.handle
    }

    /// Copies the bytes at `offset` out of a contiguous region. Bytes that a peer is writing may be torn.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.page(offset, bytes.len(), false)?.read(0, bytes)
    }

    /// Copies `bytes` into a writable region at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.page(offset, bytes.len(), true)?.write(0, bytes)
    }

    fn page(&self, offset: usize, len: usize, is_sink: bool) -> Result<Payload> {
        let lengths = [Lengths { len, count: 1 }].into();
        self.payload(0, &Selection::Pages { starts: [offset].into(), lengths }, is_sink)
    }

    fn payload(&self, array: usize, selection: &Selection, is_sink: bool) -> Result<Payload> {
        let (driver, region) = (self.node.driver(), self.handle.0.number);
        let payload = driver
            .try_call(|engine, _| engine.exposed(region).payload_of(array, selection, is_sink))?;
        payload.order_after_callers()?;
        Ok(payload)
    }

    /// The region's first byte, for use without a copy. It is valid for as long as `self`, and
    /// peers may be using any page that they have not been told to leave alone. A GPU's has none.
    pub fn as_ptr(&self) -> Result<*mut u8> {
        self.pointer_to(0)
    }

    fn pointer_to(&self, array: usize) -> Result<*mut u8> {
        self.node.driver().try_call(|engine, _| engine.exposed(self.handle.0.number).as_ptr(array))
    }

    /// Makes the handle stale, and returns the tensor when the batches under way have ended. If a
    /// read from a lost peer could still land in it, it stays in quarantine and the error is
    /// [`Error::Shared`].
    ///
    /// Dropping the operation fails those batches, and loses the tensor.
    pub fn revoke(mut self) -> Operation<Result<Tensor>> {
        let started = self.start_revoking();
        Operation::new(
            &self.node,
            Subject::of(OperationKind::Revoke, None),
            started,
            |outcome, node| Ok(operation::only_tensor(outcome, node)?),
        )
    }

    fn start_revoking(&mut self) -> Result<Handle> {
        self.is_revoked = true;
        self.node.driver().tell(|engine| engine.revoke(self.handle.0.number))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.is_revoked {
            let started = self.start_revoking();
            drop(Operation::new(
                &self.node,
                Subject::of(OperationKind::Revoke, None),
                started,
                operation::nothing,
            ));
        }
    }
}

impl BlockRegion {
    /// What a peer needs in order to use the region.
    pub fn handle(&self) -> &RegionHandle {
        self.0.handle()
    }

    /// Copies one block of one array to `bytes`, in row-major order. It may be torn if a peer is
    /// writing it.
    pub fn read(&self, array: usize, block: usize, bytes: &mut [u8]) -> Result<()> {
        self.block(array, block, bytes.len(), false)?.read(0, bytes)
    }

    /// Overwrites one block of one array of a writable region with `bytes`, in row-major order.
    pub fn write(&self, array: usize, block: usize, bytes: &[u8]) -> Result<()> {
        self.block(array, block, bytes.len(), true)?.write(0, bytes)
    }

    fn block(&self, array: usize, block: usize, len: usize, is_sink: bool) -> Result<Payload> {
        let selection = Selection::Blocks { numbers: [block].into(), cuts: Vec::new() };
        let block = self.0.payload(array, &selection, is_sink)?;
        if block.len() != len {
            return Err(Error::Invalid(format!("a block has {} bytes, not {len}", block.len())));
        }
        Ok(block)
    }

    /// The first element of one array, as with [`Region::as_ptr`].
    pub fn as_ptr(&self, array: usize) -> Result<*mut u8> {
        self.0.pointer_to(array)
    }

    /// As [`Region::revoke`], but it returns all the arrays.
    pub fn revoke(mut self) -> Operation<Result<Vec<Tensor>>> {
        let started = self.0.start_revoking();
        Operation::new(
            &self.0.node,
            Subject::of(OperationKind::Revoke, None),
            started,
            |outcome, node| Ok(operation::own_tensors(outcome, node)?),
        )
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.handle).finish()
    }
}

impl RegionHandle {
    /// The rank that the region's owner has in its own job. From another job,
    /// [`Node::connect`] gives a number for it.
    pub fn owner(&self) -> Rank {
        self.0.owner.rank
    }

    /// The region's size.
    pub fn byte_len(&self) -> usize {
        self.arrays().iter().map(TensorInfo::byte_len).fold(0, usize::saturating_add)
    }

    /// The element type and shape of each of the region's arrays.
    pub fn arrays(&self) -> &[TensorInfo] {
        &self.0.arrays
    }

    /// The handle as bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.0).expect("a vector can grow")
    }

    /// The handle that [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match postcard::take_from_bytes::<Fields>(bytes) {
            Ok((fields, [])) if !fields.arrays.is_empty() => Ok(Self(fields)),
            _ => Err(Error::Invalid("that is not a region's handle".into())),
        }
    }
}
