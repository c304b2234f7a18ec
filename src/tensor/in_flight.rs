//! The copier's part for GPUs, whose copies go on after they have been started.

use std::ops::Range;

use cuda::{Copies, Direction, Flat, Rows};
use smallvec::SmallVec;

use super::StridedBox;
use crate::{Result, memory::DeviceMemory};

/// Copies in one direction that GPUs have yet to end. Dropping this waits for them.
pub(super) struct InFlight {
    direction: Direction,
    by_gpu: SmallVec<[Copies; 1]>,
}

impl InFlight {
    pub fn new(direction: Direction) -> Self {
        Self { direction, by_gpu: SmallVec::new() }
    }

    /// Starts to copy between these `bytes` of a box in `memory`, and `flat` memory.
    ///
    /// # Safety
    /// Both sides stay valid until the copies have ended, and the destination is theirs alone.
    pub unsafe fn start(
        &mut self,
        memory: &DeviceMemory,
        strided: &StridedBox,
        bytes: Range<usize>,
        mut flat: Flat,
    ) -> Result<()> {
        let gpu = memory.device.gpu();
        let index =
            self.by_gpu.iter().position(|copies| copies.gpu() == gpu).unwrap_or_else(|| {
                self.by_gpu.push(Copies::new(gpu, self.direction));
                self.by_gpu.len() - 1
            });
        strided.try_for_each_row(bytes, |run, axis| {
            let rise = (axis.count - 1) * axis.step.max(0) as usize;
            let start = memory.address_of(run.start..run.end + rise);
            let rows = Rows { start, width: run.len(), height: axis.count, pitch: axis.step };
            // SAFETY: the caller's promise. The rows add up to the flat bytes.
            unsafe { self.by_gpu[index].start(rows, flat)? };
            flat = flat.offset(rows.width * rows.height);
            Ok(())
        })
    }

    /// Whether all have ended.
    pub fn poll(&mut self) -> Result<bool> {
        let mut have_ended = true;
        for copies in &mut self.by_gpu {
            have_ended &= copies.poll()?;
        }
        Ok(have_ended)
    }

    pub fn wait(mut self) -> Result<()> {
        for copies in &mut self.by_gpu {
            copies.wait()?;
        }
        Ok(())
    }
}
