//! What the hub and the ranks make of arbitrary bytes from each other.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
};

use tokio::sync::mpsc;

use super::{
    channel::{self, Answer, Call, Credentials, JobParameters, MAX_ANSWER, MAX_CALL, Side},
    founding::{RankInfo, Reachability},
    hub_state::HubState,
};
use crate::{
    Provider, Rank,
    config::Token,
    protocol::{Member, Secret, VERSION},
};

const RANKS: u32 = 3;

/// Gives `input` to each end of the handshake, to the hub as calls, and to a rank as an answer.
pub fn join(input: &[u8]) {
    let credentials = Credentials { token: Some(Token("unguessed".into())), job: None };
    for side in [Side::Hub, Side::Rank] {
        let mut stream = tokio::io::join(input, tokio::io::sink());
        let oldest = if side == Side::Hub { 0 } else { VERSION };
        assert!(
            at_once(channel::authenticate(&mut stream, side, &credentials, 0, oldest..=VERSION))
                .is_err()
        );
    }
    _ = at_once(channel::read::<Call>(&mut { input }, MAX_CALL));
    _ = at_once(channel::read::<Answer>(&mut { input }, MAX_ANSWER));
    [false, true].into_iter().for_each(|is_elastic| call_hub(input, is_elastic));

    _ = postcard::from_bytes::<Vec<RankInfo>>(input);
    if let Ok(reachabilities) = postcard::from_bytes::<Vec<Reachability>>(input) {
        (0..reachabilities.len() as Rank)
            .for_each(|rank| _ = Reachability::clique(&reachabilities, rank));
    }
    _ = postcard::from_bytes::<Member>(input).map(Member::checked);
    assert!(Secret([7; 32]).open::<Member>(input).is_err());
}

/// Each item is one of a few connections, and its call, or none if it hangs up.
fn call_hub(mut input: &[u8], is_elastic: bool) {
    let parameters = JobParameters { world_size: RANKS, provider: Provider::Auto, is_elastic };
    let (mut state, mut admitted) = (HubState::new(parameters, 0, 0), [None; 5]);
    let (sender, _answers) = mpsc::unbounded_channel();
    while let Ok(((connection, call), rest)) = postcard::take_from_bytes::<(u8, _)>(input) {
        let admitted = &mut admitted[usize::from(connection % 5)];
        match (*admitted, call) {
            (None, Some(call)) => *admitted = state.handle_first_call(call, &sender),
            (Some(rank), Some(call)) => state.handle_call(rank, call),
            _ => admitted.take().into_iter().for_each(|rank| state.leave(rank)),
        }
        input = rest;
    }
}

fn at_once<T>(work: impl Future<Output = T>) -> T {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("bytes in memory are always ready"),
    }
}
