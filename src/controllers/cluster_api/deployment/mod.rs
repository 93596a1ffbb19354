//! The MachineDeployment loop.

mod sets;
mod status;

use std::sync::Arc;

use engine::keep::Removal;
use engine::lifecycle::Trouble;
use engine::rollout::marked;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::Invalid;
use machinist::api::cluster_api::{self as api, DeploymentSpec, MachineDeployment, MachineSet, SetSpec, names};
use machinist::cluster::{Error, Key, Requeue, Stored, patch};

use self::status::Report;
pub use self::status::recorded_progress;
use super::Management;
use super::family::{Family, is_chosen};
use super::metadata::Marks;
use super::scalable::dismissed;
use super::set::Failure;
use crate::controllers::Reach;
use crate::controllers::family::{Families, ownership};

type Deployment = Arc<Stored<MachineDeployment>>;

impl Management {
    pub(super) async fn reconcile_deployment(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let turn = self.families.turn_of_deployment(&key).await?.filter(|(deployment, _)| self.serves(deployment));
        let Some((mut deployment, _turn)) = turn else { return Ok(Requeue::OnChange) };
        if self.is_paused(&deployment, deployment.spec.as_ref().ok().map(|spec| &spec.cluster_name)) {
            return self.report_pause(&deployment).await;
        }
        let report = match self.tend_deployment(&mut deployment).await {
            Ok(None) => return Ok(Requeue::OnChange),
            Ok(Some(report)) => report,
            Err(error) if error.is_permanent() => Failure::new("FailedUpdate", &error).into(),
            Err(error) => return Err(error),
        };
        self.report_deployment(&deployment, report).await
    }

    /// `None` if no status is due.
    async fn tend_deployment(&self, deployment: &mut Deployment) -> Result<Option<Report>, Error> {
        let (deployments, sets) = (&self.families.deployments, &self.families.sets);
        if deployment.deleted {
            return Ok((!ownership::dismantle(deployments, deployment, sets).await?).then(Report::default));
        }
        let (spec, marks) = match self.complete_deployment(deployment) {
            Ok(complete) => complete,
            Err(invalid) => return Ok(Some(Failure::from(invalid).into())),
        };
        let before = Marks::of(deployment).beside(&deployment.spec.as_ref().ok());
        *deployment = deployments.amend(deployment, patch::between(&before, &marks.beside(&spec))).await?;
        self.families.claim_all(deployment).await?;

        let machines = self.families.machines_of(&deployment.children());
        let cluster = deployment.key().sibling(&spec.cluster_name);
        let joins_target = spec.template.spec.infrastructure_ref.is_ours() && self.clusters.get(&cluster).is_none();
        let own = self.reach_of(&cluster, joins_target);
        if matches!(own, Reach::Connecting) || self.is_connecting(&machines) {
            return Ok(None);
        }
        let outage = own
            .trouble()
            .cloned()
            .or_else(|| machines.iter().find_map(|machine| self.reach_of_machine(machine).trouble().cloned()));
        self.remove_chosen(deployment).await?;
        let report = self.roll(deployment, &spec, outage).await?;
        // Until the sizes have followed, the next pass would take others in the place of those that went.
        if report.sizes.is_none() {
            return Ok(Some(report));
        }
        // Those of a paused set are still to go.
        let stays = |name: &&str| {
            machines
                .iter()
                .any(|own| own.name() == *name && self.families.machines.get(own.key()).is_some_and(|now| !now.deleted))
        };
        let left = dismissed(deployment).filter(stays).collect::<Vec<_>>().join(",");
        *deployment = deployments.annotate(deployment, names::TAKEN, None).await?;
        *deployment =
            deployments.annotate(deployment, names::DISMISSED, Some(&*left).filter(|left| !left.is_empty())).await?;
        Ok(Some(report))
    }

    /// With what upstream's webhook would have filled in, as far as others read it.
    pub(super) fn complete_deployment(&self, deployment: &Deployment) -> Result<(DeploymentSpec, Marks), Invalid> {
        let (mut spec, mut marks) = (deployment.spec.clone()?, Marks::of(deployment));
        let cluster = deployment.key().sibling(&spec.cluster_name);
        if spec.replicas.is_none() {
            spec.replicas =
                Some(api::default_replicas(&deployment.annotations, self.families.former_replicas(deployment))?);
        }
        let autoscaled = deployment.annotation(names::MAX_SIZE).is_some();
        let own = (names::DEPLOYMENT_NAME, deployment.name());
        spec.template.complete(&mut spec.selector, &cluster.name, own, autoscaled);
        spec.template.ensure_usable(&spec.selector, own, &cluster.namespace)?;
        marks.place(&cluster.name, self.cluster_as_owner(&cluster));
        marks.hold(names::DEPLOYMENT_FINALIZER);
        Ok((spec, marks))
    }

    /// A scale-down takes the machines that are named or marked for it, whichever sets they are in. The sizes then follow.
    async fn remove_chosen(&self, deployment: &mut Deployment) -> Result<(), Error> {
        let Families { deployments, sets, machines, .. } = &*self.families;
        let mut named: Vec<String> = dismissed(deployment).map(Into::into).collect();
        let wanted = (self.families.shrinkage(deployment).await? as usize).saturating_sub(named.len());
        let mut sets = sets.find(&deployment.children());
        sets.retain(|set| (wanted > 0 || !named.is_empty()) && set.annotation(names::PAUSED).is_none());
        let mut marked: Vec<_> = sets.iter().flat_map(|set| machines.find(&set.children())).collect();
        marked.retain(|machine| is_chosen(machine) && !named.iter().any(|name| name == machine.name()));
        // Its set waits for consent, and takes no other in its place.
        marked
            .retain(|machine| self.occupancy(machine).is_none_or(|on| on.kept_volume(Removal::Replacement).is_none()));

        let marked = marked.iter().map(|machine| machine.name()).collect_vec();
        let before = deployment.listed_annotation(names::TAKEN).collect_vec();
        let is_gone = |name: &str| machines.get(&deployment.key().sibling(name)).is_none_or(|machine| machine.deleted);
        let taken = marked::take(wanted, &marked, &before, is_gone);
        let list = Some(taken.join(",")).filter(|list| !list.is_empty());
        named.extend(taken.into_iter().map(String::from));
        *deployment = deployments.annotate(deployment, names::TAKEN, list.as_deref()).await?;
        for set in &sets {
            let mut chosen = machines.find(&set.children());
            chosen.retain(|machine| !machine.deleted && named.iter().any(|name| name == machine.name()));
            if !chosen.is_empty() {
                deployments.confirm(deployment).await?;
                self.families.delete_machines(set, &chosen).await?.refusal.map_or(Ok(()), Err)?;
            }
        }
        Ok(())
    }

    async fn roll(
        &self,
        deployment: &Deployment,
        spec: &DeploymentSpec,
        outage: Option<Trouble>,
    ) -> Result<Report, Error> {
        let replicas = spec.replicas.unwrap_or(0);
        let available = self.family(deployment).current.map(|current| current.view.counts.available);
        let lack = if available < Some(replicas) {
            self.lack(deployment, spec, available.is_none()).await.err()
        } else {
            None
        };

        let (planned, family) = (Timestamp::now(), self.family(deployment));
        if let Err(invalid) = family.ensure_readable() {
            return Ok(Failure::from(invalid).into());
        }
        let obstacle = lack.as_ref().or(outage.as_ref()).map(|trouble| trouble.message.as_str());
        let sizes = family.sizes(replicas, spec.strategy(), spec.is_paused(), obstacle);

        let new_size = sizes.current.filter(|_| family.current.is_none() && lack.is_none());
        if let Some(size) = new_size {
            self.create_set(deployment, spec, &family, size).await?;
        }
        self.update_sets(deployment, spec, &family, &sizes).await?;
        let limit = spec.revision_history_limit.unwrap_or(DeploymentSpec::HISTORY);
        self.families.prune_history(Some(limit), &sizes, || self.family(deployment)).await?;
        let unreachable = outage.is_some();
        let failure = lack.or(outage).map(|trouble| Failure::new(trouble.reason.as_str(), &trouble));
        Ok(Report { sizes: Some(sizes), planned, set_created: new_size.is_some(), unreachable, failure })
    }

    /// Fails with what is missing for a new machine. Before a rollout begins, its clones are tried out too.
    async fn lack(&self, deployment: &Deployment, spec: &DeploymentSpec, beginning: bool) -> Result<(), Trouble> {
        let kit = self.kit(&deployment.key().sibling(&spec.cluster_name), &spec.template.spec).await?;
        if beginning {
            self.try_out(
                &kit,
                deployment.name(),
                &Marks { metadata: spec.template.metadata.clone(), ..Marks::default() },
            )
            .await?;
        }
        Ok(())
    }

    pub(super) fn family(&self, deployment: &Deployment) -> Family {
        let (now, spec) = (Timestamp::now(), deployment.spec.as_ref().ok());
        let sets = self.families.sets.find(&deployment.children());
        let (wanted, not_before) =
            (spec.map(|spec| spec.template.spec.identity()), spec.and_then(|spec| restart(spec, now)));
        let rank = |set: &Stored<MachineSet>, spec: &SetSpec| {
            // The API server's clock may be behind ours.
            let made = Some(set.created).max(set.parsed_annotation(names::ROLLOUT_AFTER));
            (made >= not_before && Some(spec.template.spec.identity()) == wanted)
                .then_some(std::cmp::Reverse(spec.replicas))
        };
        let mut family = Family::of(sets.iter().map(|set| self.survey(set, now)).collect(), rank);
        // The first old set is the first to shrink.
        if family.old.iter().filter(|old| old.view.replicas > 0).count() > 1 {
            family.old.sort_by_key(|old| !old.machines.iter().any(|(machine, _)| is_chosen(machine)));
        }
        family.weighed(&|machine| self.occupancy(machine))
    }
}

/// Its `rolloutAfter`, once that has passed.
fn restart(spec: &DeploymentSpec, now: Timestamp) -> Option<Timestamp> {
    spec.rollout_after.as_ref().map(|time| time.0).filter(|&time| time <= now)
}
