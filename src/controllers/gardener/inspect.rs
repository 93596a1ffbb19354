//! Gardener's objects as a person is shown them.

use std::sync::Arc;

use jiff::Timestamp;
use machinist::api::cluster_api::default_replicas;
use machinist::api::crds::Api;
use machinist::api::gardener::{Condition, DeploymentSpec, MachineDeployment, MachineTemplate, names};
use machinist::api::labels::RESTARTED_AT;
use machinist::cluster::{Key, Stored};
use serde_json::{Value, json};

use super::deployment::recorded_progress;
use super::family::Survey;
use super::{Gardener, class_edits, safeguard};
use crate::controllers::family::progress::PROGRESSING;
use crate::controllers::inspect::{Deployment, Inspected, Kind, Machine, Set, Subject};

fn read(template: &Value) -> Option<MachineTemplate> {
    machinist::api::read("", template).ok()
}

impl Inspected for Gardener {
    fn machines(&self) -> Vec<Machine> {
        self.machine_loop.inspect_all(Api::Gardener)
    }

    fn deployments(&self, wanted: &dyn Fn(&Key) -> bool) -> Vec<Deployment> {
        self.deployments.all().iter().filter(|stored| wanted(stored.key())).map(|stored| self.inspect(stored)).collect()
    }
}

impl Gardener {
    fn inspect_set(&self, survey: &Survey) -> Set {
        let template = survey.set.spec.as_ref().ok().map(|spec| {
            let mut template = spec.effective_template();
            template.metadata.labels.remove(names::TEMPLATE_HASH);
            template
        });
        Set::of(Api::Gardener, survey, &self.machine_loop, json!(template))
    }

    fn inspect(&self, stored: &Arc<Stored<MachineDeployment>>) -> Deployment {
        let (mut spec, key, status): (DeploymentSpec, _, _) =
            (stored.spec.clone().unwrap_or_default(), stored.key().clone(), &stored.status);
        let rollback = spec.rollback_to.filter(|_| !spec.is_paused());
        if let Some((_, template)) = rollback.and_then(|to| self.revision(stored, to.revision.unwrap_or(0))) {
            spec.template = template;
        }
        let mut family = self.family_for(stored, stored.spec.is_ok().then_some(&spec.template));
        let unselected =
            family.old.extract_if(.., |old| stored.spec.is_ok() && !spec.selector.matches(&old.set.labels));
        let released = unselected.map(|old| old.machines.len()).sum();
        let replicas = match spec.replicas {
            _ if stored.deleted && !safeguard::is_protected(stored) => Ok(0),
            None if self.has_lost_replicas(stored) => {
                default_replicas(&stored.annotations, self.families.former_replicas(stored))
            }
            replicas => Ok(replicas.unwrap_or(0)),
        };
        let invalid = stored.spec.as_ref().err().cloned().or(replicas.clone().err()).or(family.ensure_readable().err());
        let (replicas, class) = (replicas.unwrap_or(0), spec.template.spec.class_name());
        let mut sets: Vec<_> = family.old.iter().map(|old| self.inspect_set(old)).collect();
        let (mut strategy, mut outdated_by_class) = (spec.strategy(), 0);
        match family.current.as_ref().map(|current| (current, self.split(current))) {
            Some((current, Some(split))) if class_edits::may_renew(stored, current, &family.old_views()) => {
                sets.extend([
                    Set { predates: Some(class.into()), ..self.inspect_set(&split.stale) },
                    self.inspect_set(&split.fresh),
                ]);
                strategy = strategy.replacing(replicas);
            }
            Some((current, split)) => {
                outdated_by_class = split.map_or(0, |split| split.stale.machines.len());
                sets.push(self.inspect_set(current));
            }
            None => {}
        }
        let condition =
            |kind: &str| status.conditions.iter().map(|entry| &entry.condition).find(|found| found.r#type == kind);
        let failure = condition(Condition::REPLICA_FAILURE).or(condition(Condition::FROZEN));
        Deployment {
            subject: Subject::new(Kind::Deployment, Api::Gardener, &key),
            created: stored.created,
            annotations: stored.annotations.clone(),
            replicas,
            strategy,
            paused: spec.is_paused() && !stored.deleted,
            halt: invalid.map(|invalid| invalid.to_string()),
            obstacle: self.context.classes.flaw(&key.sibling(class)),
            template: json!(spec.template),
            identity: |template| Some(read(template)?.identity()),
            source: Box::new(move |template| {
                (read(template).map(|template| key.sibling(template.spec.class_name())), None)
            }),
            sets,
            has_current: family.current.is_some(),
            outdated_by_class,
            released,
            restart: json!({"template": {"metadata": {"annotations": {RESTARTED_AT: Timestamp::now()}}}}),
            awaits_restart: false,
            is_observed: status.observed_generation == stored.generation,
            progress: recorded_progress(status),
            progress_message: condition(PROGRESSING).and_then(|found| found.message.clone()).unwrap_or_default(),
            failure: failure.and_then(|found| {
                Some((found.message.clone()?, found.last_transition_time.as_ref().map(|time| time.0)))
            }),
            counted: [status.replicas, status.updated_replicas, status.available_replicas],
        }
    }
}
