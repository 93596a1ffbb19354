//! Infrastructure: from the spec and the profile to a blueprint, and from what was built to the status.

use machinist::api::Invalid;
use machinist::api::extensions::names::SECURITY_GROUP_RULES;
use machinist::api::extensions::{Bytes, Infrastructure, InfrastructureSpec, Networking, Ranges};
use machinist::api::openstack::infrastructure::{InfrastructureConfig, field};
use machinist::api::openstack::rules::Rule;
use machinist::api::openstack::{Typed, given};
use machinist::cloud::openstack::network::{self, Blueprint, Site};

use super::pass::{Extension, Outcome, Pass};
use super::problem::Problem;
use super::{Extensions, Loop};

impl Extension for Infrastructure {
    type Details = Ranges;

    const CONTROLLER: &'static str = "infrastructure";
    const FINALIZER: &'static str = "extensions.gardener.cloud/infrastructure";

    fn of(extensions: &Extensions) -> &Loop<Self> {
        &extensions.infrastructures
    }

    async fn reconcile(pass: &mut Pass<Self>) -> Result<Outcome, Problem> {
        let (spec, setting) = (pass.spec.open::<InfrastructureSpec>()?, pass.setting()?);
        let (profile, networking) = (&setting.profile, &setting.surroundings.shoot.spec.networking);
        let config = InfrastructureConfig::decode("spec.providerConfig", spec.common.provider_config.as_ref())?;
        config.validate(networking.nodes.as_deref())?;
        let rules = Rule::all(pass.object.annotation(SECURITY_GROUP_RULES).unwrap_or_default())?;
        let public_key = public_key(spec.ssh_public_key.as_ref())?;
        let credentials = pass.credentials(&profile.keystone(pass.region())).await?;

        // A pool that has since left the profile stays usable where it is in use.
        let in_use = pass.state().get(FLOATING_POOL) == Some(&config.floating_pool_name);
        let pool = match profile.constraints.floating_pool(
            &config.floating_pool_name,
            pass.region(),
            &credentials.domain.name,
        ) {
            Err(problem) if !in_use => return Err(Invalid::new(field("floatingPoolName"), problem).into()),
            found => found.unwrap_or_default(),
        };
        let pattern =
            given(&config.floating_pool_subnet_name).or(pool.and_then(|pool| given(&pool.default_floating_subnet)));
        let gateway_subnets = pattern
            .map(str::parse)
            .transpose()
            .map_err(|problem| Invalid::new(field("floatingPoolSubnetName"), problem))?;

        let project = pass.project(credentials).await?;
        let blueprint = Blueprint {
            floating_pool: network::floating_pool(&project, &config.floating_pool_name).await?,
            config: &config,
            gateway_subnets,
            snat: profile.use_snat,
            dns_servers: profile
                .dns_servers
                .iter()
                .filter(|server| server.is_ipv4())
                .map(ToString::to_string)
                .collect(),
            rules,
            public_key,
        };
        pass.anchor(&project, &setting).await?;
        let mut state = pass.state();
        state.set(FLOATING_POOL, &blueprint.floating_pool.name);
        state.set("FloatingNetwork", &blueprint.floating_pool.id);
        let built = Site::new(&project, pass.owner(), &mut state).build(&blueprint).await;
        pass.set_state(&state);

        let built = built?;
        let single = |address: &String| Some(ipnet::IpNet::from(address.parse::<std::net::IpAddr>().ok()?).to_string());
        pass.status.details.egress_cidrs =
            Some(built.networks.router.external_fixed_ips.iter().filter_map(single).collect());
        pass.status.details.networking = Some(Networking {
            nodes: networking
                .nodes
                .clone()
                .or(built.nodes_subnet().map(|subnet| subnet.cidr.clone()))
                .into_iter()
                .collect(),
            pods: networking.pods.iter().cloned().collect(),
            services: networking.services.iter().cloned().collect(),
        });
        pass.status.provider_status = Some(built.encode());
        Ok(Outcome::DONE)
    }

    async fn delete(pass: &mut Pass<Self>) -> Result<Outcome, Problem> {
        let mut state = pass.state();
        let outcome = async {
            let Some(project) = pass.project_to_clean().await? else { return Ok(Outcome::DONE) };
            let obstacle = Site::new(&project, pass.owner(), &mut state).dismantle().await?;
            Ok(obstacle.map_or(Outcome::DONE, Outcome::Polling))
        };
        match outcome.await {
            // It never got as far as making anything, and must not need working credentials to go.
            Err(Problem::Reported { .. }) if !pass.is_anchored() => Ok(Outcome::DONE),
            outcome => outcome,
        }
    }
}

/// The key of the state, as Gardener's extension spells it.
const FLOATING_POOL: &str = "FloatingNetworkName";

fn public_key(given: Option<&Bytes>) -> Result<&str, Invalid> {
    let text = str::from_utf8(given.map_or(&[], Bytes::get)).map(|text| text.trim_start_matches('\u{feff}').trim());
    let on_one_line = text.ok().filter(|text| !text.contains(['\n', '\r', '\0']));
    on_one_line
        .ok_or_else(|| Invalid::new("spec.sshPublicKey", "must be one public key, as in id_ed25519.pub, in base64"))
}
