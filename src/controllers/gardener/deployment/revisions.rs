//! A deployment's history: revision numbers, rollbacks, and deleting old sets.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Deployment, Family};
use crate::api::gardener::{DeploymentSpec, MachineSet, names};
use crate::cluster::{Error, Stored, patch};
use crate::controllers::gardener::Gardener;
use crate::engine::rollout::history;

/// How many of its former numbers a set remembers.
const FORMER_REVISIONS: usize = 100;

pub fn of(set: &Stored<MachineSet>) -> u64 {
    set.parsed_annotation(names::REVISION).unwrap_or(0)
}

pub fn inherited(annotations: &BTreeMap<String, String>) -> impl Iterator<Item = (String, String)> {
    annotations.iter().filter(|(key, _)| names::is_inherited(key)).map(|(key, value)| (key.clone(), value.clone()))
}

/// Makes the current set's `annotations` give it the newest revision.
pub fn renumber(annotations: &mut BTreeMap<String, String>, family: &Family) {
    let own = annotations.get(names::REVISION).and_then(|text| text.parse().ok());
    let revision = history::current_revision(own, family.old.iter().map(|old| of(&old.set)));
    annotations.insert(names::REVISION.into(), revision.to_string());
    if let Some(former) = own.filter(|&own| own != revision) {
        let listed = annotations.get(names::REVISION_HISTORY).into_iter().flat_map(|list| list.split(','));
        let list: Vec<String> = listed.map(Into::into).chain([former.to_string()]).collect();
        annotations
            .insert(names::REVISION_HISTORY.into(), list[list.len().saturating_sub(FORMER_REVISIONS)..].join(","));
    }
}

impl Gardener {
    /// Only edits the deployment. The next pass finds an old set with its template, and rolls to that.
    pub(super) async fn roll_back(&self, deployment: &Deployment, spec: &DeploymentSpec) -> Result<(), Error> {
        let sets = self.sets.find(&deployment.children());
        let revisions: Vec<u64> = sets.iter().map(|set| of(set)).collect();
        let wanted = spec.rollback_to.and_then(|rollback| rollback.revision).unwrap_or(0);
        let target = history::rollback_target(wanted, &revisions).map(|index| &sets[index]);
        let target = target.and_then(|set| Some((set, set.spec.as_ref().ok()?.effective_template())));

        let (mut after, mut annotations) = (DeploymentSpec { rollback_to: None, ..spec.clone() }, BTreeMap::new());
        let outcome = match target {
            None if wanted == 0 => Err(("DeploymentRollbackRevisionNotFound", "There is no earlier revision".into())),
            None => Err(("DeploymentRollbackRevisionNotFound", format!("There is no revision {wanted}"))),
            Some((set, mut template)) => {
                template.metadata.labels.remove(names::TEMPLATE_HASH);
                if template == spec.template {
                    Err(("DeploymentRollbackTemplateUnchanged", format!("Revision {} has the same template", of(set))))
                } else {
                    after.template = template;
                    annotations.extend(inherited(&set.annotations));
                    Ok(format!("Rolled back to revision {}", of(set)))
                }
            }
        };
        let patch = json!({"metadata": {"annotations": annotations}, "spec": patch::between(spec, &after)});
        self.deployments.patch(deployment, patch).await?;
        match outcome {
            Ok(message) => self.context.events.normal(deployment, "DeploymentRollback", &message),
            Err((reason, message)) => self.context.events.warning(deployment, reason, &message),
        }
        Ok(())
    }

    pub(super) async fn prune_history(&self, spec: &DeploymentSpec, family: &Family) -> Result<(), Error> {
        for index in history::expired(&family.old_views(), spec.revision_history_limit) {
            let set = &family.old[index].set;
            if !set.deleted {
                self.sets.delete(set).await?;
            }
        }
        Ok(())
    }
}
