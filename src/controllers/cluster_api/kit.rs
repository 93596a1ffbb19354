//! All that it takes to make a Machine of a template, and cloning providers' templates.

use engine::Reason;
use engine::lifecycle::Trouble;
use kube::ResourceExt;
use kube::api::{DynamicObject, TypeMeta};
use machinist::api::cluster_api::{Blueprint, MachineSpec, Metadata, Reference, names};
use machinist::cluster::{Error, External, Key, patch};
use serde_json::json;

use super::Management;
use super::metadata::Marks;

/// A provider's template, ready to be cloned.
pub struct Mould {
    template: External,
    /// With the kind of its clones.
    blank: kube::api::ApiResource,
}

impl Mould {
    /// The template's own metadata is laid under the `marks`.
    pub fn clone_as(&self, name: &str, mut marks: Marks) -> External {
        let Self { template, blank } = self;
        let own: Metadata = serde_json::from_value(template.at("/spec/template/metadata").clone()).unwrap_or_default();
        marks.metadata.labels = own.labels.into_iter().chain(marks.metadata.labels).collect();
        marks.metadata.annotations = own.annotations.into_iter().chain(marks.metadata.annotations).collect();
        marks.annotate(names::CLONED_FROM_NAME, Some(template.object.name_any()));
        marks
            .annotate(names::CLONED_FROM_KIND, Some(format!("{}.{}", template.resource.kind, template.resource.group)));
        let spec = Some(template.at("/spec/template/spec")).filter(|spec| !spec.is_null());
        let object = DynamicObject {
            types: Some(TypeMeta { api_version: blank.api_version.clone(), kind: blank.kind.clone() }),
            metadata: marks.named(&template.object.namespace().unwrap_or_default(), name),
            data: spec.map_or(json!({}), |spec| json!({"spec": spec})),
        };
        External { resource: blank.clone(), object }
    }

    pub fn reference(&self, name: &str) -> Reference {
        let (api_version, kind) = (self.blank.api_version.clone(), self.blank.kind.clone());
        Reference {
            api_version,
            kind,
            name: name.into(),
            namespace: self.template.object.namespace(),
            ..Reference::default()
        }
    }
}

pub struct Kit {
    pub bootstrap: Option<Mould>,
    /// It has this, or else a blueprint.
    pub infrastructure: Option<Mould>,
    pub blueprint: Option<Blueprint>,
}

impl Kit {
    /// In the order in which they are cloned.
    pub fn moulds(&self) -> impl Iterator<Item = &Mould> {
        self.bootstrap.iter().chain(&self.infrastructure)
    }
}

fn missing(field: &str, kind: &str, key: &Key) -> Trouble {
    Trouble::new(Reason::ReferenceNotFound, format!("{field}: {kind} {key} does not exist"))
}

impl Management {
    /// Fails with the reason why no machine of this `template` could be made now.
    pub(super) async fn kit(&self, cluster: &Key, template: &MachineSpec) -> Result<Kit, Trouble> {
        let (classes, reference) = (&self.context.classes, &template.infrastructure_ref);
        let mut kit = Kit { bootstrap: None, infrastructure: None, blueprint: None };
        if reference.is_ours() {
            let blueprint = kit.blueprint.insert(self.blueprint(cluster, reference).await?);
            classes.check(&cluster.sibling(&blueprint.class)).await?;
            if let Some(secret) = template.bootstrap.data_secret() {
                classes.user_data(&cluster.sibling(secret)).await?;
            }
        } else if self.has_cluster(cluster).await? {
            kit.infrastructure = Some(self.mould("infrastructureRef", cluster, reference).await?);
        } else {
            return Err(missing("clusterName", "Cluster", cluster));
        }
        if let Some(config) = &template.bootstrap.config_ref {
            kit.bootstrap = Some(self.mould("bootstrap.configRef", cluster, config).await?);
        }
        Ok(kit)
    }

    /// Unreadable is not absent, and what is decided here is decided for good.
    pub(super) async fn has_cluster(&self, cluster: &Key) -> Result<bool, Error> {
        Ok(self.clusters.get(cluster).is_some() || self.clusters.refresh(cluster).await?.is_some())
    }

    pub(super) async fn blueprint(&self, cluster: &Key, reference: &Reference) -> Result<Blueprint, Trouble> {
        let key = cluster.sibling(&reference.name);
        let template = match self.templates.get(&key) {
            None => self.templates.refresh(&key).await?,
            cached => cached,
        };
        let template = template.ok_or_else(|| missing("infrastructureRef", "MachineTemplate", &key))?;
        let invalid = |invalid| Trouble::new(Reason::BadClass, format!("MachineTemplate {}: {invalid}", key.name));
        let spec = &template.spec.as_ref().map_err(invalid)?.template.spec;
        let node_template = spec.node_template.clone().unwrap_or_default();
        Ok(Blueprint {
            class: spec.class_name().into(),
            node_template,
            joins_target: !self.has_cluster(cluster).await?,
        })
    }

    pub(super) async fn mould(&self, field: &str, cluster: &Key, reference: &Reference) -> Result<Mould, Trouble> {
        let template = self.externals.get(&cluster.namespace, reference).await?;
        let template = template.ok_or_else(|| missing(field, &reference.kind, &cluster.sibling(&reference.name)))?;
        let clone = Reference {
            api_version: template.resource.api_version.clone(),
            kind: reference.cloned_kind().into(),
            ..reference.clone()
        };
        let mut blank = self.externals.resolve(&clone).await?;
        // Its fields are those of the template's version.
        (blank.api_version, blank.version) = (clone.api_version, template.resource.version.clone());

        // `clusterctl move` finds a template by this owner. One that we may only read works all the same.
        let (before, owner) = (Marks::of_external(&template.object.metadata), self.cluster_as_owner(cluster));
        let mut marks = before.clone();
        marks.place(&cluster.name, owner);
        marks.metadata = before.metadata.clone();
        if let Some(patch) = patch::between(&before.beside(&()), &marks.beside(&()))
            && let Err(error) = self.externals.patch(&template, patch).await
        {
            tracing::debug!("{error}");
        }
        Ok(Mould { template, blank })
    }

    /// Finds out whether the clones would be refused, and makes none.
    pub(super) async fn try_out(&self, kit: &Kit, name: &str, marks: &Marks) -> Result<(), Error> {
        for mould in kit.moulds() {
            match self.externals.create(&mould.clone_as(name, marks.clone()), true).await {
                Err(error) if !error.is_already_exists() => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}
