//! One-sided pages and blocks.

use pyo3::{
    prelude::*,
    types::{PyBytes, PyList},
};
use railcast::{
    Access, BlockRegion, Blocks, Error, Failed, Key, Node, Pages, RegionHandle, Result, Tensor,
    foreign::{self, Control},
};

use crate::{
    error::OrRaise,
    node::key,
    operation::{Operation, drop_without_gil},
    view::{SMALL_MESSAGE, Sink, View, with_sinks},
};

#[pyclass]
pub struct Region {
    #[pyo3(get)]
    handle: Vec<u8>,
    /// The region before the loans, so that dropping all finds the memory quiet.
    exposed: Option<(BlockRegion, Vec<Sink>, Node)>,
}

/// A region's handle, and a notification's key, step and array.
#[derive(FromPyObject)]
pub struct Target<'py>(Bound<'py, PyBytes>, Option<(String, Option<u64>, View)>);

/// Local and remote block numbers, and slices as (dimension, start, stop, step).
#[derive(FromPyObject)]
pub struct BlockList(Vec<usize>, Vec<usize>, Vec<(usize, usize, usize, usize)>);

impl Region {
    pub fn expose(
        py: Python<'_>,
        node: &Node,
        arrays: Vec<View>,
        is_writable: bool,
    ) -> Result<Self> {
        let (mut sinks, mut tensors) = (Vec::new(), Vec::new());
        for array in arrays {
            let (sink, tensor) = if is_writable {
                let (sink, tensor) = array.writable_exposure(py)?;
                (Some(sink), tensor)
            } else {
                array.exposure(py)?
            };
            sinks.extend(sink);
            tensors.push(tensor);
        }
        let access = if is_writable { Access::ReadWrite } else { Access::Read };
        let region = node.expose_blocks(tensors, access)?;
        Ok(Self {
            handle: region.handle().to_bytes(),
            exposed: Some((region, sinks, node.clone())),
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some(exposed) = self.exposed.take() {
            drop_without_gil(exposed);
        }
    }
}

#[pymethods]
impl Region {
    fn revoke(&mut self) -> Option<Operation> {
        let (region, sinks, node) = self.exposed.take()?;
        let revocation = region.revoke();
        let subject = revocation.subject().clone();
        let lent = with_sinks((revocation, sinks));
        let revocation = Operation::new(async move {
            let (revoked, _sinks) = lent.await;
            match revoked {
                Ok(tensors) => foreign::release(&node, tensors),
                // Taking the arrays back puts them beyond the reach of a lost peer.
                Err(Error::Shared) => {}
                Err(error) => return Err(error),
            }
            Ok(())
        });
        Some(revocation.about(subject))
    }
}

/// The shapes of a region's arrays. Equal ones that follow each other come once.
#[pyfunction]
pub fn region_shapes(handle: &[u8]) -> PyResult<Vec<Vec<usize>>> {
    let handle = RegionHandle::from_bytes(handle).or_raise()?;
    let alike = handle.arrays().chunk_by(|a, b| a.shape() == b.shape());
    Ok(alike.map(|arrays| arrays[0].shape().to_vec()).collect())
}

impl Target<'_> {
    fn handle(&self) -> Result<RegionHandle> {
        RegionHandle::from_bytes(self.0.as_bytes())
    }

    fn notification(&self, node: &Node) -> Result<Option<(Key, Tensor)>> {
        let (py, Some((name, step, array))) = (self.0.py(), &self.1) else { return Ok(None) };
        // It is sent only at the end, by when the caller may have given up and changed it.
        let theirs = array.source(py)?;
        let copy = || foreign::copy(node, &theirs);
        let is_quick = theirs.byte_len() <= SMALL_MESSAGE && theirs.device().is_none();
        let ours = if is_quick { copy() } else { py.detach(copy) };
        Ok(Some((key(name, *step), ours?)))
    }

    fn pages(&self, node: &Node, rows: &[[usize; 3]]) -> Result<Pages> {
        let mut pages = Pages::with_capacity(rows.len());
        for &[local, remote, len] in rows {
            pages.add(local, remote, len);
        }
        if let Some((key, tensor)) = self.notification(node)? {
            pages.notify(key, &tensor);
        }
        Ok(pages)
    }

    fn blocks(&self, node: &Node, BlockList(local, remote, slices): BlockList) -> Result<Blocks> {
        let mut blocks = Blocks::new();
        for (local, remote) in local.into_iter().zip(remote) {
            blocks.add(local, remote);
        }
        for (dim, start, stop, step) in slices {
            blocks.narrow_by(dim, start..stop, step);
        }
        if let Some((key, tensor)) = self.notification(node)? {
            blocks.notify(key, &tensor);
        }
        Ok(blocks)
    }
}

/// The numbers of a list as `int64`, unless it has something else than tuples of three.
#[pyfunction]
pub fn pack_rows<'py>(pages: &Bound<'py, PyList>) -> Option<Bound<'py, PyBytes>> {
    let packed = PyBytes::new_with(pages.py(), pages.len() * size_of::<[i64; 3]>(), |bytes| {
        for (row, to) in pages.iter().zip(bytes.chunks_mut(size_of::<[i64; 3]>())) {
            let numbers: [i64; 3] = row.extract::<(i64, i64, i64)>()?.into();
            to.copy_from_slice(bytemuck::bytes_of(&numbers));
        }
        Ok(())
    });
    packed.ok()
}

/// Pages as (local, remote, length).
fn as_rows(table: &Tensor) -> Result<&[[usize; 3]]> {
    Ok(bytemuck::cast_slice(table.as_slice::<u64>()?))
}

pub fn write_pages(
    node: &Node,
    target: &Target<'_>,
    table: &View,
    array: &View,
) -> Result<Operation> {
    let py = target.0.py();
    let (pages, array) =
        (target.pages(node, as_rows(&table.source(py)?)?)?, array.cached_source(py)?);
    Ok(Operation::sending(node.write_pages(&target.handle()?, &pages, &array)))
}

pub fn read_pages(node: &Node, target: &Target<'_>, table: &View, into: View) -> Result<Operation> {
    let table = table.source(target.0.py())?;
    let (region, rows) = (target.handle()?, as_rows(&table)?);
    let pages = target.pages(node, rows)?;
    let parts = rows.iter().map(|&[local, _, len]| local..local.saturating_add(len));
    let (sink, tensor) = into.page_sink(parts)?;
    Ok(reading(node.read_pages(&region, &pages, tensor), vec![sink]))
}

pub fn write_blocks(
    node: &Node,
    target: &Target<'_>,
    list: BlockList,
    arrays: &[View],
) -> Result<Operation> {
    let arrays = arrays.iter().map(|array| array.cached_source(target.0.py()));
    let arrays = arrays.collect::<Result<Vec<_>>>()?;
    Ok(Operation::sending(node.write_blocks(
        &target.handle()?,
        &target.blocks(node, list)?,
        &arrays,
    )))
}

pub fn read_blocks(
    node: &Node,
    target: &Target<'_>,
    list: BlockList,
    into: Vec<View>,
) -> Result<Operation> {
    let (region, blocks) = (target.handle()?, target.blocks(node, list)?);
    let (sinks, tensors): (Vec<_>, Vec<_>) =
        into.into_iter().map(View::batch_sink).collect::<Result<_>>()?;
    Ok(reading(node.read_blocks(&region, &blocks, tensors), sinks))
}

fn reading<T: Send + 'static>(
    read: railcast::Operation<Result<T, Failed<T>>>,
    sinks: Vec<Sink>,
) -> Operation {
    let (control, subject) = (Control::of(&read), read.subject().clone());
    let lent = with_sinks((read, sinks));
    let reading = Operation::new(async {
        let (filled, _sinks) = lent.await;
        filled.map(drop).map_err(Error::from)
    });
    reading.about(subject).controlled_by(control)
}
