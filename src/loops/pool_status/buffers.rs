//! Reports in each CapacityBuffer's status how much of its headroom is there.

use std::sync::Arc;
use std::time::Duration;

use engine::{Explanation, Reason};
use machinist::api::capacity_buffer::{
    ACTIVE_CAPACITY, CapacityBufferStatus, LIMITED, NameRef, PROVISIONING, READY_FOR_PROVISIONING,
};
use machinist::api::condition::Condition;
use machinist::cluster::{Error, Key, Reconciler, Requeue, patch};
use tokio_util::sync::CancellationToken;

use crate::fleet::buffers::BufferReport;
use crate::fleet::snapshot::Scheduling;
use crate::loops::Loop;

pub struct BufferStatusLoop {
    scheduling: Arc<Scheduling>,
    reconciler: Reconciler,
}

impl BufferStatusLoop {
    pub fn new(scheduling: &Arc<Scheduling>) -> Arc<Self> {
        let reconciler = Reconciler::new("capacitybuffer", Duration::from_millis(200));
        Arc::new(Self { scheduling: scheduling.clone(), reconciler })
    }

    async fn reconcile(self: Arc<Self>) -> Result<Requeue, Error> {
        let buffers = &self.scheduling.buffers;
        let mut outcome = Ok(Requeue::OnChange);
        for report in &buffers.headroom().reports {
            // A buffer that has been edited since is about to get a new report.
            let latest = buffers.cache.get(&report.key);
            let Some(buffer) =
                latest.filter(|buffer| buffer.id.uid == report.uid && buffer.generation == report.generation)
            else {
                continue;
            };
            let patch = patch::between(&buffer.status, &status(report, &buffer.status));
            outcome = buffers.cache.amend_status(&buffer, patch).await.and(outcome);
        }
        outcome
    }
}

fn status(report: &BufferReport, stored: &CapacityBufferStatus) -> CapacityBufferStatus {
    let condition = |kind, holds, why: &Explanation| {
        Condition::new(kind, if holds { "True" } else { "False" }, why.reason.as_str(), &why.message)
    };
    let resolved = Explanation::new(Reason::Resolved, "The shape and the number of its pods are known");
    let provisioning = report.provisioning();
    let mut conditions = stored.conditions.clone();
    conditions.set(condition(
        READY_FOR_PROVISIONING,
        report.unresolved.is_none(),
        report.unresolved.as_ref().unwrap_or(&resolved),
    ));
    conditions.set(condition(PROVISIONING, provisioning.reason == Reason::FitsExistingCapacity, &provisioning));
    conditions.put(LIMITED, report.limited.as_ref().map(|why| condition(LIMITED, true, why)));
    conditions.standardize(report.generation);
    let (name, generation) = report.pod_template.clone().unzip();
    CapacityBufferStatus {
        replicas: Some(report.placed()),
        pod_template_ref: name.map(|name| NameRef { name }),
        pod_template_generation: generation.flatten(),
        provisioning_strategy: Some(ACTIVE_CAPACITY.into()),
        conditions,
    }
}

#[async_trait::async_trait]
impl Loop for BufferStatusLoop {
    /// A change of a buffer's status triggers nothing, since another autoscaler may write that status too.
    fn watch(self: Arc<Self>) {
        let this = self.clone();
        self.scheduling.buffers.replanned.subscribe(move |()| this.reconciler.trigger(&Key::all()));
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.reconciler.run(&stop, |_| self.clone().reconcile()).await;
    }
}
