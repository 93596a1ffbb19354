//! A Cluster's spec, its providers' objects and its kubeconfig.

use engine::Reason;
use engine::cluster::Part;
use engine::lifecycle::Trouble;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use machinist::api::cluster_api::{self as wire, ClusterSpec, CrdSchema, Endpoint, Reference, names};
use machinist::api::{Invalid, MADE_FOR};
use machinist::cloud::kubeconfig::Kubeconfig;
use machinist::cluster::{Error, External, Key, Stored};
use serde_json::{Value, json};

use super::cluster_status::{self, CONTROL_PLANE_AVAILABLE, CONTROL_PLANE_INITIALIZED};
use super::conditions::{self, AVAILABLE, INFRASTRUCTURE_READY};
use super::installation::CLUSTER_CRD;
use super::metadata::ManagedMetadata;
use super::workload_clusters::kubeconfig_secret;
use super::{CapiCluster, providers};
use crate::fleet::cluster::{ClusterKind, ClusterReport, PartStatus, WorkloadCluster};
use crate::fleet::machine::Deletion;
use crate::fleet::{Connection, Object, StatusUpdate, Suspension};

static CLUSTER_KIND: ClusterKind = ClusterKind { finalizer: names::CLUSTER_FINALIZER, crd: CLUSTER_CRD };

pub const AUTHORITY_SUFFIX: &str = "-ca";
/// By the contract, a control plane that is made of Machines has one of these fields.
const MACHINE_TEMPLATE_FIELDS: [&str; 2] = ["/spec/machineTemplate", "/spec/infrastructureTemplate"];

pub fn spec_of(cluster: &Stored<wire::Cluster>) -> Option<&ClusterSpec> {
    cluster.spec.as_ref().ok()?.as_ref()
}

fn unsupported(field: &str, what: &str) -> Trouble {
    let remedy = "install that, and machinist works on top of it";
    Trouble::new(Reason::Unsupported, format!("{field}: {what} needs Cluster API's own controller; {remedy}"))
}

/// Returns why the Cluster is refused, as far as its spec alone shows that.
fn refusal(spec: &ClusterSpec) -> Option<Trouble> {
    if spec.topology.is_some() {
        return Some(unsupported("spec.topology", "a ClusterClass"));
    }
    let control_plane = spec.control_plane_ref.as_ref().filter(|reference| reference.kind == "KubeadmControlPlane");
    control_plane
        .map(|reference| unsupported("spec.controlPlaneRef", &format!("KubeadmControlPlane {}", reference.name)))
}

pub fn is_refused(cluster: &Stored<wire::Cluster>) -> bool {
    spec_of(cluster).and_then(refusal).is_some()
        || cluster.status.conditions.reason(AVAILABLE) == Some(Reason::Unsupported.as_str())
}

impl CapiCluster {
    pub(super) fn schema(&self) -> CrdSchema {
        self.api.installation.schema(self.api.clusters.resource())
    }

    /// Returns the reference to the `part`'s object, with the field that holds it.
    fn reference(&self, part: Part) -> Option<(&'static str, &Reference)> {
        let spec = spec_of(&self.wire)?;
        match part {
            Part::Infrastructure => Some(("spec.infrastructureRef", spec.infrastructure_ref.as_ref()?)),
            Part::ControlPlane => Some(("spec.controlPlaneRef", spec.control_plane_ref.as_ref()?)),
            Part::Workers | Part::ControlPlaneMachines => None,
        }
    }

    async fn external(&self, field: &str, reference: &Reference) -> Result<Option<External>, Error> {
        let namespace = &self.key().namespace;
        reference.ensure_within(field, namespace)?;
        self.api.externals.get(namespace, reference).await.map_err(|error| error.at(field))
    }

    fn owns(&self, object: &External) -> bool {
        object.object.metadata.owner_references.iter().flatten().any(|owner| *owner.uid == *self.id.uid)
    }

    /// Makes the Cluster an owner of the object, which is what its provider waits for.
    async fn adopt(&self, object: &External) -> Result<(), Error> {
        let before = ManagedMetadata::of_external(&object.object.metadata);
        if let Some(other) = before.owners.iter().find(|owner| owner.kind == "Cluster" && owner.name != self.name()) {
            let action = format!("use {} {}", object.resource.kind, Key::of(&object.object.metadata).name);
            return Err(Error::permanent(&action, &format!("it belongs to the Cluster {}", other.name)));
        }
        let mut metadata = before.clone();
        metadata.label_with_cluster(self.name());
        if !self.owns(object) {
            metadata.owners.retain(|owner| owner.kind != "Cluster");
            metadata.owners.extend(self.api.cluster_as_owner(self.key()));
        }
        match metadata.patch_from(&before) {
            Some(patch) => self.api.externals.patch(object, patch).await,
            None => Ok(()),
        }
    }

    fn kubeconfig_secret(&self, text: String) -> Secret {
        let key = kubeconfig_secret(self.key());
        let mut metadata = ManagedMetadata::default();
        metadata.label_with_cluster(self.name());
        metadata.own_by_cluster(self.api.cluster_as_owner(self.key()));
        metadata.annotate(MADE_FOR, Some(self.qualified_key().name.to_string()));
        Secret {
            metadata: metadata.into_object_meta(&key.namespace, &key.name),
            type_: Some("cluster.x-k8s.io/secret".into()),
            data: Some([("value".into(), ByteString(text.into()))].into()),
            ..Secret::default()
        }
    }
}

impl Object for CapiCluster {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        let is_paused = spec_of(&self.wire).is_some_and(|spec| spec.paused == Some(true));
        self.api.suspension(self, None).or(is_paused.then_some(Suspension::Paused))
    }

    fn paused_status_patch(&self, _: Timestamp) -> Option<Value> {
        let stored = &self.wire.status.conditions;
        let reason = self.api.why_paused(self, None).unwrap_or("spec.paused is true");
        let paused = conditions::paused(stored, self, self.schema(), reason);
        (paused != *stored).then(|| json!({"conditions": paused}))
    }

    fn last_rival_write(&self) -> Option<Timestamp> {
        // Whoever opens an availability gate may write under the same manager name.
        self.writers
            .cluster_api_status
            .filter(|_| spec_of(&self.wire).is_none_or(|spec| spec.availability_gates.is_none()))
    }
}

#[async_trait::async_trait]
impl WorkloadCluster for CapiCluster {
    fn cluster_kind(&self) -> &'static ClusterKind {
        &CLUSTER_KIND
    }

    fn connection(&self) -> Connection {
        self.api.workload_clusters.connection(self.key())
    }

    async fn check_support(&self) -> Result<(), Error> {
        self.wire.spec.as_ref().map_err(Clone::clone)?;
        if let Some(refusal) = spec_of(&self.wire).and_then(refusal) {
            return Err(refusal.into());
        }
        let Some((field, reference)) = self.reference(Part::ControlPlane) else { return Ok(()) };
        match self.external(field, reference).await {
            Ok(Some(object)) if MACHINE_TEMPLATE_FIELDS.iter().any(|at| !object.at(at).is_null()) => {
                Err(unsupported(field, &format!("{} {} is made of Machines, and so", reference.kind, reference.name))
                    .into())
            }
            Err(error) if !error.is_permanent() => Err(error),
            // The control plane's own condition reports a reference that cannot be followed.
            _ => Ok(()),
        }
    }

    async fn defaults_patch(&self) -> Option<Value> {
        let before = ManagedMetadata::of(self);
        let mut metadata = before.clone();
        metadata.add_finalizer(names::CLUSTER_FINALIZER);
        let stored = self.wire.spec.as_ref().ok()?;
        let mut completed = stored.clone();
        if let Some(spec) = completed.as_mut().filter(|_| self.schema() == CrdSchema::Both) {
            for reference in spec.infrastructure_ref.iter_mut().chain(&mut spec.control_plane_ref) {
                self.api.spell_both_ways(reference, &self.key().namespace).await;
            }
        }
        metadata.patch_with_spec(&before, stored, &completed)
    }

    async fn follow(&self, part: Part) -> Result<Option<PartStatus>, Error> {
        let Some((field, reference)) = self.reference(part) else { return Ok(None) };
        let kind = if part == Part::Infrastructure { INFRASTRUCTURE_READY } else { CONTROL_PLANE_AVAILABLE };
        let Some(object) = self.external(field, reference).await? else {
            let condition = providers::missing(kind, reference);
            return Ok(Some(PartStatus { is_initialized: false, condition, endpoint: None, failure_domains: None }));
        };
        self.adopt(&object).await.map_err(|error| error.at(field))?;

        let (is_initialized, condition) = if part == Part::Infrastructure {
            let is_provisioned = providers::is_ready(&object, "provisioned");
            (is_provisioned, providers::mirror(kind, &object, is_provisioned))
        } else {
            let is_ready = providers::is_ready(&object, "controlPlaneInitialized");
            let is_initialized = is_ready || *object.at("/status/initialized") == true;
            (is_initialized, providers::mirror_of(AVAILABLE, kind, &object, is_ready))
        };
        let field = |pointer| Some(object.at(pointer).clone()).filter(|value| !value.is_null());
        Ok(Some(PartStatus {
            is_initialized,
            condition,
            // A hosted control plane may give its endpoint before it is initialized, and need it back for that.
            endpoint: field("/spec/controlPlaneEndpoint").filter(|_| is_initialized || part == Part::ControlPlane),
            failure_domains: field("/status/failureDomains"),
        }))
    }

    fn endpoint_patch(&self, endpoint: &Value) -> Option<Value> {
        let own = spec_of(&self.wire).and_then(|spec| spec.control_plane_endpoint.as_ref()?.url());
        let given: Endpoint = machinist::api::read("", endpoint).ok()?;
        (own.is_none() && given.url().is_some()).then(|| json!({"spec": {"controlPlaneEndpoint": given}}))
    }

    async fn ensure_kubeconfig(&self, now: Timestamp) -> Result<Option<Timestamp>, Error> {
        let context = &self.api.context;
        let secrets = &context.classes.secrets;
        let key = kubeconfig_secret(self.key());
        let stored = secrets.get(&key);
        let is_anothers =
            stored.as_ref().is_some_and(|stored| stored.made_for.as_deref() != Some(&self.qualified_key().name));
        // A control plane's provider writes the kubeconfig itself.
        if is_anothers || self.reference(Part::ControlPlane).is_some() {
            return Ok(None);
        }
        let authority_key = key.sibling(&format!("{}{AUTHORITY_SUFFIX}", self.name()));
        let problem = |text: String| Error::from(Trouble::new(Reason::ReferenceNotFound, text));
        let Some(authority) = secrets.get(&authority_key) else {
            let remedy = format!("create the Secret {key} with a kubeconfig, or {authority_key} with the cluster's CA");
            return if stored.is_some() { Ok(None) } else { Err(problem(remedy)) };
        };
        let Some(server) = spec_of(&self.wire).and_then(|spec| spec.control_plane_endpoint.as_ref()?.url()) else {
            return Err(problem(
                "waiting for spec.controlPlaneEndpoint, which an infrastructure provider fills in".into(),
            ));
        };
        let data = authority.data(&context.control).await?;
        let part = |name| data.get(name).map(Vec::as_slice).unwrap_or_default();
        let kubeconfig = Kubeconfig { cluster_name: self.name(), server: &server, authority: part("tls.crt") };
        if let Some(stored) = &stored
            && let Some(text) = stored.data(&context.control).await?.get("value")
            && let Some(renewal) = kubeconfig.renewal_time(text).filter(|renewal| now < *renewal)
        {
            return Ok(Some(renewal));
        }

        let text =
            kubeconfig.issue(part("tls.key"), now).map_err(|why| problem(format!("Secret {authority_key}: {why}")))?;
        let renewal = kubeconfig.renewal_time(text.as_bytes());
        let secret = self.kubeconfig_secret(text);
        match stored {
            Some(stored) => secrets.patch(&stored, json!({"data": secret.data})).await?,
            None => secrets.create(&secret).await?,
        };
        Ok(renewal)
    }

    async fn delete(&self, part: Part) -> Result<Deletion, Error> {
        let Some((field, reference)) = self.reference(part) else { return Ok(Deletion::Done) };
        // What a provider has made outlives its CRD, so a part that was set up waits for the provider to come back.
        let status = &self.wire.status;
        let was_set_up = if part == Part::Infrastructure {
            status.has_infrastructure()
        } else {
            status.conditions.is(CONTROL_PLANE_INITIALIZED, "True")
        };
        let is_foreign = reference.ensure_within(field, &self.key().namespace).is_err();
        if is_foreign || (!was_set_up && !self.api.externals.is_installed(reference).await?) {
            return Ok(Deletion::Done);
        }
        match self.external(field, reference).await?.filter(|object| self.owns(object)) {
            None => Ok(Deletion::Done),
            Some(object) if object.object.metadata.deletion_timestamp.is_some() => Ok(Deletion::Awaited),
            Some(object) => self.api.externals.delete(&object).await.map(|()| Deletion::Requested),
        }
    }

    fn status_update(&self, report: &ClusterReport) -> StatusUpdate {
        cluster_status::update(self, report)
    }
}
