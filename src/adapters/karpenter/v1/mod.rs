//! `karpenter.sh/v1`: NodePools and their NodeClaims, with NodeClasses and NodeOverlays.

mod claim;
mod claim_status;
mod class;
mod events;
mod metrics;
mod pool;
mod pool_status;

use std::collections::HashMap;
use std::sync::Arc;

use engine::Reason;
use engine::disrupt::Spelling;
use engine::lifecycle::Trouble;
use kube::Resource;
use machinist::api::KubeletConfiguration;
use machinist::api::condition::READY;
use machinist::api::crds::Api;
use machinist::api::karpenter::{names, v1 as wire};
use machinist::api::names::ADOPTS;
use machinist::cluster::events::Recorder;
use machinist::cluster::kinds::Pod;
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Cache, Cached, Error, Identity, Key, Stored, Subscribers};
use parking_lot::Mutex;

use crate::fleet::machine::{Machine, MachineKind};
use crate::fleet::snapshot::Scheduling;
use crate::fleet::{Adapted, Adapter, Affected, Context, PoolEvents, PoolKind, ServedApi, Target};

type Claim = Adapted<Stored<wire::NodeClaim>, NodePools>;
type Pool = Adapted<Stored<wire::NodePool>, NodePools>;
type Class = Adapted<Stored<wire::NodeClass>, NodePools>;
type Overlay = Adapted<Stored<wire::NodeOverlay>, NodePools>;

static MACHINE_KIND: MachineKind = MachineKind {
    loop_name: "nodeclaim",
    is_namespaced: false,
    finalizer: names::FINALIZER,
    node_finalizer: names::FINALIZER,
    crds: &["nodeclaims.karpenter.sh", "nodepools.karpenter.sh"],
    has_driver_state_field: false,
    rival_controller: None,
};

static POOL_KIND: PoolKind = PoolKind {
    spelling: Spelling::NODE_POOL,

    default_labels: &[],
    is_well_known_label: wire::is_well_known,
    has_size_labels: true,
    events: PoolEvents {
        terminating: "DisruptionTerminating",
        blocked: "DisruptionBlocked",
        undone: "DisruptionUndone",
        unsatisfiable: "NoCompatibleInstanceTypes",
    },
};

pub struct NodePools {
    context: Arc<Context>,
    target: Arc<Target>,
    /// Records events in the target cluster.
    target_events: Recorder,
    claims: Arc<Cache<Stored<wire::NodeClaim>>>,
    pub pools: Arc<Cache<Stored<wire::NodePool>>>,
    pub classes: Arc<Cache<Stored<wire::NodeClass>>>,
    pub overlays: Arc<Cache<Stored<wire::NodeOverlay>>>,
    /// How the last launch of each pool has ended, by the pool's name, until the pool's status says so.
    registrations: Mutex<HashMap<String, Result<(), String>>>,
}

impl NodePools {
    pub async fn start(context: &Arc<Context>, scheduling: &Scheduling) -> Result<Arc<Self>, Error> {
        let control = &context.control;
        let (pools, overlays) = tokio::try_join!(
            Cache::start(control, &[]),
            // Karpenter's CRDs had no NodeOverlay at first.
            Cache::start_as(control, &[], true),
        )?;
        Ok(Arc::new(Self {
            context: context.clone(),
            target: scheduling.target.clone(),
            target_events: scheduling.events.clone(),
            claims: context.classes.node_claims.clone(),
            pools,
            classes: context.classes.node_classes.clone(),
            overlays,
            registrations: Mutex::default(),
        }))
    }

    pub fn served_api(self: &Arc<Self>) -> ServedApi {
        let claims = Claim::view(&self.claims, self, |claim| claim as _);
        ServedApi {
            provisioners: Some(Pool::view(&self.pools, self, |pool| pool as _)),
            node_classes: Some(Class::view(&self.classes, self, |class| class as _)),
            overlays: Some(Overlay::view(&self.overlays, self, |overlay| overlay as _)),
            ..ServedApi::new(Api::NodePool, &self.context, self.clone(), &MACHINE_KIND, claims)
        }
    }

    /// Reads a claim that is not stored, for a preview.
    pub fn read_claim(self: &Arc<Self>, claim: &serde_json::Value) -> Option<Arc<dyn Machine>> {
        let wire: <Stored<wire::NodeClaim> as Cached>::Wire = machinist::api::read("", claim).ok()?;
        let stored = Stored::from_wire(Identity::of(wire.meta()), wire);
        Some(Arc::new(Claim::new(Arc::new(stored), self)))
    }

    /// Returns the pool that takes over the Machines of the Provisioner with this name.
    pub(super) fn adopter_of(&self, provisioner: &str) -> Option<Arc<Stored<wire::NodePool>>> {
        let usable = self.pools.all().into_iter().filter(|pool| !pool.deleted && !pool.is_foreign && pool.spec.is_ok());
        usable.filter(|pool| pool.annotation(ADOPTS) == Some(provisioner)).min_by_key(|pool| pool.key().clone())
    }

    /// Whether the claim with this key was a Machine before.
    pub(super) fn has_adopted(&self, key: &Key) -> bool {
        self.claims.get(key).is_some_and(|claim| claim.state.adopted.is_some())
    }

    /// Returns the [`Self::vm_class`] and the kubelet's settings of a NodeClass that new machines can be made of.
    fn resolve_class(&self, name: &str) -> Result<(Key, KubeletConfiguration), Trouble> {
        let trouble = |reason, problem: &str| Trouble::new(reason, format!("NodeClass {name}{problem}"));
        let class = self.classes.get(&Key::global(name));
        let class = class.ok_or_else(|| trouble(Reason::NodeClassNotFound, " does not exist"))?;
        if class.deleted {
            return Err(trouble(Reason::NodeClassTerminating, " is being deleted"));
        }
        let spec = class.spec.as_ref().map_err(|invalid| trouble(Reason::InvalidSpec, &format!(": {invalid}")))?;
        Ok((self.vm_class(name, spec), spec.kubelet.clone().unwrap_or_default()))
    }

    /// Returns the key of the class that makes a NodeClass's VMs: its MachineClass, or else the NodeClass itself.
    fn vm_class(&self, name: &str, spec: &wire::NodeClassSpec) -> Key {
        let Some(wire::MachineClassRef { namespace, name }) = &spec.machine_class_ref else { return Key::global(name) };
        Key::new(namespace.as_ref().unwrap_or(&self.context.settings.default_class_namespace), name)
    }

    /// Whether the claim is this manager's, as opposed to another manager's or another Karpenter's.
    fn serves(&self, claim: &Stored<wire::NodeClaim>) -> bool {
        let class = match (&claim.state.launch, &claim.spec) {
            (Some(launch), _) => Some(launch.class_key()),
            (None, Ok(spec)) => self.proven_vm_class(&spec.node_class_ref.name),
            (None, Err(_)) => None,
        };
        !claim.is_foreign && class.is_none_or(|class| self.context.classes.serves(&class) || self.is_unserved(&class))
    }

    /// Whether the `class` is a NodeClass that an edit has moved to no manager's namespace. Its claims are not abandoned,
    /// so that they show why they are held.
    fn is_unserved(&self, class: &Key) -> bool {
        let ready = |class: &Stored<wire::NodeClass>| {
            Some(Reason::stored(class.status.conditions.get(READY)?.reason_and_message().0))
        };
        self.classes.get(class).is_some_and(|class| ready(&class) == Some(Reason::NamespaceNotServed))
    }

    /// Returns the [`Self::vm_class`] of a NodeClass, once some manager has found that Ready.
    fn proven_vm_class(&self, name: &str) -> Option<Key> {
        let class = self.classes.get(&Key::global(name)).filter(|class| class.status.instance_type_count.is_some())?;
        Some(self.vm_class(name, class.spec.as_ref().ok()?))
    }
}

#[async_trait::async_trait]
impl Adapter for NodePools {
    fn watch_references(self: Arc<Self>, _: &Arc<Subscribers<Affected>>) {
        let context = self.context.clone();
        self.classes.subscribe(move |change| {
            if change.affects(|class| (&class.id.uid, class.generation, class.deleted)) {
                context.catalogues.announce_change();
            }
        });
        let context = self.context.clone();
        self.overlays.subscribe(move |change| {
            if change.affects(|overlay| overlay.intent()) {
                context.catalogues.announce_change();
            }
        });
        pool_status::watch_registrations(&self);
        events::watch(&self);
        METRICS.collect_unprefixed(metrics::Exporter::start(&self));
    }

    fn report_eviction(&self, machine: &dyn Machine, pod: &Pod, is_forced: bool) {
        events::report_eviction(self, machine, pod, is_forced);
    }

    async fn catch_up(&self) -> Result<(), Error> {
        self.overlays.catch_up().await
    }
}
