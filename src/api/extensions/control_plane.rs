use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{CommonSpec, Embedded, Envelope, Status};
use crate::api::Kind;

/// What the cloud provider's configuration is made from. providerConfig is a ControlPlaneConfig.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "extensions.gardener.cloud", version = "v1alpha1", kind = "ControlPlane", namespaced)]
#[kube(status = "ControlPlaneProgress", shortname = "cp")]
#[kube(doc = "A ControlPlane is the Secrets that configure the cloud-controller-manager and the Cinder CSI driver.")]
#[kube(printcolumn(name = "Type", type_ = "string", json_path = ".spec.type"))]
#[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.lastOperation.state"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct ControlPlaneSpec {
    #[serde(flatten)]
    pub common: CommonSpec,
    /// An InfrastructureStatus. By default it is that of the namespace's Infrastructure.
    pub infrastructure_provider_status: Option<Embedded>,
}

type ControlPlaneProgress = Status<NoDetails>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct NoDetails {}

impl Kind for ControlPlane {
    type Spec = Envelope;
    type Status = Status<NoDetails>;
}
