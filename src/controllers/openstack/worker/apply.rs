//! Writing a Worker's classes and deployments, and removing those that are no longer wanted.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::api::ObjectMeta;
use serde_json::{Value, json};

use super::zone::{Marks, ZonePlan};
use crate::api::extensions::{Worker, names};
use crate::api::gardener::names::FORCE_DELETION;
use crate::api::gardener::{Machine, MachineDeployment};
use crate::api::{Invalid, MADE_FOR};
use crate::cluster::{Cache, Indexed, Lookup, Stored, patch};
use crate::controllers::openstack::pass::Pass;
use crate::controllers::openstack::problem::Problem;

impl Pass<Worker> {
    pub(super) fn deployment(&self, name: &str) -> Option<Arc<Stored<MachineDeployment>>> {
        self.parent.context.deployments.get(&self.object.key().sibling(name))
    }

    fn own<K: Indexed>(&self, cache: &Cache<Stored<K>>) -> Vec<Arc<Stored<K>>> {
        cache.find(&Lookup::MadeFor(self.object.made_for_it()))
    }

    fn machines_of(&self, class: &str) -> Vec<Arc<Stored<Machine>>> {
        self.parent.context.machines.find(&Lookup::UsesClass(self.object.key().sibling(class)))
    }

    /// Fails if the plan would take someone else's deployment, or move servers to another zone on paper only.
    pub(super) fn check(&self, plan: &ZonePlan) -> Result<(), Problem> {
        let Some(deployment) = self.deployment(&plan.name) else { return Ok(()) };
        self.claim(
            "MachineDeployment",
            &plan.name,
            deployment.annotation(MADE_FOR),
            deployment.labels.contains_key(names::POOL),
        )?;
        let Ok(spec) = &deployment.spec else { return Ok(()) };
        let node = spec
            .template
            .spec
            .node_template
            .as_ref()
            .map(crate::api::gardener::NodeTemplate::settings)
            .unwrap_or_default();
        let has_server =
            |machine: &Arc<Stored<Machine>>| machine.spec.as_ref().is_ok_and(|spec| spec.provider_id().is_some());
        match node.labels.get(names::CINDER_ZONE) {
            Some(zone)
                if zone != plan.zone && self.machines_of(spec.template.spec.class_name()).iter().any(has_server) =>
            {
                let problem =
                    format!("{} has servers in {zone}: zones may only be added, or taken away, at the end", plan.name);
                Err(Invalid::new(format!("{}.zones", plan.pool.field), problem).into())
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn apply(&self, plan: &ZonePlan<'_>) -> Result<(), Problem> {
        let context = &self.parent.context;
        if let Some(class) = context.classes.cache.get(&self.object.key().sibling(&plan.class_name)) {
            self.claim(
                "MachineClass",
                class.name(),
                class.annotation(MADE_FOR),
                class.labels.contains_key(names::PURPOSE),
            )?;
        }
        self.put_secret(&plan.class_name, &plan.secret(), true).await?;
        self.put(&context.classes.cache, &plan.class_name, [plan.class_labels(), plan.class_annotations()], |_| {
            plan.class()
        })
        .await?;
        let marks = [plan.deployment_labels(), plan.deployment_annotations()];
        self.put(&context.deployments, &plan.name, marks, |existing| plan.deployment(existing)).await
    }

    /// Creates the object, or patches what differs.
    async fn put<K: Indexed>(
        &self,
        cache: &Cache<Stored<K>>,
        name: &str,
        [labels, mut annotations]: [Marks; 2],
        spec: impl FnOnce(Option<&K::Spec>) -> K::Spec,
    ) -> Result<(), Problem> {
        annotations.insert(MADE_FOR.into(), Some(self.object.made_for_it().name.to_string()));
        let existing = cache.get(&self.object.key().sibling(name));
        let body =
            |labels: &BTreeMap<String, String>, annotations: &BTreeMap<String, String>, spec: Option<&K::Spec>| {
                let mut body = K::SPEC_FIELD.map_or_else(|| json!(spec), |field| json!({field: spec}));
                let (labels, annotations) = (Some(labels.clone()), Some(annotations.clone()));
                body["metadata"] = json!(ObjectMeta { labels, annotations, ..self.metadata(name) });
                body
            };
        let Some(existing) = existing else {
            let none = BTreeMap::new();
            let object = body(&marked(&none, labels), &marked(&none, annotations), Some(&spec(None)));
            return Ok(cache.create_json(&self.object.key().sibling(name), &typed::<K>(object)).await.map(drop)?);
        };
        let (old, labels, annotations) =
            (existing.spec.as_ref().ok(), marked(&existing.labels, labels), marked(&existing.annotations, annotations));
        let change = patch::between(
            &body(&existing.labels, &existing.annotations, old),
            &body(&labels, &annotations, Some(&spec(old))),
        );
        if let Some(change) = change {
            cache.patch(&existing, change).await?;
        }
        Ok(())
    }

    /// Returns what is still awaited. A class goes only once no Machine needs it.
    pub(super) async fn remove_all_but(&self, plans: &[ZonePlan<'_>]) -> Result<Option<String>, Problem> {
        let context = &self.parent.context;
        let mut going = Vec::new();
        for deployment in self.own(&context.deployments) {
            if plans.iter().all(|plan| plan.name != deployment.name()) {
                if !deployment.deleted {
                    self.parent.workers.cache.confirm(&self.object).await?;
                    context.deployments.delete(&deployment).await?;
                }
                going.push(deployment);
            }
        }
        super::health::first_failure(&going)?;
        if !going.is_empty() {
            let names: Vec<&str> = going.iter().map(|deployment| deployment.name()).collect();
            return Ok(Some(format!("Waiting until these MachineDeployments are gone: {}", names.join(", "))));
        }

        let is_idle =
            |name: &str| plans.iter().all(|plan| plan.class_name != name) && self.machines_of(name).is_empty();
        for class in self.own(&context.classes.cache).iter().filter(|class| !class.deleted && is_idle(class.name())) {
            context.classes.cache.delete(class).await?;
        }
        for secret in self.own_secrets().iter().filter(|secret| !secret.deleted && is_idle(&secret.id.key.name)) {
            context.classes.secrets.delete(secret).await?;
        }
        let left = self.own(&context.classes.cache).into_iter().find(|_| self.object.deleted);
        Ok(left.map(|class| format!("Waiting until no Machine uses the MachineClass {}", class.name())))
    }

    /// Has the Worker's machines deleted without a drain.
    pub(super) async fn force_deletion(&self) -> Result<(), Problem> {
        let context = &self.parent.context;
        for machine in self.own(&context.classes.cache).iter().flat_map(|class| self.machines_of(class.name())) {
            if !machine.labels.contains_key(FORCE_DELETION) {
                context
                    .machines
                    .patch_any_version(&machine, json!({"metadata": {"labels": {FORCE_DELETION: "True"}}}))
                    .await?;
            }
        }
        Ok(())
    }
}

fn marked(existing: &BTreeMap<String, String>, marks: Marks) -> BTreeMap<String, String> {
    let others =
        existing.iter().filter(|(key, _)| !marks.contains_key(*key)).map(|(key, value)| (key.clone(), value.clone()));
    let mut all: BTreeMap<_, _> = others.collect();
    all.extend(marks.into_iter().filter_map(|(key, value)| Some((key, value?))));
    all
}

fn typed<K: Indexed>(mut object: Value) -> Value {
    (object["apiVersion"], object["kind"]) = (K::api_version(&()).into(), K::kind(&()).into());
    object
}
