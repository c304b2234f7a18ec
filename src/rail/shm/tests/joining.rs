//! Who gets a link.

use std::os::fd::AsFd;

use super::{KEY, is_readable, linked, open, pooled, wait_until_broken};
use crate::rail::{
    Rail,
    shm::{
        ShmRail,
        handshake::{Credentials, MAX_STRANGERS},
        segment::Segment,
        socket::{self, Name, Packet, Received},
    },
    tests::{End, drive, greet, pair, until, whole},
};

#[test]
fn a_probe_needs_only_a_living_rail() {
    let rail = ShmRail::open().unwrap();
    let address = rail.address();
    // More than any default backlog.
    for _ in 0..5000 {
        ShmRail::probe(&address).unwrap();
    }
    drop(rail);
    // Another test's child may hold the listener between its fork and its exec.
    until(|| ShmRail::probe(&address).is_err());
    assert!(ShmRail::probe(b"short").is_err());
}

#[test]
fn a_dial_waits_out_a_full_backlog() {
    let mut b = open(0);
    until(|| socket::connect(b.name).is_err());
    let mut a = End::new(open(1), &b.address());
    let mut heard = false;
    until(|| {
        a.try_send(b"hello");
        a.poll();
        b.poll(&mut |_| heard = true);
        heard
    });
    assert!(a.broken.is_empty());
}

#[test]
fn the_wrong_key_is_refused_at_both_ends() {
    let (mut a, mut b) = pair(&|number| {
        let mut rail = ShmRail::open().unwrap();
        rail.admit([number as u8; 32], |_| true).unwrap();
        rail
    });
    drive(&mut a, &mut b, |a, b| !a.broken.is_empty() && !b.broken.is_empty());
    assert!(wait_until_broken(&mut a).contains("refused"));
}

#[test]
fn a_listener_without_the_key_gets_no_descriptor() {
    let name = Name(fastrand::u128(..).to_ne_bytes());
    let listener = socket::listen(name).unwrap();
    let mut a = End::new(open(0), &name.0);
    let source = whole(&pooled(b"secret"));
    a.rail.expose(a.peer, &source).unwrap();

    let socket = socket::accept(&listener).unwrap();
    let Received::Packet(Packet::Hello { proof, .. }, None) = socket::receive(&socket) else {
        panic!("no hello");
    };
    let (_segment, file) = Segment::create().unwrap();
    socket::send(&socket, &Packet::Welcome { proof }, Some(file.as_fd())).unwrap();
    assert!(wait_until_broken(&mut a).contains("did not prove"));
    assert!(!matches!(socket::receive(&socket), Received::Packet(..)));
}

#[test]
fn a_repeated_hello_is_refused_and_the_link_goes_on() {
    let (mut a, mut b) = linked();
    let (from, to) = (a.rail.name, b.rail.name);
    let proof = Credentials { name: from, key: KEY, is_trusted: |_| true }.proof("hello", from, to);
    let socket = socket::connect(to).unwrap();
    socket::send(&socket, &Packet::Hello { from, proof }, None).unwrap();
    drive(&mut a, &mut b, |_, _| is_readable(socket.as_fd()));
    assert!(matches!(socket::receive(&socket), Received::Packet(Packet::Refused, None)));
    greet(&mut a, &mut b);
}

#[test]
fn idle_and_garbled_connections_are_bounded_and_stall_nothing() {
    let (a, b) = (open(0), open(1));
    let strangers: Vec<_> = (0..100).map(|_| socket::connect(b.name).unwrap()).collect();
    rustix::io::write(&strangers[99], &[0xff; 1000]).unwrap();
    let (at_a, at_b) = (a.address(), b.address());
    let (mut a, mut b) = (End::new(a, &at_b), End::new(b, &at_a));
    greet(&mut a, &mut b);
    let is_closed = |socket| matches!(socket::receive(socket), Received::Closed);
    drive(&mut a, &mut b, |_, _| {
        is_closed(&strangers[99])
            && strangers.iter().filter(|socket| !is_closed(socket)).count() <= MAX_STRANGERS
    });
}

#[test]
fn a_peer_that_came_and_went_is_reported_once_it_has_a_port() {
    let mut listener = open(0);
    let mut visitor = End::new(open(1), &listener.address());
    let address = visitor.rail.address();
    until(|| {
        listener.poll(&mut |event| panic!("{event:?}"));
        visitor.poll();
        visitor.try_send(b"hello")
    });
    drop(visitor);
    let mut events = Vec::new();
    until(|| {
        listener.poll(&mut |event| events.push(format!("{event:?}")));
        listener.live.is_empty()
    });
    assert!(events.len() == 1 && events[0].starts_with("Message"), "{events:?}");
    assert!(wait_until_broken(&mut End::new(listener, &address)).contains("cannot connect"));
}
