//! A process without the key at each end of the handshake, and a peer that writes nonsense.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    handshake::{Acceptor, Credentials, Dial},
    poller::{Poller, Source},
    ring::{MAX_MESSAGE, Reader, Ring, Writer},
    socket::{self, Name},
};
use crate::rail::Port;

/// Says `input` as a hello, and as a welcome. Neither may make a link.
pub fn handshake(input: &[u8]) {
    try_handshake(input).expect("sockets can be made");
}

fn try_handshake(input: &[u8]) -> std::io::Result<()> {
    let (mut names, poller) = ([[0; 16]; 2], Poller::new()?);
    getrandom::fill(names.as_flattened_mut())?;
    let [name, stranger] = names.map(Name);
    let ours = Credentials { name, key: [7; 32], is_trusted: |_| true };

    let mut acceptor = Acceptor::new(ours, poller.watch(socket::listen(name)?, Source::Acceptor)?);
    let caller = socket::connect(name)?;
    rustix::io::write(&caller, input)?;
    assert!(acceptor.answer(&poller).is_empty());

    let (listener, mut dial) = (socket::listen(stranger)?, Dial::default());
    let mut is_linked = || matches!(dial.advance(&ours, stranger, Port(0), &poller), Ok(Some(_)));
    assert!(!is_linked());
    let answerer = socket::accept(&listener)?;
    rustix::io::write(&answerer, input)?;
    assert!(!is_linked());
    Ok(())
}

/// Takes `input` for the two positions of a ring, and then its bytes.
pub fn ring(input: &[u8]) {
    let Ok(((written, consumed), bytes)) = postcard::take_from_bytes::<(u64, u64)>(input) else {
        return;
    };
    // SAFETY: zeros are an empty ring.
    let ring: Box<Ring> = unsafe { Box::new(std::mem::zeroed()) };
    ring.copy_in(0, &bytes[..bytes.len().min(MAX_MESSAGE)]);
    ring.written.store(written, Relaxed);
    let mut delivered = 0;
    _ = Reader::default().drain(&ring, &mut [0; _], |message| delivered += message.len() as u64);
    assert!(delivered <= written);
    ring.consumed.store(consumed, Relaxed);
    _ = Writer::default().push(&ring, &[0; MAX_MESSAGE]);
}
