//! Stands in for the same-host rail, which needs Linux. It never opens, so `auto` uses a fabric.

use std::io;

use super::{Event, Port, Rail, Refusal, Remote, Rest, Sizes, Watch};
use crate::memory::Span;

const WHY: &str = "shm needs Linux";

pub(crate) enum ShmRail {}

impl ShmRail {
    pub fn open() -> io::Result<Self> {
        Err(io::Error::new(io::ErrorKind::Unsupported, WHY))
    }

    pub fn probe(_address: &[u8]) -> Result<(), String> {
        Err(WHY.into())
    }

    pub fn admit(&mut self, _key: [u8; 32], _is_trusted: fn(u32) -> bool) -> io::Result<()> {
        match *self {}
    }
}

#[rustfmt::skip]
impl Rail for ShmRail {
    fn sizes(&self) -> Sizes { match *self {} }
    fn address(&self) -> Vec<u8> { match *self {} }
    fn connect(&mut self, _: &[u8]) -> Result<Port, String> { match *self {} }
    fn send(&mut self, _: Port, _: &[u8]) -> Result<(), Refusal> { match *self {} }
    fn expose(&mut self, _: Port, _: &Span) -> Option<Remote> { match *self {} }
    fn read(&mut self, _: Port, _: Remote, _: &Span, _: u64) -> Result<(), Refusal> { match *self {} }
    fn poll(&mut self, _: &mut dyn FnMut(Event<'_>)) { match *self {} }
    fn is_sending(&self, _: Port) -> bool { match *self {} }
    fn rest(&mut self, _: &mut Watch) -> Rest { match *self {} }
}
