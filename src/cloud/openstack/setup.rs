//! Chooses the settings of a first NodeClass for `machinist init`. It only reads.
//!
//! Each setting is the one that was given, or else what the cluster's own servers all have, or else the only one that
//! there is.

use std::collections::BTreeSet;

use ipnet::IpNet;
use itertools::Itertools;

use super::api::resources::{Flavor, Image, Network, Port, SecurityGroup, Server, Subnet};
use super::api::{Named, choices, pick};
use super::driver::image;
use super::driver::resolve::{self, bad_class};
use super::{Failure, Project};
use crate::api::openstack::node_class::{ImageSelector, NetworkSpec, OpenStackSpec, RootVolume};
use crate::api::openstack::template::{ImageChoice, Setting};
use crate::cloud::ErrorKind;

/// The size of the root volume where no flavor has a disk of its own, unless the image needs more.
const ROOT_VOLUME_GIB: u32 = 40;
/// The group that Neutron gives a port that names none.
const DEFAULT_GROUP: &str = "default";
/// The ports of this many of the cluster's servers are compared, since each takes a request.
const MAX_SAMPLED_SERVERS: usize = 10;

/// What the user has given, each as a name or an ID.
pub struct Given {
    pub image: Option<String>,
    pub networks: Vec<String>,
    pub security_groups: Vec<String>,
}

/// One of the cluster's Nodes, which may be a server of the project.
pub struct ClusterNode {
    pub name: String,
    /// What may be the server's ID: the end of the provider ID, and the system's UUID.
    pub ids: Vec<String>,
    pub is_control_plane: bool,
}

pub struct Setup<'a> {
    project: Project,
    given: &'a Given,
    /// The cluster's own servers, each with its ports.
    servers: Vec<(Server, Vec<Port>)>,
    /// What was chosen without being given, and why.
    pub notes: Vec<String>,
}

/// Returns the values that all of the `sets` have, in the order of the first.
fn common<T: PartialEq>(mut sets: impl Iterator<Item = Vec<T>>) -> Vec<T> {
    let mut shared = sets.next().unwrap_or_default();
    for set in sets {
        shared.retain(|value| set.contains(value));
    }
    shared
}

/// Returns the resource's name, or its ID if the name would not tell it from the others among `all`.
fn spelling<T: Named>(resource: &T, all: &[T]) -> String {
    let is_unique = pick(all, resource.name()).is_ok_and(|found| found.id() == resource.id());
    if is_unique { resource.name() } else { resource.id() }.into()
}

/// Fails if the credentials have only read-only roles. Nothing short of creating a server could check more.
pub async fn check_rights(project: &Project) -> Result<(), Failure> {
    let roles = project.roles().await?;
    let only_reads =
        |role: &String| ["reader", "viewer", "observer"].iter().any(|word| role.to_lowercase().ends_with(word));
    if !roles.is_empty() && roles.iter().all(only_reads) {
        let message = format!("the credentials have only the roles {}, and need one such as member", roles.join(", "));
        return Err(Failure::new(ErrorKind::NotAuthorised, message));
    }
    Ok(())
}

impl<'a> Setup<'a> {
    /// Finds the servers of the `nodes`. Those of the control plane count only if there are no others.
    pub async fn new(project: &Project, given: &'a Given, nodes: &[ClusterNode]) -> Result<Self, Failure> {
        let all = if nodes.is_empty() { Vec::new() } else { project.list::<Server>(&[]).await? };
        let server_of = |node: &ClusterNode| {
            let by_id = all.iter().find(|server| node.ids.iter().any(|id| id.eq_ignore_ascii_case(&server.id)));
            by_id.or_else(|| all.iter().filter(|server| server.name == node.name).exactly_one().ok())
        };
        let found = nodes.iter().filter_map(|node| Some((node.is_control_plane, server_of(node)?)));
        let mut servers = Vec::new();
        for (_, server) in
            found.min_set_by_key(|(is_control_plane, _)| *is_control_plane).into_iter().take(MAX_SAMPLED_SERVERS)
        {
            let mut ports = project.list::<Port>(&[("device_id", &server.id)]).await?;
            ports.retain(|port| port.device_id == server.id);
            ports.sort_by_key(|port| port.created_at.clone());
            servers.push((server.clone(), ports));
        }
        Ok(Self { project: project.cached(), given, servers, notes: Vec::new() })
    }

    /// Returns the settings for servers. The Secret and the way to join are left to the caller.
    pub async fn spec(&mut self) -> Result<OpenStackSpec, Failure> {
        let (image, selector) = self.image().await?;
        let networks = self.networks().await?;
        Ok(OpenStackSpec {
            image: selector,
            security_groups: self.security_groups(&networks).await?,
            networks: self.network_specs(&networks).await?,
            root_volume: self.root_volume(&image).await?,
            key_pair: self.key_pair().await,
            ..OpenStackSpec::default()
        })
    }

    /// Returns the resources with the IDs that the cluster's `own` servers share, or else the only one of the
    /// `candidates`. Where there are several, the `flag` is required.
    fn choose<T: Named + Clone>(&mut self, flag: &str, own: Vec<T>, candidates: &[T]) -> Result<Vec<T>, Failure> {
        let (chosen, why) = match (own.is_empty(), candidates) {
            (false, _) => (own, "as the cluster's servers have it"),
            (true, [] | [_]) => (candidates.to_vec(), "since there is no other"),
            (true, _) => {
                let names = candidates.iter().map(|each| spelling(each, candidates)).collect_vec();
                return Err(bad_class(flag, format!("is required; {}", choices(names.iter().map(String::as_str), ""))));
            }
        };
        self.notes.extend(chosen.iter().map(|each| format!("Using {flag} {}, {why}.", each.name_or_id())));
        Ok(chosen)
    }

    async fn image(&mut self) -> Result<(Image, ImageSelector), Failure> {
        const FLAG: &str = "--image";
        let wanted = if let Some(given) = &self.given.image {
            given.clone()
        } else {
            let all = image::active(&self.project, &[]).await?;
            let ids = common(self.servers.iter().map(|(server, _)| vec![server.image["id"].clone()]));
            let own = all.iter().filter(|image| ids.contains(&image.id.as_str().into())).cloned().collect();
            let chosen = self.choose(FLAG, own, &all)?.pop();
            spelling(&chosen.ok_or_else(|| bad_class(FLAG, "the project has no active image"))?, &all)
        };
        let image = image::find(&self.project, &ImageChoice::Name(Setting::new(FLAG, &wanted))).await?;
        let (id, name) = if image.id == wanted { (Some(wanted), None) } else { (None, Some(wanted)) };
        Ok((image, ImageSelector { name, id, ..ImageSelector::default() }))
    }

    async fn networks(&mut self) -> Result<Vec<Network>, Failure> {
        const FLAG: &str = "--network";
        let all = self.project.list::<Network>(&[]).await?;
        if !self.given.networks.is_empty() {
            let find = |wanted: &String| pick(&all, wanted).cloned().map_err(|failure| failure.context(FLAG));
            return self.given.networks.iter().map(find).collect();
        }
        let ids =
            common(self.servers.iter().map(|(_, ports)| ports.iter().map(|port| &port.network_id).unique().collect()));
        let own = ids.into_iter().filter_map(|id| all.iter().find(|network| network.id == *id)).cloned().collect();
        let internal = all.iter().filter(|network| !network.external).cloned().collect_vec();
        let chosen = self.choose(FLAG, own, &internal)?;
        if chosen.is_empty() {
            let external = choices(all.iter().map(Named::name_or_id), "");
            return Err(bad_class(
                FLAG,
                format!("is required, since the project has only external networks; {external}"),
            ));
        }
        Ok(chosen)
    }

    /// Returns what the cluster's servers all have on their ports in the `network`.
    fn shared_in<T: PartialEq>(&self, network: &Network, values: impl Fn(&Port) -> Vec<T>) -> Vec<T> {
        let ports =
            self.servers.iter().filter_map(|(_, ports)| ports.iter().find(|port| port.network_id == network.id));
        common(ports.map(values))
    }

    async fn network_specs(&self, networks: &[Network]) -> Result<Vec<NetworkSpec>, Failure> {
        let all = self.project.list::<Network>(&[]).await?;
        let mut specs = Vec::new();
        for network in networks {
            let is_named = spelling(network, &all) != network.id;
            let mut subnets = Vec::new();
            if network.subnets.len() > 1 {
                subnets = self.project.list::<Subnet>(&[]).await?;
                subnets.retain(|subnet| subnet.network_id == network.id);
                subnets.sort_by_key(|subnet| subnet.ip_version);
            }
            let used =
                self.shared_in(network, |port| port.fixed_ips.iter().map(|fixed| fixed.subnet_id.clone()).collect());
            let pairs = self.shared_in(network, |port| {
                port.allowed_address_pairs.iter().map(|pair| pair.ip_address.clone()).collect()
            });
            // A single address is a virtual IP of those servers' own, whereas a range is the pods'.
            let is_range =
                |text: &String| text.parse::<IpNet>().is_ok_and(|range| range.prefix_len() < range.max_prefix_len());
            specs.push(NetworkSpec {
                name: is_named.then(|| network.name.clone()),
                id: (!is_named).then(|| network.id.clone()),
                subnets: subnets
                    .iter()
                    .filter(|each| used.contains(&each.id))
                    .map(|each| spelling(each, &subnets))
                    .collect(),
                allowed_address_pairs: pairs.into_iter().filter(is_range).collect(),
                ..NetworkSpec::default()
            });
        }
        Ok(specs)
    }

    async fn security_groups(&mut self, networks: &[Network]) -> Result<Vec<String>, Failure> {
        const FLAG: &str = "--security-group";
        let mut all = resolve::security_groups(&self.project).await?;
        let is_own = |group: &SecurityGroup| group.project_id == self.project.id;
        // An administrator also sees the `default` groups of other projects.
        all.retain(|group| group.name != DEFAULT_GROUP || is_own(group));
        let secured = networks.iter().filter(|network| network.security_enabled != Some(false)).collect_vec();
        let chosen = if !self.given.security_groups.is_empty() {
            let find = |wanted: &String| pick(&all, wanted).cloned().map_err(|failure| failure.context(FLAG));
            self.given.security_groups.iter().map(find).try_collect()?
        } else if secured.is_empty() {
            Vec::new()
        } else {
            let used = secured.iter().flat_map(|network| self.shared_in(network, |port| port.security_groups.clone()));
            let used: BTreeSet<String> = used.collect();
            let own = all.iter().filter(|group| used.contains(&group.id)).cloned().collect();
            let candidates =
                all.iter().filter(|group| group.name != DEFAULT_GROUP && is_own(group)).cloned().collect_vec();
            self.choose(FLAG, own, &candidates)?
        };
        Ok(chosen.iter().map(|group| spelling(group, &all)).collect())
    }

    async fn root_volume(&mut self, image: &Image) -> Result<Option<RootVolume>, Failure> {
        if self.project.list::<Flavor>(&[]).await?.iter().any(|flavor| flavor.disk >= image.disk_gib()) {
            return Ok(None);
        }
        let size_gib = ROOT_VOLUME_GIB.max(image.disk_gib());
        self.notes
            .push(format!("Using a root volume of {size_gib} GiB, since no flavor has a disk that holds the image."));
        Ok(Some(RootVolume { size_gib, ..RootVolume::default() }))
    }

    /// A key pair belongs to a user, so the one of the cluster's servers is taken only if these credentials have it too.
    async fn key_pair(&mut self) -> Option<String> {
        let name = common(self.servers.iter().map(|(server, _)| vec![server.key_name.clone()])).pop()?;
        pick(&resolve::key_pairs(&self.project).await.ok()?, &name).ok()?;
        self.notes.push(format!("Using the key pair {name}, as the cluster's servers have it."));
        Some(name)
    }
}
