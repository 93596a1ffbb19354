//! Resolves the names in a class to what a request needs. A mistake in the class is found here, before anything is
//! created.
//!
//! Most kinds are read as whole lists. Every class of a project then shares the cached replies, and a mistake can be
//! answered with what exists.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::image;
use crate::api::openstack::class::SECURITY_GROUP_ID;
use crate::api::openstack::template::{PortTemplate, ServerTemplate, Setting, VolumeTemplate};
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::{
    Flavor, Image, KeyPair, ListedKeyPair, Network, Resource, SecurityGroup, ServerGroup, Subnet, VolumeType,
    VolumeZone, Zone,
};
use crate::cloud::openstack::api::{Named, Service, pick};
use crate::cloud::openstack::{Failure, Project};
use crate::cloud::protocol::Class;

/// A template, with the resources that it names.
pub struct Resolved {
    pub template: ServerTemplate,
    /// The flavor and the zone, if the template names them.
    pub flavor: Option<Flavor>,
    pub zone: Option<Zone>,
    pub image: Image,
    /// These two have one entry for each of the template's.
    pub ports: Vec<ResolvedPort>,
    pub volumes: Vec<ResolvedVolume>,
    pub server_group: Option<ServerGroup>,
}

pub struct ResolvedPort {
    pub template: PortTemplate,
    pub network: String,
    pub subnets: Vec<String>,
    /// Neutron refuses security groups and address pairs on a port without port security.
    pub is_secured: bool,
    pub security_groups: BTreeSet<String>,
    pub floating_network: Option<String>,
}

pub struct ResolvedVolume {
    pub template: VolumeTemplate,
    pub type_name: Option<String>,
    /// The volume's zone in Cinder, or `None` to leave that to Cinder.
    pub zone: Option<String>,
}

pub fn bad_class(field: &str, problem: impl Into<String>) -> Failure {
    Failure::new(ErrorKind::BadClass, problem).context(field)
}

/// Returns the resource among `all` that the `setting` names.
fn named<T: Named + Clone>(all: &[T], setting: &Setting) -> Result<T, Failure> {
    pick(all, &setting.value).cloned().map_err(|failure| failure.in_field(&setting.field))
}

/// Returns the resource that the `setting` names, or `None` if it is unset.
async fn look_up<T: Resource + Named + Clone>(project: &Project, setting: &Setting) -> Result<Option<T>, Failure> {
    let Some(setting) = setting.given() else { return Ok(None) };
    let all = project.list::<T>(&[]).await.map_err(|failure| failure.in_field(&setting.field))?;
    named(&all, setting).map(Some)
}

impl Resolved {
    pub async fn new(project: &Project, template: ServerTemplate, class: &Class) -> Result<Self, Failure> {
        let project = &project.cached();
        project.check_region().await.map_err(|failure| failure.in_field(&template.region.field))?;
        let flavor = look_up::<Flavor>(project, &template.flavor).await?;
        let image = image::find(project, &template.image).await?;
        let zone = look_up::<Zone>(project, &template.zone).await?;
        let mut ports = Vec::new();
        for each in &template.ports {
            ports.push(port(project, each, class.annotations.get(SECURITY_GROUP_ID)).await?);
        }
        let mut volumes = Vec::new();
        for each in &template.volumes {
            volumes.push(volume(project, each, &template.zone.value).await?);
        }
        if template.root_volume_gib > 0 && !project.has_service(Service::Cinder).await? {
            return Err(bad_class(&template.root_volume_field, "the cloud has no Cinder"));
        }
        check_key_pair(project, &template.key_pair).await?;
        let server_group = look_up(project, &template.server_group).await?;

        let resolved = Self { template, flavor, zone, image, ports, volumes, server_group };
        match resolved.flavor.as_ref().and_then(|flavor| resolved.incompatibility(flavor)) {
            Some(reason) => Err(bad_class(&resolved.template.flavor.field, reason)),
            None => Ok(resolved),
        }
    }

    pub fn root_disk_gib(&self, flavor: &Flavor) -> u32 {
        if self.template.root_volume_gib > 0 { self.template.root_volume_gib } else { flavor.disk }
    }

    /// Returns why Nova would refuse to boot the image on the `flavor`, or `None` if it would not refuse.
    pub fn incompatibility(&self, flavor: &Flavor) -> Option<String> {
        let name = &flavor.name;
        let disk = self.root_disk_gib(flavor);
        let needed = self.image.disk_gib();
        if disk < needed {
            let remedy = &self.template.root_volume_field;
            Some(format!(
                "Flavor {name} would have a root disk of {disk} GiB, and the image needs {needed}: set {remedy} to \
                 at least that."
            ))
        } else if flavor.ram < self.image.min_ram {
            Some(format!("Flavor {name} has {} MiB of memory, and the image needs {}.", flavor.ram, self.image.min_ram))
        } else if flavor.disabled {
            Some(format!("Flavor {name} is disabled."))
        } else {
            None
        }
    }
}

/// `preferred_group` is the ID of the security group to take where several have one name.
pub(super) async fn port(
    project: &Project,
    template: &PortTemplate,
    preferred_group: Option<&String>,
) -> Result<ResolvedPort, Failure> {
    let networks = project.list::<Network>(&[]).await?;
    let network = named(&networks, &template.network)?;
    if network.subnets.is_empty() {
        return Err(bad_class(&template.network.field, format!("Network {} has no subnet", network.name_or_id())));
    }
    if !takes_ports(project, &network).await? {
        let problem =
            format!("Network {} is external and not shared, so it gives only floating IPs", network.name_or_id());
        return Err(bad_class(&template.network.field, problem));
    }
    let mut subnets = Vec::new();
    if !template.subnets.is_empty() {
        subnets = project.list::<Subnet>(&[]).await?;
        subnets.retain(|subnet| subnet.network_id == network.id);
    }
    let is_secured = template.port_security.or(network.security_enabled) != Some(false);
    let mut security_groups = BTreeSet::new();
    for setting in &template.security_groups {
        security_groups.insert(security_group(project, setting, preferred_group).await?);
    }
    let external = networks.into_iter().filter(|network| network.external).collect_vec();
    let floating_network = template.floating_network.given().map(|setting| named(&external, setting)).transpose()?;
    Ok(ResolvedPort {
        template: template.clone(),
        network: network.id,
        subnets: template
            .subnets
            .iter()
            .map(|setting| named(&subnets, setting).map(|subnet| subnet.id))
            .try_collect()?,
        is_secured,
        security_groups: if is_secured { security_groups } else { BTreeSet::new() },
        floating_network: floating_network.map(|network| network.id),
    })
}

/// Every project sees an external network, but unless that is shared, only its owner or an administrator may use it.
async fn takes_ports(project: &Project, network: &Network) -> Result<bool, Failure> {
    if !network.external || network.shared || network.project_id == project.id {
        return Ok(true);
    }
    Ok(project.roles().await?.iter().any(|role| role.contains("admin") || ["advsvc", "service"].contains(&&**role)))
}

/// Lists the security groups without their rules, which are most of the reply.
pub async fn security_groups(project: &Project) -> Result<Vec<SecurityGroup>, Failure> {
    project.list(&[("fields", "id"), ("fields", "name"), ("fields", "project_id")]).await
}

/// Returns the ID of the group that the `setting` names. If several have the name, the `preferred` ID wins, and then
/// the project's own group over those that are shared with it.
async fn security_group(project: &Project, setting: &Setting, preferred: Option<&String>) -> Result<String, Failure> {
    let mut groups = security_groups(project).await.map_err(|failure| failure.in_field(&setting.field))?;
    let rank = |group: &SecurityGroup| (preferred == Some(&group.id), group.project_id == project.id);
    let best = groups.iter().filter(|group| group.name == setting.value).map(rank).max();
    groups.retain(|group| group.name != setting.value || Some(rank(group)) == best);
    Ok(named(&groups, setting)?.id)
}

async fn volume(project: &Project, template: &VolumeTemplate, server_zone: &str) -> Result<ResolvedVolume, Failure> {
    let type_name = look_up::<VolumeType>(project, &template.volume_type).await?.map(|kind| kind.name);
    let zone = match (project.list::<VolumeZone>(&[]).await, template.zone.given()) {
        (Ok(zones), Some(setting)) => {
            pick(&zones, &setting.value).map_err(|failure| failure.in_field(&setting.field))?.name.clone().into()
        }
        // Many clouds have one zone in Cinder for all of Nova's.
        (Ok(zones), None) => zones.into_iter().map(|zone| zone.name).find(|name| name == server_zone),
        (Err(failure), setting) if failure.kind == ErrorKind::NotAuthorised => {
            Some(setting.map_or(server_zone, |setting| &setting.value).to_owned())
        }
        (Err(failure), _) => return Err(failure.in_field(&template.zone.field)),
    };
    Ok(ResolvedVolume { template: template.clone(), type_name, zone })
}

async fn check_key_pair(project: &Project, setting: &Setting) -> Result<(), Failure> {
    if setting.given().is_none() {
        return Ok(());
    }
    let pairs = key_pairs(project).await?;
    pick(&pairs, &setting.value).map(drop).map_err(|failure| failure.in_field(&setting.field))
}

pub async fn key_pairs(project: &Project) -> Result<Vec<KeyPair>, Failure> {
    let listed = project.list_as::<KeyPair, ListedKeyPair>(KeyPair::LISTING, &[]).await?;
    Ok(listed.into_iter().map(|listed| listed.keypair).collect())
}
