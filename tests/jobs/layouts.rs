//! A seeded property test: however many ranks take part in a broadcast, however each
//! describes the data, and whatever plan its size gets, all end with the root's values.

use anyhow::{Result, ensure};
use fastrand::Rng;
use railcast::{DType, Node, Rank, Tensor, TensorSet};

use crate::ranks::{Job, scaled};

const RANKS: u32 = 12;
const GAP: i32 = -1;

/// `rows` rows of ten `values`, in one of several layouts, and how many gaps lie among them.
fn describe(values: &[i32], layout: u8) -> Result<(Tensor, usize)> {
    let (len, rows) = (values.len(), values.len() / 10);
    let plain = || Tensor::from(values.to_vec());
    let stored = |order: &mut dyn Iterator<Item = usize>| {
        Tensor::from(Vec::from_iter(order.map(|i| values[i])))
    };
    Ok(match layout {
        0 => (plain(), 0),
        1 => (plain().reshape(&[rows, 10])?, 0),
        2 => (plain().reshape(&[1, len])?, 0),
        3 => (plain().reinterpret(DType::U8, &[len * 4])?, 0),
        4 => {
            let by_column = stored(&mut (0..len).map(|at| at % rows * 10 + at / rows));
            (by_column.reshape(&[10, rows])?.transpose(0, 1)?, 0)
        }
        5 => (stored(&mut (0..len).rev()).as_strided(&[len], &[-1], len.saturating_sub(1))?, 0),
        _ => {
            let padded = Vec::from_iter(values.chunks(10).flat_map(|row| [row, &[GAP]].concat()));
            (Tensor::from(padded).reshape(&[rows, 11])?.narrow(1, 0..10)?, rows)
        }
    })
}

async fn check(node: &Node, case: u64) -> Result<()> {
    // Every rank throws the same dice.
    let mut die = Rng::with_seed(case);
    let mut ranks = Vec::from_iter(0..RANKS);
    die.shuffle(&mut ranks);
    ranks.truncate(1 + case as usize % RANKS as usize);
    let layouts = Vec::from_iter((0..RANKS).map(|_| die.u8(..7)));
    // Each power of two is as likely as the next, so all plans and both ways of moving bytes occur.
    let magnitude = die.u32(..=scaled(1 << 17).ilog2());
    let rows = if case == 16 { 1639 } else { die.usize(..=1 << magnitude) };
    let (me, root): (Rank, Rank) = (node.rank(), ranks[0]);
    if !ranks.contains(&me) {
        return Ok(());
    }

    let values = Vec::from_iter(1..=rows as i32 * 10);
    let start = if me == root { values.clone() } else { vec![0; values.len()] };
    let (ours, gaps) = describe(&start, layouts[me as usize])?;
    let mut set = node.group(ranks)?.broadcast(root, TensorSet::from([("data", ours)])).await?;
    let got = set.swap_remove("data").unwrap();
    ensure!(got == describe(&values, layouts[me as usize])?.0, "case {case}: wrong values");
    if gaps > 0 {
        ensure!(got.as_strided(&[gaps], &[11], 10)?.to_vec::<i32>()? == vec![GAP; gaps]);
    }
    Ok(())
}

#[test]
fn any_ranks_may_describe_a_broadcast_in_any_way() {
    Job::of(RANKS).run(async |node| {
        for case in 0..scaled(384).max(24) as u64 {
            check(&node, case).await?;
        }
        node.broadcast(0, TensorSet::new()).await?;
        Ok(node.close().await?)
    });
}
