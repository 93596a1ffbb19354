//! What tells how an API is installed: its CRDs, and its admission webhooks.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Resource;
use kube::api::ObjectMeta;
use kube::core::PartialObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use crate::api::crds::LABEL;
use crate::cluster::{Cached, Identity};

pub struct Crd {
    pub id: Identity,
    pub has_our_label: bool,
    pub has_conversion_webhook: bool,
    /// The fields of the status, in the version that is stored.
    pub status_fields: Vec<String>,
}

/// A CRD whose spec is left as JSON, since k8s-openapi's type for a schema is very large.
#[derive(Clone, Deserialize, Resource)]
#[resource(inherit = CustomResourceDefinition)]
pub struct UntypedCrd {
    metadata: ObjectMeta,
    spec: Value,
}

impl Cached for Crd {
    type Wire = UntypedCrd;

    fn from_wire(id: Identity, UntypedCrd { metadata, spec }: UntypedCrd) -> Self {
        let stored = spec["versions"].as_array().into_iter().flatten().find(|version| version["storage"] == true);
        let status = stored.and_then(|version| version.pointer("/schema/openAPIV3Schema/properties/status/properties"));
        Self {
            id,
            has_our_label: metadata.labels.is_some_and(|labels| labels.contains_key(LABEL)),
            has_conversion_webhook: spec["conversion"]["strategy"] == "Webhook",
            status_fields: status
                .and_then(Value::as_object)
                .into_iter()
                .flat_map(|fields| fields.keys().cloned())
                .collect(),
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}

/// A ValidatingWebhookConfiguration, of which only its existence matters.
pub struct WebhookConfiguration(Identity);

impl Cached for WebhookConfiguration {
    type Wire = PartialObjectMeta<ValidatingWebhookConfiguration>;

    fn from_wire(id: Identity, _: Self::Wire) -> Self {
        Self(id)
    }

    fn id(&self) -> &Identity {
        &self.0
    }
}
