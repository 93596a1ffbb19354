//! Cluster API's objects as a person is shown them.

use std::sync::Arc;
use std::time::Duration;

use engine::time::after;
use jiff::Timestamp;
use machinist::api::cluster_api::{DeploymentSpec, MachineDeployment, MachineSpec, Reference, Template, names};
use machinist::api::crds::Api;
use machinist::api::gardener::standalone::MachineTemplate;
use machinist::cluster::{Cache, Key, Stored};
use serde_json::{Value, json};

use super::deployment::recorded_progress;
use super::family::Survey;
use super::{ClusterApi, Management};
use crate::controllers::family::progress::PROGRESSING;
use crate::controllers::inspect::{Deployment, Inspected, Kind, Machine, Set, Subject};

fn read(template: &Value) -> Option<MachineSpec> {
    machinist::api::read::<Template>("", template).ok().map(|template| template.spec)
}

impl Management {
    fn class_of(&self, deployment: &Key, spec: &MachineSpec) -> Option<Key> {
        let template = self
            .templates
            .get(&deployment.sibling(&spec.infrastructure_ref.name))
            .filter(|_| spec.infrastructure_ref.is_ours())?;
        Some(deployment.sibling(template.spec.as_ref().ok()?.template.spec.class_name()))
    }
}

impl Inspected for ClusterApi {
    fn machines(&self) -> Vec<Machine> {
        self.machine_loop.inspect_all(Api::ClusterApi)
    }

    fn deployments(&self, wanted: &dyn Fn(&Key) -> bool) -> Vec<Deployment> {
        let all = self.management.families.deployments.all();
        all.iter().filter(|stored| wanted(stored.key())).map(|stored| self.inspect(stored)).collect()
    }
}

impl ClusterApi {
    pub fn deployment_cache(&self) -> &Cache<Stored<MachineDeployment>> {
        &self.management.families.deployments
    }

    pub fn template_cache(&self) -> &Cache<Stored<MachineTemplate>> {
        &self.management.templates
    }

    /// Whether a provider's object can be read in the namespace of the `user`.
    pub async fn has_external(&self, user: &Key, reference: &Reference) -> bool {
        !self.management.context.control.is_imaginary()
            && matches!(self.management.externals.get(&user.namespace, reference).await, Ok(Some(_)))
    }

    fn inspect(&self, stored: &Arc<Stored<MachineDeployment>>) -> Deployment {
        let (management, key, status) = (self.management.clone(), stored.key().clone(), &stored.status);
        let (complete, family) = (management.complete_deployment(stored), management.family(stored));
        let halt =
            match complete.as_ref().map_err(Clone::clone).and_then(|(spec, _)| family.ensure_readable().map(|()| spec))
            {
                Err(invalid) => Some(invalid.to_string()),
                Ok(_) if let Some(notice) = stored.annotation(names::OTHER_CONTROLLER) => Some(notice.into()),
                Ok(_) if !management.serves(stored) => Some("its watch-filter label is another manager's".into()),
                Ok(spec) => management
                    .is_paused(stored, Some(&spec.cluster_name))
                    .then(|| "it or its Cluster is paused by cluster.x-k8s.io/paused".into()),
            };
        let spec: DeploymentSpec = complete.map(|(spec, _)| spec).unwrap_or_default();
        let set = |survey: &Survey| {
            let template = survey.set.spec.clone().ok().map(|set| {
                let mut template = set.template;
                for label in [names::TEMPLATE_HASH, names::DEPLOYMENT_NAME] {
                    template.metadata.labels.remove(label);
                    template
                        .metadata
                        .labels
                        .extend(spec.template.metadata.labels.get(label).map(|value| (label.into(), value.clone())));
                }
                template
            });
            Set::of(Api::ClusterApi, survey, &self.machine_loop, json!(template))
        };
        let reference = &spec.template.spec.infrastructure_ref;
        let obstacle = match management.class_of(&key, &spec.template.spec) {
            Some(class) => management.context.classes.flaw(&class),
            None => reference
                .is_ours()
                .then(|| format!("MachineTemplate {} does not exist, or names no class", reference.name)),
        };
        // A set that was made within this second would pass for a new one.
        let newest = family
            .all()
            .map(|survey| {
                survey.set.parsed_annotation(names::ROLLOUT_AFTER).unwrap_or(survey.set.created).max(survey.set.created)
            })
            .max();
        let restart = Timestamp::now().max(after(newest.unwrap_or_default(), Duration::from_secs(1)));
        Deployment {
            subject: Subject::new(Kind::Deployment, Api::ClusterApi, &key),
            created: stored.created,
            annotations: stored.annotations.clone(),
            replicas: spec.replicas.filter(|_| !stored.deleted).unwrap_or(0),
            strategy: spec.strategy(),
            paused: spec.is_paused() && !stored.deleted,
            halt,
            obstacle,
            template: json!(spec.template),
            identity: |template| Some(read(template)?.identity()),
            source: Box::new(move |template| {
                read(template)
                    .map_or((None, None), |spec| (management.class_of(&key, &spec), spec.zone().map(Into::into)))
            }),
            sets: family.old.iter().chain(&family.current).map(set).collect(),
            has_current: family.current.is_some(),
            outdated_by_class: 0,
            released: 0,
            restart: json!({"rolloutAfter": format!("{restart:.0}")}),
            awaits_restart: spec
                .rollout_after
                .as_ref()
                .is_some_and(|time| Timestamp::now() < time.0 && time.0 <= after(restart, Duration::from_secs(5))),
            is_observed: status.observed_generation == stored.generation,
            progress: recorded_progress(status),
            progress_message: status
                .conditions
                .get(PROGRESSING)
                .map(|found| found.reason_and_message().1.into())
                .unwrap_or_default(),
            failure: status
                .conditions
                .get("ReplicaFailure")
                .map(|found| (found.reason_and_message().1.into(), found.since())),
            counted: [status.replicas, status.updated_replicas, status.available_replicas],
        }
    }
}
