//! Builds and tears down the network of an Infrastructure.

use machinist::api::extensions::{Infrastructure, InfrastructureSpec, Ranges};
use machinist::cloud::openstack::network::{self, Site};

use super::pass::Pass;
use super::{Controller, Extension, Extensions, Outcome, access};
use crate::adapters::extensions::Problem;
use crate::adapters::extensions::infrastructure::{self, DesiredNetwork};
use crate::adapters::extensions::state::{FLOATING_POOL_ID, FLOATING_POOL_NAME};

impl Extension for Infrastructure {
    type Details = Ranges;

    const LOOP_NAME: &'static str = "infrastructure";
    const FINALIZER: &'static str = "extensions.gardener.cloud/infrastructure";

    fn controller(extensions: &Extensions) -> &Controller<Self> {
        &extensions.infrastructures
    }

    async fn reconcile(pass: &mut Pass<'_, Self>) -> Result<Outcome, Problem> {
        let spec = pass.spec.open::<InfrastructureSpec>()?;
        let cluster = pass.cluster()?;
        let desired = DesiredNetwork::read(&pass.object, &spec, &cluster)?;
        let credentials = access::credentials(pass, &cluster.profile.keystone(pass.region())).await?;
        let gateway_subnets = desired.gateway_subnets(&credentials.domain.name, &pass.state())?;
        let project = access::project(pass, credentials).await?;
        let floating_pool = network::floating_pool(&project, &desired.config.floating_pool_name).await?;

        let network_spec = desired.network_spec(floating_pool, gateway_subnets);

        access::record_project(pass, &project, &cluster).await?;
        let mut state = pass.state();
        state.set(FLOATING_POOL_NAME, &network_spec.floating_pool.name);
        state.set(FLOATING_POOL_ID, &network_spec.floating_pool.id);
        let built = Site::new(&project, pass.owner(), &mut state).build(&network_spec).await;
        // The state is kept after a failure too, since it names the resources that were made so far.
        pass.set_state(&state);
        infrastructure::report(&mut pass.status, &built?, &cluster);
        Ok(Outcome::DONE)
    }

    async fn delete(pass: &mut Pass<'_, Self>) -> Result<Outcome, Problem> {
        match tear_down(pass).await {
            // An Infrastructure that never made anything must not need working credentials to be deleted.
            Err(Problem::Reported { .. }) if !pass.has_recorded_project() => Ok(Outcome::DONE),
            outcome => outcome,
        }
    }
}

async fn tear_down(pass: &Pass<'_, Infrastructure>) -> Result<Outcome, Problem> {
    let Some(project) = access::project_to_clean(pass).await? else { return Ok(Outcome::DONE) };
    let mut state = pass.state();
    let obstacle = Site::new(&project, pass.owner(), &mut state).tear_down().await?;
    Ok(obstacle.map_or(Outcome::DONE, Outcome::Polling))
}
