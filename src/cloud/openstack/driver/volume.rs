//! The volumes that the driver makes for a machine, which are found by their marks.

use serde_json::json;

use super::resolve::{Resolved, ResolvedVolume};
use super::server_request;
use super::state::State;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::{Attachment, Server, Volume};
use crate::cloud::openstack::{Failure, Project, marks};
use crate::cloud::protocol::Owner;

/// The metadata key that records a volume's image, size, type and zone, so that a volume from before an edit of the
/// class is not used.
const MADE_FROM: &str = "machinist.made-from";

/// The microversion from which Cinder has attachments as resources.
const ATTACHMENTS_MICROVERSION: &str = "3.27";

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

    /// Creates the missing volumes, and deletes unusable and duplicate ones. Returns the IDs in the template's order, once
    /// all are available and there are no others. Call this only while the machine has no server.
    pub(super) async fn ensure(&self, resolved: &Resolved, state: &mut State) -> Result<Option<Vec<String>>, Failure> {
        let mut others = self.list().await?;
        let mut available = Vec::new();
        let mut missing = Vec::new();
        for wanted in &resolved.volumes {
            let made_from = made_from(wanted, resolved);
            let is_its = |volume: &Volume| {
                volume.name == self.name(wanted) && volume.metadata.get(MADE_FROM) == Some(&made_from)
            };
            match others.iter().position(|volume| is_its(volume) && volume.status == "available") {
                Some(found) => available.push(others.swap_remove(found).id),
                None if others.iter().any(|volume| volume.name == self.name(wanted)) => {}
                None => missing.push(wanted),
            }
        }
        for volume in &others {
            if volume.status == "error" {
                state.fault =
                    "a volume failed: Cinder put it in state error; `openstack volume message list` says why".into();
            }
            self.delete(volume).await?;
        }
        for wanted in missing {
            self.create(wanted, resolved).await?;
        }
        Ok((others.is_empty() && available.len() == resolved.volumes.len()).then_some(available))
    }

    fn name(&self, wanted: &ResolvedVolume) -> String {
        let machine = &self.owner.name;
        wanted.template.suffix.as_ref().map_or_else(|| machine.clone(), |suffix| format!("{machine}-{suffix}"))
    }

    async fn create(&self, wanted: &ResolvedVolume, resolved: &Resolved) -> Result<(), Failure> {
        let mut metadata = server_request::metadata(&resolved.template, self.owner);
        metadata[MADE_FROM] = made_from(wanted, resolved).into();
        let mut volume = json!({"name": self.name(wanted), "size": wanted.template.size_gib, "metadata": metadata});
        let image = wanted.template.suffix.is_none().then_some(&resolved.image.id);
        let optional = [
            ("imageRef", image),
            ("volume_type", wanted.type_name.as_ref()),
            ("availability_zone", wanted.zone.as_ref()),
        ];
        for (key, value) in optional.into_iter().filter(|(_, value)| value.is_some()) {
            volume[key] = json!(value);
        }
        self.project.create::<Volume>(volume).await.map(drop)
    }

    /// Deletes the volume, unless it is busy, in which case a later call has to try again.
    pub(super) async fn delete(&self, volume: &Volume) -> Result<(), Failure> {
        if volume.is_busy() {
            return Ok(());
        }
        if ["reserved", "attaching", "in-use"].contains(&volume.status.as_str()) {
            self.remove_stale_attachments(volume).await?;
        }
        self.project.delete::<Volume>(&volume.id).await.map_err(|mut failure| {
            // Cinder answers 400 for a volume that is still attached or has a snapshot, which is no fault of the class.
            if failure.kind == ErrorKind::BadClass {
                failure.kind = ErrorKind::Transient;
            }
            failure
        })
    }

    /// A server that is deleted while it builds can leave its volumes attached, and Nova never comes back to them.
    async fn remove_stale_attachments(&self, volume: &Volume) -> Result<(), Failure> {
        let cinder = self.project.with_microversion(ATTACHMENTS_MICROVERSION);
        let attachments = cinder.list::<Attachment>(&[("volume_id", &volume.id)]).await?;
        for attachment in attachments.iter().filter(|each| each.volume_id == volume.id && !each.server_id.is_empty()) {
            if self.project.get::<Server>(&attachment.server_id).await?.is_none() {
                cinder.delete::<Attachment>(&attachment.id).await?;
            }
        }
        Ok(())
    }
}

fn made_from(wanted: &ResolvedVolume, resolved: &Resolved) -> String {
    let template = &wanted.template;
    let image = if template.suffix.is_none() { &resolved.image.id } else { "blank" };
    format!(
        "{image} {} {} {}",
        template.size_gib,
        template.volume_type.value,
        wanted.zone.as_deref().unwrap_or_default()
    )
}
