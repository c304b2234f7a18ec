//! Reliable datagrams and remote memory access through libfabric.
//!
//! One interface serves tcp, verbs and efa: [`Libfabric`] lists [`Offer`]s, an offer opens as a
//! [`Domain`], and a domain makes [`Region`]s and [`Endpoint`]s. Every object keeps its parent
//! open, so they can be dropped in any order.
//!
//! Registering and posting are `unsafe`, because only the layer that owns a buffer can promise
//! that it outlives the fabric's use of it.
//!
//! ```
//! use railcast_ofi::{Domain, Endpoint, Libfabric, Provider};
//!
//! let libfabric = Libfabric::load(None, 2)?;
//! let offers = libfabric.offers(Provider::Tcp)?;
//! let loopback = offers.iter().find(|offer| offer.ip == Some([127, 0, 0, 1].into()));
//! let domain = Domain::open(libfabric, loopback.expect("the loopback interface is up"))?;
//! let endpoint = Endpoint::open(&domain, 64)?;
//! println!("peers can reach us at {:?}", endpoint.address());
//! # Ok::<(), railcast_ofi::Error>(())
//! ```

mod address;
mod closing;
mod completion;
mod connections;
mod datagrams;
mod device;
mod dmabuf;
mod domain;
mod endpoint;
mod environment;
mod error;
mod events;
mod fid;
mod info;
mod libfabric;
mod network;
mod offer;
mod provider;
mod queue;
mod region;
mod sockets;
mod strangers;

pub use completion::Completion;
pub use device::Device;
pub use dmabuf::Dmabuf;
pub use domain::Domain;
pub use endpoint::{Endpoint, Notice, Peer};
pub use environment::{LOCK_LIMIT_CURE, ROOMY_LOCK_LIMIT, locked_memory_limit};
pub use error::{CallError, Error, Result};
pub use libfabric::Libfabric;
pub use network::{PassedOver, off_the_best_network};
pub use offer::{Limits, Modes, Offer, PciAddress};
pub use provider::Provider;
pub use queue::Wait;
pub use region::{Access, Local, Region, Remote};
pub use sys::{LoadError, Version};
