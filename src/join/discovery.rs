//! How the ranks of a job on one host find its hub, with nothing set.
//!
//! Rank 0 tells its port and a fresh token to any process of the same user, on an abstract Unix
//! socket that is named after the launcher's job. Like loopback, such a name belongs to a network
//! namespace, and unlike a file it goes when its process does. Only Linux has those, so elsewhere
//! the socket is a file in the user's temporary directory.

use std::{env, fs, io, os::unix::net, path::PathBuf};

use serde::{Deserialize, Serialize};
use tokio::{
    net::{UnixListener, UnixStream},
    time::sleep,
};

use super::{channel, hub::PAUSE, user};
use crate::config::Token;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct HubInfo {
    pub port: u16,
    secret: u128,
}

impl HubInfo {
    pub fn token(&self) -> Token {
        Token(format!("{:032x}", self.secret))
    }
}

pub(super) struct DiscoverySocket {
    listener: net::UnixListener,
    pub hub_info: HubInfo,
    _name: Name,
}

impl DiscoverySocket {
    pub fn bind(job: u64, port: u16) -> io::Result<Self> {
        let hub_info = HubInfo { port, secret: u128::from_le_bytes(channel::random()?) };
        let (listener, _name) = Name::bind(path(job))?;
        Ok(Self { listener: listener.into_std()?, hub_info, _name })
    }

    /// Answers callers until it is dropped. It reads nothing, so none can hold it up.
    pub async fn serve(self) -> io::Result<()> {
        let listener = UnixListener::from_std(self.listener)?;
        let hub_info = channel::encode(&self.hub_info);
        loop {
            match listener.accept().await {
                Ok((mut caller, _)) if check_user(&caller).is_ok() => {
                    _ = channel::write(&mut caller, &hub_info).await;
                }
                Ok(_) => {}
                Err(_) => sleep(PAUSE).await,
            }
        }
    }
}

pub(super) async fn ask(job: u64) -> io::Result<HubInfo> {
    let mut discovery = UnixStream::connect(path(job)).await?;
    check_user(&discovery)?;
    channel::read(&mut discovery, channel::MAX_CALL).await
}

fn path(job: u64) -> PathBuf {
    let name = format!("railcast-job-{job:016x}");
    if cfg!(linux) { format!("\0{name}").into() } else { env::temp_dir().join(name) }
}

/// Removes a socket's file when it is dropped. An abstract name is no file's, so nothing happens.
struct Name(PathBuf);

impl Name {
    fn bind(path: PathBuf) -> io::Result<(UnixListener, Self)> {
        // A rank 0 that was killed has left its file.
        if path.exists() && net::UnixStream::connect(&path).is_err() {
            fs::remove_file(&path)?;
        }
        Ok((UnixListener::bind(&path)?, Self(path)))
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

fn check_user(stream: &UnixStream) -> io::Result<()> {
    user::check(stream.peer_cred()?.uid()).map_err(|who| {
        let cure = "set RAILCAST_ADDR and RAILCAST_TOKEN";
        let why = format!("a process answers for this job, but {who}; {cure}");
        io::Error::new(io::ErrorKind::PermissionDenied, why)
    })
}
