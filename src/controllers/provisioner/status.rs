//! A Provisioner's own pass: the class for its inline provider, what it has learnt, and its status.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Resource;
use serde_json::{Map, Value, json};
use tracing::info;

use super::machine::setback_reason;
use super::{Provisioning, supply};
use crate::api::condition::{Condition, READY};
use crate::api::gardener::{ClassSpec, MachineClass};
use crate::api::karpenter::{Provisioner, budget, names, quantities};
use crate::api::{self, Invalid, Kind};
use crate::cluster::{Error, Key, Next, Stored, patch};
use crate::controllers::scheduling::catalogue::Lack;
use crate::engine::lifecycle::Trouble;
use crate::engine::time::after;

const ACTIVE: &str = "Active";
pub const LAUNCHES_FAILING: &str = "LaunchesFailing";
const BUDGET_INVALID: &str = "DisruptionBudgetInvalid";
const CLASS_FIELDS: [&str; 5] = ["provider", "providerSpec", "secretRef", "credentialsSecretRef", "nodeTemplate"];

impl Provisioning {
    pub(super) async fn reconcile_provisioner(self: Arc<Self>, key: Key) -> Result<Next, Error> {
        let Some(mut provisioner) = self.provisioners.get(&key) else { return Ok(Next::OnChange) };
        if !self.serves(provisioner.annotation(names::SERVED_FROM)) {
            info!("leaving it to the manager of the namespace in its annotation {}", names::SERVED_FROM);
            return Ok(Next::OnChange);
        }
        let machines = self.machines_of(&key);
        let (supply, next) = match self.write_class(&provisioner).await {
            Ok(written) => (written.map_err(Lack::from).and_then(|()| self.supply(&provisioner)), Next::OnChange),
            Err(error) if error.is_lasting() => (Err(Lack::Trouble(error.into())), Next::Backoff),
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
            Err(Lack::Trouble(Trouble { cause, message })) => {
                if self.class_of(&provisioner).is_ok_and(|class| !self.context.serves(&class.namespace)) {
                    provisioner = self.provisioners.annotate(&provisioner, names::SERVED_FROM, None).await?;
                }
                self.context.events.warning(&provisioner, cause.reason(), message);
                Some(Condition::new(READY, "False", cause.reason(), message))
            }
            Err(Lack::Fetching(_)) => None,
        };
        for condition in ready.into_iter().flat_map(|ready| [ready.renamed(ACTIVE), ready]) {
            status.conditions.set(condition);
        }
        let setback = supply.ok().and_then(|supply| self.setbacks.of(&supply.catalogue).latest);
        let failing =
            setback.map(|trouble| Condition::new(LAUNCHES_FAILING, "True", setback_reason(&trouble), &trouble.message));
        let next = if failing.is_some() { Next::At(after(Timestamp::now(), Duration::from_secs(10))) } else { next };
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

    /// An inline provider becomes a MachineClass, so that its Secrets are protected and its VMs swept like any other's.
    async fn write_class(&self, provisioner: &Stored<Provisioner>) -> Result<Result<(), Invalid>, Error> {
        let inline =
            provisioner.spec.as_ref().ok().and_then(|spec| spec.provider.as_ref()).filter(|_| !provisioner.deleted);
        let (Some(inline), Ok(key)) = (inline, self.class_of(provisioner)) else { return Ok(Ok(())) };
        let wanted = match read_inline(inline) {
            Ok(wanted) => wanted,
            Err(invalid) => return Ok(Err(invalid)),
        };
        let classes = &self.context.classes.cache;
        match classes.get(&key) {
            None => {
                let mut class = wanted;
                (class["apiVersion"], class["kind"]) =
                    (MachineClass::api_version(&()).into(), MachineClass::kind(&()).into());
                (class["metadata"]["name"], class["metadata"]["ownerReferences"]) =
                    (json!(key.name), json!([provisioner.as_controller()]));
                classes.create_json(&key, &class).await?;
            }
            Some(class) if class.owners.iter().any(|owner| *owner.uid == *provisioner.id.uid) => {
                let mut stored = class.spec.as_ref().map_or_else(|_| json!({}), |spec| json!(spec));
                let mut annotations = class.annotations.clone();
                annotations.retain(|key, _| key.starts_with("machinist/") && key != api::gardener::names::ALLOW_SWEEP);
                stored["metadata"]["annotations"] = json!(annotations);
                classes.amend(&class, patch::between(&stored, &wanted)).await?;
            }
            Some(_) => {}
        }
        Ok(Ok(()))
    }
}

/// As the fields of a MachineClass. Of its metadata, our annotations are taken.
pub fn read_inline(inline: &Map<String, Value>) -> Result<Value, Invalid> {
    const FIELD: &str = "spec.provider";
    let is_known = |key: &str| CLASS_FIELDS.contains(&key) || ["apiVersion", "kind", "metadata"].contains(&key);
    if let Some(unknown) = inline.keys().find(|key| !is_known(key)) {
        return Err(Invalid::new(
            format!("{FIELD}.{unknown}"),
            format!("a MachineClass has only {}", CLASS_FIELDS.join(", ")),
        ));
    }
    let inline = Value::from(inline.clone());
    let spec: ClassSpec = api::read(FIELD, &inline)?;
    MachineClass::validate(&spec)
        .map_err(|Invalid { field, problem }| Invalid::new(format!("{FIELD}.{field}"), problem))?;
    let annotations: Option<api::labels::Labels> =
        api::read(&format!("{FIELD}.metadata.annotations"), &inline["metadata"]["annotations"])?;
    let mut class = json!(spec);
    class["metadata"]["annotations"] =
        annotations.into_iter().flatten().filter(|(key, _)| key.starts_with("machinist/")).collect();
    Ok(class)
}
