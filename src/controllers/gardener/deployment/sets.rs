//! Writing a deployment's sets.

use engine::rollout::sizes::Sizes;
use engine::rollout::{Strategy, naming};
use kube::api::ObjectMeta;
use machinist::api::gardener::{DeploymentSpec, DeploymentStatus, MachineSet, SetSpec, names};
use machinist::api::labels::Labels;
use machinist::cluster::{Error, patch};
use serde_json::json;

use super::{Deployment, Family, rollback};
use crate::controllers::family::revisions::{self, Annotations};
use crate::controllers::gardener::Gardener;
use crate::controllers::gardener::family::Survey;

impl Gardener {
    pub(super) async fn create_set(
        &self,
        deployment: &Deployment,
        spec: &DeploymentSpec,
        family: &Family,
        replicas: u32,
    ) -> Result<(), Error> {
        let collisions = deployment.status.collision_count.unwrap_or(0);
        let hash = naming::template_hash(&spec.template.identity(), collisions);
        let key = deployment.key().sibling(&naming::set_name(deployment.name(), hash));
        if self.sets.get(&key).is_some() {
            // It is not the current set, or we would not be here.
            let status =
                DeploymentStatus { collision_count: Some(collisions.saturating_add(1)), ..deployment.status.clone() };
            self.deployments.set_status(deployment, &status).await?;
            return Err(Error::conflict(&format!("create MachineSet {key}"), "the name is taken"));
        }

        let mut set =
            SetSpec { selector: spec.selector.clone(), template: spec.template.clone(), ..SetSpec::default() };
        set.selector.match_labels.insert(names::TEMPLATE_HASH.into(), hash.to_string());
        set.template.metadata.labels.insert(names::TEMPLATE_HASH.into(), hash.to_string());
        let mut annotations = Annotations::new();
        follow(deployment, spec, family, &mut set, &mut annotations);
        resize(spec, replicas, &mut set, &mut annotations);
        let metadata = ObjectMeta {
            name: Some(key.name.to_string()),
            namespace: Some(key.namespace.to_string()),
            labels: Some(set.template.metadata.labels.clone()),
            annotations: Some(annotations),
            finalizers: Some(vec![names::FINALIZER.into()]),
            owner_references: Some(vec![deployment.as_controller()]),
            ..ObjectMeta::default()
        };
        self.sets.create(&MachineSet { metadata, spec: set, status: None }).await?;
        self.families.announce_size(deployment, "ScalingMachineSet", &key.name, 0, replicas);
        Ok(())
    }

    pub(super) async fn update_sets(
        &self,
        deployment: &Deployment,
        spec: &DeploymentSpec,
        family: &Family,
        sizes: &Sizes,
    ) -> Result<(), Error> {
        for (Survey { set, view, .. }, size, is_current) in self.families.resizings(deployment, family, sizes).await? {
            let Ok(before) = &set.spec else { continue };
            let (mut after, mut annotations, mut labels) =
                (before.clone(), set.annotations.clone(), set.labels.clone());
            if is_current {
                follow(deployment, spec, family, &mut after, &mut annotations);
            }
            if size > 0 || view.replicas > 0 {
                resize(spec, size, &mut after, &mut annotations);
            }
            // While no rollout has begun, there is nothing to tell the Nodes.
            if is_current || (sizes.current.is_some() && !view.is_empty()) {
                mark(spec, !is_current, &mut labels, &mut annotations);
            }
            let spell = |spec, labels, annotations| json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec});
            if let Some(patch) =
                patch::between(&spell(before, &set.labels, &set.annotations), &spell(&after, &labels, &annotations))
            {
                self.sets.patch(set, patch).await?;
                self.families.announce_size(deployment, "ScalingMachineSet", set.name(), view.replicas, size);
            }
        }
        Ok(())
    }
}

/// Gives the current set all of the deployment that needs no new VM.
fn follow(
    deployment: &Deployment,
    spec: &DeploymentSpec,
    family: &Family,
    set: &mut SetSpec,
    annotations: &mut Annotations,
) {
    set.template.spec = spec.template.spec.clone();
    set.min_ready_seconds = spec.min_ready_seconds;
    set.auto_preserve_failed_machine_max = spec.auto_preserve_failed_machine_max;
    annotations.extend(rollback::inherited(&deployment.annotations));
    family.renumber(annotations);
}

/// The machine loop marks a set's Nodes by these.
fn mark(spec: &DeploymentSpec, is_old: bool, labels: &mut Labels, annotations: &mut Annotations) {
    let (tainted, closed) = (is_old && spec.strategy() != Strategy::Recreate, is_old && spec.strategy().is_in_place());
    annotations.remove(names::PREFER_NO_SCHEDULE);
    annotations.extend(tainted.then(|| (names::PREFER_NO_SCHEDULE.into(), "True".into())));
    labels.remove(names::SCALE_UP_DISABLED);
    labels.extend(closed.then(|| (names::SCALE_UP_DISABLED.into(), "true".into())));
}

fn resize(spec: &DeploymentSpec, replicas: u32, set: &mut SetSpec, annotations: &mut Annotations) {
    set.replicas = Some(replicas);
    revisions::note_bounds::<MachineSet>(annotations, spec.bounds());
}
