//! A forked child keeps the values that received tensors had at the fork.

use std::io::{PipeWriter, Read, Write};

use anyhow::{Result, ensure};
use railcast::{DType, Node, Tensor, TensorSet};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::ranks::Job;

/// In messages, just past them, and on huge pages.
const SIZES: [usize; 3] = [100, 33 << 10, 5 << 20];

struct Child {
    pid: Pid,
    wake: PipeWriter,
}

impl Child {
    /// The child runs `check` only when it is asked for its verdict.
    fn fork(check: impl FnOnce() -> bool) -> Result<Self> {
        let (mut wait, wake) = std::io::pipe()?;
        // SAFETY: the child only reads tensors, which takes no lock.
        if let Some(pid) = Pid::from_raw(unsafe { libc::fork() }) {
            return Ok(Self { pid, wake });
        }
        drop(wake);
        let holds = wait.read_exact(&mut [0]).is_ok() && check();
        // SAFETY: this ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(i32::from(!holds)) }
    }

    fn verdict(mut self) -> Result<()> {
        self.wake.write_all(&[0])?;
        let exit = waitpid(Some(self.pid), WaitOptions::empty())?;
        ensure!(exit.unwrap().1.exit_status() == Some(0), "the child's tensors changed under it");
        Ok(())
    }
}

fn filled(node: &Node, byte: u8, len: usize) -> Result<Tensor> {
    let mut tensor = node.alloc(DType::U8, &[len])?;
    tensor.as_bytes_mut()?.fill(byte);
    Ok(tensor)
}

fn is_all(tensor: &Tensor, byte: u8) -> bool {
    tensor.as_bytes().is_ok_and(|bytes| bytes.iter().all(|&it| it == byte))
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Freed,
    Changed,
    ChangedThroughAnOlderSlice,
    Filled,
}

#[test]
fn a_child_keeps_a_received_tensor_whatever_its_parent_does_with_it() {
    let fates = [Fate::Freed, Fate::Changed, Fate::ChangedThroughAnOlderSlice, Fate::Filled];
    Job::of(2).patient().run(async |node| {
        for (len, fate) in SIZES.into_iter().flat_map(|len| fates.map(|fate| (len, fate))) {
            if node.rank() == 0 {
                node.send(1, "first", &filled(&node, 1, len)?).await?;
                if matches!(fate, Fate::Freed | Fate::Filled) {
                    node.send(1, "second", &filled(&node, 2, len)?).await?;
                }
                ensure!(is_all(&node.recv(1, "back").await?, 2), "a peer read the child's bytes");
                continue;
            }
            let mut tensor = node.recv(0, "first").await?;
            let child;
            if fate == Fate::ChangedThroughAnOlderSlice {
                let bytes = tensor.as_bytes_mut()?;
                child = Child::fork(|| bytes.iter().all(|&byte| byte == 1))?;
                bytes.fill(2);
            } else {
                child = Child::fork(|| is_all(&tensor, 1))?;
            }
            match fate {
                Fate::Freed => {
                    drop(tensor);
                    tensor = node.recv(0, "second").await?;
                }
                Fate::Changed => tensor.as_bytes_mut()?.fill(2),
                Fate::ChangedThroughAnOlderSlice => {}
                Fate::Filled => tensor = node.recv_into(0, "second", tensor).await?,
            }
            ensure!(is_all(&tensor, 2));
            node.send(0, "back", &tensor).await?;
            child.verdict()?;
        }
        Ok(node.close().await?)
    });
}

#[test]
fn a_child_keeps_more_tensors_than_can_be_remapped() {
    const COUNT: usize = 8300;
    Job::of(2).patient().run(async |node| {
        if node.rank() == 0 {
            let tensors = (0..COUNT).map(|n| Ok((n.to_string(), filled(&node, 1, SIZES[1])?)));
            node.broadcast(0, tensors.collect::<Result<TensorSet>>()?).await?;
            return Ok(node.close().await?);
        }
        let mut tensors = node.broadcast(0, None).await?;
        let slices = tensors.iter_mut().map(|(_, tensor)| tensor.as_bytes_mut());
        let mut slices = slices.collect::<Result<Vec<_>, _>>()?;
        let child = Child::fork(|| slices.iter().all(|bytes| bytes[0] == 1))?;
        slices.iter_mut().for_each(|bytes| bytes[0] = 2);
        child.verdict()?;
        Ok(node.close().await?)
    });
}

#[test]
fn memory_from_alloc_is_used_again_only_when_the_child_has_gone() {
    Job::of(2).patient().run(async |node| {
        let tensor = filled(&node, 1, SIZES[2])?;
        let address = tensor.as_bytes()?.as_ptr();
        let child = Child::fork(|| is_all(&tensor, 1))?;
        drop(tensor);
        let other = filled(&node, 2, SIZES[2])?;
        child.verdict()?;
        drop(other);
        ensure!(filled(&node, 3, SIZES[2])?.as_bytes()?.as_ptr() == address);
        Ok(node.close().await?)
    });
}
