//! Resolves the names in a class to the IDs that a request needs. A mistake in the class is found here, before anything
//! is created.

use std::collections::BTreeSet;

use crate::api::openstack::class::{NetworkRef, SECURITY_GROUP_ID, ServerSpec, field};
use crate::api::openstack::given;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::{
    Flavor, Image, KeyPair, Network, SecurityGroup, ServerGroup, Subnet, VolumeType,
};
use crate::cloud::openstack::{Failure, Project};
use crate::cloud::protocol::Class;

/// A class's spec, with the flavor, the image, and the IDs of the networks and security groups that it names.
pub struct ResolvedSpec {
    pub spec: ServerSpec,
    pub flavor: Flavor,
    pub image: Image,
    pub networks: Vec<String>,
    pub security_groups: BTreeSet<String>,
}

fn bad_class(problem: String) -> Failure {
    Failure::new(ErrorKind::BadClass, problem)
}

/// Returns a function that puts the providerSpec field `name` before the message of a `BadClass` failure.
fn in_field(name: &'static str) -> impl Fn(Failure) -> Failure {
    move |failure| if failure.kind == ErrorKind::BadClass { failure.context(field(name)) } else { failure }
}

/// Returns the only resource that was `found` by a `name`. OpenStack has no GET by name, so the message for a missing
/// name imitates the cloud's message for a missing ID.
fn exactly_one<T>(kind: &str, name: &str, mut found: Vec<T>) -> Result<T, Failure> {
    match (found.pop(), found.len()) {
        (Some(one), 0) => Ok(one),
        (Some(_), others) => Err(bad_class(format!("{kind} {name} is the name of {} in this project.", others + 1))),
        (None, _) => Err(bad_class(format!("{kind} {name} could not be found."))),
    }
}

impl ResolvedSpec {
    pub async fn resolve(project: &Project, spec: ServerSpec, class: &Class) -> Result<Self, Failure> {
        let project = &project.cached();
        project.check_region().await.map_err(in_field("region"))?;
        let flavor = flavor(project, &spec.flavor_name).await.map_err(in_field("flavorName"))?;
        let image = image(project, &spec).await.map_err(in_field(if spec.image_id.is_empty() {
            "imageName"
        } else {
            "imageID"
        }))?;
        project.check_zone(&spec.availability_zone).await.map_err(in_field("availabilityZone"))?;

        let networks = networks(project, &spec).await?.into_iter().map(|(id, _)| id).collect();
        for id in spec.subnets() {
            if project.require::<Subnet>(id).await.map_err(in_field("subnetIDs"))?.network_id != spec.network_id {
                return Err(in_field("subnetIDs")(bad_class(format!(
                    "Subnet {id} is not in network {}.",
                    spec.network_id
                ))));
            }
        }
        let mut security_groups = BTreeSet::new();
        for name in &spec.security_groups {
            let preferred_id = class.annotations.get(SECURITY_GROUP_ID);
            security_groups
                .insert(security_group(project, name, preferred_id).await.map_err(in_field("securityGroups"))?);
        }

        if let Some(name) = given(&spec.key_name) {
            project.require::<KeyPair>(name).await.map_err(in_field("keyName"))?;
        }
        if let Some(id) = given(&spec.server_group_id) {
            project.require::<ServerGroup>(id).await.map_err(in_field("serverGroupID"))?;
        }
        if let Some(name) = given(&spec.root_disk_type) {
            let mut types = project.list::<VolumeType>(&[]).await.map_err(in_field("rootDiskType"))?;
            types.retain(|kind| kind.name == name || kind.id == name);
            exactly_one("Volume type", name, types).map_err(in_field("rootDiskType"))?;
        }
        let resolved = Self { spec, flavor, image, networks, security_groups };
        if let Some(reason) = resolved.incompatibility(&resolved.flavor) {
            return Err(in_field("flavorName")(bad_class(reason)));
        }
        Ok(resolved)
    }

    pub fn root_disk_gib(&self, flavor: &Flavor) -> u32 {
        if self.spec.root_disk_size > 0 { self.spec.root_disk_size } else { flavor.disk }
    }

    /// Returns why Nova would refuse to boot the image on the `flavor`, or `None` if it would not refuse.
    pub fn incompatibility(&self, flavor: &Flavor) -> Option<String> {
        let name = &flavor.name;
        let disk = self.root_disk_gib(flavor);
        let needed = self.image.min_disk.max(1);
        if disk < needed {
            Some(format!(
                "Flavor {name} would have a root disk of {disk} GiB, and the image needs {needed}: set rootDiskSize."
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

async fn flavor(project: &Project, name: &str) -> Result<Flavor, Failure> {
    let mut flavors = project.list::<Flavor>(&[]).await?;
    flavors.retain(|flavor| flavor.name == name);
    if flavors.is_empty() {
        return project.require(name).await;
    }
    exactly_one("Flavor", name, flavors)
}

async fn image(project: &Project, spec: &ServerSpec) -> Result<Image, Failure> {
    let image = if let Some(id) = given(&spec.image_id) {
        project.require::<Image>(id).await?
    } else {
        // Glance reads an operator such as `in:` at the start of a value, unless `eq:` comes first.
        let mut images = project.list::<Image>(&[("name", &format!("eq:{}", spec.image_name))]).await?;
        images.retain(|image| image.name == spec.image_name);
        exactly_one("Image", &spec.image_name, images)?
    };
    if image.status == "active" {
        Ok(image)
    } else {
        Err(bad_class(format!("Image {} is {}, not active.", image.id, image.status)))
    }
}

/// Returns the ID of each of the spec's networks, and whether it is a pod network.
pub(crate) async fn networks(project: &Project, spec: &ServerSpec) -> Result<Vec<(String, bool)>, Failure> {
    let single = given(&spec.network_id).map(|id| NetworkRef { id: id.into(), name: String::new(), pod_network: true });
    let mut networks = Vec::new();
    for wanted in single.iter().chain(&spec.networks) {
        let id = network(project, wanted).await.map_err(in_field(if single.is_some() {
            "networkID"
        } else {
            "networks"
        }))?;
        networks.push((id, wanted.pod_network));
    }
    Ok(networks)
}

async fn network(project: &Project, wanted: &NetworkRef) -> Result<String, Failure> {
    if let Some(id) = given(&wanted.id) {
        return Ok(project.require::<Network>(id).await?.id);
    }
    let mut networks = project.list::<Network>(&[("name", &wanted.name)]).await?;
    networks.retain(|network| network.name == wanted.name);
    Ok(exactly_one("Network", &wanted.name, networks)?.id)
}

/// Returns the ID of the security group with this `name` or ID. If several have the name, `preferred_id` wins, and then
/// the project's own group over groups that are shared with the project.
async fn security_group(project: &Project, name: &str, preferred_id: Option<&String>) -> Result<String, Failure> {
    let mut groups = project.list::<SecurityGroup>(&[("name", name)]).await?;
    groups.retain(|group| group.name == name);
    if groups.is_empty() {
        return Ok(project.require::<SecurityGroup>(name).await?.id);
    }
    let rank = |group: &SecurityGroup| (preferred_id == Some(&group.id), group.project_id == project.id);
    let best = groups.iter().map(rank).max();
    groups.retain(|group| Some(rank(group)) == best);
    Ok(exactly_one("Security group", name, groups)?.id)
}
