//! Worker: a MachineClass, a Secret and a MachineDeployment for each pool and zone.

mod apply;
mod guard;
mod health;
mod pool;
mod zone;

use std::collections::HashSet;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::Invalid;
use machinist::api::extensions::{self, Deployments, Operation, Worker, WorkerSpec};
use machinist::api::openstack::worker::{ImageInUse, ServerGroupInUse, WorkerStatus};
use machinist::api::openstack::{Typed, given, unsupported};
use machinist::cloud::openstack::{Project, server_groups};

use self::pool::Pool;
use self::zone::{Shared, ZonePlan};
use super::access::Setting;
use super::pass::{Extension, Outcome, Pass};
use super::problem::Problem;
use super::{Extensions, Loop};

impl Extension for Worker {
    type Details = Deployments;

    const CONTROLLER: &'static str = "worker";
    const FINALIZER: &'static str = "extensions.gardener.cloud/worker";

    fn of(extensions: &Extensions) -> &Loop<Self> {
        &extensions.workers
    }

    async fn reconcile(pass: &mut Pass<Self>) -> Result<Outcome, Problem> {
        let (spec, setting) = (pass.spec.open::<WorkerSpec>()?, pass.setting()?);
        let before = WorkerStatus::decode("status.providerStatus", pass.status.provider_status.as_ref())?;
        let mut pools = pass.read_pools(&spec, &setting, &before).await?;
        let infrastructure = pass.infrastructure(spec.infrastructure_provider_status.as_ref())?;
        let keystone = setting.profile.keystone(pass.region());
        pass.credentials(&keystone).await?;
        let in_use = WorkerStatus {
            server_group_dependencies: pass.ensure_server_groups(&mut pools, &setting, &before).await?,
            machine_images: distinct(pools.iter().map(|pool| &pool.image)),
        };
        let (shoot, namespace) = (&setting.surroundings.shoot, &*pass.object.key().namespace.clone());
        let shared = Shared {
            cluster: given(&shoot.status.technical_id).unwrap_or(namespace),
            namespace,
            common: &spec.common,
            keystone: &keystone,
            infrastructure: &infrastructure,
            pod_ranges: shoot.pod_ranges(),
            hibernated: shoot.spec.hibernation.enabled,
        };
        let plans = pools.iter().flat_map(|pool| ZonePlan::all(pool, &shared)).collect::<Result<Vec<_>, _>>()?;
        pass.guard(&plans, &shared)?;

        // Until the rollout is over, the images that it leaves are remembered too: it may be taken back.
        let machine_images = distinct(in_use.machine_images.iter().chain(&before.machine_images));
        pass.status.provider_status = Some(WorkerStatus { machine_images, ..in_use.clone() }.encode());
        if shoot.spec.hibernation.enabled {
            pass.force_deletion().await?;
        }
        // Nothing has changed since the last success, so a deployment that is short of machines is only being scaled.
        let mut steady = pass.status.is(Operation::SUCCEEDED)
            && pass
                .own(&pass.parent.context.deployments)
                .iter()
                .all(|own| plans.iter().any(|plan| plan.name == own.name()));
        for plan in &plans {
            steady &= !pass.apply(plan).await?;
        }
        pass.refresh_access(Some(&keystone)).await?;
        let ranges = Some(plans.iter().map(ZonePlan::range).collect());
        if pass.is_asked || pass.status.details.machine_deployments != ranges {
            pass.status.details.machine_deployments = ranges;
            pass.status.details.machine_deployments_last_update_time = Some(Time(Timestamp::now()));
        }

        let deployments = plans.iter().filter_map(|plan| pass.deployment(&plan.name)).collect::<Vec<_>>();
        health::ensure_sound(&deployments, &pass.parent.context.classes).await?;
        if let Some(wait) = health::awaited(&deployments, steady) {
            return Ok(Outcome::Waiting(wait));
        }
        if let Some(wait) = pass.remove_all_but(&plans).await? {
            return Ok(Outcome::Waiting(wait));
        }
        if pass.is_anchored() && !steady {
            let project = pass.project(pass.credentials(&keystone).await?).await?;
            pass.prune_server_groups(&project, &in_use.server_group_dependencies).await?;
        }
        pass.status.provider_status = Some(in_use.encode());
        let keyless = spec.ssh_public_key.is_some() && infrastructure.node.key_name.is_empty();
        let not_applied = pools.iter().flat_map(Pool::not_applied).chain(keyless.then(|| "spec.sshPublicKey".into()));
        Ok(Outcome::Done { not_applied: not_applied.collect() })
    }

    async fn delete(pass: &mut Pass<Self>) -> Result<Outcome, Problem> {
        let setting = pass.setting().ok();
        pass.refresh_access(
            setting
                .as_ref()
                .map(|setting| setting.profile.keystone(pass.region()))
                .as_deref()
                .filter(|keys| !keys.is_empty()),
        )
        .await?;
        // Where the whole cluster goes, no pod has anywhere to move to.
        if pass.surroundings().is_ok_and(|surroundings| surroundings.shoot.metadata.deletion_timestamp.is_some()) {
            pass.force_deletion().await?;
        }
        if let Some(wait) = pass.remove_all_but(&[]).await? {
            return Ok(Outcome::Waiting(wait));
        }
        if pass.is_anchored()
            && let Some(project) = pass.project_to_clean().await?
        {
            pass.prune_server_groups(&project, &[]).await?;
        }
        Ok(Outcome::DONE)
    }
}

/// The key of the state that says what the names of the Worker's server groups begin with.
const GROUP_PREFIX: &str = "machinist/server-group-prefix";

fn distinct<'a>(images: impl Iterator<Item = &'a ImageInUse>) -> Vec<ImageInUse> {
    images.fold(Vec::new(), |mut kept: Vec<ImageInUse>, image| {
        kept.extend((!kept.iter().any(|other| other.is_like(image))).then(|| image.clone()));
        kept
    })
}

impl Pass<Worker> {
    async fn read_pools<'a>(
        &self,
        spec: &'a WorkerSpec,
        setting: &'a Setting,
        before: &WorkerStatus,
    ) -> Result<Vec<Pool<'a>>, Problem> {
        if !setting.surroundings.cloud_profile.spec.machine_capabilities.is_empty() {
            let field = format!("Cluster {}: spec.cloudProfile.spec.machineCapabilities", self.namespace());
            return Err(unsupported(field, "choosing by capabilities").into());
        }
        let (mut pools, mut names) = (Vec::new(), HashSet::new());
        for (index, given) in spec.pools.iter().enumerate() {
            let field = format!("spec.pools[{index}]");
            if !names.insert(&given.name) {
                return Err(
                    Invalid::new(format!("{field}.name"), format!("another pool is called {}", given.name)).into()
                );
            }
            let user_data = self.user_data(&field, given).await?;
            pools.push(Pool::read(field, given, user_data, setting, self.region(), &before.machine_images)?);
        }
        Ok(pools)
    }

    async fn user_data(&self, field: &str, pool: &extensions::Pool) -> Result<Vec<u8>, Problem> {
        let field = format!("{field}.userDataSecretRef");
        match (&pool.user_data_secret_ref, &pool.user_data) {
            (Some(reference), _) => {
                let secret = self.object.key().sibling(reference.name.as_deref().unwrap_or_default());
                let data =
                    self.secret_data(&field, &secret).await?.remove(&reference.key).filter(|data| !data.is_empty());
                data.ok_or_else(|| {
                    Problem::missing(format!("{field}: Secret {secret} has nothing under the key {}", reference.key))
                })
            }
            (None, Some(inline)) => Ok(inline.get().to_vec()),
            (None, None) => Err(Invalid::new(field, "is required").into()),
        }
    }

    async fn ensure_server_groups(
        &mut self,
        pools: &mut [Pool<'_>],
        setting: &Setting,
        before: &WorkerStatus,
    ) -> Result<Vec<ServerGroupInUse>, Problem> {
        let mut groups = Vec::new();
        if pools.iter().all(|pool| pool.policy().is_none()) {
            return Ok(groups);
        }
        let project = self.project(self.credentials(&setting.profile.keystone(self.region())).await?).await?;
        let mut state = self.state();
        let fresh = || server_groups::prefix(&setting.surroundings.shoot.metadata.uid, &self.owner());
        let prefix = state.get(GROUP_PREFIX).map_or_else(fresh, String::from);
        state.set(GROUP_PREFIX, &prefix);
        self.set_state(&state);
        self.anchor(&project, setting).await?;
        for pool in pools {
            let Some(policy) = pool.policy() else { continue };
            let pool_name = pool.given.name.clone();
            let recorded = before.server_group_dependencies.iter().find(|group| group.pool_name == pool_name);
            let name = format!("{prefix}{}", &pool::sha256(format!("pool={pool_name},policy={policy}"))[..8]);
            let (id, name) = server_groups::ensure(&project, recorded.map(|group| &*group.id), &name, policy).await?;
            pool.server_group.clone_from(&id);
            groups.push(ServerGroupInUse { pool_name, id, name });
        }
        Ok(groups)
    }

    async fn prune_server_groups(&self, project: &Project, wanted: &[ServerGroupInUse]) -> Result<(), Problem> {
        let wanted: Vec<&str> = wanted.iter().map(|group| &*group.id).collect();
        match self.state().get(GROUP_PREFIX) {
            Some(prefix) => Ok(server_groups::prune(project, prefix, &wanted).await?),
            None => Ok(()),
        }
    }
}
