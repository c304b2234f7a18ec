//! Whether tensors lie apart, even if they interleave as the keys and values of one cache can.

use super::{Dims, Tensor};
use crate::{Error, Result};

/// A tensor's elements, or those at one index of its widest dimensions.
struct Slice {
    tensor: usize,
    /// The lowest address.
    start: usize,
    width: usize,
    /// The stride in bytes and the size of each dimension, the widest last.
    dimensions: Dims<(usize, usize)>,
}

impl Slice {
    fn end(&self) -> usize {
        let reach: usize = self.dimensions.iter().map(|(stride, size)| stride * (size - 1)).sum();
        self.start + reach + self.width
    }

    fn widest_stride(&self) -> usize {
        self.dimensions.last().map_or(0, |(stride, _)| *stride)
    }
}

impl Tensor {
    /// Fails unless no two of the tensors can have a byte in common. It looks at no element.
    pub(crate) fn check_disjoint(tensors: &[Self]) -> Result<()> {
        let filled = tensors.iter().enumerate().filter(|(_, tensor)| tensor.byte_len() > 0);
        let mut slices = Vec::from_iter(filled.map(|(index, tensor)| {
            let (mut width, mut dimensions) = (tensor.byte_len(), Dims::new());
            if !tensor.is_contiguous() {
                width = tensor.dtype().width();
                let by_stride = tensor.layout.dimensions_by_stride().into_iter();
                dimensions.extend(by_stride.map(|(stride, size)| (stride * width, size)));
            }
            Slice { tensor: index, start: tensor.addresses().start, width, dimensions }
        }));
        separate(&mut slices).map_err(|(a, b)| {
            let (a, b) = (a.min(b), a.max(b));
            Error::Invalid(format!("arrays {a} and {b} are to be written, and may share memory; views that interleave need the same strides"))
        })
    }
}

/// Fails with two tensors that it cannot tell apart.
fn separate(mut slices: &mut [Slice]) -> Result<(), (usize, usize)> {
    slices.sort_unstable_by_key(|slice| slice.start);
    while let Some(first) = slices.first() {
        let (mut end, mut count) = (first.end(), 1);
        while let Some(next) = slices.get(count).filter(|next| next.start < end) {
            end = end.max(next.end());
            count += 1;
        }
        let (cluster, rest) = slices.split_at_mut(count);
        if count > 1 {
            fold(cluster)?;
            separate(cluster)?;
        }
        slices = rest;
    }
    Ok(())
}

/// Takes all addresses modulo the widest stride. Slices that lie apart then did so before.
fn fold(cluster: &mut [Slice]) -> Result<(), (usize, usize)> {
    let (origin, suspects) = (cluster[0].start, (cluster[0].tensor, cluster[1].tensor));
    let period = cluster.iter().map(Slice::widest_stride).max().filter(|&period| period > 0);
    let period = period.ok_or(suspects)?;
    for slice in cluster.iter_mut().filter(|slice| slice.widest_stride() == period) {
        slice.dimensions.pop();
    }
    for slice in cluster {
        slice.start = origin + (slice.start - origin) % period;
        if slice.end() > origin + period {
            return Err(if slice.tensor == suspects.0 {
                suspects
            } else {
                (suspects.0, slice.tensor)
            });
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// Each element's value is its place.
    fn cache(shape: &[usize]) -> Tensor {
        Tensor::from(Vec::from_iter(0..shape.iter().product::<usize>() as u32))
            .reshape(shape)
            .unwrap()
    }

    #[test]
    fn a_cache_can_be_split_along_any_two_dimensions() {
        let whole = cache(&[3, 2, 4, 2, 3]);
        for (a, b) in (0..5).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let mut views = Vec::new();
            for (i, j) in (0..whole.shape()[a]).flat_map(|i| [(i, 0), (i, 1)]) {
                let view = whole.clone().narrow(a, i..i + 1).unwrap().narrow(b, j..j + 1).unwrap();
                views.push(view.transpose(0, 2).unwrap());
            }
            Tensor::check_disjoint(&views).unwrap();
            views.push(views[1].clone());
            assert!(Tensor::check_disjoint(&views).is_err());
        }
    }

    #[test]
    fn views_that_share_an_element_never_pass() {
        let (mut random, whole, mut passed) = (fastrand::Rng::with_seed(6), cache(&[200]), 0);
        for _ in 0..20_000 {
            let views = [(); 3].map(|()| {
                let shape = [random.usize(1..4), random.usize(1..4)];
                let strides = [random.choice([-24, 12, 24]).unwrap(), random.isize(1..4)];
                whole.clone().as_strided(&shape, &strides, random.usize(48..120)).unwrap()
            });
            if Tensor::check_disjoint(&views).is_ok() {
                let places =
                    Vec::from_iter(views.iter().flat_map(|it| it.to_vec::<u32>().unwrap()));
                assert_eq!(HashSet::<&u32>::from_iter(&places).len(), places.len());
                passed += 1;
            }
        }
        assert!(passed > 1000);
    }
}
