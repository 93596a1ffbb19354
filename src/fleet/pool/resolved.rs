//! From a Provisioner, or a machine that was written by hand, to the pool that the scheduler launches from.

use std::collections::HashMap;
use std::sync::Arc;

use engine::autoscale::template::is_measured;
use engine::lessons::Lessons;
use engine::lifecycle::Trouble;
use engine::lifecycle::node::SETTLE_TIME;
use engine::schedule::resources::NODES;
use engine::schedule::selection::Requirement;
use engine::schedule::{self, InstanceType, Pool, Resources, Unschedulable, estimate, overlay, size_labels};
use engine::time::after;
use engine::{Explanation, Reason};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::labels::{ALIASES, Labels, ZONE};
use machinist::api::names::{CAPACITY_TYPE, INITIALIZED, REGISTERED};
use machinist::api::state::{Launch, ObservedAllocatable};
use machinist::api::{KubeletConfiguration, quantities, resources};
use machinist::cloud::catalogue::{Catalogue, NotReady};

use serde_json::json;
use sha2::{Digest, Sha256};

use super::{OfferingId, Provisioner, ProvisionerSpec, adoptees, drift, usage};
use crate::fleet::machine::Machine;
use crate::fleet::machine::NodeSpec;
use crate::fleet::{Context, Fleet, Learner, ServedApi};

/// A pool for the scheduler, with what a machine from it has to record.
pub struct ResolvedPool {
    pub pool: Pool,
    pub catalogue: Arc<Catalogue>,
    /// See [`Launch::setup`].
    pub setup: String,
    pub overlaid: overlay::Outcome,
    /// See [`Launch::kubelet`].
    kubelet: Option<Box<KubeletConfiguration>>,
}

impl ResolvedPool {
    /// Returns the instance types of the `catalogue` as they would be with this `spec`, and under the API's overlays.
    pub fn new(api: &ServedApi, catalogue: Arc<Catalogue>, spec: &NodeSpec, own_labels: &Labels) -> Self {
        let mut all = spec.requirements.clone();
        all.extend(spec.labels.iter().map(|(key, value)| Requirement::equal(key, value)));
        for (key, value) in spec.kind.default_labels {
            if all.iter().all(|requirement| requirement.key != *key) {
                all.push(Requirement::equal(key, value));
            }
        }
        let overlays = api.overlays.iter().flat_map(|overlays| overlays.all()).filter(|each| !each.deleted);
        let overlays = overlays.filter_map(|each| each.overlay().ok()).collect_vec();

        let is_size = |key: &str| spec.kind.has_size_labels && size_labels::is_one(key);
        let mentioned = all.iter().chain(overlays.iter().flat_map(|overlay| &overlay.requirements));
        let sizes = mentioned.map(|requirement| requirement.key.as_str()).filter(|key| is_size(key)).collect_vec();
        let kubelet = spec.kubelet.completed();
        let mut types = catalogue.types.clone();
        for instance_type in &mut types {
            instance_type.allocatable = kubelet.allocatable(&instance_type.allocatable);
            for (key, value) in size_labels::of(sizes.iter().copied(), &instance_type.capacity) {
                instance_type.labels.entry(key).or_insert(value);
            }
        }

        let is_of_types = |key: &str| {
            (spec.kind.is_well_known_label)(key)
                || is_size(key)
                || types.iter().any(|instance_type: &InstanceType| instance_type.labels.contains_key(key))
        };
        let is_given = |key: &str| is_of_types(key) || spec.labels.contains_key(key);
        let (requirements, choices) = all.into_iter().partition(|requirement| is_given(&requirement.key));
        // A label that this cloud's types lack is the pool's own, and leaves no choice of types to keep open.
        let min_values = spec.min_values.iter().filter(|rule| is_of_types(&rule.key)).cloned().collect();
        let labels = spec.labels.clone().into_iter().chain(own_labels.clone()).collect();
        let quotas = api.context.catalogues.quotas.current(&catalogue.quotas);
        let mut pool = Pool { labels, requirements, choices, quotas, min_values, types, ..Pool::default() };
        Self {
            overlaid: overlay::apply(&overlays, &mut pool),
            setup: hex::encode(&Sha256::digest(json!([catalogue.class_hash, spec.kubelet]).to_string())[..8]),
            kubelet: Launch::kubelet_record(&spec.kubelet).filter(|_| spec.kind.spelling.has_node_class),
            pool,
            catalogue,
        }
    }

    /// Like [`Self::of_spec`], for a caller that has no other use for the spec.
    pub fn of(api: &ServedApi, provisioner: &dyn Provisioner, now: Timestamp) -> Result<Self, NotReady> {
        Self::of_spec(api, provisioner, &provisioner.spec().map_err(Clone::clone)?, now)
    }

    /// Returns the Provisioner's pool as its spec and its class give it, before anything is learned from its machines.
    pub fn of_spec(
        api: &ServedApi,
        provisioner: &dyn Provisioner,
        spec: &ProvisionerSpec,
        now: Timestamp,
    ) -> Result<Self, NotReady> {
        provisioner.size_schedule(spec)?;
        let class = spec.class.clone().and_then(|class| provisioner.ensure_usable().map(|()| class));
        let catalogue = api.context.catalogues.get(&class.map_err(NotReady::Broken)?, now)?;
        let resolved = Self::new(api, catalogue, &spec.node, &spec.own_labels);
        let Some(why) = resolved.pool.contradiction() else { return Ok(resolved) };
        let message = format!("{}.requirements: {why}", spec.node.kind.spelling.node_spec);
        Err(NotReady::Broken(Trouble::new(Reason::Unsatisfiable, message)))
    }

    /// Returns the offering with these indexes in the pool.
    pub fn offering(&self, instance_type: usize, offering: usize) -> OfferingId {
        let instance_type = &self.pool.types[instance_type];
        let offering = &instance_type.offerings[offering];
        let label = |key| offering.labels.get(key).cloned().unwrap_or_default();
        OfferingId {
            class: self.catalogue.class.clone(),
            class_hash: self.catalogue.class_hash.clone(),
            instance_type: instance_type.name.clone(),
            zone: label(ZONE),
            capacity_type: label(CAPACITY_TYPE),
            reservation_id: offering.reservation.as_ref().map(|reservation| reservation.id.to_string()),
        }
    }

    pub fn exclude_unavailable(&mut self, context: &Context, now: Timestamp) {
        let unavailable = context.unavailable_offerings.of(&self.catalogue, now);
        if unavailable.offerings.is_empty() {
            return;
        }
        for instance_type in 0..self.pool.types.len() {
            for offering in 0..self.pool.types[instance_type].offerings.len() {
                let is_unavailable = unavailable.is_class_paused
                    || unavailable.offerings.contains(&self.offering(instance_type, offering));
                self.pool.types[instance_type].offerings[offering].available &= !is_unavailable;
            }
        }
    }

    /// Leaves the pool only what the `limits` allow beyond what is `used`.
    pub fn limit(&mut self, limits: &Resources, used: &Resources) {
        self.pool.headroom = limits.clone();
        self.pool.headroom.spend(used, 1);
        for instance_type in &mut self.pool.types {
            instance_type.capacity.set(NODES, 1000);
        }
    }

    /// Leaves each capacity reservation only the room that the `fleet`'s machines have not taken.
    pub fn spend_reservations(&mut self, fleet: &Fleet) {
        let offerings = self.pool.types.iter_mut().flat_map(|instance_type| &mut instance_type.offerings);
        let mut taken: Option<HashMap<String, usize>> = None;
        for reservation in offerings.filter_map(|offering| offering.reservation.as_mut()) {
            let taken = taken.get_or_insert_with(|| {
                let machines = fleet.provisioner_apis().flat_map(|api| api.machines.all());
                machines.filter_map(|machine| machine.state().launch.as_ref()?.reservation_id.clone()).counts()
            });
            let count = taken.get(&*reservation.id).map_or(0, |&count| engine::count(0..count));
            reservation.left = reservation.left.saturating_sub(count);
        }
    }

    /// Returns a machine's record of what the scheduler has `chosen`, and the labels that its Node will have.
    pub fn record(&self, chosen: &schedule::Launch) -> (Launch, Labels) {
        let instance_type = &self.pool.types[chosen.instance_type];
        let layers = [
            &chosen.chosen,
            &self.pool.labels,
            &instance_type.labels,
            &instance_type.offerings[chosen.offering].labels,
        ];
        let mut labels: Labels =
            layers.into_iter().flatten().map(|(key, value)| (key.clone(), value.clone())).collect();
        labels.retain(|key, _| key != REGISTERED && key != INITIALIZED);
        // A pod that asks for a deprecated label was planned for by the label that took its place.
        for (alias, key) in ALIASES {
            if let Some(value) = labels.get(key).cloned() {
                labels.insert(alias.into(), value);
            }
        }
        let offering = self.offering(chosen.instance_type, chosen.offering);
        let mut capacity = quantities(&instance_type.capacity);
        capacity.remove(NODES);
        let launch = Launch {
            image_id: self.catalogue.images.get(&instance_type.name).cloned(),
            reservation_id: offering.reservation_id,
            kubelet: self.kubelet.clone(),
            class_namespace: offering.class.namespace.to_string(),
            class: offering.class.name.to_string(),
            class_hash: offering.class_hash,
            setup: self.setup.clone(),
            instance_type: offering.instance_type,
            zone: offering.zone,
            capacity_type: offering.capacity_type,
            price_micros: chosen.price,
            capacity,
            allocatable: quantities(&instance_type.allocatable),
            inherited: None,
            format: machinist::api::state::FORMAT,
        };
        (launch, labels)
    }

    /// Returns today's price of what a machine was launched as, or else its price then.
    pub fn current_price(&self, launch: &Launch) -> u64 {
        let instance_type = self.pool.types.iter().find(|instance_type| instance_type.name == launch.instance_type);
        let same = instance_type.into_iter().flat_map(|instance_type| &instance_type.offerings).find(|offering| {
            let label = |key| offering.labels.get(key).map_or("", String::as_str);
            label(ZONE) == launch.zone
                && label(CAPACITY_TYPE) == launch.capacity_type
                && offering.reservation.as_ref().map(|reservation| &*reservation.id) == launch.reservation_id.as_deref()
        });
        same.map_or(launch.price_micros, |offering| offering.price)
    }
}

/// A Provisioner that can launch machines now.
pub struct ReadyProvisioner {
    pub api: Arc<ServedApi>,
    pub provisioner: Arc<dyn Provisioner>,
    pub spec: ProvisionerSpec,
    pub resolved: ResolvedPool,
    /// How many machines it is yet to adopt.
    pub adoptees: usize,
    lessons: Lessons,
}

impl ReadyProvisioner {
    pub fn observe(api: &Arc<ServedApi>, provisioner: &Arc<dyn Provisioner>, now: Timestamp) -> Result<Self, NotReady> {
        let mut spec = provisioner.spec().map_err(Clone::clone)?;
        spec.replicas = provisioner.scheduled_replicas(&spec, now)?;
        let mut resolved = ResolvedPool::of_spec(api, &**provisioner, &spec, now)?;
        let machines = api.machines_of_provisioner(provisioner.key());
        let observed = observed_allocatable(&**provisioner, &resolved.setup, &machines, now);
        estimate::correct(&mut resolved.pool.types, |name| observed.allocatable.get(name).map(resources));
        let static_pods = resources(&observed.static_pods);
        for instance_type in &mut resolved.pool.types {
            instance_type.allocatable.spend(&static_pods, 1);
        }
        resolved.exclude_unavailable(&api.context, now);
        if let Some(limits) = &spec.limits {
            resolved.limit(limits, &usage(&machines));
        }
        let pool = &mut resolved.pool;
        pool.name = provisioner.name().into();
        pool.weight = spec.weight;
        pool.taints.clone_from(&spec.node.taints);
        pool.is_static = spec.replicas.is_some();
        // A pod may ask for these two labels, which every Node gets in the end.
        pool.labels.extend([REGISTERED, INITIALIZED].map(|key| (key.into(), "true".into())));
        let lessons = Learner::Provisioner(provisioner.clone()).lessons(&api.context);
        pool.taints.extend_from_slice(lessons.taints(now));
        Ok(Self { api: api.clone(), provisioner: provisioner.clone(), spec, resolved, adoptees: 0, lessons })
    }

    /// Leaves the pool only the room that the machines of the `fleet`'s other pools do not take.
    pub fn account_for(&mut self, fleet: &Fleet) {
        self.resolved.spend_reservations(fleet);
        let adoptees = adoptees(fleet, &self.api, &*self.provisioner);
        if let Some(limits) = self.spec.limits.as_ref().filter(|_| !adoptees.is_empty()) {
            self.resolved.limit(limits, &usage(&[&self.machines()[..], &adoptees].concat()));
        }
        self.adoptees = adoptees.len();
    }

    /// Returns the pool as its Nodes have turned out to be. A machine records only the labels that were promised.
    pub(super) fn pool(&self) -> Pool {
        let mut pool = self.resolved.pool.clone();
        self.lessons.correct_labels(&mut pool);
        pool
    }

    /// See [`machinist::cloud::catalogue::Catalogues::ensure_fresh_quotas`].
    pub fn ensure_fresh_quotas(&self) -> bool {
        self.api.context.catalogues.ensure_fresh_quotas(&self.resolved.catalogue)
    }

    pub fn machines(&self) -> Vec<Arc<dyn Machine>> {
        self.api.machines_of_provisioner(self.provisioner.key())
    }

    pub fn drift(&self, machine: &dyn Machine) -> Option<Explanation> {
        let catalogue = &*self.resolved.catalogue;
        drift(&self.spec.node, &catalogue.class_hash, Some(catalogue), machine)
    }
}

/// Returns what the Provisioner has recorded, overruled by the smallest Node of each instance type that there is, and
/// by the static pods of the newest.
pub fn observed_allocatable(
    provisioner: &dyn Provisioner,
    setup: &str,
    machines: &[Arc<dyn Machine>],
    now: Timestamp,
) -> ObservedAllocatable {
    let recorded = provisioner.state().observed.clone().filter(|recorded| recorded.setup == setup);
    let mut observed =
        recorded.unwrap_or_else(|| ObservedAllocatable { setup: setup.into(), ..ObservedAllocatable::default() });
    let seen = machines.iter().filter_map(|machine| {
        let launch = machine.state().launch.as_ref().filter(|launch| launch.setup == setup)?;
        Some((&launch.instance_type, machine.node()?.allocatable.clone()))
    });
    for (instance_type, nodes) in seen.unique().into_group_map() {
        let amounts = nodes.iter().flat_map(|allocatable| allocatable.iter());
        let measured = amounts.filter(|(resource, amount)| is_measured(resource) && *amount > 0);
        let smallest: Resources = measured.into_grouping_map().min().into_iter().collect();
        observed.allocatable.insert(instance_type.clone(), quantities(&smallest));
    }
    let alike =
        machines.iter().filter(|machine| machine.state().launch.as_ref().is_some_and(|launch| launch.setup == setup));
    if let Some(requests) = static_pods(alike, now) {
        observed.static_pods = quantities(&requests);
    }
    observed
}

/// Returns what the static pods of the newest Node ask for. A Node that has none counts only once it has settled.
fn static_pods<'a>(machines: impl Iterator<Item = &'a Arc<dyn Machine>>, now: Timestamp) -> Option<Resources> {
    machines.sorted_by_key(|machine| (machine.created, machine.key())).rev().find_map(|machine| {
        let node = machine.node().filter(|node| !machine.deleted && node.is("Ready"))?;
        let requests = machine.connection().target()?.static_requests(&node);
        (requests != Resources::default() || after(node.created, SETTLE_TIME) <= now).then_some(requests)
    })
}

/// The Provisioners of every API at one moment.
#[derive(Default)]
pub struct Provisioners {
    /// A plan's index of a pool is an index into this list.
    pub ready: Vec<ReadyProvisioner>,
    pub not_ready: Vec<(Arc<ServedApi>, Arc<dyn Provisioner>, NotReady)>,
}

impl Provisioners {
    /// Returns the Provisioners that are this manager's, in the order of their names.
    pub fn served(fleet: &Fleet) -> Vec<(Arc<ServedApi>, Arc<dyn Provisioner>)> {
        let mut served = Vec::new();
        for api in &fleet.apis {
            let all = api.provisioners.iter().flat_map(|provisioners| provisioners.all());
            served.extend(
                all.filter(|provisioner| provisioner.suspension().is_none())
                    .map(|provisioner| (api.clone(), provisioner)),
            );
        }
        served.sort_by_key(|(_, provisioner)| provisioner.key().clone());
        served
    }

    pub fn observe(fleet: &Fleet, now: Timestamp) -> Self {
        let mut provisioners = Self::default();
        for (api, provisioner) in Self::served(fleet).into_iter().filter(|(_, provisioner)| !provisioner.deleted) {
            match ReadyProvisioner::observe(&api, &provisioner, now) {
                Ok(mut ready) => {
                    ready.account_for(fleet);
                    provisioners.ready.push(ready);
                }
                Err(not_ready) => provisioners.not_ready.push((api, provisioner, not_ready)),
            }
        }
        provisioners
    }

    /// Returns until when a plan should wait for instance types that are being fetched for the first time.
    pub fn fetching_until(&self, now: Timestamp) -> Option<Timestamp> {
        self.not_ready.iter().find_map(|(.., not_ready)| match not_ready {
            NotReady::Fetching(until) if now < *until => Some(*until),
            _ => None,
        })
    }

    pub fn pools(&self) -> Vec<Pool> {
        self.ready.iter().map(ReadyProvisioner::pool).collect()
    }

    /// Has the quotas that keep some of these `pods` from a machine read again, since no watch tells of room in a cloud.
    pub fn refresh_exceeded_quotas(&self, pods: &[Unschedulable]) {
        for (ready, obstacle) in pods.iter().flat_map(|pods| self.ready.iter().zip(&pods.obstacles)) {
            if obstacle.reason() == Reason::Quota {
                ready.ensure_fresh_quotas();
            }
        }
    }

    /// Says what each Provisioner that is ready has against these `pods`.
    pub fn obstacles<'a>(&'a self, pods: &'a Unschedulable) -> impl Iterator<Item = String> + 'a {
        let obstacles = self.ready.iter().zip(&pods.obstacles);
        obstacles.map(|(ready, obstacle)| format!("{}: {obstacle}", ready.provisioner.title()))
    }
}
