//! How far a transfer has come, for those who watch.

use super::Transfers;
use crate::{protocol::wire::frame::TransferId, stats::Progress};

impl Transfers {
    pub fn progress(&self, id: TransferId) -> Progress {
        let Some(transfer) = self.table.get(&id) else { return Progress::default() };
        let (have, len) =
            (transfer.have.iter().map(|range| range.len()).sum(), transfer.payload.len());
        let readers = transfer.readers.values();
        let served: usize = readers.map(|reader| reader.granted + reader.checked).sum();
        let received = if transfer.sources.is_empty() { 0 } else { have };
        Progress { received, len: Some(len), activity: (received + served) as u64 }
    }
}
