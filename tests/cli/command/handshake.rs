//! The handshake of a join with no token, as the released version 1 has it.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use super::wait_until;

pub const GREETING: usize = 52;
const NONCE: [u8; 32] = [7; 32];

pub fn connect(addr: SocketAddr) -> TcpStream {
    let mut stream = None;
    wait_until("rank 0 listens", || TcpStream::connect(addr).map(|s| stream = Some(s)).is_ok());
    stream.unwrap()
}

/// Sends a greeting, and returns the other end's version and nonce.
pub fn greet(stream: &mut TcpStream, version: u32) -> (u32, [u8; 32]) {
    let ours = [&b"railcast"[..], &version.to_le_bytes(), &[0; 8], &NONCE].concat();
    stream.write_all(&ours).unwrap();
    let mut theirs = [0; GREETING];
    stream.read_exact(&mut theirs).unwrap();
    assert_eq!(&theirs[..8], b"railcast");
    (u32::from_le_bytes(theirs[8..12].try_into().unwrap()), theirs[20..].try_into().unwrap())
}

/// Exchanges proofs as a rank, and says whether the hub accepted ours.
pub fn prove_as_rank(stream: &mut TcpStream, hub_nonce: [u8; 32]) -> bool {
    stream.write_all(proof("rank", NONCE, hub_nonce).as_bytes()).unwrap();
    let mut theirs = [0; 32];
    stream.read_exact(&mut theirs).unwrap();
    proof("hub", NONCE, hub_nonce) == theirs
}

pub fn prove_as_hub(stream: &mut TcpStream, rank_nonce: [u8; 32]) {
    let mut theirs = [0; 32];
    stream.read_exact(&mut theirs).unwrap();
    assert_eq!(proof("rank", rank_nonce, NONCE), theirs);
    stream.write_all(proof("hub", rank_nonce, NONCE).as_bytes()).unwrap();
}

fn proof(side: &str, rank_nonce: [u8; 32], hub_nonce: [u8; 32]) -> blake3::Hash {
    let key = blake3::derive_key(&format!("railcast 1 {side}'s proof"), b"");
    blake3::keyed_hash(&key, &[&rank_nonce[..], &hub_nonce, &[0; 8]].concat())
}

/// Asks for `rank`, or with none to join late, in a job whose provider is `auto`.
pub fn say_hello(stream: &mut TcpStream, rank: Option<u8>, world_size: u8) {
    let rank = rank.map_or(vec![0], |rank| vec![1, rank]);
    send(stream, &[&[0], &rank[..], &[world_size, 0, 0]].concat());
}

pub fn send(stream: &mut TcpStream, message: &[u8]) {
    stream.write_all(&[&(message.len() as u64).to_le_bytes(), message].concat()).unwrap();
}

/// The number of the next message's variant, and its fields.
pub fn receive(stream: &mut TcpStream) -> (u8, Vec<u8>) {
    let mut len = [0; 8];
    stream.read_exact(&mut len).unwrap();
    let mut message = vec![0; u64::from_le_bytes(len) as usize];
    stream.read_exact(&mut message).unwrap();
    (message.remove(0), message)
}

/// The reason in the hub's next answer, which must be a failure.
pub fn refusal(stream: &mut TcpStream) -> String {
    let (variant, fields) = receive(stream);
    assert_eq!(variant, 1);
    postcard::from_bytes(&fields).unwrap()
}

/// The version of this build, with which a node's address starts.
pub fn version() -> u32 {
    let alone = railcast::Config::new().rank(0).world_size(1).provider(railcast::Provider::Auto);
    let node = tokio::runtime::Runtime::new().unwrap().block_on(alone.join()).unwrap();
    postcard::take_from_bytes(&node.address()).unwrap().0
}
