//! A Provisioner's own pass: what it has learnt, and its status.

use std::sync::Arc;
use std::time::Duration;

use engine::lifecycle::Trouble;
use engine::time::after;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::condition::{Condition, READY};
use machinist::api::karpenter::{budget, names, quantities};
use machinist::cluster::{Error, Key, Requeue};
use serde_json::json;
use tracing::info;

use super::machine::setback_reason;
use super::{Provisioning, supply};
use crate::controllers::scheduling::catalogue::Lack;

const ACTIVE: &str = "Active";
pub const LAUNCHES_FAILING: &str = "LaunchesFailing";
const BUDGET_INVALID: &str = "DisruptionBudgetInvalid";

impl Provisioning {
    pub(super) async fn reconcile_provisioner(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some(mut provisioner) = self.provisioners.get(&key) else { return Ok(Requeue::OnChange) };
        if !self.serves(provisioner.annotation(names::SERVED_FROM)) {
            info!("leaving it to the manager of the namespace in its annotation {}", names::SERVED_FROM);
            return Ok(Requeue::OnChange);
        }
        let machines = self.machines_of(&key);
        let (supply, next) = match self.write_class(&provisioner).await {
            Ok(written) => (written.map_err(Lack::from).and_then(|()| self.supply(&provisioner)), Requeue::OnChange),
            Err(error) if error.is_permanent() => (Err(Lack::Trouble(error.into())), Requeue::Backoff),
            Err(error) => return Err(error),
        };
        let mut status = provisioner.status.clone();
        let ready = match &supply {
            Ok(supply) => {
                let observed = self.observed(&provisioner, &supply.setup, &machines);
                let observed = (!observed.allocatable.is_empty()).then(|| json!(observed).to_string());
                provisioner = self
                    .provisioners
                    .annotate(&provisioner, names::SERVED_FROM, Some(&supply.catalogue.class.namespace))
                    .await?;
                provisioner = self.provisioners.annotate(&provisioner, names::OBSERVED, observed.as_deref()).await?;
                Some(Condition::holds(READY))
            }
            Err(Lack::Trouble(Trouble { reason: cause, message })) => {
                if self.class_of(&provisioner).is_ok_and(|class| !self.context.serves(&class.namespace)) {
                    provisioner = self.provisioners.annotate(&provisioner, names::SERVED_FROM, None).await?;
                }
                self.context.events.warning(&provisioner, cause.as_str(), message);
                Some(Condition::new(READY, "False", cause.as_str(), message))
            }
            Err(Lack::Fetching(_)) => None,
        };
        for condition in ready.into_iter().flat_map(|ready| [ready.renamed(ACTIVE), ready]) {
            status.conditions.set(condition);
        }
        let setback = supply.ok().and_then(|supply| self.setbacks.of(&supply.catalogue).latest);
        let failing =
            setback.map(|trouble| Condition::new(LAUNCHES_FAILING, "True", setback_reason(&trouble), &trouble.message));
        let next = if failing.is_some() { Requeue::At(after(Timestamp::now(), Duration::from_secs(10))) } else { next };
        status.conditions.put(LAUNCHES_FAILING, failing);
        let unreadable = budget(&provisioner.annotations).err();
        status.conditions.put(
            BUDGET_INVALID,
            unreadable.map(|invalid| Condition::new(BUDGET_INVALID, "True", "InvalidAnnotation", &invalid.to_string())),
        );
        status.resources = quantities(&supply::usage(&machines));
        if status.resources != provisioner.status.resources {
            status.last_scale_time = Some(Time(Timestamp::now()));
        }
        self.provisioners.set_status(&provisioner, &status).await.map(|_| next)
    }
}
