//! Finds the image that a class selects.

use itertools::Itertools;

use crate::api::openstack::template::{ImageChoice, Setting};
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::Image;
use crate::cloud::openstack::api::{Named, choices, pick};
use crate::cloud::openstack::{Failure, Project};

const ACTIVE: &str = "active";

impl Image {
    /// Returns the size of the smallest root disk that Nova boots the image on.
    pub fn disk_gib(&self) -> u32 {
        let content = self.size.max(self.virtual_size).div_ceil(1 << 30);
        u32::try_from(content).unwrap_or(u32::MAX).max(self.min_disk).max(1)
    }

    /// Returns the image's architecture as Kubernetes spells it, if the image states one.
    pub(super) fn kubernetes_architecture(&self) -> Option<&'static str> {
        [&self.hw_architecture, &self.architecture].into_iter().find_map(|stated| match stated.as_str() {
            "x86_64" => Some("amd64"),
            "aarch64" => Some("arm64"),
            "ppc64le" | "ppc64el" => Some("ppc64le"),
            "s390x" => Some("s390x"),
            _ => None,
        })
    }
}

/// Lists the images that can boot and that pass the `filters`.
pub async fn active(project: &Project, filters: &[(&str, &str)]) -> Result<Vec<Image>, Failure> {
    let mut images = project.list::<Image>(&[filters, &[("status", ACTIVE)]].concat()).await?;
    images.retain(|image| image.status == ACTIVE);
    Ok(images)
}

/// A project may have thousands of images, so all are listed only to word an error.
pub async fn find(project: &Project, choice: &ImageChoice) -> Result<Image, Failure> {
    let (field, found) = match choice {
        ImageChoice::Id(Setting { field, value }) if is_id(value) => (field, by_id(project, value).await),
        ImageChoice::Id(Setting { field, value }) | ImageChoice::Name(Setting { field, value }) => {
            (field, by_name(project, value).await)
        }
        ImageChoice::Newest { field, tags } => (field, newest(project, tags).await),
    };
    found.map_err(|failure| failure.in_field(field))
}

fn is_id(text: &str) -> bool {
    uuid::Uuid::try_parse(text).is_ok()
}

async fn by_id(project: &Project, id: &str) -> Result<Image, Failure> {
    match project.require::<Image>(id).await {
        Ok(image) if image.status == ACTIVE => Ok(image),
        Ok(image) => Err(Failure::new(ErrorKind::BadClass, format!("Image {id} is {}, not active", image.status))),
        Err(failure) if failure.kind == ErrorKind::BadClass => Err(not_found(project, id).await),
        Err(failure) => Err(failure),
    }
}

async fn by_name(project: &Project, name: &str) -> Result<Image, Failure> {
    // Glance reads an operator such as `in:` at the start of a value, unless `eq:` comes first.
    let mut namesakes = active(project, &[("name", &format!("eq:{name}"))]).await?;
    namesakes.retain(|image| image.name == name);
    match namesakes[..] {
        [] if is_id(name) => by_id(project, name).await,
        [] => Err(not_found(project, name).await),
        _ => pick(&namesakes, name).cloned(),
    }
}

async fn not_found(project: &Project, wanted: &str) -> Failure {
    active(project, &[]).await.map_or_else(
        |failure| failure,
        |images| {
            let names = choices(images.iter().map(Named::name_or_id), wanted);
            Failure::new(
                ErrorKind::BadClass,
                format!("Image {wanted} could not be found among the active ones; {names}"),
            )
        },
    )
}

async fn newest(project: &Project, tags: &[String]) -> Result<Image, Failure> {
    let tagged = active(project, &tags.iter().map(|tag| ("tag", tag.as_str())).collect_vec()).await?;
    let tagged = tagged.into_iter().filter(|image| tags.iter().all(|tag| image.tags.contains(tag)));
    // The ID decides between images of the same second, so that the choice does not flap.
    if let Some(image) = tagged.max_by_key(|image| (image.created_at.clone(), image.id.clone())) {
        return Ok(image);
    }
    let images = active(project, &[]).await?;
    let wanted = tags.join(", ");
    let existing = choices(images.iter().flat_map(|image| &image.tags).map(String::as_str), &wanted);
    Err(Failure::new(ErrorKind::BadClass, format!("No active image has all of the tags {wanted}; {existing}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_root_disk_has_to_hold_the_image_whatever_min_disk_says() {
        const GIB: u64 = 1 << 30;
        for (image, gib) in [
            (json!({"id": "1", "size": null}), 1),
            (json!({"id": "1", "min_disk": 10, "size": GIB}), 10),
            (json!({"id": "1", "min_disk": 10, "size": 20 * GIB + 1}), 21),
            (json!({"id": "1", "size": GIB, "virtual_size": 40 * GIB}), 40),
        ] {
            assert_eq!(serde_json::from_value::<Image>(image).unwrap().disk_gib(), gib);
        }
    }
}
