//! The range of ports at which rails listen.

use std::ops::RangeInclusive;

use super::{PORTS, bad};
use crate::Result;

/// Takes one port, or the first and last with a dash, a colon or spaces between them.
pub(super) fn parse(text: &str) -> Result<RangeInclusive<u16>> {
    let text = text.trim();
    let ends = text.split_once(['-', '–', ':']).or_else(|| text.split_once(char::is_whitespace));
    let (first, last) = ends.unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) => check(first..=last),
        _ => {
            let why = "is not one port from 1 to 65535, or a range such as 7000-7100";
            Err(bad(PORTS, format!("{text:?} {why}")))
        }
    }
}

pub(super) fn check(ports: RangeInclusive<u16>) -> Result<RangeInclusive<u16>> {
    let first = *ports.start();
    let last = *ports.end();
    if first > last {
        return Err(bad(PORTS, format!("{first}-{last} is empty; put the lower port first")));
    }
    if first == 0 {
        return Err(bad(PORTS, "ports start at 1; leave it unset for the kernel to choose"));
    }
    Ok(ports)
}
