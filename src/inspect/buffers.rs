//! What the commands say of the CapacityBuffers.

use engine::Reason;
use jiff::Timestamp;
use machinist::api::capacity_buffer::LIMITED;
use machinist::cluster::Key;
use serde::Serialize;

use super::price::Price;
use super::{Detail, Inspector, Kind, Subject, preview};
use crate::fleet::buffers::BufferReport;

const LEFT_ALONE: &str = "Its provisioningStrategy is not one that machinist serves, so it is left alone";

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BufferRow {
    pub object: Subject,
    pub created: Timestamp,
    pub wanted: u32,
    /// How many pods have room on a ready node, and how many more are getting it.
    pub ready: u32,
    pub coming: u32,
    /// The buffer's share of the price of its machines, those that are coming included.
    pub price: Price,
    pub summary: String,
    pub problem: Option<Detail>,
}

fn subject(key: &Key) -> Subject {
    Subject { kind: Kind::CapacityBuffer, key: key.clone(), api: None }
}

/// Plans the headroom as the manager would now, and returns how each buffer stands.
pub async fn observe(inspector: &Inspector) -> Vec<BufferRow> {
    preview::headroom(inspector, Timestamp::now()).await;
    rows(inspector)
}

/// Returns how each buffer stands in the last preview, in the order of their keys.
pub fn rows(inspector: &Inspector) -> Vec<BufferRow> {
    let buffers = &inspector.scheduling.buffers;
    let headroom = buffers.headroom();
    let mut rows = Vec::new();
    for buffer in buffers.cache.all().iter().filter(|buffer| !buffer.deleted) {
        let object = subject(buffer.key());
        let blank = BufferRow {
            object: object.clone(),
            created: buffer.created,
            wanted: 0,
            ready: 0,
            coming: 0,
            price: Price::default(),
            summary: LEFT_ALONE.into(),
            problem: Some(Detail::new(Reason::Unsupported, LEFT_ALONE, None).about(&object)),
        };
        let Some(report) = headroom.reports.iter().find(|report| report.uid == buffer.id.uid) else {
            rows.extend(buffer.is_foreign.then_some(blank));
            continue;
        };
        let BufferReport { wanted, ready, coming, price, unpriced_machines, .. } = *report;
        let problem = report.unresolved.as_ref().or(report.limited.as_ref());
        let problem = problem.map(|why| Detail::new(why.reason, &why.message, None));
        // Only the manager knows that it has paused a pool.
        let stored = buffer
            .status
            .conditions
            .get(LIMITED)
            .filter(|limited| limited.reason.as_deref() == Some(Reason::Backoff.as_str()));
        let stored = stored
            .filter(|_| ready < wanted)
            .map(|limited| Detail::new(Reason::Backoff, limited.reason_and_message().1, limited.since()));
        rows.push(BufferRow {
            wanted,
            ready,
            coming,
            // A share is shown to as few digits as most prices have.
            price: Price { micros: price.div_ceil(1000).saturating_mul(1000), unpriced_machines },
            summary: report.provisioning().message,
            problem: problem.or(stored).map(|problem| problem.about(&object)),
            ..blank
        });
    }
    rows.sort_by(|one, other| one.object.cmp(&other.object));
    rows
}
