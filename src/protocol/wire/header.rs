//! The start of every message.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The next piece of the link's stream follows.
    Data,
    /// The sender has given up on the receiver. A greeting follows.
    Reset,
    Answer,
    /// Asks for an `Answer` by the same route. A greeting follows.
    Probe,
    /// An acknowledgement, or a heartbeat.
    Ack,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Data, Self::Reset, Self::Answer, Self::Probe, Self::Ack];

    pub fn has_greeting(self) -> bool {
        matches!(self, Self::Reset | Self::Probe)
    }
}

/// Little-endian, in this order. It leaves room for a scalar in the 64 bytes that tcp can inject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// Names the link, its direction and its session.
    pub stamp: u64,
    /// The number of this message among the link's `Data`. It wraps.
    pub sequence: u32,
    /// The sender has handled all `Data` before this number.
    pub ack: u32,
    pub kind: Kind,
    /// The sender's rail.
    pub rail: u8,
}

impl Header {
    pub const LEN: usize = 18;

    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..8].copy_from_slice(&self.stamp.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.sequence.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.ack.to_le_bytes());
        bytes[16..].copy_from_slice(&[self.kind as u8, self.rail]);
        bytes
    }

    /// Splits a message into its header and the rest.
    pub fn decode(message: &[u8]) -> Option<(Self, &[u8])> {
        let (stamp, rest) = message.split_first_chunk()?;
        let (sequence, rest) = rest.split_first_chunk()?;
        let (ack, rest) = rest.split_first_chunk()?;
        let (&[kind, rail], rest) = rest.split_first_chunk()?;
        let header = Self {
            stamp: u64::from_le_bytes(*stamp),
            sequence: u32::from_le_bytes(*sequence),
            ack: u32::from_le_bytes(*ack),
            kind: *Kind::ALL.get(usize::from(kind))?,
            rail,
        };
        Some((header, rest))
    }
}
