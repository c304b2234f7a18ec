#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(railcast::RegionHandle::from_bytes(input)));
