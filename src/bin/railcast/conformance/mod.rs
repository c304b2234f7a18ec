//! The conformance suite: what every provider must do, checked through the public API.
//!
//! All ranks of a job run it together. `railcast doctor --conformance` runs it on real providers,
//! and the library's own tests on a simulated one.

mod broadcast;
mod collectives;
mod keyed;
mod pages;
mod retries;
mod versions;

use std::{pin::Pin, time::Duration};

use anyhow::{Context, Result, ensure};
use railcast::{DType, Device, Node, Rank, Tensor};

/// Sizes that travel in a frame, and by reading.
const SMALL: usize = 100;
const LARGE: usize = 300_000;
/// The timeout of an operation that is meant to time out.
const BRIEFLY: Duration = Duration::from_millis(20);
/// Far longer than any check takes, even in an emulator.
const PATIENCE: Duration = Duration::from_secs(180);

/// Most checks run round a ring, so that every rank both sends and receives.
struct Job {
    node: Node,
    /// Where this rank keeps its tensors, unless in host memory.
    device: Option<Device>,
    me: Rank,
    size: u32,
    next: Rank,
    previous: Rank,
}

type Check = for<'a> fn(&'a Job) -> Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

macro_rules! checks {
    ($($module:ident::$check:ident,)*) => {
        const CHECKS: &[(&str, Check)] = &[$((stringify!($check), |job| Box::pin($module::$check(job))),)*];
    };
}

checks! {
    keyed::every_size_arrives_whichever_side_is_first,
    keyed::every_type_and_shape_arrives,
    keyed::each_key_is_first_in_first_out,
    keyed::a_mismatch_names_both_sides_and_loses_nothing,
    keyed::strided_tensors_arrive_and_gaps_are_untouched,
    keyed::new_memory_at_an_old_address_sends_its_new_bytes,
    keyed::an_unread_key_holds_back_its_sender_and_no_other_key,
    keyed::an_ended_step_fails_on_both_sides,
    retries::a_receive_that_is_given_up_loses_nothing,
    retries::a_retry_never_takes_the_next_tensor,
    retries::a_cancelled_request_gives_up_its_tensor,
    retries::a_request_that_reaches_the_sender_twice_is_answered_once,
    broadcast::broadcasts_from_all_roots_run_at_once,
    broadcast::empty_and_tiny_tensors_arrive_by_name,
    broadcast::ranks_may_describe_the_bytes_differently,
    broadcast::a_mismatched_receiver_fails_alone,
    broadcast::a_late_rank_holds_up_only_the_root,
    broadcast::ranks_that_disagree_about_the_root_are_told,
    broadcast::a_refused_call_still_counts,
    broadcast::a_transposed_destination_is_a_mismatch,
    broadcast::steps_match_in_any_order_and_can_be_repeated,
    broadcast::a_call_after_a_timeout_must_resume_or_skip,
    broadcast::tied_tensors_travel_once,
    broadcast::groups_broadcast_independently,
    collectives::small_and_large_tensors_are_reduced_and_gathered,
    collectives::each_pair_exchanges_tensors_of_its_own,
    collectives::a_disagreement_or_refusal_fails_all_and_spares_later_calls,
    pages::each_batch_notifies_once_after_all_its_bytes,
    pages::scattered_pages_are_read,
    pages::slices_of_blocks_move_in_all_arrays_at_once,
    pages::ranges_rights_and_stale_handles_are_refused,
    versions::a_fetch_gets_one_whole_version,
    versions::a_fetch_fills_tensors_that_fit_and_others_get_their_own,
    versions::withdrawing_waits_for_readers_or_fails_them,
    versions::shards_from_every_rank_fill_other_shards_and_then_only_changes_travel,
}

/// Runs every check, and stops at the first that fails on this rank. With a `device`, this rank
/// sends from that GPU and receives into it.
pub async fn run(
    node: &Node,
    device: Option<Device>,
    mut on_pass: impl FnMut(&'static str),
) -> Result<()> {
    let (me, size) = (node.rank(), node.world_size());
    ensure!(size >= 2, "the conformance checks need a job of at least two ranks");
    let (next, previous) = ((me + 1) % size, (me + size - 1) % size);
    let job = Job { node: node.clone(), device, me, size, next, previous };
    for (name, check) in CHECKS {
        let checked = tokio::time::timeout(PATIENCE, async {
            check(&job).await?;
            job.barrier().await
        });
        checked
            .await
            .unwrap_or_else(|late| Err(late.into()))
            .with_context(|| format!("rank {me} failed {name}"))?;
        on_pass(name);
    }
    Ok(())
}

impl Job {
    /// Returns when both neighbours have come here, and all that they sent before has arrived.
    async fn sync(&self) -> Result<()> {
        for (to, from, key) in
            [(self.next, self.previous, "sync>"), (self.previous, self.next, "sync<")]
        {
            let sent = self.node.send(to, key, &Tensor::scalar(0u8));
            self.node.recv(from, key).await?;
            sent.await?;
        }
        Ok(())
    }

    async fn barrier(&self) -> Result<()> {
        self.node.broadcast(0, railcast::TensorSet::new()).await?;
        self.node.broadcast(0, railcast::TensorSet::new()).await?;
        Ok(())
    }

    fn zeros(&self, len: usize) -> Result<Tensor> {
        Ok(match self.device {
            Some(device) => self.node.alloc_on(device, DType::U8, &[len])?,
            None => self.node.alloc(DType::U8, &[len])?,
        })
    }

    /// The elements as a tensor on this rank's GPU, if it has one.
    fn place(&self, elements: impl Into<Tensor>) -> Tensor {
        let host: Tensor = elements.into();
        let Some(device) = self.device else { return host };
        let upload = || {
            let mut tensor = self.node.alloc_on(device, host.dtype(), host.shape())?;
            tensor.copy_from(&host).map(|()| tensor)
        };
        upload().expect("the GPU has room for a few megabytes")
    }

    fn patterned(&self, seed: impl Into<u64>, len: usize) -> Tensor {
        self.place(pattern(seed, len))
    }
}

/// Bytes that differ from those of any other seed, and from any shift of themselves.
fn pattern(seed: impl Into<u64>, len: usize) -> Vec<u8> {
    let first = seed.into() << 32;
    let word = |index: u64| {
        let mixed = (first + index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 32).to_le_bytes()
    };
    (0..).flat_map(word).take(len).collect()
}

/// Fails unless the tensor has been handed back, and so can be written.
fn erase(tensor: &mut Tensor) -> Result<()> {
    Ok(tensor.copy_from(&vec![0u8; tensor.byte_len()].into())?)
}
