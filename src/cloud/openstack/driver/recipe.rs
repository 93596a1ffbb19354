//! From the names in a class to the IDs that a request needs. Whatever is wrong shows here, before anything is made.

use std::collections::BTreeSet;

use crate::api::openstack::class::{NetworkRef, SECURITY_GROUP_ID, ServerSpec, field};
use crate::api::openstack::given;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::{
    Flavor, Image, KeyPair, Network, SecurityGroup, ServerGroup, Subnet, VolumeType,
};
use crate::cloud::openstack::{Failure, Project};
use crate::cloud::protocol::Class;

pub struct Recipe {
    pub spec: ServerSpec,
    pub flavor: Flavor,
    pub image: Image,
    pub networks: Vec<String>,
    pub security_groups: BTreeSet<String>,
}

fn bad(problem: String) -> Failure {
    Failure::new(ErrorKind::BadClass, problem)
}

fn at(name: &'static str) -> impl Fn(Failure) -> Failure {
    move |failure| if failure.kind == ErrorKind::BadClass { failure.context(field(name)) } else { failure }
}

/// There is no request for one thing by its name, so the words for a missing one follow those for a missing ID.
fn only<T>(kind: &str, name: &str, mut found: Vec<T>) -> Result<T, Failure> {
    match (found.pop(), found.len()) {
        (Some(one), 0) => Ok(one),
        (Some(_), others) => Err(bad(format!("{kind} {name} is the name of {} in this project.", others + 1))),
        (None, _) => Err(bad(format!("{kind} {name} could not be found."))),
    }
}

impl Recipe {
    pub async fn resolve(project: &Project, spec: ServerSpec, class: &Class) -> Result<Self, Failure> {
        let project = &project.recently();
        project.check_region().await.map_err(at("region"))?;
        let flavor = flavor(project, &spec.flavor_name).await.map_err(at("flavorName"))?;
        let image =
            image(project, &spec).await.map_err(at(if spec.image_id.is_empty() { "imageName" } else { "imageID" }))?;
        project.check_zone(&spec.availability_zone).await.map_err(at("availabilityZone"))?;

        let networks = networks(project, &spec).await?.into_iter().map(|(id, _)| id).collect();
        for id in spec.subnets() {
            if project.require::<Subnet>(id).await.map_err(at("subnetIDs"))?.network_id != spec.network_id {
                return Err(at("subnetIDs")(bad(format!("Subnet {id} is not in network {}.", spec.network_id))));
            }
        }
        let mut security_groups = BTreeSet::new();
        for name in &spec.security_groups {
            let meant = class.annotations.get(SECURITY_GROUP_ID);
            security_groups.insert(security_group(project, name, meant).await.map_err(at("securityGroups"))?);
        }

        if let Some(name) = given(&spec.key_name) {
            project.require::<KeyPair>(name).await.map_err(at("keyName"))?;
        }
        if let Some(id) = given(&spec.server_group_id) {
            project.require::<ServerGroup>(id).await.map_err(at("serverGroupID"))?;
        }
        if let Some(name) = given(&spec.root_disk_type) {
            let mut types = project.list::<VolumeType>(&[]).await.map_err(at("rootDiskType"))?;
            types.retain(|kind| kind.name == name || kind.id == name);
            only("Volume type", name, types).map_err(at("rootDiskType"))?;
        }
        let recipe = Self { spec, flavor, image, networks, security_groups };
        recipe.misfit(&recipe.flavor).map_or(Ok(()), |why| Err(at("flavorName")(bad(why))))?;
        Ok(recipe)
    }

    pub fn disk(&self, flavor: &Flavor) -> u32 {
        if self.spec.root_disk_size > 0 { self.spec.root_disk_size } else { flavor.disk }
    }

    /// Why Nova would refuse to boot the image on the `flavor`.
    pub fn misfit(&self, flavor: &Flavor) -> Option<String> {
        let (name, disk, needed) = (&flavor.name, self.disk(flavor), self.image.min_disk.max(1));
        if disk < needed {
            Some(format!(
                "Flavor {name} would have a root disk of {disk} GiB, and the image needs {needed}: set rootDiskSize."
            ))
        } else if flavor.ram < self.image.min_ram {
            Some(format!("Flavor {name} has {} MiB of memory, and the image needs {}.", flavor.ram, self.image.min_ram))
        } else {
            flavor.disabled.then(|| format!("Flavor {name} is disabled."))
        }
    }
}

async fn flavor(project: &Project, name: &str) -> Result<Flavor, Failure> {
    let mut flavors = project.list::<Flavor>(&[]).await?;
    flavors.retain(|flavor| flavor.name == name);
    if flavors.is_empty() {
        return project.require(name).await;
    }
    only("Flavor", name, flavors)
}

async fn image(project: &Project, spec: &ServerSpec) -> Result<Image, Failure> {
    let image = if let Some(id) = given(&spec.image_id) {
        project.require::<Image>(id).await?
    } else {
        // Glance reads an operator such as `in:` at the start of a value, unless `eq:` comes first.
        let mut images = project.list::<Image>(&[("name", &format!("eq:{}", spec.image_name))]).await?;
        images.retain(|image| image.name == spec.image_name);
        only("Image", &spec.image_name, images)?
    };
    if image.status == "active" {
        Ok(image)
    } else {
        Err(bad(format!("Image {} is {}, not active.", image.id, image.status)))
    }
}

/// Each one's ID, and whether pods send from it.
pub(crate) async fn networks(project: &Project, spec: &ServerSpec) -> Result<Vec<(String, bool)>, Failure> {
    let sole = given(&spec.network_id).map(|id| NetworkRef { id: id.into(), name: String::new(), pod_network: true });
    let mut networks = Vec::new();
    for wanted in sole.iter().chain(&spec.networks) {
        let id = network(project, wanted).await.map_err(at(if sole.is_some() { "networkID" } else { "networks" }))?;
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
    Ok(only("Network", &wanted.name, networks)?.id)
}

/// Of several with the `name`, the `meant` one wins, and then the project's own over those that are shared with it.
async fn security_group(project: &Project, name: &str, meant: Option<&String>) -> Result<String, Failure> {
    let mut groups = project.list::<SecurityGroup>(&[("name", name)]).await?;
    groups.retain(|group| group.name == name);
    if groups.is_empty() {
        return Ok(project.require::<SecurityGroup>(name).await?.id);
    }
    let rank = |group: &SecurityGroup| (meant == Some(&group.id), group.project_id == project.id);
    let best = groups.iter().map(rank).max();
    groups.retain(|group| Some(rank(group)) == best);
    Ok(only("Security group", name, groups)?.id)
}
