//! The `railcast` command.

fn main() {}
