//! Writing a deployment's sets.

use engine::rollout::naming;
use engine::rollout::sizes::Sizes;
use jiff::Timestamp;
use machinist::api::cluster_api::{DeploymentSpec, MachineSet, Metadata, SetSpec, names};
use machinist::cluster::{Error, patch};

use super::{Deployment, restart};
use crate::controllers::cluster_api::Management;
use crate::controllers::cluster_api::family::{Family, Survey};
use crate::controllers::cluster_api::metadata::Marks;
use crate::controllers::family::revisions;

impl Management {
    pub(super) async fn create_set(
        &self,
        deployment: &Deployment,
        spec: &DeploymentSpec,
        family: &Family,
        replicas: u32,
    ) -> Result<(), Error> {
        let restart = restart(spec, Timestamp::now()).map(|time| time.to_string());
        let identity = spec.template.spec.identity() + restart.as_deref().unwrap_or_default();
        // Its own sets of this template are in the cache, or the create conflicts.
        let hashes = (0..u32::MAX).map(|collisions| naming::template_hash(&identity, collisions));
        let mut choices =
            hashes.map(|hash| (hash, deployment.key().sibling(&naming::set_name(deployment.name(), hash))));
        let Some((hash, key)) = choices.find(|(_, key)| self.families.sets.get(key).is_none()) else { return Ok(()) };

        let mut set =
            SetSpec { cluster_name: spec.cluster_name.clone(), template: spec.template.clone(), ..SetSpec::default() };
        let suffix = key.name.rsplit('-').next().unwrap_or_default();
        set.template.metadata.labels.insert(names::TEMPLATE_HASH.into(), format!("{hash}-{suffix}"));
        let mut marks = Marks::inheriting(deployment, &spec.template.metadata);
        marks.hold(names::SET_FINALIZER);
        marks.annotate(names::ROLLOUT_AFTER, restart);
        follow(deployment, spec, family, &mut set, &mut marks);
        resize(spec, replicas, &mut set, &mut marks);
        self.families
            .sets
            .create(&MachineSet { metadata: marks.named(&key.namespace, &key.name), spec: set, status: None })
            .await?;
        self.context.events.normal(
            deployment,
            "SuccessfulCreate",
            &format!("Created machine set {} with {replicas} replicas", key.name),
        );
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
            let (mut after, mut marks) = (before.clone(), Marks::of(set));
            if is_current {
                follow(deployment, spec, family, &mut after, &mut marks);
            } else if !view.is_empty() {
                // A drain that is stuck is most often an old machine's.
                after.template.spec = before.template.spec.following(&spec.template.spec);
                after.delete_policy = Some(spec.rolling_update().delete_policy.unwrap_or_default());
            }
            if size > 0 || view.replicas > 0 {
                resize(spec, size, &mut after, &mut marks);
            }
            if is_current || (sizes.current.is_some() && !view.is_empty()) {
                let closed = !is_current && spec.strategy().closes_old_sets();
                marks.annotate(names::DISABLE_CREATE, closed.then(|| "true".into()));
            }
            self.families
                .sets
                .amend(set, patch::between(&Marks::of(set).beside(before), &marks.beside(&after)))
                .await?;
            self.families.announce_size(deployment, "SuccessfulScale", set.name(), view.replicas, size);
        }
        Ok(())
    }
}

/// Gives the current set all of the deployment that needs no new VM.
fn follow(deployment: &Deployment, spec: &DeploymentSpec, family: &Family, set: &mut SetSpec, marks: &mut Marks) {
    let hash = set.template.metadata.labels.remove_entry(names::TEMPLATE_HASH);
    let name = (names::DEPLOYMENT_NAME.to_owned(), names::label_value(deployment.name()));
    set.template.metadata = spec.template.metadata.clone();
    set.template.metadata.labels.extend(hash.clone().into_iter().chain([name]));
    set.template.spec = set.template.spec.following(&spec.template.spec);
    set.selector = spec.selector.clone();
    set.selector.match_labels.extend(hash);
    set.min_ready_seconds = spec.min_ready_seconds;
    set.delete_policy = Some(spec.rolling_update().delete_policy.unwrap_or_default());
    set.machine_naming_strategy.clone_from(&spec.machine_naming_strategy);

    let mut annotations = deployment.annotations.clone();
    annotations.retain(|key, _| names::is_inherited(key));
    marks.receive(&Metadata { labels: set.template.metadata.labels.clone(), annotations });
    family.renumber(&mut marks.metadata.annotations);
}

fn resize(spec: &DeploymentSpec, replicas: u32, set: &mut SetSpec, marks: &mut Marks) {
    set.replicas = Some(replicas);
    spec.bounds().inspect(|&bounds| revisions::note_bounds::<MachineSet>(&mut marks.metadata.annotations, bounds));
}
