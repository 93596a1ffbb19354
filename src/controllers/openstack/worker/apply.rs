//! Writing a Worker's classes and deployments, and removing those that are no longer wanted.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::api::ObjectMeta;
use machinist::api::MADE_FOR;
use machinist::api::extensions::{Worker, names};
use machinist::api::gardener::names::FORCE_DELETION;
use machinist::api::gardener::{Machine, MachineDeployment};
use machinist::cluster::{Cache, Indexed, Lookup, Stored, patch};
use serde_json::{Value, json};

use super::zone::{Marks, ZonePlan};
use crate::controllers::openstack::access::{KEYSTONE, credentials_secret};
use crate::controllers::openstack::pass::Pass;
use crate::controllers::openstack::problem::Problem;

impl Pass<Worker> {
    pub(super) fn deployment(&self, name: &str) -> Option<Arc<Stored<MachineDeployment>>> {
        self.parent.context.deployments.get(&self.object.key().sibling(name))
    }

    pub(super) fn own<K: Indexed>(&self, cache: &Cache<Stored<K>>) -> Vec<Arc<Stored<K>>> {
        cache.find(&Lookup::MadeFor(self.object.made_for_it()))
    }

    pub(super) fn machines_of(&self, class: &str) -> Vec<Arc<Stored<Machine>>> {
        self.parent.context.classes.machines.find(&Lookup::UsesClass(self.object.key().sibling(class)))
    }

    /// Whether the deployment had to be written.
    pub(super) async fn apply(&self, plan: &ZonePlan<'_>) -> Result<bool, Problem> {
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

    /// Classes that are no longer wanted still have Machines to delete, and need the present way into the cloud for that.
    pub(super) async fn refresh_access(&self, keystone: Option<&[(&str, &str)]>) -> Result<(), Problem> {
        let (classes, credentials) = (&self.parent.context.classes, credentials_secret(&self.object));
        for class in self.own(&classes.cache) {
            let named = class
                .spec
                .as_ref()
                .ok()
                .and_then(|spec| spec.credentials_secret_ref.as_ref()?.resolve(self.namespace()));
            if let Some(key) = credentials.as_ref().filter(|key| named != Some((&key.namespace, &key.name))) {
                classes
                    .cache
                    .patch(&class, json!({"credentialsSecretRef": {"namespace": key.namespace, "name": key.name}}))
                    .await?;
            }
        }
        let Some(keystone) = keystone else { return Ok(()) };
        for secret in self.own_secrets() {
            let mut data = secret.data(&self.parent.context.control).await?.clone();
            data.retain(|key, _| !KEYSTONE.contains(&key.as_str()));
            data.extend(keystone.iter().map(|&(key, value)| (key.into(), value.into())));
            self.put_secret(&secret.id.key.name, &data, true).await?;
        }
        Ok(())
    }

    /// Creates the object, or patches what differs. False if nothing did.
    async fn put<K: Indexed>(
        &self,
        cache: &Cache<Stored<K>>,
        name: &str,
        [labels, mut annotations]: [Marks; 2],
        spec: impl FnOnce(Option<&K::Spec>) -> K::Spec,
    ) -> Result<bool, Problem> {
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
            return Ok(cache.create_json(&self.object.key().sibling(name), &typed::<K>(object)).await.map(|_| true)?);
        };
        let (old, labels, annotations) =
            (existing.spec.as_ref().ok(), marked(&existing.labels, labels), marked(&existing.annotations, annotations));
        let change = patch::between(
            &body(&existing.labels, &existing.annotations, old),
            &body(&labels, &annotations, Some(&spec(old))),
        );
        let Some(change) = change else { return Ok(false) };
        Ok(cache.patch(&existing, change).await.map(|_| true)?)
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
        super::health::ensure_sound(&going, &context.classes).await?;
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
                    .classes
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
