//! Reports in each NodeOverlay's status whether it applies.

use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Trouble;
use engine::schedule::overlay::Conflict;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cloud::catalogue::NotReady;
use machinist::cluster::{Cache, Error, Key, Reconciler, Requeue};
use tokio_util::sync::CancellationToken;

use crate::fleet::ServedApi;
use crate::fleet::pool::{NodeOverlay, ResolvedPool};
use crate::loops::Loop;

/// An overlay, and why it is left out if it is.
type Verdict = (Arc<dyn NodeOverlay>, Option<Trouble>);

/// Returns `None` while some pool's instance types are being fetched for the first time.
pub fn overlay_problems(api: &ServedApi, now: Timestamp) -> Option<Vec<Verdict>> {
    let overlays = api.overlays.iter().flat_map(|overlays| overlays.all()).sorted_by_key(|each| each.key().clone());
    let overlays = overlays.collect_vec();
    let pools = api.provisioners.iter().filter(|_| !overlays.is_empty()).flat_map(|pools| pools.all());
    let mut conflicts = Vec::new();
    for pool in pools.filter(|pool| pool.suspension().is_none()).sorted_by_key(|pool| pool.key().clone()) {
        match ResolvedPool::of(api, &*pool, now) {
            Ok(resolved) => {
                conflicts.extend(resolved.overlaid.conflicts.into_iter().map(|each| (pool.title(), each)));
            }
            Err(NotReady::Fetching(_)) => return None,
            Err(_) => {}
        }
    }
    let verdict = |overlay: Arc<dyn NodeOverlay>| {
        let conflict = conflicts.iter().find(|(_, conflict)| conflict.overlay == overlay.name());
        let conflict = conflict.map(|(pool, Conflict { winner, instance_type, .. })| {
            let message = format!(
                "It is left out for {pool}: NodeOverlay {winner} has the same weight, and sets the same for {instance_type}"
            );
            Trouble::new(Reason::Conflict, message)
        });
        let problem = overlay.overlay().err().map(Trouble::from).or(conflict);
        (overlay, problem)
    };
    Some(overlays.into_iter().map(verdict).collect())
}

pub struct OverlayStatusLoop {
    api: Arc<ServedApi>,
    overlays: Arc<Cache<dyn NodeOverlay>>,
    reconciler: Reconciler,
}

impl OverlayStatusLoop {
    pub fn new(api: &Arc<ServedApi>, overlays: &Arc<Cache<dyn NodeOverlay>>) -> Arc<Self> {
        let reconciler = Reconciler::new("nodeoverlay", Duration::from_millis(200));
        Arc::new(Self { api: api.clone(), overlays: overlays.clone(), reconciler })
    }

    async fn reconcile(self: Arc<Self>) -> Result<Requeue, Error> {
        let mut outcome = Ok(Requeue::OnChange);
        for (overlay, problem) in overlay_problems(&self.api, Timestamp::now()).unwrap_or_default() {
            outcome = self.overlays.amend_status(&overlay, overlay.status_patch(problem.as_ref())).await.and(outcome);
        }
        outcome
    }
}

#[async_trait::async_trait]
impl Loop for OverlayStatusLoop {
    /// The adapter announces an edit of an overlay as a change of the catalogues. A change of an overlay's status
    /// triggers nothing, since another Karpenter may write that status too.
    fn watch(self: Arc<Self>) {
        let this = self.clone();
        self.api.context.catalogues.changes.subscribe(move |_| this.reconciler.trigger(&Key::all()));
        let Some(pools) = &self.api.provisioners else { return };
        let this = self.clone();
        pools.subscribe(move |change| {
            if change.affects(|pool| pool.generation) {
                this.reconciler.trigger(&Key::all());
            }
        });
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.reconciler.run(&stop, |_| self.clone().reconcile()).await;
    }
}
