use engine::schedule::Shared;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::Api;

use crate::cluster::{Cached, Cluster, Error, Identity, Key, Lookup};

/// A VolumeAttachment. It outlasts the entry in the Node's status, which goes when detaching starts.
#[derive(Debug)]
pub struct Attachment {
    pub id: Identity,
    pub node: Shared<str>,
    pub volume: String,
}

impl Cached for Attachment {
    type Wire = VolumeAttachment;

    fn from_wire(id: Identity, VolumeAttachment { spec, .. }: VolumeAttachment) -> Self {
        let volume = spec.source.persistent_volume_name.unwrap_or_else(|| id.key.name.to_string());
        Self { id, node: spec.node_name.into(), volume }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        vec![Lookup::OnNode(self.node.clone())]
    }
}

/// Returns the names of a claim's volume: its name in a Node's status, if it is a CSI volume, and its name in a
/// VolumeAttachment.
pub async fn volume_names(cluster: &Cluster, claim: &Key) -> Result<Vec<String>, Error> {
    let claims = Api::<PersistentVolumeClaim>::namespaced(cluster.client(), &claim.namespace);
    let bound = cluster.read(|| format!("get PersistentVolumeClaim {claim}"), claims.get_opt(&claim.name)).await?;
    let Some(name) = bound.and_then(|claim| claim.spec?.volume_name) else { return Ok(Vec::new()) };

    let volumes = Api::<PersistentVolume>::all(cluster.client());
    let volume = cluster.read(|| format!("get PersistentVolume {name}"), volumes.get_opt(&name)).await?;
    let mut names = Vec::new();
    if let Some(csi) = volume.and_then(|volume| volume.spec?.csi) {
        names.push(format!("kubernetes.io/csi/{}^{}", csi.driver, csi.volume_handle));
    }
    names.push(name);
    Ok(names)
}
