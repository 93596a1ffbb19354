//! The root volume that the driver makes where a class names its type.

use serde_json::json;

use super::Estate;
use super::recipe::Recipe;
use super::state::State;
use crate::cloud::openstack::api::resources::Volume;
use crate::cloud::openstack::{Failure, marks};

/// The metadata key that says what a volume was made from, so that one from before an edit of the class is not used.
const MADE_FROM: &str = "machinist.made-from";

impl Volume {
    /// Cinder is working on it, and would refuse to do anything else.
    fn is_busy(&self) -> bool {
        ["creating", "downloading", "detaching", "deleting"].contains(&self.status.as_str())
    }
}

impl Estate<'_> {
    pub(super) async fn own_volumes(&self) -> Result<Vec<Volume>, Failure> {
        let filter = json!({marks::NAME: self.owner.name}).to_string();
        let mut volumes = self.project.list::<Volume>(&[("metadata", &filter)]).await?;
        volumes.retain(|volume| marks::from_metadata(&volume.metadata).as_ref() == Some(self.owner));
        Ok(volumes)
    }

    /// Its ID, once it is ready and the only one. The machine has no server now.
    pub(super) async fn root_volume(&self, recipe: &Recipe, state: &mut State) -> Result<Option<String>, Failure> {
        let spec = &recipe.spec;
        let made_from =
            format!("{} {} {} {}", recipe.image.id, spec.root_disk_size, spec.root_disk_type, spec.availability_zone);
        let volumes = self.own_volumes().await?;
        if volumes.is_empty() {
            let mut metadata = self.metadata(spec);
            metadata[MADE_FROM] = made_from.into();
            let volume = json!({
                "name": self.owner.name,
                "size": spec.root_disk_size,
                "volume_type": spec.root_disk_type,
                "imageRef": recipe.image.id,
                "availability_zone": spec.availability_zone,
                "metadata": metadata,
            });
            return self.project.create::<Volume>(volume).await.map(|_| None);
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
            self.delete_volume(volume).await?;
        }
        Ok(kept.filter(|_| volumes.len() == 1).cloned())
    }

    pub(super) async fn delete_volume(&self, volume: &Volume) -> Result<(), Failure> {
        if volume.is_busy() { Ok(()) } else { self.project.delete::<Volume>(&volume.id).await }
    }
}
