//! What a pod's volumes add to its needs: where they can be reached, and a place each among a node's attachments.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use engine::schedule::selection::{NODE_NAME, NOT_UP_YET, Requirement, Term, Test};
use engine::schedule::{Needs, Resources};
use itertools::Itertools;
use machinist::api::labels::{INSTANCE_TYPE, Labels};
use machinist::cluster::kinds::{AttachLimits, Claim, CsiDriver, Node, Pod, StorageCapacity, StorageClass, Volume};
use machinist::cluster::{Cache, Error, Key};

use crate::fleet::Target;

/// This prefix and a CSI driver's name make the resource that stands for its attachments. No pod can ask for that.
pub const ATTACHMENTS: &str = "volumes of ";

pub struct Storage {
    claims: Arc<Cache<Claim>>,
    volumes: Arc<Cache<Volume>>,
    classes: Arc<Cache<StorageClass>>,
    limits: Arc<Cache<AttachLimits>>,
    drivers: Arc<Cache<CsiDriver>>,
    capacities: Arc<Cache<StorageCapacity>>,
}

/// Whose needs are asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Of {
    Pod,
    /// The pod that follows once this one is evicted, which has new ephemeral volumes.
    Successor,
}

/// Where a claim's volume can be reached, and what attaches it.
struct Reach {
    /// One term of each list must match.
    terms: Vec<Vec<Term>>,
    driver: Option<String>,
}

impl Storage {
    pub async fn start(target: &Target) -> Result<Self, Error> {
        let cluster = &target.cluster;
        let (claims, classes, limits, drivers, capacities) = tokio::try_join!(
            Cache::start_if_allowed(cluster),
            Cache::start_if_allowed(cluster),
            Cache::start_if_allowed(cluster),
            Cache::start_if_allowed(cluster),
            Cache::start_if_allowed(cluster),
        )?;
        Ok(Self { claims, volumes: target.volumes.clone(), classes, limits, drivers, capacities })
    }

    /// Adds what the pod's volumes ask for to its `needs`. `needs_attachment` is asked once for each claim.
    pub fn add_to(
        &self,
        needs: &mut Needs,
        pod: &Pod,
        of: Of,
        mut needs_attachment: impl FnMut(Key) -> bool,
    ) -> Result<(), String> {
        for own in &pod.claims {
            let key = pod.id.key.sibling(&own.name);
            let Reach { terms, driver } = self
                .reach(&key, own.ephemeral && of == Of::Successor)
                .map_err(|problem| format!("its PersistentVolumeClaim {} {problem}", own.name))?;
            needs.volumes.extend(terms);
            if let Some(driver) = driver
                && needs_attachment(key)
            {
                needs.requests.add(&attachment(&driver));
            }
        }
        Ok(())
    }

    /// With `is_made_anew`, returns the reach of another claim like this one, whose volume is yet to be made.
    fn reach(&self, claim: &Key, is_made_anew: bool) -> Result<Reach, String> {
        let claim = self.claims.get(claim).filter(|claim| is_made_anew || !claim.deleted);
        let claim = claim.ok_or("does not exist, or is being deleted")?;
        let class = claim.class.as_ref().and_then(|name| self.classes.get(&Key::global(name)));
        let class = class.as_deref().and_then(|class| Some((class, class.follows_pod.as_ref()?)));
        // A class that does not wait for the pod may put the new volume anywhere, so the old one is the best guess.
        if let Some(name) = claim.volume.as_ref().filter(|_| !(is_made_anew && class.is_some())) {
            let volume = self.volumes.get(&Key::global(name)).ok_or("names a volume that does not exist")?;
            let terms = volume.terms.clone().map_err(|error| format!("has a volume with {error}"))?;
            return Ok(Reach { terms, driver: volume.driver.clone() });
        }

        let (class, driver) = class.ok_or("has no volume, and a new node would not get it one")?;
        let mut terms = match claim.selected_node.as_ref().filter(|_| !is_made_anew) {
            Some(node) => vec![vec![vec![Requirement::equal(NODE_NAME, node)]]],
            None => [class.terms.clone()].into_iter().chain(self.with_capacity(class, driver, claim.size)?).collect(),
        };
        terms.retain(|list| !list.is_empty());
        Ok(Reach { terms, driver: Some(driver.clone()) })
    }

    /// Returns the terms of the nodes that have room for a volume of this `size`, if the `driver` publishes that.
    fn with_capacity(&self, class: &StorageClass, driver: &str, size: i64) -> Result<Option<Vec<Term>>, String> {
        if !self.drivers.get(&Key::global(driver)).is_some_and(|driver| driver.publishes_capacity) {
            return Ok(None);
        }
        let mut capacities = self.capacities.all();
        capacities.retain(|capacity| capacity.class == *class.id.key.name);
        capacities.sort_by(|one, other| one.id.key.cmp(&other.id.key));
        let large_enough = capacities.iter().filter(|capacity| capacity.max_size >= size);
        let mut terms = large_enough.flat_map(|capacity| capacity.terms()).collect_vec();
        // A driver of local disks publishes a node's room only once it runs there.
        if capacities.iter().all(|capacity| capacity.is_for_single_node()) {
            terms.push(vec![Requirement::new(NOT_UP_YET, Test::Exists)]);
        }
        if terms.is_empty() {
            return Err(format!("asks for more than any CSIStorageCapacity of the class {} has", class.id.key.name));
        }
        Ok(Some(terms))
    }

    /// Returns the name of a volume that the pod's successor would need, and that only one node can mount.
    pub fn volume_for_one_node<'p>(&self, pod: &'p Pod) -> Option<&'p str> {
        let is_shareable =
            |name: &str| self.claims.get(&pod.id.key.sibling(name)).is_some_and(|claim| claim.is_shareable);
        let mut lasting = pod.claims.iter().filter(|claim| !claim.ephemeral).map(|claim| claim.name.as_str());
        lasting.find(|name| !is_shareable(name)).or(pod.has_inline_disk.then_some("of a disk that it names directly"))
    }

    /// Returns the pod's claims that only one pod may use at a time.
    pub fn exclusive_claims(&self, pod: &Pod) -> Vec<Key> {
        let keys = pod.claims.iter().map(|claim| pod.id.key.sibling(&claim.name));
        keys.filter(|key| self.claims.get(key).is_some_and(|claim| claim.is_for_one_pod)).collect()
    }

    /// Returns, by the Node's name, the attachments of the volumes that no pod there `uses`. They count until they have
    /// detached.
    pub fn lingering_attachments(
        &self,
        target: &Target,
        uses: impl Fn(&str, Key) -> bool,
    ) -> HashMap<String, Resources> {
        let mut lingering = HashMap::<_, Resources>::new();
        for each in target.attachments.all() {
            if let Some(volume) = self.volumes.get(&Key::global(&each.volume))
                && let Some(driver) = &volume.driver
                && !volume.bound_to.clone().is_some_and(|claim| uses(&each.node, claim))
            {
                lingering.entry(each.node.to_string()).or_default().add(&attachment(driver));
            }
        }
        lingering
    }

    pub fn attach_limits<'a>(&self, drivers: impl Iterator<Item = &'a str>, nodes: &Cache<Node>) -> Limits {
        let mut limits = Limits {
            own: self.limits.clone(),
            typical: drivers.map(|driver| (driver.into(), BTreeMap::new())).collect(),
        };
        for known in self.limits.all() {
            let node = nodes.get(&known.id.key);
            let kind = node.as_ref().and_then(|node| node.label(INSTANCE_TYPE)).unwrap_or_default();
            for (driver, &limit) in &known.by_driver {
                if let Some(by_type) = limits.typical.get_mut(driver) {
                    by_type.entry(kind.into()).and_modify(|lowest| *lowest = limit.min(*lowest)).or_insert(limit);
                }
            }
        }
        limits
    }
}

fn attachment(driver: &str) -> Resources {
    [(format!("{ATTACHMENTS}{driver}"), 1000)].into_iter().collect()
}

pub struct Limits {
    own: Arc<Cache<AttachLimits>>,
    /// For each driver in use, the lowest limit that Nodes have, by their instance type.
    typical: BTreeMap<String, BTreeMap<String, i64>>,
}

impl Limits {
    /// Adds the attach limits to `allocatable`. A node that is not up yet, and has no limits of its own, gets those of
    /// other nodes of its instance type, or else the lowest of all.
    pub fn grant(&self, allocatable: &mut Resources, name: Option<&str>, labels: &Labels) {
        let is_up = name.is_some() && !labels.contains_key(NOT_UP_YET);
        for (driver, by_type) in &self.typical {
            let own = name.and_then(|name| self.own.get(&Key::global(name))?.by_driver.get(driver).copied());
            let typical = labels.get(INSTANCE_TYPE).and_then(|kind| by_type.get(kind)).or(by_type.values().min());
            let limit = own.or(typical.copied().filter(|_| !is_up)).unwrap_or(i32::MAX.into());
            allocatable.set(&format!("{ATTACHMENTS}{driver}"), limit * 1000);
        }
    }
}
