//! The commands that inspect a cluster, and the kubectl flags that they share.

pub mod explain;
pub mod plan;
pub mod rollout;
pub mod status;
pub(super) mod text;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use machinist::api::crds::Api;
use machinist::cloud::class_title;
use machinist::cloud::protocol::InstanceTypesResponse;
use machinist::cluster::Cluster;
use serde::Serialize;

use super::flags::namespace;
use super::run;
use crate::inspect::{self, Inspector, Kind, Subject};
use crate::loops::classes::Published;
use crate::manager::Options;

#[derive(clap::Args)]
#[command(next_help_heading = "As in kubectl")]
struct KubectlFlags {
    /// The cluster that holds the Machines [default: as kubectl finds it]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The namespace [default: the context's]
    #[arg(long, short, global = true, value_name = "NS", value_parser = namespace)]
    namespace: Option<String>,
    /// Look in all namespaces
    #[arg(long, short = 'A', global = true)]
    all_namespaces: bool,
    /// Print for programs
    #[arg(long, short, global = true, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "The manager")]
struct ManagerFlags {
    /// The cluster that the machines join, or `none` to read no Node or pod [default: the same cluster]
    #[arg(long, value_name = "FILE|none")]
    target_kubeconfig: Option<PathBuf>,
    /// Flags of `machinist run`, in place of those that the manager has published
    #[arg(last = true, value_name = "FLAGS")]
    flags: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Json,
    Yaml,
}

struct Session {
    inspector: Inspector,
    /// The connection that can write, which only `rollout` uses.
    cluster: Cluster,
    /// The namespace of the objects that do not name one.
    namespace: String,
    all_namespaces: bool,
}

impl Session {
    fn scope(&self) -> Option<&str> {
        (!self.all_namespaces).then_some(&self.namespace)
    }

    /// Finds an object of one of the `allowed` kinds by `KIND/NAME`, `KIND NAME`, or a name alone.
    fn find(&self, words: &[String], allowed: &[Kind]) -> Result<Subject> {
        let (kind, name) = match words {
            [kind, name] => (Some(&**kind), &**name),
            [both] => both.split_once('/').map_or((None, &**both), |(kind, name)| (Some(kind), name)),
            _ => bail!("name one object, as KIND/NAME"),
        };
        let kinds = match kind.map(|word| (word, read_kind(word).filter(|(kind, _)| allowed.contains(kind)))) {
            None if read_kind(name).is_some() && allowed.contains(&Kind::Pod) => bail!("which {name}? Add its name"),
            None => allowed.iter().map(|&kind| (kind, None)).collect(),
            Some((_, Some(kind))) => vec![kind],
            Some((word, None)) => {
                let kinds: Vec<_> = allowed.iter().map(|kind| kind.word()).collect();
                bail!("{word:?} is no kind that this command takes: those are {}", kinds.join(", "))
            }
        };
        Ok(inspect::find(&self.inspector, &kinds, self.scope(), name)?)
    }
}

/// Parses the name of a kind. Like kubectl, it accepts plurals, short names and a group as a suffix.
fn read_kind(word: &str) -> Option<(Kind, Option<Api>)> {
    let word = word.to_lowercase();
    let (name, group) = word.split_once('.').map_or((&*word, None), |(name, group)| (name, Some(group)));
    let (kind, api) = match name.strip_suffix('s').unwrap_or(name) {
        "pod" | "po" => (Kind::Pod, None),
        "node" | "no" => (Kind::Node, None),
        "capacitybuffer" | "buffer" | "cb" => return Some((Kind::CapacityBuffer, None)),
        "machine" => (Kind::Machine, None),
        "mc" => (Kind::Machine, Some(Api::Gardener)),
        "ma" => (Kind::Machine, Some(Api::ClusterApi)),
        "deployment" | "deploy" | "machinedeployment" => (Kind::Deployment, None),
        "mcd" => (Kind::Deployment, Some(Api::Gardener)),
        "md" => (Kind::Deployment, Some(Api::ClusterApi)),
        "provisioner" => (Kind::Provisioner, None),
        "nodepool" => (Kind::NodePool, Some(Api::NodePool)),
        "nodeclaim" => (Kind::NodeClaim, Some(Api::NodePool)),
        "nodeoverlay" | "overlay" => (Kind::NodeOverlay, Some(Api::NodePool)),
        _ if ["nodeclass", "nodeclasses"].contains(&name) => (Kind::NodeClass, Some(Api::NodePool)),
        _ => return None,
    };
    match group {
        // Each of the NodePool API's kinds is in one group only.
        _ if api == Some(Api::NodePool) => Some((kind, api)),
        None => Some((kind, api)),
        Some(group) => Api::ALL
            .into_iter()
            .find(|api| api.group().starts_with(group) || group.ends_with(api.group()))
            .map(|api| (kind, Some(api))),
    }
}

impl KubectlFlags {
    async fn connect(&self) -> Result<Cluster> {
        Ok(Cluster::connect_to(self.kubeconfig.as_deref(), self.context.as_deref()).await?)
    }

    /// Opens a session that reads all namespaces that the manager serves, as far as the user may, since a pod may get
    /// its machine from any of them.
    async fn open(
        &self,
        cluster: Cluster,
        manager: &ManagerFlags,
        catalogue: Option<InstanceTypesResponse>,
    ) -> Result<Session> {
        let namespace = self.namespace.clone().unwrap_or_else(|| cluster.client().default_namespace().into());
        let (published, is_confined) = match Published::list(&cluster, None).await {
            _ if cluster.is_offline() => (Vec::new(), false),
            Err(error) if error.is_forbidden() => {
                (Published::list(&cluster, Some(&namespace)).await.unwrap_or_default(), true)
            }
            listed => (listed?, false),
        };
        let nearest = published.iter().min_by_key(|each| each.namespace != namespace);
        let args = match (&manager.flags[..], nearest) {
            ([], Some(nearest)) => run::Args::of(&known_flags(nearest))?,
            (flags, _) => run::Args::of(flags).map_err(first_line)?,
        };
        let target = match (manager.target_kubeconfig.as_deref(), args.target_kubeconfig()) {
            (None, None) => Some(cluster.clone()),
            (Some(path), _) | (None, Some(path)) if path == Path::new("none") => None,
            (None, Some(_)) => {
                warn("the Nodes and pods are in another cluster, and are left out: name it with --target-kubeconfig");
                None
            }
            (path, _) => Some(Cluster::connect_to(path, None).await.context("--target-kubeconfig")?),
        };
        let Options { fleet: mut options, discover_apis, .. } = args.options(cluster.clone(), target, Vec::new())?;
        let namespaces = &mut options.settings.namespaces;
        if self.all_namespaces || cluster.is_offline() {
            namespaces.clear();
        } else if is_confined {
            *namespaces = vec![namespace.clone()];
        } else if !namespaces.is_empty() && !namespaces.contains(&namespace) {
            namespaces.push(namespace.clone());
        }
        let inspector = Box::pin(Inspector::start(options, discover_apis, published, catalogue)).await?;
        if let groups @ [_, ..] = &cluster.withheld()[..] {
            warn(&format!("what you may not list of {} is left out", groups.join(", ")));
        }
        Ok(Session { inspector, cluster, namespace, all_namespaces: self.all_namespaces })
    }

    fn render(&self, report: &impl Serialize, for_people: impl FnOnce() -> String) -> Result<String> {
        Ok(match self.output {
            None => for_people(),
            Some(Format::Json) => serde_json::to_string_pretty(report)? + "\n",
            Some(Format::Yaml) => serde_saphyr::to_string(report)?,
        })
    }
}

/// Returns the published flags that this release knows, and warns of the others, which a newer manager may have.
fn known_flags(published: &Published) -> Vec<String> {
    let (known, unknown): (Vec<_>, Vec<_>) =
        published.flags.iter().cloned().partition(|flag| run::Args::of(std::slice::from_ref(flag)).is_ok());
    if !unknown.is_empty() {
        warn(&format!(
            "these flags of the manager of {} are not known: {}",
            class_title(&published.class),
            unknown.join(" ")
        ));
    }
    known
}

pub fn warn(message: &str) {
    eprintln!("Warning: {}", text::plain(message));
}

fn first_line(error: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("{}", error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
}
