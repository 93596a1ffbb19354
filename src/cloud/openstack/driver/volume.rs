//! A machine's root volume, which the driver creates itself if the class names a volume type.

use serde_json::json;

use super::create;
use super::resolve::ResolvedSpec;
use super::state::State;
use crate::cloud::openstack::api::resources::Volume;
use crate::cloud::openstack::{Failure, Project, marks};
use crate::cloud::protocol::Owner;

/// The metadata key that records a volume's image, size, type and zone, so that a volume from before an edit of the
/// class is not used.
const MADE_FROM: &str = "machinist.made-from";

impl Volume {
    /// Returns whether Cinder is working on the volume, and would refuse any other operation on it.
    fn is_busy(&self) -> bool {
        ["creating", "downloading", "detaching", "deleting"].contains(&self.status.as_str())
    }
}

/// The volumes that carry one owner's marks.
pub(super) struct Volumes<'a> {
    pub project: &'a Project,
    pub owner: &'a Owner,
}

impl Volumes<'_> {
    pub(super) async fn list(&self) -> Result<Vec<Volume>, Failure> {
        let filter = json!({marks::NAME: self.owner.name}).to_string();
        let mut volumes = self.project.list::<Volume>(&[("metadata", &filter)]).await?;
        volumes.retain(|volume| marks::from_metadata(&volume.metadata).as_ref() == Some(self.owner));
        Ok(volumes)
    }

    /// Creates the root volume if there is none, and deletes unusable and duplicate volumes. Returns the volume's ID
    /// once it is available and the only one. Call this only while the machine has no server.
    pub(super) async fn ensure_root(
        &self,
        resolved: &ResolvedSpec,
        state: &mut State,
    ) -> Result<Option<String>, Failure> {
        let spec = &resolved.spec;
        let made_from =
            format!("{} {} {} {}", resolved.image.id, spec.root_disk_size, spec.root_disk_type, spec.availability_zone);
        let volumes = self.list().await?;
        if volumes.is_empty() {
            let mut metadata = create::metadata(spec, self.owner);
            metadata[MADE_FROM] = made_from.into();
            let volume = json!({
                "name": self.owner.name,
                "size": spec.root_disk_size,
                "volume_type": spec.root_disk_type,
                "imageRef": resolved.image.id,
                "availability_zone": spec.availability_zone,
                "metadata": metadata,
            });
            self.project.create::<Volume>(volume).await?;
            return Ok(None);
        }
        let usable =
            |volume: &&Volume| volume.status == "available" && volume.metadata.get(MADE_FROM) == Some(&made_from);
        let kept = volumes.iter().find(usable).map(|volume| &volume.id);
        for volume in volumes.iter().filter(|volume| Some(&volume.id) != kept) {
            if volume.status == "error" {
                state.fault =
                    "the root volume failed: Cinder put it in state error; `openstack volume message list` says why"
                        .into();
            }
            self.delete(volume).await?;
        }
        Ok(if volumes.len() == 1 { kept.cloned() } else { None })
    }

    /// Deletes the volume, unless it is busy, in which case a later call has to try again.
    pub(super) async fn delete(&self, volume: &Volume) -> Result<(), Failure> {
        if volume.is_busy() { Ok(()) } else { self.project.delete::<Volume>(&volume.id).await }
    }
}
