//! The `railcast` command, run as a user would.

#![cfg(feature = "cli")]

mod command;
#[path = "../ranks/mod.rs"]
mod ranks;

mod cast;
mod cast_choices;
mod cast_faults;
mod doctor;
mod launch;
mod paths;
mod ports;
mod serve;
mod strangers;
mod topo;
mod users;
mod wire_versions;
