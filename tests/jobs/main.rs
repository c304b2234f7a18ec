//! The library between real processes. It is one program, since each takes long to link.

#[path = "../ranks/mod.rs"]
mod ranks;

mod bounds;
mod churn;
mod conformance;
mod elastic;
mod faults;
mod feed;
mod fleet;
mod forks;
mod hosts;
mod join;
mod layouts;
mod peers;
mod refusals;
mod restarts;
mod staging;
mod stats;
