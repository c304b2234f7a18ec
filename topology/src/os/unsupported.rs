//! Systems other than Linux, where nothing can be bound.

use std::io;

use crate::CpuList;

pub fn process_cpus() -> io::Result<CpuList> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn bind_this_thread(_: &CpuList) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn prefer_numa_node(_: *const [u8], _: u32) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn parent_interface(_: &str) -> Option<String> {
    None
}
