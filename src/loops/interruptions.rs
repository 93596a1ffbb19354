//! The interruption loop: it deletes the machines, of any API, whose VMs a cloud is about to take away.
//!
//! That begins the drain at once, and has the machine's pool launch what its pods need meanwhile.

use std::sync::Arc;
use std::time::Duration;

use engine::lifecycle::Trouble;
use engine::time::after;
use jiff::Timestamp;

use machinist::api::state::DeletedBy;
use machinist::cloud::protocol::{Notice, ON_DEMAND};
use machinist::cluster::{Error, Key, Lookup, Reconciler, Requeue};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::Loop;
use crate::fleet::Fleet;
use crate::fleet::machine::Machine;

/// Some clouds give only thirty seconds' notice.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// A driver that has no notices is asked again this often, since it may be upgraded.
const RECHECK_INTERVAL: Duration = Duration::from_mins(10);

pub struct InterruptionLoop {
    fleet: Arc<Fleet>,
    reconciler: Reconciler,
}

impl InterruptionLoop {
    pub fn new(fleet: &Arc<Fleet>) -> Arc<Self> {
        Arc::new(Self { fleet: fleet.clone(), reconciler: Reconciler::new("interruption", Duration::ZERO) })
    }

    async fn reconcile(self: Arc<Self>, class: Key) -> Result<Requeue, Error> {
        if !self.fleet.apis.iter().any(|api| api.machines.any(&Lookup::UsesClass(class.clone()))) {
            return Ok(Requeue::OnChange);
        }
        let notices = match self.notices(&class).await {
            Ok(Some(notices)) => notices,
            Ok(None) => return Ok(Requeue::At(after(Timestamp::now(), RECHECK_INTERVAL))),
            // The class's machines and pools report what is wrong with it.
            Err(trouble) => {
                debug!("{trouble}");
                return Ok(Requeue::Backoff);
            }
        };
        // One machine that may not be deleted must not hold up the others.
        let mut outcome = Ok(Requeue::At(after(Timestamp::now(), POLL_INTERVAL)));
        for notice in &notices {
            outcome = self.heed(&class, notice).await.and(outcome);
        }
        outcome
    }

    async fn notices(&self, class: &Key) -> Result<Option<Vec<Notice>>, Trouble> {
        let context = &self.fleet.context;
        Ok(context.classes.driver(class).await?.notices(&context.settings.installation).await?)
    }

    /// A driver's word counts only for a VM that it has confirmed to be a machine's.
    async fn heed(&self, class: &Key, notice: &Notice) -> Result<(), Error> {
        let context = &self.fleet.context;
        let Some(vm) = Lookup::vm(&notice.provider_id) else { return Ok(()) };
        for api in &self.fleet.apis {
            for machine in api.machines.find(&vm) {
                let is_ours = machine.class().as_ref() == Some(class)
                    && machine.suspension().is_none()
                    && machine.verified_vm(&context.settings.installation).is_some();
                if is_ours && !machine.deleted {
                    api.delete_machine(&*machine, DeletedBy::Interruption).await?;
                    let message = format!("Deleting the machine, since its VM is about to go: {}", notice.message);
                    let placement = machine.desired().ok().and_then(|desired| desired.placement);
                    let is_on_demand = placement.is_some_and(|placement| placement.capacity_type == ON_DEMAND);
                    let reason = if is_on_demand { "InstanceTerminating" } else { "SpotInterrupted" };
                    context.events.warning(&machine, reason, &message);
                }
            }
        }
        Ok(())
    }
}

#[async_trait::async_trait]
impl Loop for InterruptionLoop {
    fn watch(self: Arc<Self>) {
        for api in &self.fleet.apis {
            let this = self.clone();
            api.machines.subscribe(move |change| {
                if let Some(class) = change.new.as_ref().and_then(|machine| machine.class())
                    && change.affects(Machine::class)
                {
                    this.reconciler.trigger(&class);
                }
            });
        }
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.reconciler.run(&stop, |class| self.clone().reconcile(class)).await;
    }
}
