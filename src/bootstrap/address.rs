//! Listening at, and connecting to, `RAILCAST_ADDR`.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use tokio::{
    net::{TcpSocket, TcpStream, lookup_host},
    time::timeout,
};

use crate::{
    Error, Result,
    config::{self, Settings},
};

/// An address that swallows connections must not keep us from the name's next one.
const CONNECT: Duration = Duration::from_secs(5);
const BACKLOG: u32 = 4096;

/// Listens where other ranks will look for `host`. The outer error is final, whereas the inner
/// may pass: a pod's name can be slow to resolve.
pub(super) async fn listen(
    (host, port): &(String, u16),
    settings: &Settings,
) -> Result<io::Result<std::net::TcpListener>> {
    if let Some(given) = &settings.listener {
        let failed = |error| Error::os("listen on the socket given", error);
        check_exposure(given.local_addr().map_err(failed)?.ip(), settings)?;
        return adopt(given).map(Ok).map_err(failed);
    }
    let named = match lookup_host((&**host, *port)).await {
        // IPv4 first, since a name that has both is more often reached by that.
        Ok(addresses) => addresses.min_by_key(SocketAddr::is_ipv6),
        Err(error) => return Ok(Err(error)),
    };
    let Some(named) = named else { return Ok(Err(io::ErrorKind::NotFound.into())) };
    check_exposure(named.ip(), settings)?;
    let is_open = settings.token.is_some() || settings.no_auth;
    // Many hosts resolve their own name to loopback, and others resolve it to something else.
    let is_own_name = host != "localhost" && host.parse::<IpAddr>().is_err();
    let any =
        if named.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let address = if is_open && is_own_name && named.ip().is_loopback() { any } else { named.ip() };
    bind(SocketAddr::new(address, *port)).map(Ok).map_err(|error| {
        let hint = match error.kind() {
            io::ErrorKind::AddrInUse => "; is another rank 0 there?",
            io::ErrorKind::AddrNotAvailable => "; rank 0 must run on that host",
            _ => "",
        };
        Error::Join(format!("rank 0 cannot listen at {named}: {error}{hint}"))
    })
}

fn check_exposure(ip: IpAddr, settings: &Settings) -> Result<()> {
    if settings.token.is_some() || settings.no_auth || ip.to_canonical().is_loopback() {
        return Ok(());
    }
    let why = "set it to a secret that all ranks share, since rank 0 listens beyond loopback; \
               or set RAILCAST_NO_AUTH=1 to let anyone join";
    Err(config::bad(config::TOKEN, why))
}

fn adopt(given: &std::net::TcpListener) -> io::Result<std::net::TcpListener> {
    rustix::net::listen(given, BACKLOG as i32)?;
    given.set_nonblocking(true)?;
    given.try_clone()
}

fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}

pub(super) async fn connect((host, port): &(String, u16)) -> io::Result<TcpStream> {
    let mut failure = io::ErrorKind::NotFound.into();
    for address in lookup_host((&**host, *port)).await? {
        match timeout(CONNECT, TcpStream::connect(address)).await.map_err(io::Error::from).flatten()
        {
            // With nobody listening yet, the kernel can pick that very port and connect it to itself.
            Ok(stream) if stream.local_addr()? == address => _ = stream.set_zero_linger(),
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
