//! A rank can be publisher, coordinator, relay and fetcher of one version. Those roles speak to each
//! other as they do to other ranks.

use std::collections::VecDeque;

use crate::{
    Rank, Tensor,
    protocol::{
        Context,
        wire::{frame::Frame, versions::VersionFrame},
    },
};

/// Frames that we have sent to ourselves.
#[derive(Default)]
pub(super) struct Mail(VecDeque<Letter>);

pub(super) struct Letter {
    pub frame: VersionFrame,
    pub tail: Vec<u8>,
    /// The bytes of a chunk, which need no transfer.
    pub chunk: Option<Tensor>,
}

impl Mail {
    pub fn send(&mut self, to: Rank, frame: VersionFrame, cx: &mut Context) {
        self.send_with_tail(to, frame, &[], cx);
    }

    pub fn send_with_tail(&mut self, to: Rank, frame: VersionFrame, tail: &[u8], cx: &mut Context) {
        if to == cx.me {
            self.0.push_back(Letter { frame, tail: tail.into(), chunk: None });
        } else {
            cx.links.push_with_tail(to, &Frame::Version(frame), tail);
        }
    }

    pub fn hand_over(&mut self, frame: VersionFrame, chunk: Tensor) {
        self.0.push_back(Letter { frame, tail: Vec::new(), chunk: Some(chunk) });
    }

    pub fn pop(&mut self) -> Option<Letter> {
        self.0.pop_front()
    }
}
