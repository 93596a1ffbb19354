//! A MachineSet's spec, and the Machines and providers' objects that it makes.

use engine::Reason;
use engine::lifecycle::Trouble;
use engine::rollout::naming;
use engine::rollout::replica::DeletePolicy;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use machinist::api::cluster_api::{self as wire, MachineSpec, Metadata, Naming, names};
use machinist::api::labels::Selector;
use machinist::api::names::MAX_SIZE;
use machinist::api::state::PoolState;
use machinist::api::{Invalid, names as own};
use machinist::cluster::{Error, External, Key};
use serde_json::{Value, json};

use super::metadata::ManagedMetadata;
use super::templates::{ExternalTemplate, ResolvedTemplates};
use super::{CapiDeployment, CapiMachine, CapiSet, set_status};
use crate::fleet::deployment::{MachineFactory, MachinePatches, MachineSet, Scalable, SetReport, SetSpec};
use crate::fleet::{Object, StatusUpdate, Suspension};

impl CapiSet {
    fn cluster(&self) -> Option<Key> {
        Some(self.key().sibling(&self.wire.spec.as_ref().ok()?.cluster_name))
    }

    /// Returns the labels and annotations that the set propagates to its Machines.
    fn propagated(&self, spec: &wire::SetSpec) -> Metadata {
        let mut metadata = spec.template.metadata.clone();
        metadata.labels.insert(names::SET_NAME.into(), names::label_value(self.name()));
        if let Some(deployment) = self.labels.get(names::DEPLOYMENT_NAME) {
            metadata.labels.insert(names::DEPLOYMENT_NAME.into(), deployment.clone());
        }
        metadata
    }
}

impl Object for CapiSet {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        self.api.suspension(self, self.cluster().as_ref())
    }

    fn paused_status_patch(&self, _: Timestamp) -> Option<Value> {
        self.api.paused_patch(self, self.cluster().as_ref(), &self.wire.status.conditions)
    }

    fn last_rival_write(&self) -> Option<Timestamp> {
        self.writers.cluster_api_status
    }
}

impl Scalable for CapiSet {
    fn state(&self) -> &PoolState {
        &self.wire.state
    }

    fn selector(&self) -> Option<&Selector> {
        Some(&self.wire.spec.as_ref().ok()?.selector)
    }

    fn replicas(&self) -> Option<u32> {
        self.wire.spec.as_ref().ok()?.replicas
    }

    fn default_replicas(&self, formerly: Option<u32>) -> Result<u32, Invalid> {
        wire::default_replicas(&self.annotations, formerly)
    }

    fn defaults_patch(&self) -> Result<Option<Value>, Invalid> {
        let old_spec = self.wire.spec.as_ref().map_err(Clone::clone)?;
        let cluster = self.key().sibling(&old_spec.cluster_name);
        let mut spec = old_spec.clone();
        let name_label = (names::SET_NAME, self.name());
        spec.template.complete(&mut spec.selector, &cluster.name, name_label, self.annotation(MAX_SIZE).is_some());
        spec.template.ensure_usable(&spec.selector, name_label, &cluster.namespace)?;

        let before = ManagedMetadata::of(self);
        let mut metadata = before.clone();
        metadata.label_with_cluster(&cluster.name);
        metadata.own_by_cluster(self.api.cluster_as_owner(&cluster));
        metadata.add_finalizer(names::SET_FINALIZER);
        Ok(metadata.patch_with_spec(&before, old_spec, &spec))
    }

    fn template_identity(&self) -> Option<String> {
        Some(self.wire.spec.as_ref().ok()?.template.spec.identity())
    }

    fn template(&self) -> Value {
        let Ok(spec) = &self.wire.spec else { return Value::Null };
        let deployment = self
            .api
            .deployments
            .controller_of(self)
            .map(|deployment| CapiDeployment::new(deployment, &self.api).template());
        let mut template = spec.template.clone();
        // The manager adds these two labels to a set's template, unless the deployment's has them itself.
        for label in [names::TEMPLATE_HASH, names::DEPLOYMENT_NAME] {
            match deployment.as_ref().and_then(|template| template["metadata"]["labels"][label].as_str()) {
                Some(value) => template.metadata.labels.insert(label.into(), value.into()),
                None => template.metadata.labels.remove(label),
            };
        }
        json!(template)
    }
}

#[async_trait::async_trait]
impl MachineSet for CapiSet {
    fn spec(&self) -> SetSpec<'_> {
        let spec = self.wire.spec.as_ref().ok();
        SetSpec {
            template_labels: spec.map(|spec| &spec.template.metadata.labels),
            min_ready: spec.map(wire::SetSpec::min_ready).unwrap_or_default(),
            delete_policy: match spec.map(wire::SetSpec::deletion_order).unwrap_or_default() {
                wire::DeletePolicy::Random => DeletePolicy::Any,
                wire::DeletePolicy::Newest => DeletePolicy::Newest,
                wire::DeletePolicy::Oldest => DeletePolicy::Oldest,
            },
            precedence: self.replicas().unwrap_or(0),
            is_replaced: false,
            is_updated_in_place: false,
            may_create: self.annotation(names::DISABLE_CREATE).is_none(),
            auto_preserve_max: 0,
        }
    }

    fn last_count(&self) -> (Option<i64>, u32) {
        (self.wire.status.observed_generation, self.wire.status.replicas.unwrap_or(0))
    }

    fn machine_name(&self, ordinal: u64) -> String {
        if let Ok(spec) = &self.wire.spec
            && let Some(template) = spec.name_template()
        {
            let render = |random: &str| Naming::render(template, &spec.cluster_name, self.name(), random);
            return naming::machine_name_by(render, &self.id.uid, ordinal);
        }
        naming::machine_name(self.name(), &self.id.uid, ordinal)
    }

    async fn machine_factory(&self) -> Result<Box<dyn MachineFactory + '_>, Trouble> {
        let spec = self.wire.spec.as_ref().map_err(Clone::clone)?;
        let templates =
            ResolvedTemplates::get(&self.api, &self.key().sibling(&spec.cluster_name), &spec.template.spec).await?;
        Ok(Box::new(Factory { set: self, spec, templates }))
    }

    /// A machine that is being deleted gets only the timeouts.
    fn machine_patches(&self) -> Box<MachinePatches<'_>> {
        let Ok(spec) = &self.wire.spec else { return Box::new(|_| None) };
        let propagated = self.propagated(spec);
        Box::new(move |machine| {
            let old_spec = CapiMachine::from_model(machine).readable_spec().ok()?;
            let before = ManagedMetadata::of(machine);
            let mut metadata = before.clone();
            let mut new_spec = old_spec.clone();
            if machine.deleted {
                new_spec.follow_timeouts(&spec.template.spec);
            } else {
                new_spec.follow(&spec.template.spec);
                metadata.receive(&propagated);
            }
            metadata.patch_with_spec(&before, old_spec, &new_spec)
        })
    }

    fn status_update(&self, report: &SetReport, _: Timestamp) -> StatusUpdate {
        set_status::update(self, report)
    }
}

struct Factory<'a> {
    set: &'a CapiSet,
    spec: &'a wire::SetSpec,
    templates: ResolvedTemplates,
}

#[async_trait::async_trait]
impl MachineFactory for Factory<'_> {
    async fn create(&self, name: String, ordinal: u64) -> Result<(), Error> {
        let api = &self.set.api;
        let metadata = self.clone_metadata();
        for (template, reason) in self.templates.externals() {
            template.dry_run(api, &name, &metadata).await.map_err(|error| error.with_reason(reason))?;
        }
        let outcome = self.create_clones_and_machine(&name, ordinal, &metadata).await;
        // After any other failure the same name is tried again, and so the clones that are left get used.
        if outcome.as_ref().is_err_and(Error::is_permanent) {
            for (template, _) in self.templates.externals() {
                if let Ok(Some(clone)) = self.unused_clone(template, &name).await {
                    api.externals.delete(&clone).await?;
                }
            }
        }
        outcome
    }
}

impl Factory<'_> {
    /// The set owns a clone until the Machine takes it over.
    fn clone_metadata(&self) -> ManagedMetadata {
        let mut metadata = ManagedMetadata::for_child(self.set, &self.set.propagated(self.spec));
        metadata.owners = vec![OwnerReference { controller: None, ..self.set.as_controller() }];
        metadata
    }

    fn new_machine(&self, name: &str, ordinal: u64) -> wire::Machine {
        let mut metadata = ManagedMetadata::for_child(self.set, &self.set.propagated(self.spec));
        metadata.add_finalizer(names::MACHINE_FINALIZER);
        metadata.annotate(own::ORDINAL, Some(ordinal.to_string()));
        metadata.annotate(own::BLUEPRINT, self.templates.blueprint.as_ref().map(ToString::to_string));

        let template = &self.spec.template.spec;
        let mut spec = MachineSpec {
            cluster_name: self.spec.cluster_name.clone(),
            version: template.full_version(),
            provider_id: None,
            ..template.clone()
        };
        spec.bootstrap.config_ref = self.templates.bootstrap.as_ref().map(|template| template.reference_to_clone(name));
        if let Some(template) = &self.templates.infrastructure {
            spec.infrastructure_ref = template.reference_to_clone(name);
        }
        wire::Machine { metadata: metadata.into_object_meta(&self.set.key().namespace, name), spec, status: None }
    }

    async fn create_clones_and_machine(
        &self,
        name: &str,
        ordinal: u64,
        metadata: &ManagedMetadata,
    ) -> Result<(), Error> {
        let api = &self.set.api;
        for (template, reason) in self.templates.externals() {
            match api.externals.create(&template.clone_as(name, metadata.clone()), false).await {
                Err(error) if error.is_already_exists() && self.unused_clone(template, name).await?.is_some() => {}
                outcome => outcome.map_err(|error| error.with_reason(reason))?,
            }
        }
        let created = api.machines.create_in_spoken_version(&self.new_machine(name, ordinal)).await;
        created.map(drop).map_err(|error| error.with_reason(Reason::MachineCreationFailed))
    }

    /// Returns the clone of this name, if the set has made it and no Machine has taken it over.
    async fn unused_clone(&self, template: &ExternalTemplate, name: &str) -> Result<Option<External>, Error> {
        let clone = self.set.api.externals.get(&self.set.key().namespace, &template.reference_to_clone(name)).await?;
        Ok(clone.filter(|clone| {
            let is_the_sets = clone.object.owner_references().iter().any(|owner| *owner.uid == *self.set.id.uid);
            is_the_sets && clone.object.metadata.deletion_timestamp.is_none()
        }))
    }
}
