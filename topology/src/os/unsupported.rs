//! Systems other than Linux, where nothing can be bound.

use std::io;

use crate::device::NicKind;
use crate::{CpuList, Error};

pub fn machine_id() -> Result<String, Error> {
    Ok(rustix::system::uname().nodename().to_string_lossy().into_owned())
}

pub fn process_cpus() -> io::Result<CpuList> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn bind_this_thread(_: &CpuList) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn prefer_numa_node(_: *const [u8], _: u32) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn nics() -> Vec<(String, NicKind)> {
    Vec::new()
}

pub fn parent_interface(_: &str) -> Option<String> {
    None
}
