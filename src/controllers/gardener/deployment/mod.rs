//! The MachineDeployment loop.

mod in_place;
mod rollback;
mod scaler;
mod sets;
mod status;

use std::sync::Arc;

use engine::rollout::SetView;
use jiff::Timestamp;
use machinist::api::cluster_api::default_replicas;
use machinist::api::gardener::{
    Condition, DeploymentSpec, Machine, MachineDeployment, MachineSet, MachineTemplate, names,
};
use machinist::cluster::{Error, Key, Requeue, Stored};
use serde_json::json;

use self::status::Report;
pub use self::status::recorded_progress;
use super::{Gardener, class_edits, safeguard, set};
use crate::controllers::family::{self, ownership};

type Deployment = Arc<Stored<MachineDeployment>>;
type Family = family::Family<MachineSet, Machine>;

impl Gardener {
    pub(super) async fn reconcile_deployment(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some((mut deployment, _turn)) = self.families.turn_of_deployment(&key).await? else {
            return Ok(Requeue::OnChange);
        };
        let report = match self.tend_deployment(&mut deployment).await {
            Ok(None) => return Ok(Requeue::OnChange),
            Ok(Some(report)) => report,
            Err(error) if error.is_permanent() => Report::failure("FailedUpdate", error.to_string()),
            Err(error) => return Err(error),
        };
        self.report_deployment(&deployment, report).await
    }

    /// `None` if the deployment is gone or has been edited, so that no status is due.
    async fn tend_deployment(&self, deployment: &mut Deployment) -> Result<Option<Report>, Error> {
        if deployment.deleted {
            // Orphaning the sets keeps the machines too.
            let kept = safeguard::is_protected(deployment) && !deployment.has_finalizer("orphan");
            let gone = !kept && ownership::dismantle(&self.deployments, deployment, &self.sets).await?;
            return Ok((!gone).then(|| Report { kept, ..Report::default() }));
        }
        if deployment.spec.is_ok() {
            *deployment = self.deployments.set_finalizer(deployment, names::FINALIZER, true).await?;
            self.families.claim_all(deployment).await?;
            if self.has_lost_replicas(deployment) {
                let replicas =
                    match default_replicas(&deployment.annotations, self.families.former_replicas(deployment)) {
                        Ok(replicas) => replicas,
                        Err(invalid) => return Ok(Some(Report::failure("InvalidSpec", invalid.to_string()))),
                    };
                *deployment = self.deployments.patch(deployment, json!({"spec": {"replicas": replicas}})).await?;
            }
            self.follow_scaler(deployment).await?;
            self.follow_freezes(deployment).await?;
        }
        match &deployment.spec {
            Err(invalid) => Ok(Some(Report::failure("InvalidSpec", invalid.to_string()))),
            Ok(spec) if spec.rollback_to.is_some() && !spec.is_paused() => {
                self.roll_back(deployment, spec).await.map(|()| None)
            }
            Ok(spec) => self.roll(deployment, spec).await.map(Some),
        }
    }

    /// A deployment is frozen exactly while one of its sets is.
    async fn follow_freezes(&self, deployment: &mut Deployment) -> Result<(), Error> {
        let mut frozen = self.sets.find(&deployment.children());
        frozen.retain(|set| set::freeze::is_frozen(set));
        if deployment.annotation(names::UNFREEZE).is_some() {
            for set in frozen.drain(..) {
                self.sets.annotate(&set, names::UNFREEZE, Some("True")).await?;
            }
            *deployment = self.deployments.annotate(deployment, names::UNFREEZE, None).await?;
        }
        *deployment = self.deployments.label(deployment, names::FREEZE, (!frozen.is_empty()).then_some("True")).await?;
        Ok(())
    }

    async fn roll(&self, deployment: &Deployment, spec: &DeploymentSpec) -> Result<Report, Error> {
        let replicas = spec.replicas.unwrap_or(0);
        let family = self.family(deployment);
        self.hand_over(&family).await?;
        let available = match self.renewing(deployment, &family) {
            Some(split) => split.fresh.view.counts.available,
            None => family.current.map_or(0, |current| current.view.counts.available),
        };
        let class = deployment.key().sibling(spec.template.spec.class_name());
        let obstacle = if available < replicas { self.context.classes.check(&class).await.err() } else { None };
        let obstacle = obstacle.map(|trouble| trouble.message);

        let family = self.family(deployment);
        if let Err(invalid) = family.ensure_readable() {
            return Ok(Report::failure("InvalidSpec", invalid.to_string()));
        }
        if spec.strategy().is_in_place()
            && self.context.target.is_none()
            && !family.old_views().iter().all(SetView::is_empty)
        {
            let problem = "spec.strategy.type: InPlaceUpdate needs Nodes, and the manager has no target cluster";
            return Ok(Report::failure("InvalidSpec", problem.into()));
        }
        let mut sizes = family.sizes(replicas, spec.strategy(), spec.is_paused(), obstacle.as_deref());

        let mut report = Report::default();
        if let (None, Some(replicas)) = (&family.current, sizes.current) {
            match self.create_set(deployment, spec, &family, replicas).await {
                Ok(()) => report.set_created = true,
                Err(error) if !error.is_permanent() => return Err(error),
                Err(error) => {
                    return Ok(Report { set_refused: true, ..Report::failure("FailedCreate", error.to_string()) });
                }
            }
        }
        self.update_sets(deployment, spec, &family, &sizes).await?;
        self.welcome_and_select(deployment, &family, sizes.select).await?;
        if let Some(split) = self.renewing(deployment, &family) {
            sizes.wait = split.sizes(spec, obstacle.as_deref()).wait;
        }
        self.families.prune_history(spec.revision_history_limit, &sizes, || self.family(deployment)).await?;
        report.failure = obstacle.map(|why| Condition::replica_failure("FailedCreate", why));
        report.sizes = Some(sizes);
        Ok(report)
    }

    /// The current set's two parts, while the machines that predate their class are being replaced.
    fn renewing(&self, deployment: &Deployment, family: &Family) -> Option<class_edits::Split> {
        let current = family.current.as_ref()?;
        class_edits::may_renew(deployment, current, &family.old_views()).then(|| self.split(current))?
    }

    pub(super) fn family(&self, deployment: &Deployment) -> Family {
        self.family_for(deployment, deployment.spec.as_ref().ok().map(|spec| &spec.template))
    }

    pub(super) fn family_for(&self, deployment: &Deployment, template: Option<&MachineTemplate>) -> Family {
        let now = Timestamp::now();
        let sets = self.sets.find(&deployment.children()).into_iter().map(|set| self.survey(&set, now));
        let wanted = template.map(MachineTemplate::identity);
        Family::of(sets.collect(), |_, spec| (Some(spec.effective_template().identity()) == wanted).then_some(()))
            .weighed(&|machine| self.occupancy(machine))
    }
}
