//! What a pod's volumes add to its needs: where they can be reached, and a place each among a node's attachments.

use std::collections::BTreeMap;
use std::sync::Arc;

use engine::schedule::selection::{NODE_NAME, Requirement, Term};
use engine::schedule::{Needs, Resources};
use machinist::api::labels::{INSTANCE_TYPE, Labels};
use machinist::cluster::kinds::{AttachLimits, Claim, Node, Pod, StorageClass, Volume};
use machinist::cluster::{Cache, Error, Key};

use crate::fleet::Target;

/// This prefix and a CSI driver's name make the resource that stands for its attachments. No pod can ask for that.
pub const ATTACHMENTS: &str = "volumes of ";

pub struct Storage {
    claims: Arc<Cache<Claim>>,
    volumes: Arc<Cache<Volume>>,
    classes: Arc<Cache<StorageClass>>,
    limits: Arc<Cache<AttachLimits>>,
}

impl Storage {
    pub async fn start(target: &Target) -> Result<Self, Error> {
        let cluster = &target.cluster;
        let (claims, classes, limits) =
            tokio::try_join!(Cache::start(cluster, &[]), Cache::start(cluster, &[]), Cache::start(cluster, &[]))?;
        Ok(Self { claims, volumes: target.volumes.clone(), classes, limits })
    }

    /// Returns the pod's needs with those of its volumes. `needs_attachment` is asked once for each claim.
    pub fn needs(&self, pod: &Pod, mut needs_attachment: impl FnMut(Key) -> bool) -> Result<Needs, String> {
        let mut needs = Needs::clone(&pod.needs);
        for name in pod.claims.iter().map(|claim| &claim.name) {
            let key = pod.id.key.sibling(name);
            let (terms, driver) =
                self.resolve(&key).map_err(|problem| format!("its PersistentVolumeClaim {name} {problem}"))?;
            if !terms.is_empty() {
                needs.volumes.push(terms);
            }
            if let Some(driver) = driver
                && needs_attachment(key)
            {
                needs.requests.add(&[(format!("{ATTACHMENTS}{driver}"), 1000)].into_iter().collect());
            }
        }
        Ok(needs)
    }

    /// Returns where the claim's volume can be reached, and its CSI driver.
    fn resolve(&self, claim: &Key) -> Result<(Vec<Term>, Option<String>), String> {
        let claim =
            self.claims.get(claim).filter(|claim| !claim.deleted).ok_or("does not exist, or is being deleted")?;
        if let Some(name) = &claim.volume {
            let volume = self.volumes.get(&Key::global(name)).ok_or("names a volume that does not exist")?;
            return Ok((
                volume.terms.clone().map_err(|error| format!("has a volume with {error}"))?,
                volume.driver.clone(),
            ));
        }
        let class = claim.class.as_ref().and_then(|name| self.classes.get(&Key::global(name)));
        let class = class
            .filter(|class| class.follows_pod.is_some())
            .ok_or("has no volume, and a new node would not get it one")?;
        let on_node = claim.selected_node.as_ref().map(|node| vec![vec![Requirement::equal(NODE_NAME, node)]]);
        Ok((on_node.unwrap_or_else(|| class.terms.clone()), class.follows_pod.clone()))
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

pub struct Limits {
    own: Arc<Cache<AttachLimits>>,
    /// For each driver in use, the lowest limit that Nodes have, by their instance type.
    typical: BTreeMap<String, BTreeMap<String, i64>>,
}

impl Limits {
    /// Adds the attach limits to `allocatable`. A node without limits of its own gets those of other nodes of its
    /// instance type, or else the lowest of all.
    pub fn grant(&self, allocatable: &mut Resources, name: Option<&str>, labels: &Labels) {
        for (driver, by_type) in &self.typical {
            let own = name.and_then(|name| self.own.get(&Key::global(name))?.by_driver.get(driver).copied());
            let typical =
                || labels.get(INSTANCE_TYPE).and_then(|kind| by_type.get(kind)).or(by_type.values().min()).copied();
            allocatable.set(&format!("{ATTACHMENTS}{driver}"), own.or_else(typical).unwrap_or(i32::MAX.into()) * 1000);
        }
    }
}
