//! Sets of CPUs, in the notation of `taskset -c`.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::Error;

/// Far above any real machine, and low enough that a mistyped range cannot exhaust memory.
pub(crate) const MAX_CPU: u32 = 65_535;

/// A set of CPUs, by the operating system's numbers, written like `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuList(BTreeSet<u32>);

impl CpuList {
    /// The CPUs in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().copied()
    }

    /// Whether there is no CPU in the list.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether every CPU of this list is in `other`.
    pub fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    /// The CPUs that are in both lists.
    pub fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }
}

impl FromIterator<u32> for CpuList {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        Self(cpus.into_iter().collect())
    }
}

impl FromStr for CpuList {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut cpus = BTreeSet::new();
        for range in text.split(',') {
            cpus.extend(
                parse_range(range)
                    .map_err(|cause| Error::InvalidCpuList { text: text.to_owned(), cause })?,
            );
        }
        Ok(Self(cpus))
    }
}

fn parse_range(text: &str) -> Result<RangeInclusive<u32>, String> {
    let parse_cpu = |text: &str| match text.trim().parse() {
        Ok(cpu @ ..=MAX_CPU) => Ok(cpu),
        _ => Err(format!("`{text}` is not a number from 0 to {MAX_CPU}")),
    };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = parse_cpu(first)?..=parse_cpu(last)?;
    if range.is_empty() {
        return Err(format!("`{text}` runs backwards"));
    }
    Ok(range)
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<u32> = self.iter().collect();
        let ranges: Vec<String> = cpus
            .chunk_by(|cpu, next| cpu + 1 == *next)
            .map(|run| match run {
                [first, .., last] => format!("{first}-{last}"),
                _ => run[0].to_string(),
            })
            .collect();
        f.pad(&ranges.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_in_order_with_neighbours_merged() {
        let cpus: CpuList = " 8, 2-3 ,0-2,11,10".parse().unwrap();
        assert_eq!(cpus.to_string(), "0-3,8,10-11");
    }

    #[test]
    fn a_bad_list_is_refused_with_the_part_at_fault() {
        for (text, cause) in [
            ("", "`` is not a number"),
            ("0,x", "`x` is not a number"),
            ("0-1-2", "`1-2` is not a number"),
            ("0,7-4", "`7-4` runs backwards"),
            ("0-4000000000", "`4000000000` is not a number from 0 to"),
        ] {
            let message = text.parse::<CpuList>().unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
