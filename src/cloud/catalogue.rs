//! The instance types of each class that is asked about.
//!
//! A loop fetches them in the background, so that a driver which hangs delays only the pools that use it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::autoscale::template::NodeTemplate;
use engine::lifecycle::Trouble;
use engine::schedule::resources::PODS;
use engine::schedule::{CapacityReservation, InstanceType, Offering, Resources, Shared, estimate};
use engine::time::after;
use jiff::Timestamp;
use parking_lot::Mutex;
use tracing::warn;

use super::protocol::{self, InstanceTypesResponse, ON_DEMAND, optional_id};
use super::quotas::{QuotaLedger, amount};
use super::stored_class::missing_class;
use super::{Classes, class_title, is_node_class};
use crate::api::labels::{self, ARCHITECTURE, INSTANCE_TYPE, Labels, OS, ZONE};
use crate::api::names::CAPACITY_TYPE;
use crate::api::{Invalid, Quantities, resources};
use crate::cluster::{Key, Subscribers};

/// How long a plan waits for a catalogue that has never been fetched, rather than pass its pools over.
const FIRST_WAIT: Duration = Duration::from_secs(3);
/// How many pods a kubelet allows by default, in thousandths.
pub const DEFAULT_MAX_PODS: i64 = 110_000;

pub struct Catalogue {
    pub class: Key,
    pub class_hash: String,
    /// Each type's `allocatable` is what a kubelet will find, before it reserves anything. Each reservation has all its room.
    pub types: Vec<InstanceType>,
    /// The image that each type would be made from now, as far as the driver says.
    pub images: HashMap<String, String>,
    /// The class makes this type, in this zone, where nothing else is asked for. Either may be empty.
    pub default_type: String,
    pub default_zone: String,
    /// The quotas as they were reported. [`Catalogues::quotas`] knows what is left of them now.
    pub quotas: Vec<protocol::Quota>,
}

/// Why there is no catalogue, and so no pool that could be planned with.
#[derive(Clone, Debug)]
pub enum NotReady {
    /// The driver is yet to answer for the first time, and is worth waiting for until then.
    Fetching(Timestamp),
    /// No VM can be made.
    Broken(Trouble),
    /// The class makes VMs, but its driver lists no instance types.
    NoInstanceTypes(Trouble),
}

impl NotReady {
    pub fn trouble(&self) -> Option<&Trouble> {
        match self {
            Self::Fetching(_) => None,
            Self::Broken(trouble) | Self::NoInstanceTypes(trouble) => Some(trouble),
        }
    }
}

impl From<Invalid> for NotReady {
    fn from(invalid: Invalid) -> Self {
        Self::Broken(invalid.into())
    }
}

impl Catalogue {
    pub fn new(classes: &Classes, key: &Key, offered: InstanceTypesResponse) -> Result<Self, Trouble> {
        let is_staying = classes.get(key).is_some_and(|class| !class.deleted);
        let (true, Some(class_hash), Some(virtual_capacity)) =
            (is_staying, classes.hash(key), classes.virtual_capacity(key))
        else {
            return Err(Trouble::new(Reason::BadClass, format!("{} is being deleted", class_title(key))));
        };
        let image = |offered: &protocol::InstanceType| Some((offered.name.clone(), optional_id(&offered.image_id)?));
        let images = offered.instance_types.iter().filter_map(image).collect();
        let mut types = Vec::new();
        for offered in offered.instance_types {
            let name = offered.name.clone();
            match instance_type(offered, &virtual_capacity) {
                Ok(instance_type) => types.push(instance_type),
                Err(problem) => warn!("leaving out the instance type {name:?}: {problem}"),
            }
        }
        Ok(Self {
            class: key.clone(),
            class_hash,
            types,
            images,
            default_type: offered.default_type,
            default_zone: offered.default_zone,
            quotas: offered.quotas,
        })
    }

    /// Returns the image that a VM of the `instance_type` would be made from now. A NodeClass has one image for all
    /// types, also for one that it no longer offers because that image does not fit it.
    pub fn image(&self, instance_type: &str) -> Option<&String> {
        self.images.get(instance_type).or_else(|| self.images.values().next().filter(|_| is_node_class(&self.class)))
    }

    /// Returns what a VM takes of the quotas. Without an `instance_type`, it is the class's default type.
    pub fn quota_use(&self, instance_type: Option<&str>) -> Option<&Resources> {
        let name = instance_type.unwrap_or(&self.default_type);
        self.types.iter().find(|offered| offered.name == name).map(|offered| &offered.quota_use)
    }

    /// Returns the price on demand, or else any. An empty `zone` stands for any zone.
    pub fn price(&self, instance_type: &str, zone: &str) -> Option<u64> {
        let instance_type = self.types.iter().find(|offered| offered.name == instance_type)?;
        let has = |offering: &Offering, key, value: &str| offering.labels.get(key).is_some_and(|own| own == value);
        let in_zone = instance_type.offerings.iter().filter(|offering| zone.is_empty() || has(offering, ZONE, zone));
        in_zone.min_by_key(|offering| !has(offering, CAPACITY_TYPE, ON_DEMAND)).map(|offering| offering.price)
    }

    /// Returns the Node that the class makes for a deployment, which may name a `zone`.
    pub fn default_node(&self, zone: Option<&str>) -> Option<NodeTemplate> {
        let InstanceType { mut labels, capacity, allocatable, .. } =
            self.types.iter().find(|offered| offered.name == self.default_type)?.clone();
        let zone = zone.unwrap_or(&self.default_zone);
        if !zone.is_empty() {
            labels.insert(ZONE.into(), zone.into());
        }
        Some(NodeTemplate { capacity, allocatable, labels, taints: Vec::new() })
    }

    /// Returns the price of [`Self::default_node`].
    pub fn default_price(&self, zone: Option<&str>) -> Option<u64> {
        self.price(&self.default_type, zone.unwrap_or(&self.default_zone))
    }
}

struct Entry {
    /// Someone has asked for the catalogue since it was last fetched.
    is_wanted: bool,
    outcome: Result<Arc<Catalogue>, NotReady>,
}

pub struct Catalogues {
    entries: Mutex<HashMap<Key, Entry>>,
    /// No loop fetches catalogues for a person's command, which gives them all beforehand.
    is_read_only: bool,
    /// These are told of a class whose catalogue has to be fetched.
    pub requests: Subscribers<Key>,
    /// These are told of a class whose catalogue may have changed.
    pub changes: Subscribers<Key>,
    pub quotas: QuotaLedger,
}

impl Catalogues {
    pub fn new(is_read_only: bool) -> Self {
        Self {
            entries: Mutex::default(),
            is_read_only,
            requests: Subscribers::default(),
            changes: Subscribers::default(),
            quotas: QuotaLedger::default(),
        }
    }

    /// Returns what was last fetched for the class. The first call for a class has its catalogue fetched.
    pub fn get(&self, class: &Key, now: Timestamp) -> Result<Arc<Catalogue>, NotReady> {
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.get_mut(class) {
            entry.is_wanted = true;
            return entry.outcome.clone();
        }
        if self.is_read_only {
            return Err(NotReady::Broken(missing_class(class)));
        }
        let outcome = Err(NotReady::Fetching(after(now, FIRST_WAIT)));
        entries.insert(class.clone(), Entry { is_wanted: true, outcome: outcome.clone() });
        self.requests.notify(class);
        outcome
    }

    /// Returns the class's catalogue if it has quotas, and keeps it cached. Unlike [`Self::get`], this starts no fetch.
    pub fn with_quotas(&self, class: &Key) -> Option<Arc<Catalogue>> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(class)?;
        let catalogue = entry.outcome.clone().ok().filter(|catalogue| !catalogue.quotas.is_empty())?;
        entry.is_wanted = true;
        Some(catalogue)
    }

    /// Returns whether the `catalogue`'s quotas are recent enough to launch by, and has them read again if not.
    pub fn ensure_fresh_quotas(&self, catalogue: &Catalogue) -> bool {
        let is_stale = self.quotas.is_stale(&catalogue.quotas);
        if is_stale {
            self.invalidate(&catalogue.class);
        }
        !is_stale
    }

    /// Has the class's catalogue fetched again, if anyone uses it.
    pub fn invalidate(&self, class: &Key) {
        if let Some(entry) = self.entries.lock().get_mut(class) {
            entry.is_wanted = true;
            self.requests.notify(class);
        }
    }

    /// Returns whether the catalogue is worth fetching, and forgets one that no one has asked for since its last fetch.
    pub fn begin_fetch(&self, class: &Key) -> bool {
        let mut entries = self.entries.lock();
        let is_wanted = entries.get_mut(class).is_some_and(|entry| std::mem::take(&mut entry.is_wanted));
        if !is_wanted {
            entries.remove(class);
        }
        is_wanted
    }

    /// Triggers a reconcile of every pool, since something other than a driver has changed what pools may launch.
    pub fn announce_change(&self) {
        self.changes.notify(&Key::all());
    }

    /// `in_flight` is what the machines without a VM take of the quotas.
    pub fn store(&self, class: &Key, outcome: Result<Catalogue, NotReady>, in_flight: &Resources) {
        if let Ok(catalogue) = &outcome {
            self.quotas.record(&catalogue.quotas, in_flight);
        }
        let outcome = outcome.map(Arc::new);
        let mut entries = self.entries.lock();
        let is_wanted = entries.get(class).is_some_and(|entry| entry.is_wanted);
        entries.insert(class.clone(), Entry { is_wanted, outcome });
        drop(entries);
        self.changes.notify(class);
    }
}

fn instance_type(given: protocol::InstanceType, virtual_capacity: &Quantities) -> Result<InstanceType, String> {
    let mut amounts = Quantities::new();
    for (resource, amount) in given.capacity {
        amounts.insert(resource, amount.parse()?);
    }
    amounts.extend(virtual_capacity.clone());
    let mut capacity = resources(&amounts);
    if capacity.iter().any(|(_, amount)| amount < 0) {
        return Err("its capacity is negative".into());
    }
    if capacity.get(PODS) == 0 {
        capacity.set(PODS, DEFAULT_MAX_PODS);
    }

    let or_default = |given: &str, default: &str| if given.is_empty() { default } else { given }.to_owned();
    let mut labels = given.labels;
    labels.entry(OS.into()).or_insert("linux".into());
    labels.insert(ARCHITECTURE.into(), or_default(&given.architecture, "amd64"));
    labels.insert(INSTANCE_TYPE.into(), given.name.clone());
    let offering = |offering: &protocol::Offering| {
        let mut labels = Labels::from([(CAPACITY_TYPE.into(), or_default(&offering.capacity_type, ON_DEMAND))]);
        if !offering.zone.is_empty() {
            labels.insert(ZONE.into(), offering.zone.clone());
        }
        let reservation = optional_id(&offering.reservation_id)
            .map(|id| CapacityReservation { id: id.as_str().into(), left: offering.reservation_count });
        Offering {
            labels: Shared::new(labels),
            price: offering.price_micros,
            available: !offering.unavailable,
            reservation,
        }
    };
    let offerings: Vec<Offering> = given.offerings.iter().map(offering).collect();
    for (key, value) in labels.iter().chain(offerings.iter().flat_map(|offering| offering.labels.iter())) {
        labels::validate("its labels", key, value).map_err(|invalid| invalid.to_string())?;
    }
    let allocatable = if given.capacity_is_exact { capacity.clone() } else { estimate::reported(&capacity) };
    let quota_use = given.quota_use.into_iter().map(|(id, taken)| (id, amount(taken))).collect();
    Ok(InstanceType { name: given.name, labels, capacity, allocatable, quota_use, offerings })
}
