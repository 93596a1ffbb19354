//! What is left of each cloud's quotas: what its driver last reported, less the machines launched since.

use std::collections::HashMap;
use std::time::Duration;

use engine::schedule::{Quota, Resources};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::protocol;
use crate::cluster::Subscribers;

/// Others use the quotas too, so a launch waits for a new report if the last one is older than this.
const MAX_REPORT_AGE: Duration = Duration::from_secs(15);

struct Balance {
    quota: Quota,
    reported_at: Instant,
}

#[derive(Default)]
pub struct QuotaLedger {
    balances: Mutex<HashMap<String, Balance>>,
    /// These are told a quota's ID whenever its remaining amount changes.
    pub changes: Subscribers<String>,
}

/// Returns an amount from a driver as the engine counts it.
pub(super) fn amount(given: u64) -> i64 {
    i64::try_from(given).unwrap_or(i64::MAX)
}

impl QuotaLedger {
    /// Takes in what a driver has `reported`. `in_flight` is what the machines take that the cloud may not count yet.
    pub(super) fn record(&self, reported: &[protocol::Quota], in_flight: &Resources) {
        for protocol::Quota { id, unit, limit, used } in reported.iter().cloned() {
            let mut balances = self.balances.lock();
            let expected = balances.get(&id).map(|balance| balance.quota.left);
            let left = Quota::reconcile(expected, amount(limit) - amount(used), in_flight.get(&id));
            let quota = Quota { id: id.clone(), limit, unit, left };
            balances.insert(id.clone(), Balance { quota, reported_at: Instant::now() });
            drop(balances);
            if expected.is_some_and(|expected| expected != left) {
                self.changes.notify(&id);
            }
        }
    }

    /// Takes what one new machine uses off what is left.
    pub fn spend(&self, quota_use: &Resources) {
        for (id, taken) in quota_use.iter() {
            if let Some(Balance { quota, .. }) = self.balances.lock().get_mut(id) {
                quota.left = quota.left.saturating_sub(taken);
            }
            self.changes.notify(&id.to_owned());
        }
    }

    /// Returns the present state of the quotas that a driver has `listed`.
    pub fn current(&self, listed: &[protocol::Quota]) -> Vec<Quota> {
        let balances = self.balances.lock();
        listed.iter().filter_map(|quota| Some(balances.get(&quota.id)?.quota.clone())).collect()
    }

    pub(super) fn is_stale(&self, listed: &[protocol::Quota]) -> bool {
        let balances = self.balances.lock();
        listed
            .iter()
            .filter_map(|quota| balances.get(&quota.id))
            .any(|each| each.reported_at.elapsed() > MAX_REPORT_AGE)
    }

    /// Raises the use in a driver's `report` by the launches that the cloud does not count yet.
    pub fn count_launches(&self, report: &mut [protocol::Quota]) {
        let balances = self.balances.lock();
        for reported in report {
            if let Some(Balance { quota, .. }) = balances.get(&reported.id) {
                reported.used = reported.used.max(quota.limit.saturating_add_signed(quota.left.saturating_neg()));
            }
        }
    }
}
