//! Listening at a job's hub address, and connecting to it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    time::Duration,
};

use rustix::{io::Errno, net::RecvFlags};
use tokio::{
    net::{TcpSocket, TcpStream, lookup_host},
    time::timeout,
};

use super::{
    blocking,
    channel::{self, Credentials, HANDSHAKE, Rejection, Side},
    discovery::{self, HubInfo},
    user::{self, UserError},
};
use crate::{
    Error, Result,
    config::{self, HubAddress, Settings},
};

/// An address that swallows connections must not keep us from the name's next one.
const CONNECT: Duration = Duration::from_secs(5);
/// The kernel gives up after about ten of these.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const BACKLOG: u32 = 4096;

/// Listens where other ranks will look. The outer error is final, whereas the inner may pass: a
/// pod's name can be slow to resolve.
pub(super) async fn listen(
    hub_address: &HubAddress,
    settings: &Settings,
) -> Result<io::Result<TcpListener>> {
    if let Some(given) = &settings.listener {
        let failed = |error| Error::os("listen on the socket given", error);
        check_exposure(given.local_addr().map_err(failed)?.ip(), settings)?;
        return adopt(given).map(Ok).map_err(failed);
    }
    let address = match resolve(hub_address, settings).await? {
        Ok(address) => address,
        Err(error) => return Ok(Err(error)),
    };
    let error = match bind_first(address, hub_address) {
        Ok(listener) => return Ok(Ok(listener)),
        Err(error) => error,
    };
    let hint = match (error.kind(), hub_address) {
        (_, HubAddress::OnHost { .. }) => "; set RAILCAST_ADDR to a free port on rank 0's host",
        (io::ErrorKind::AddrInUse, _) => "; is another rank 0 there?",
        (io::ErrorKind::AddrNotAvailable, _) => "; rank 0 must run on that host",
        _ => "",
    };
    Err(Error::Join(format!("rank 0 cannot listen at {hub_address}: {error}{hint}")))
}

/// What to bind, apart from the port. The errors are as those of [`listen`].
pub(super) async fn resolve(
    hub_address: &HubAddress,
    settings: &Settings,
) -> Result<io::Result<SocketAddr>> {
    let host = hub_address.host();
    let named = match lookup_host((host, 0)).await {
        // IPv4 first, since a name that has both is more often reached by that.
        Ok(addresses) => addresses.min_by_key(SocketAddr::is_ipv6),
        Err(error) => return Ok(Err(error)),
    };
    let Some(mut address) = named else { return Ok(Err(io::ErrorKind::NotFound.into())) };
    check_exposure(address.ip(), settings)?;
    // Many hosts resolve their own name to loopback, and others resolve it to something else.
    let is_own_name = host != "localhost" && host.parse::<IpAddr>().is_err();
    let is_for_others =
        matches!(hub_address, HubAddress::OnHost { .. }) || (is_own_name && settings.may_expose());
    if is_for_others && address.ip().is_loopback() {
        let [v4, v6] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        address.set_ip(if address.is_ipv4() { v4 } else { v6 });
    }
    Ok(Ok(address))
}

/// Listens at the first of the hub's ports that is free.
pub(super) fn bind_first(mut address: SocketAddr, hub: &HubAddress) -> io::Result<TcpListener> {
    let mut error = io::Error::from(io::ErrorKind::AddrInUse);
    for port in hub.ports() {
        address.set_port(port);
        match bind(address) {
            Ok(listener) => return Ok(listener),
            Err(refusal) => error = refusal,
        }
    }
    Err(error)
}

fn check_exposure(ip: IpAddr, settings: &Settings) -> Result<()> {
    let is_safe = settings.may_expose() || ip.to_canonical().is_loopback();
    if is_safe { Ok(()) } else { Err(config::token_needed()) }
}

fn adopt(given: &TcpListener) -> io::Result<TcpListener> {
    rustix::net::listen(given, BACKLOG as i32)?;
    given.set_nonblocking(true)?;
    given.try_clone()
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}

/// What a process authenticates with. A token that was set wins over one that rank 0 has posted.
pub(super) fn credentials(
    hub_address: Option<&HubAddress>,
    settings: &Settings,
    posted: Option<HubInfo>,
) -> Credentials {
    let token = settings.token.clone().or(posted.as_ref().map(HubInfo::token));
    Credentials { token, job: hub_address.and_then(HubAddress::job) }
}

/// With no token the handshake proves nothing, so each end asks the system who the other is.
pub(super) fn is_for_one_user(credentials: &Credentials, settings: &Settings) -> bool {
    credentials.token.is_none() && !settings.no_auth
}

/// Another user may have taken the port first. Beyond loopback there is nobody to ask, and only a
/// hub that lets anyone join listens there without a token.
async fn check_hub_user(stream: &TcpStream) -> Result<(), Rejection> {
    let ours = stream.local_addr()?;
    let hub = stream.peer_addr()?;
    if !hub.ip().to_canonical().is_loopback() {
        return Ok(());
    }
    match blocking(move || user::check_tcp(ours, hub)).await {
        Err(UserError::Unknown) if has_ended(stream) => {
            Err(io::Error::from(io::ErrorKind::ConnectionReset).into())
        }
        checked => checked.map_err(Rejection::User),
    }
}

fn has_ended(stream: &TcpStream) -> bool {
    match rustix::net::recv(stream, &mut [0], RecvFlags::PEEK) {
        Ok((len, _)) => len == 0,
        Err(errno) => errno != Errno::AGAIN,
    }
}

/// A connection to the job's hub on which both ends have proven themselves.
pub(super) async fn reach(
    hub_address: &HubAddress,
    settings: &Settings,
    version: u32,
) -> Result<TcpStream, Rejection> {
    let posted = match *hub_address {
        HubAddress::Local { job } => Some(discovery::ask(job).await?),
        _ => None,
    };
    let credentials = credentials(Some(hub_address), settings, posted);
    let mut first_failure = None;
    for port in posted.map_or(hub_address.ports(), |posted| posted.port..=posted.port) {
        let attempt = async {
            let mut stream = connect(hub_address.host(), port).await?;
            let proven = channel::authenticate(
                &mut stream,
                Side::Rank,
                &credentials,
                port,
                version..=version,
            );
            timeout(HANDSHAKE, proven).await.map_err(io::Error::from)??;
            if is_for_one_user(&credentials, settings) {
                check_hub_user(&stream).await?;
            }
            Ok(stream)
        };
        let failure = match attempt.await {
            Ok(stream) => return Ok(stream),
            Err(Rejection::Io(error)) => error,
            // A port that we chose may be somebody else's, in which case rank 0 takes the next.
            Err(why @ (Rejection::Stranger | Rejection::OtherJob)) if credentials.job.is_some() => {
                io::Error::other(why)
            }
            Err(why) => return Err(why),
        };
        first_failure.get_or_insert(failure);
    }
    Err(first_failure.expect("an address has a port").into())
}

async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut failure = io::ErrorKind::NotFound.into();
    for address in lookup_host((host, port)).await? {
        match timeout(CONNECT, TcpStream::connect(address)).await.map_err(io::Error::from).flatten()
        {
            // With nobody listening yet, the kernel can pick that very port and connect it to
            // itself.
            Ok(stream) if stream.local_addr()? == address => {
                _ = stream.set_zero_linger();
            }
            Ok(stream) => {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// A host that vanishes closes no connection, yet its ranks must become free to return.
pub(super) fn keep_alive(stream: &TcpStream) -> io::Result<()> {
    use rustix::net::sockopt;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEP_ALIVE)?;
    #[cfg(linux)]
    sockopt::set_tcp_user_timeout(stream, 10 * KEEP_ALIVE.as_millis() as u32)?;
    Ok(sockopt::set_tcp_keepintvl(stream, KEEP_ALIVE)?)
}
