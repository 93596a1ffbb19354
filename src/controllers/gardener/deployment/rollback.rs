//! Going back to an earlier revision.

use std::collections::BTreeMap;
use std::sync::Arc;

use engine::rollout::history;
use machinist::api::gardener::{DeploymentSpec, MachineSet, MachineTemplate, names};
use machinist::cluster::{Error, Stored, patch};
use serde_json::json;

use super::Deployment;
use crate::controllers::family::revisions::of;
use crate::controllers::gardener::Gardener;

pub fn inherited(annotations: &BTreeMap<String, String>) -> impl Iterator<Item = (String, String)> {
    annotations.iter().filter(|(key, _)| names::is_inherited(key)).map(|(key, value)| (key.clone(), value.clone()))
}

impl Gardener {
    /// Its set, and the template as the deployment had it. 0 is the one before the newest.
    pub fn revision(&self, deployment: &Deployment, wanted: u64) -> Option<(Arc<Stored<MachineSet>>, MachineTemplate)> {
        let sets = self.sets.find(&deployment.children());
        let revisions: Vec<u64> = sets.iter().map(|set| of(set)).collect();
        let set = &sets[history::rollback_target(wanted, &revisions)?];
        let mut template = set.spec.as_ref().ok()?.effective_template();
        template.metadata.labels.remove(names::TEMPLATE_HASH);
        Some((set.clone(), template))
    }

    /// Only edits the deployment. The next pass finds an old set with its template, and rolls to that.
    pub(super) async fn roll_back(&self, deployment: &Deployment, spec: &DeploymentSpec) -> Result<(), Error> {
        let wanted = spec.rollback_to.and_then(|rollback| rollback.revision).unwrap_or(0);
        let (mut after, mut annotations) = (DeploymentSpec { rollback_to: None, ..spec.clone() }, BTreeMap::new());
        let outcome = match self.revision(deployment, wanted) {
            None if wanted == 0 => Err(("DeploymentRollbackRevisionNotFound", "There is no earlier revision".into())),
            None => Err(("DeploymentRollbackRevisionNotFound", format!("There is no revision {wanted}"))),
            Some((set, template)) => {
                if template == spec.template {
                    Err(("DeploymentRollbackTemplateUnchanged", format!("Revision {} has the same template", of(&set))))
                } else {
                    after.template = template;
                    annotations.extend(inherited(&set.annotations));
                    Ok(format!("Rolled back to revision {}", of(&set)))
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
}
