//! Resolving the templates that a machine's spec refers to, and cloning those of providers.

use engine::Reason;
use engine::autoscale::template::NodeTemplate;
use engine::lifecycle::Trouble;
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, TypeMeta};
use machinist::api::cluster_api::{Blueprint, MachineSpec, Metadata, Reference, names};
use machinist::api::labels::{ARCHITECTURE, OS};
use machinist::api::resources;
use machinist::cluster::{Error, External, Key};
use serde_json::json;

use super::ClusterApi;
use super::metadata::ManagedMetadata;

fn not_found(field: &str, kind: &str, key: &Key) -> Error {
    Trouble::new(Reason::ReferenceNotFound, format!("{field}: {kind} {key} does not exist")).into()
}

/// Returns what an infrastructure provider says, in the status of its `template`, of a Node that is made from that.
pub fn reported_node(template: &External) -> NodeTemplate {
    let platform = [(ARCHITECTURE, "/status/nodeInfo/architecture"), (OS, "/status/nodeInfo/operatingSystem")];
    let labels = platform.into_iter().filter_map(|(key, field)| Some((key.into(), template.text(&[field])?.into())));
    NodeTemplate {
        capacity: resources(&serde_json::from_value(template.at("/status/capacity").clone()).unwrap_or_default()),
        labels: labels.collect(),
        ..NodeTemplate::default()
    }
}

/// A provider's template, ready to be cloned.
pub struct ExternalTemplate {
    pub template: External,
    clone_kind: ApiResource,
}

impl ExternalTemplate {
    /// Reads the template that the `field` of an object in this `cluster` refers to.
    pub async fn get(api: &ClusterApi, field: &str, cluster: &Key, reference: &Reference) -> Result<Self, Error> {
        let clone = Reference { kind: reference.cloned_kind().into(), ..reference.clone() };
        let kinds = async { Ok((api.externals.resolve(reference).await?, api.externals.resolve(&clone).await?)) };
        let (kind, clone_kind) = kinds.await.map_err(|error: Error| error.at(field))?;
        // A clone's fields are those of the template's version, whichever version is the newest.
        let clone_kind =
            ApiResource { api_version: kind.api_version.clone(), version: kind.version.clone(), ..clone_kind };
        Self::get_as(api, field, cluster, &reference.name, [kind, clone_kind]).await
    }

    /// Like [`Self::get`], for the template with this `name` whose kind, and whose clones' kind, are known.
    pub async fn get_as(
        api: &ClusterApi,
        field: &str,
        cluster: &Key,
        name: &str,
        [kind, clone_kind]: [ApiResource; 2],
    ) -> Result<Self, Error> {
        let key = cluster.sibling(name);
        let template = api.externals.get_as(kind.clone(), &key).await.map_err(|error| error.at(field))?;
        let template = template.ok_or_else(|| not_found(field, &kind.kind, &key))?;

        // `clusterctl move` finds a template by this owner. A template that we may only read works all the same.
        let before = ManagedMetadata::of_external(&template.object.metadata);
        let mut metadata = before.clone();
        metadata.own_by_cluster(api.cluster_as_owner(cluster));
        if let Some(patch) = metadata.patch_from(&before)
            && let Err(error) = api.externals.patch(&template, patch).await
        {
            tracing::debug!("{error}");
        }
        Ok(Self { template, clone_kind })
    }

    /// Returns a clone with this `name`. The given `metadata` wins over the template's own.
    pub fn clone_as(&self, name: &str, mut metadata: ManagedMetadata) -> External {
        let Self { template, clone_kind } = self;
        let mut entries: Metadata =
            serde_json::from_value(template.at("/spec/template/metadata").clone()).unwrap_or_default();
        entries.labels.append(&mut metadata.entries.labels);
        entries.annotations.append(&mut metadata.entries.annotations);
        metadata.entries = entries;
        metadata.annotate(names::CLONED_FROM_NAME, Some(template.object.name_any()));
        metadata
            .annotate(names::CLONED_FROM_KIND, Some(format!("{}.{}", template.resource.kind, template.resource.group)));
        let spec = template.at("/spec/template/spec");
        let object = DynamicObject {
            types: Some(TypeMeta { api_version: clone_kind.api_version.clone(), kind: clone_kind.kind.clone() }),
            metadata: metadata.into_object_meta(&template.object.namespace().unwrap_or_default(), name),
            data: if spec.is_null() { json!({}) } else { json!({"spec": spec}) },
        };
        External { resource: clone_kind.clone(), object }
    }

    /// The reference has the fields of both versions, and a CRD prunes those that it lacks.
    pub fn reference_to_clone(&self, name: &str) -> Reference {
        Reference {
            api_version: self.clone_kind.api_version.clone(),
            namespace: self.template.object.namespace(),
            ..Reference::new(&self.clone_kind.group, &self.clone_kind.kind, name)
        }
    }

    /// Finds out whether the API server would refuse a clone, and makes none.
    pub async fn dry_run(&self, api: &ClusterApi, name: &str, metadata: &ManagedMetadata) -> Result<(), Error> {
        match api.externals.create(&self.clone_as(name, metadata.clone()), true).await {
            Err(error) if error.is_already_exists() => Ok(()),
            outcome => outcome,
        }
    }
}

/// All that it takes to make a Machine of a spec.
pub struct ResolvedTemplates {
    pub bootstrap: Option<ExternalTemplate>,
    /// There is either this or a `blueprint`.
    pub infrastructure: Option<ExternalTemplate>,
    pub blueprint: Option<Blueprint>,
}

impl ResolvedTemplates {
    /// Fails with the reason why no machine of this `spec` could be made now.
    pub async fn get(api: &ClusterApi, cluster: &Key, spec: &MachineSpec) -> Result<Self, Error> {
        let classes = &api.context.classes;
        let reference = &spec.infrastructure_ref;
        let mut resolved = Self { bootstrap: None, infrastructure: None, blueprint: None };
        if reference.is_ours() {
            let blueprint = blueprint(api, cluster, reference).await?;
            classes.check(&cluster.sibling(&blueprint.class)).await?;
            if let Some(secret) = spec.bootstrap.data_secret() {
                classes.user_data(&cluster.sibling(secret)).await?;
            }
            resolved.blueprint = Some(blueprint);
        } else if api.has_cluster(cluster).await? {
            resolved.infrastructure = Some(ExternalTemplate::get(api, "infrastructureRef", cluster, reference).await?);
        } else {
            return Err(not_found("clusterName", "Cluster", cluster));
        }
        if let Some(config) = &spec.bootstrap.config_ref {
            resolved.bootstrap = Some(ExternalTemplate::get(api, "bootstrap.configRef", cluster, config).await?);
        }
        Ok(resolved)
    }

    /// Returns the providers' templates in the order in which they are cloned, each with the reason to report if
    /// cloning it fails.
    pub fn externals(&self) -> Vec<(&ExternalTemplate, Reason)> {
        let bootstrap = self.bootstrap.iter().map(|template| (template, Reason::BootstrapTemplateCloningFailed));
        let infrastructure =
            self.infrastructure.iter().map(|template| (template, Reason::InfrastructureTemplateCloningFailed));
        bootstrap.chain(infrastructure).collect()
    }
}

/// Returns what a Machine records of the MachineTemplate that it refers to, so that it outlives that template.
pub async fn blueprint(api: &ClusterApi, cluster: &Key, reference: &Reference) -> Result<Blueprint, Error> {
    let key = cluster.sibling(&reference.name);
    let template = api
        .templates
        .get_or_refresh(&key)
        .await?
        .ok_or_else(|| not_found("infrastructureRef", "MachineTemplate", &key))?;
    let unreadable = |invalid| Trouble::new(Reason::BadClass, format!("MachineTemplate {}: {invalid}", key.name));
    let spec = &template.spec.as_ref().map_err(unreadable)?.template.spec;
    Ok(Blueprint {
        class: spec.class_name().into(),
        node_template: spec.node_template.clone().unwrap_or_default(),
        joins_target: !api.has_cluster(cluster).await?,
    })
}
