//! `machinist init`: from a cloud's credentials to the manifests of a first NodePool. It changes nothing itself.

mod client_config;
mod cluster;

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use machinist::api::karpenter::names::NODE_CLASS_GROUP;
use machinist::api::labels;
use machinist::api::openstack::Typed;
use machinist::api::openstack::node_class::{CloudsSecretRef, Join, OpenStackSpec, UserDataSecretRef};
use machinist::cloud::Driver;
use machinist::cloud::openstack::setup::{self, ClusterNode, Given, Setup};
use machinist::cloud::openstack::{Credentials, OpenStack};
use machinist::cloud::protocol::{Class, InstanceTypesRequest, InstanceTypesResponse, Quota};
use machinist::cluster::Cluster;
use machinist::cluster::kinds::SecretData;
use serde_json::{Value, json};

use self::client_config::ClientConfig;
use super::flags::{namespace, object_name};
use super::inspect::text::counted;
use super::inspect::warn;

const DEFAULT_NAME: &str = "default";
const DEFAULT_NAMESPACE: &str = "machinist";
const REQUESTS_PER_SECOND: NonZeroU32 = NonZeroU32::new(20).unwrap();

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a Secret, a NodeClass and a NodePool for an OpenStack project
    ///
    /// It finds clouds.yaml as the openstack client does, and takes names or IDs. What is not given, it takes from the
    /// cluster's own servers, or else from the one choice that there is.
    #[command(after_help = "Example:\n  machinist init openstack --image ubuntu-24.04-kube | kubectl apply -f -")]
    Openstack(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// The cloud in clouds.yaml [default: the only one]
    #[arg(long, env = "OS_CLOUD", value_name = "NAME")]
    os_cloud: Option<String>,
    /// The region [default: the one in clouds.yaml, or the cloud's only one]
    #[arg(long, env = "OS_REGION_NAME", value_name = "NAME")]
    os_region_name: Option<String>,
    /// The image, which needs cloud-init, a container runtime, the kubelet and kubeadm
    #[arg(long)]
    image: Option<String>,
    /// The network of the servers; may be repeated
    #[arg(long)]
    network: Vec<String>,
    /// A security group of the servers; may be repeated
    #[arg(long, value_name = "GROUP")]
    security_group: Vec<String>,
    /// A flavor that servers may have, or a pattern such as 'c*'; may be repeated [default: all]
    #[arg(long)]
    flavor: Vec<String>,
    /// A Secret whose key userData boots the servers, for a cluster that is not kubeadm's
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    user_data_secret: Option<String>,
    /// The most CPUs that the NodePool's servers may have together
    #[arg(long, value_name = "CPUS", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    cpu_limit: u32,
    /// The name of the NodeClass and the NodePool; with any other than the default, the Secret is openstack-NAME
    #[arg(long, default_value = DEFAULT_NAME, value_parser = pool_name)]
    name: String,
    /// The Secret's namespace, which the manager must serve [default: the manager's own, or else machinist]
    #[arg(long, short, value_name = "NS", value_parser = namespace)]
    namespace: Option<String>,
    /// The cluster that the servers join [default: as kubectl finds it]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

fn pool_name(text: &str) -> Result<String, &'static str> {
    object_name(text).ok().filter(|name| labels::is_value(name)).ok_or("use at most 63 of a-z, 0-9, '-' and '.'")
}

pub async fn run(Command::Openstack(args): Command) -> Result<()> {
    let config = ClientConfig::load(args.os_cloud.as_deref().filter(|name| !name.is_empty()))?;
    let secret_text = config.secret_data()?;
    let secret_data: SecretData = secret_text.iter().map(|(key, text)| ((*key).into(), text.clone().into())).collect();
    let openstack = OpenStack::new(REQUESTS_PER_SECOND);
    let project =
        openstack.project(Credentials::read(&secret_data)?, args.os_region_name.as_deref().unwrap_or_default());
    let project = project.await.map_err(|failure| {
        let subject =
            if failure.is_login() { format!("clouds.{}.auth", config.name) } else { "--os-region-name".into() };
        failure.context(subject)
    })?;
    project.check_region().await.map_err(|failure| failure.context("--os-region-name"))?;
    setup::check_rights(&project).await?;

    let mut warnings = Vec::new();
    let (nodes, secret_namespace) = look_at_cluster(&args, &mut warnings).await?;
    let given = Given {
        image: args.image.clone(),
        networks: args.network.clone(),
        security_groups: args.security_group.clone(),
    };
    let mut setup = Setup::new(&project, &given, &nodes).await?;
    let spec = OpenStackSpec {
        clouds_secret_ref: CloudsSecretRef {
            namespace: Some(secret_namespace),
            // Another class may be for another project, so it does not overwrite the first one's Secret.
            name: if args.name == DEFAULT_NAME { "openstack".into() } else { format!("openstack-{}", args.name) },
            cloud: Some(config.name),
        },
        region: Some(project.region),
        flavors: args.flavor.clone(),
        join: args.user_data_secret.is_none().then(Join::default),
        user_data_secret_ref: args
            .user_data_secret
            .clone()
            .map(|name| UserDataSecretRef { name, ..Default::default() }),
        ..setup.spec().await?
    };

    // The driver checks the class as the manager will.
    let class = Class { provider_spec: json!(spec.encode()).to_string(), secret_data, ..Class::default() };
    let offered = openstack.instance_types(InstanceTypesRequest { class: Some(class) }).await;
    let offered = offered.map_err(|error| anyhow!(error.message.replace("spec.openstack.flavors", "--flavor")))?;
    warnings.extend(quota_problem(&offered));
    warnings.push("the output holds the cloud's credentials: do not commit it or share it".into());
    for note in &setup.notes {
        eprintln!("{note}");
    }
    eprintln!("{}", summary(&offered));
    for warning in &warnings {
        warn(warning);
    }
    let manifests = [secret(&spec.clouds_secret_ref, secret_text), node_class(&args.name, &spec), node_pool(&args)];
    super::print(&serde_saphyr::to_string_multiple(&manifests)?)
}

/// Returns the cluster's Nodes and the Secret's namespace. A cluster that was not asked for need not be there.
async fn look_at_cluster(args: &Args, warnings: &mut Vec<String>) -> Result<(Vec<ClusterNode>, String)> {
    let cluster = match Cluster::connect_to(args.kubeconfig.as_deref(), args.context.as_deref()).await {
        Ok(cluster) => cluster.read_only(),
        Err(error) if args.kubeconfig.is_some() || args.context.is_some() => return Err(error.into()),
        Err(error) => {
            warnings.push(format!("the cluster is not looked at: {error}"));
            return Ok((Vec::new(), args.namespace.clone().unwrap_or(DEFAULT_NAMESPACE.into())));
        }
    };
    let namespace = match &args.namespace {
        Some(given) => given.clone(),
        None => cluster::manager_namespace(&cluster).await.unwrap_or(DEFAULT_NAMESPACE.into()),
    };
    warnings.extend(cluster::missing_namespace(&cluster, &namespace).await);
    warnings.extend(match &args.user_data_secret {
        Some(name) => cluster::missing_secret(&cluster, &namespace, name).await,
        None => cluster::join_problem(&cluster).await,
    });
    let nodes = cluster::nodes(&cluster).await.inspect_err(|error| warnings.push(error.to_string()));
    Ok((nodes.unwrap_or_default(), namespace))
}
fn left(quota: &Quota) -> u64 {
    quota.limit.saturating_sub(quota.used)
}

fn summary(offered: &InstanceTypesResponse) -> String {
    let zones = offered.instance_types.first().map_or(0, |first| first.offerings.len());
    let room: Vec<_> = offered.quotas.iter().map(|quota| format!("{} {}", left(quota), quota.unit)).collect();
    let room =
        if room.is_empty() { "No quota is known".into() } else { format!("The quotas leave {}", room.join(", ")) };
    let flavors = counted(offered.instance_types.len(), "flavor");
    format!("The image can boot on {flavors} in {}. {room}.", counted(zones, "zone"))
}

/// A full quota is no mistake in the manifests, so it does not keep them from being printed.
fn quota_problem(offered: &InstanceTypesResponse) -> Option<String> {
    let fits_none = |quota: &&Quota| {
        offered
            .instance_types
            .iter()
            .all(|each| each.quota_use.get(&quota.id).is_some_and(|taken| *taken > left(quota)))
    };
    let Quota { unit, limit, used, .. } = offered.quotas.iter().find(fits_none)?;
    Some(format!("no server fits the quota now: {used} of {limit} {unit} are in use"))
}

fn secret(reference: &CloudsSecretRef, data: Vec<(&str, String)>) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"namespace": reference.namespace, "name": reference.name},
        "stringData": data.into_iter().collect::<Value>(),
    })
}

fn node_class(name: &str, spec: &OpenStackSpec) -> Value {
    json!({
        "apiVersion": OpenStackSpec::API_VERSION,
        "kind": OpenStackSpec::KIND,
        "metadata": {"name": name},
        "spec": {"kubelet": {"kubeReserved": {"cpu": "100m", "memory": "256Mi"}}, "openstack": spec},
    })
}

fn node_pool(args: &Args) -> Value {
    let class = json!({"group": NODE_CLASS_GROUP, "kind": OpenStackSpec::KIND, "name": args.name});
    json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": args.name},
        "spec": {
            "template": {"spec": {"nodeClassRef": class, "requirements": []}},
            "limits": {"cpu": args.cpu_limit},
            "disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "1m"},
        },
    })
}
