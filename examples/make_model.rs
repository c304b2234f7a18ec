//! Writes a safetensors file shaped like a small transformer, with random weights, so that there
//! is a model to move without downloading one.
//!
//! ```sh
//! cargo run --example make_model -- model.safetensors
//! ```

use std::{error::Error, path::PathBuf};

use half::bf16;
use safetensors::{Dtype, tensor::TensorView};

const LAYERS: usize = 8;
const WIDTH: usize = 512;
const VOCABULARY: usize = 32_000;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: make_model MODEL.safetensors")?;
    let mut shapes = vec![("embedding".to_owned(), vec![VOCABULARY, WIDTH])];
    for layer in 0..LAYERS {
        let parts = [
            ("norm", vec![WIDTH]),
            ("attention.qkv", vec![3 * WIDTH, WIDTH]),
            ("attention.out", vec![WIDTH, WIDTH]),
            ("mlp.up", vec![4 * WIDTH, WIDTH]),
            ("mlp.down", vec![WIDTH, 4 * WIDTH]),
        ];
        shapes.extend(parts.map(|(part, shape)| (format!("layers.{layer}.{part}"), shape)));
    }

    let mut rng = fastrand::Rng::with_seed(0);
    let mut random = |len| Vec::from_iter((0..len).map(|_| bf16::from_f32(rng.f32() - 0.5)));
    let weights =
        Vec::from_iter(shapes.iter().map(|(_, shape)| random(shape.iter().product::<usize>())));
    let views = shapes.into_iter().zip(&weights).map(|((name, shape), weights)| {
        TensorView::new(Dtype::BF16, shape, bytemuck::cast_slice(weights)).map(|view| (name, view))
    });
    let views: Vec<_> = views.collect::<Result<_, _>>()?;
    Ok(safetensors::serialize_to_file(views, None, &PathBuf::from(path))?)
}
