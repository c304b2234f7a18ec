//! Checks of `send`, `recv` and `recv_into`.

use anyhow::{Result, bail, ensure};
use railcast::{DType, Error, Failed, Key, Tensor};

use super::{BRIEFLY, Job, LARGE, SMALL, erase, pattern};

pub async fn every_size_arrives_whichever_side_is_first(job: &Job) -> Result<()> {
    let Job { node, me, next, previous, .. } = job;
    // Around the sizes of a message, a small tensor and a chunk.
    let sizes = [0, 1, 7_950, 8_193, 16_385, 32_768, 32_769, (1 << 20) - 1, (2 << 20) + 1];
    for (len, is_pooled) in sizes.into_iter().flat_map(|len| [(len, false), (len, true)]) {
        let (mut ours, mut into) = (job.patterned(*me, len), job.place(vec![0u8; len]));
        if is_pooled {
            (ours, into) = (job.zeros(len)?, job.zeros(len)?);
            ours.copy_from(&pattern(*me, len).into())?;
        }
        let early = node.recv_into(*previous, "early", into);
        job.sync().await?;
        let sends = [node.send(*next, "early", &ours), node.send(*next, "late", &ours)];
        job.sync().await?;
        for mut received in [node.recv(*previous, "late").await?, early.await?] {
            ensure!(received == job.patterned(*previous, len), "{len} bytes arrived wrong");
            erase(&mut received)?;
        }
        for send in sends {
            send.await?;
        }
        erase(&mut ours)?;
    }
    Ok(())
}

pub async fn every_type_and_shape_arrives(job: &Job) -> Result<()> {
    let shapes: [&[usize]; 4] = [&[], &[3, 0, 2], &[4], &[2, 1, 3, 1, 2, 4]];
    for (&dtype, shape) in DType::ALL.iter().flat_map(|dtype| shapes.map(|shape| (dtype, shape))) {
        let bits = shape.iter().product::<usize>() * dtype.bits();
        if bits.is_multiple_of(8) {
            let tensor = job.patterned(1u8, bits / 8).reinterpret(dtype, shape)?;
            job.node.send(job.next, "typed", &tensor).await?;
            ensure!(job.node.recv(job.previous, "typed").await? == tensor, "{tensor:?} changed");
        }
    }
    Ok(())
}

pub async fn each_key_is_first_in_first_out(job: &Job) -> Result<()> {
    let nth = |n: u32| job.patterned(n, if n.is_multiple_of(7) { LARGE } else { SMALL });
    let key = |n: u32| ["even", "odd"][n as usize % 2];
    let sends: Vec<_> = (0..40).map(|n| job.node.send(job.next, key(n), &nth(n))).collect();
    let order = (1..40).step_by(2).chain((0..40).step_by(2));
    let receives: Vec<_> = order.map(|n| (n, job.node.recv(job.previous, key(n)))).collect();
    for (n, receive) in receives.into_iter().rev() {
        ensure!(receive.await? == nth(n), "tensor {n} came out of turn");
    }
    for send in sends {
        send.await?;
    }
    Ok(())
}

pub async fn a_mismatch_names_both_sides_and_loses_nothing(job: &Job) -> Result<()> {
    for len in [SMALL, LARGE] {
        let sent = job.node.send(job.next, "misfit", &job.patterned(2u8, len));
        let wrong = job.place(vec![7.0f32; len / 4]);
        let Err(Failed { error: error @ Error::Mismatch(_), returned: Some(wrong), .. }) =
            job.node.recv_into(job.previous, "misfit", wrong).await
        else {
            bail!("a tensor of another type was accepted, or not returned");
        };
        let text = error.to_string();
        ensure!(
            text.contains(&format!("u8[{len}]")) && text.contains(&format!("f32[{}]", len / 4))
        );
        ensure!(wrong.to_vec::<f32>()?.iter().all(|&element| element == 7.0));
        ensure!(job.node.recv(job.previous, "misfit").await? == job.patterned(2u8, len));
        sent.await?;
    }
    Ok(())
}

pub async fn strided_tensors_arrive_and_gaps_are_untouched(job: &Job) -> Result<()> {
    const GAP: u32 = u32::MAX;
    for rows in [5, 20_000] {
        let matrix = job.place(Vec::from_iter(0..rows as u32 * 3)).reshape(&[rows, 3])?;
        let column = Vec::from_iter((0..rows as u32).map(|row| row * 3 + 1));
        let transposed =
            Vec::from_iter((0..3).flat_map(|c| (0..rows as u32).map(move |r| r * 3 + c)));
        let sends = [
            job.node.send(job.next, "view", &matrix.clone().transpose(0, 1)?),
            job.node.send(job.next, "view", &matrix.narrow(1, 1..2)?),
            job.node.send(job.next, "view", &Tensor::from(column.clone()).reshape(&[rows, 1])?),
        ];
        let received = job.node.recv(job.previous, "view").await?;
        ensure!(received.shape() == [3, rows] && received.as_slice::<u32>()? == transposed);
        for _strided_or_not in 0..2 {
            let into = job.place(vec![GAP; rows * 2]).reshape(&[rows, 2])?.narrow(1, 1..2)?;
            let filled = job.node.recv_into(job.previous, "view", into).await?;
            let whole = filled.as_strided(&[rows * 2], &[1], 0)?.to_vec::<u32>()?;
            ensure!(whole == Vec::from_iter(column.iter().flat_map(|&element| [GAP, element])));
        }
        for send in sends {
            send.await?;
        }
    }
    Ok(())
}

pub async fn new_memory_at_an_old_address_sends_its_new_bytes(job: &Job) -> Result<()> {
    for round in 0..6u8 {
        // The kernel gives the next mapping of this size the address that the last one had.
        let mut map = memmap2::MmapMut::map_anon(LARGE)?;
        map.copy_from_slice(&pattern(round, LARGE));
        let sent =
            job.node.send(job.next, "mapped", &Tensor::from_owner(map, DType::U8, &[LARGE])?);
        ensure!(job.node.recv(job.previous, "mapped").await? == job.patterned(round, LARGE));
        sent.await?;
        job.sync().await?;
    }
    Ok(())
}

/// More small tensors than there is credit for, as (count, size).
pub const FLOOD: (u32, usize) = (140, 32_768);

pub async fn an_unread_key_holds_back_its_sender_and_no_other_key(job: &Job) -> Result<()> {
    let (node, (count, len)) = (&job.node, FLOOD);
    let mut flood: Vec<_> =
        (0..count).map(|n| node.send(job.next, "flood", &job.patterned(n, len))).collect();
    let last = flood.pop().expect("there are some").timeout(BRIEFLY).await;
    ensure!(matches!(last, Err(Error::Timeout { .. })), "the sender was not held back");
    for len in [len, LARGE] {
        let sent = node.send(job.next, "other", &job.patterned(3u8, len));
        ensure!(node.recv(job.previous, "other").await? == job.patterned(3u8, len));
        sent.await?;
    }
    job.sync().await?;
    for n in 0..count {
        ensure!(
            node.recv(job.previous, "flood").await? == job.patterned(n, len),
            "tensor {n} is wrong"
        );
    }
    for send in flood {
        send.await?;
    }
    Ok(())
}

pub async fn an_ended_step_fails_on_both_sides(job: &Job) -> Result<()> {
    let Job { node, me, next, previous, .. } = job;
    // Each rank ends the step that bears its number.
    let key = |name, rank: u32| Key::from(name).in_step(rank.into());
    let has_ended = |result: railcast::Result<()>, rank: u32| {
        matches!(result, Err(Error::StepEnded { step, by, reason, .. })
            if step == u64::from(rank) && by == rank && &*reason == "test")
    };
    let (small, mut large) = (job.patterned(4u8, SMALL), job.patterned(4u8, LARGE));
    let steps = [*me, *next];
    node.send(*next, key("held", *me), &small).await?;
    node.send(*next, key("held", u32::MAX), &small).await?;
    let sends = steps.map(|step| node.send(*next, key("unread", step), &large));
    let receives = steps.map(|step| node.recv(*next, key("unsent", step)));
    job.sync().await?;
    node.abort_step((*me).into(), "test");

    for ((send, receive), step) in sends.into_iter().zip(receives).zip(steps) {
        ensure!(has_ended(send.await, step) && has_ended(receive.await.map(drop), step));
        ensure!(has_ended(node.send(*next, key("late", step), &small).await, step));
    }
    // The second of these follows the peers' last words about the large tensor.
    job.sync().await?;
    job.sync().await?;
    ensure!(has_ended(node.recv(*previous, key("held", *previous)).await.map(drop), *previous));
    ensure!(node.recv(*previous, key("held", u32::MAX)).await? == small, "another step was hit");
    erase(&mut large)?;
    Ok(())
}
