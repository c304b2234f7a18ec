//! Checks of one-sided access.

use std::time::Duration;

use anyhow::{Result, ensure};
use railcast::{Access, Blocks, DType, Error, Failed, Pages, Region, RegionHandle, Tensor};

use super::{BRIEFLY, Job, erase, pattern};

impl Job {
    /// Exposes `tensor` to the previous rank, and returns the next rank's handle too.
    async fn swap_regions(&self, tensor: Tensor, access: Access) -> Result<(Region, RegionHandle)> {
        let region = self.node.expose(tensor, access)?;
        self.node.send(self.previous, "handle", &region.handle().to_bytes().into()).await?;
        let theirs = self.node.recv(self.next, "handle").await?;
        Ok((region, RegionHandle::from_bytes(theirs.as_bytes()?)?))
    }
}

/// Where page `n` lies in a region of 200: shuffled, with no two adjacent.
fn slot(n: usize) -> usize {
    n * 37 % 100 * 2
}

pub async fn each_batch_notifies_once_after_all_its_bytes(job: &Job) -> Result<()> {
    for (count, page) in [(1, 64), (2, 20_000), (7, 64), (33, 20_000), (100, 512), (100, 16_384)] {
        let (region, theirs) = job.swap_regions(job.zeros(200 * page)?, Access::ReadWrite).await?;
        let mut pages = Pages::new();
        (0..count).for_each(|n| _ = pages.add(n * page, slot(n) * page, page));
        pages.notify("landed", &job.place(Tensor::scalar(count as u32)));
        let written = job.node.write_pages(&theirs, &pages, &job.patterned(job.me, count * page));

        ensure!(job.node.recv(job.previous, "landed").await? == Tensor::scalar(count as u32));
        let (mut landed, mut expected) = (vec![1; 200 * page], vec![0; 200 * page]);
        region.read(0, &mut landed)?;
        for (n, bytes) in pattern(job.previous, count * page).chunks(page).enumerate() {
            expected[slot(n) * page..][..page].copy_from_slice(bytes);
        }
        ensure!(landed == expected, "{count} pages of {page} bytes were notified too soon");
        written.await?;
        let mut revoked = region.revoke().await?;
        ensure!(revoked.to_bytes() == expected);
        erase(&mut revoked)?;
    }
    let again = job.node.recv(job.previous, "landed").timeout(BRIEFLY).await;
    ensure!(matches!(again, Err(Error::Timeout { .. })), "a batch was notified twice");
    Ok(())
}

pub async fn scattered_pages_are_read(job: &Job) -> Result<()> {
    const PAGE: usize = 9_000;
    let (region, theirs) = job.swap_regions(job.zeros(200 * PAGE)?, Access::ReadWrite).await?;
    region.write(0, &pattern(job.me, 200 * PAGE))?;
    job.sync().await?;
    // The last pages are adjacent on both sides, and merge into one that is worth a read.
    let remote = |n| if n < 10 { slot(n) } else { 100 + n };
    let mut pages = Pages::new();
    (0..40).for_each(|n| _ = pages.add(n * PAGE, remote(n) * PAGE, PAGE));
    let read = job.node.read_pages(&theirs, &pages, job.zeros(41 * PAGE)?).await?;
    let source = pattern(job.next, 200 * PAGE);
    let expected = (0..40).flat_map(|n| &source[remote(n) * PAGE..][..PAGE]).chain(&[0; PAGE]);
    ensure!(read.to_bytes().iter().eq(expected));
    job.sync().await
}

/// Each side has its arrays in one allocation. The next rank's are [blocks, 4 tokens, 2 heads, bytes].
pub async fn slices_of_blocks_move_in_all_arrays_at_once(job: &Job) -> Result<()> {
    const ARRAYS: usize = 3;
    const HEAD: usize = 3000;
    let split = |whole: Tensor, heads| -> Result<Vec<Tensor>> {
        let whole = whole.reinterpret(DType::U8, &[10, ARRAYS, 4, heads, HEAD])?;
        (0..ARRAYS).map(|array| Ok(whole.clone().narrow(1, array..array + 1)?)).collect()
    };
    let len = 10 * ARRAYS * 4 * 2 * HEAD;
    let cache = split(job.patterned(7u8, len), 2)?;
    let region = job.node.expose_blocks(cache, Access::ReadWrite)?;
    job.node.send(job.previous, "handle", &region.handle().to_bytes().into()).await?;
    let theirs = RegionHandle::from_bytes(job.node.recv(job.next, "handle").await?.as_bytes()?)?;

    let ours = split(job.zeros(len / 2)?, 1)?;
    let mut blocks = Blocks::new();
    let ours =
        job.node.read_blocks(&theirs, blocks.add(0, 7).add(5, 2).narrow(2, 1..2), ours).await?;
    let mut blocks = Blocks::new();
    blocks.add(0, 4).narrow(2, 0..1).notify("landed", &Tensor::scalar(0u8));
    job.node.write_blocks(&theirs, &blocks, &ours).await?;
    job.node.recv(job.previous, "landed").await?;

    let head = |array: &Tensor, block: usize, head: usize| -> Result<Vec<u8>> {
        Ok(array.clone().narrow(0, block..block + 1)?.narrow(3, head..head + 1)?.to_bytes())
    };
    let mut last = vec![0; 4 * 2 * HEAD];
    region.read(ARRAYS - 1, 4, &mut last)?;
    let (written, expected) = (region.revoke().await?, split(pattern(7u8, len).into(), 2)?);
    ensure!(last == written[ARRAYS - 1].clone().narrow(0, 4..5)?.to_bytes());
    for ((ours, written), expected) in ours.iter().zip(&written).zip(&expected) {
        ensure!(head(ours, 5, 0)? == head(expected, 2, 1)? && head(ours, 4, 0)? == [0; 4 * HEAD]);
        ensure!(head(written, 4, 0)? == head(expected, 7, 1)?);
        ensure!(head(written, 4, 1)? == head(expected, 4, 1)?);
    }
    Ok(())
}

pub async fn ranges_rights_and_stale_handles_are_refused(job: &Job) -> Result<()> {
    let (node, source) = (&job.node, job.patterned(9u8, 100));
    let page = |local, remote, len| Pages::new().add(0, 0, 1).add(local, remote, len).clone();
    let (fixed, read_only) = job.swap_regions(job.patterned(job.me, 100), Access::Read).await?;
    let (open, writable) = job.swap_regions(job.zeros(100)?, Access::ReadWrite).await?;
    let refusals = [
        (&read_only, page(2, 2, 1)),
        (&writable, page(2, 99, 2)),
        (&writable, page(99, 2, 2)),
        (&writable, page(2, usize::MAX, 2)),
    ];
    for (region, pages) in refusals {
        let refused = node.write_pages(region, &pages, &source).timeout(Duration::ZERO).await;
        ensure!(matches!(refused, Err(Error::Invalid(_))), "{pages:?} gave {refused:?}");
    }
    job.sync().await?;
    ensure!(open.revoke().await?.to_bytes() == [0; 100], "a refused batch wrote something");
    drop(fixed);
    job.sync().await?;

    let stale = node.write_pages(&writable, &page(2, 2, 1), &source).await;
    ensure!(matches!(stale, Err(Error::StaleHandle { peer, .. }) if peer == job.next));
    let stale = node.read_pages(&read_only, &page(2, 2, 1), job.zeros(100)?).await;
    ensure!(matches!(
        stale,
        Err(Failed { error: Error::StaleHandle { .. }, returned: Some(_), .. })
    ));
    Ok(())
}
