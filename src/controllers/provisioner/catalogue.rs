//! The instance types of each class that is asked about. They are fetched in the background, so that a driver which
//! hangs delays only its own Provisioners.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tracing::warn;

use super::Provisioning;
use crate::api::karpenter::names::CAPACITY_TYPE;
use crate::api::karpenter::{Quantities, resources};
use crate::api::labels::{self, ARCHITECTURE, INSTANCE_TYPE, Labels, OS, ZONE};
use crate::cloud::protocol::{self, ON_DEMAND};
use crate::cluster::kinds::is_measured;
use crate::cluster::{Error, Key, Next, Queue};
use crate::engine::lifecycle::{Cause, Trouble};
use crate::engine::schedule::resources::PODS;
use crate::engine::schedule::{InstanceType, Offering, Shared, estimate};
use crate::engine::time::after;

const LASTS: Duration = Duration::from_secs(300);
/// How long a plan waits for a catalogue that has never been fetched, rather than pass its Provisioners over.
const FIRST_WAIT: Duration = Duration::from_secs(3);
/// A kubelet's own, in thousandths.
const USUAL_PODS: i64 = 110_000;

pub struct Catalogue {
    pub class: Key,
    pub class_hash: String,
    /// With what a kubelet will find as `allocatable`, before it reserves anything.
    pub types: Vec<InstanceType>,
}

pub enum Lack {
    /// It is worth waiting for until then.
    Fetching(Timestamp),
    Trouble(Trouble),
}

struct Entry {
    first_asked: Timestamp,
    /// Since it was last fetched.
    asked: bool,
    outcome: Option<Result<Arc<Catalogue>, Trouble>>,
}

pub struct Catalogues {
    entries: Mutex<HashMap<Key, Entry>>,
    pub queue: Queue,
}

impl Catalogues {
    pub fn new() -> Self {
        Self { entries: Mutex::default(), queue: Queue::new("catalogue", Duration::from_secs(1)) }
    }

    pub fn get(&self, class: &Key) -> Result<Arc<Catalogue>, Lack> {
        let mut entries = self.entries.lock();
        let entry = entries.entry(class.clone()).or_insert_with(|| {
            self.queue.add(class);
            Entry { first_asked: Timestamp::now(), asked: true, outcome: None }
        });
        entry.asked = true;
        entry.outcome.clone().ok_or(Lack::Fetching(after(entry.first_asked, FIRST_WAIT)))?.map_err(Lack::Trouble)
    }

    pub fn outdate(&self, class: &Key) {
        if let Some(entry) = self.entries.lock().get_mut(class) {
            entry.asked = true;
            self.queue.add(class);
        }
    }
}

impl Provisioning {
    pub(super) async fn fetch_catalogue(self: Arc<Self>, class: Key) -> Result<Next, Error> {
        {
            let mut entries = self.catalogues.entries.lock();
            if !entries.get_mut(&class).is_some_and(|entry| std::mem::take(&mut entry.asked)) {
                entries.remove(&class);
                return Ok(Next::OnChange);
            }
        }
        let outcome = self.describe(&class).await.map(Arc::new);
        let next = if outcome.is_ok() { Next::At(after(Timestamp::now(), LASTS)) } else { Next::Backoff };
        self.catalogues.entries.lock().entry(class).and_modify(|entry| entry.outcome = Some(outcome));
        self.wake_provisioners();
        Ok(next)
    }

    async fn describe(&self, key: &Key) -> Result<Catalogue, Trouble> {
        let classes = &self.context.classes;
        if !self.context.serves(&key.namespace) {
            let message =
                format!("MachineClass {key} is in a namespace that is not served: add --namespace {}", key.namespace);
            return Err(Trouble::new(Cause::BadClass, message));
        }
        classes.check(key).await?;
        let offered = classes.provider(key).await?.instance_types().await?.instance_types;
        let class = classes.cache.get(key);
        let spec = class.as_ref().filter(|class| !class.deleted).and_then(|class| class.spec.as_ref().ok());
        let spec =
            spec.ok_or_else(|| Trouble::new(Cause::BadClass, format!("MachineClass {} is being deleted", key.name)))?;
        let mut promised =
            spec.node_template.as_ref().and_then(|node| node.virtual_capacity.clone()).unwrap_or_default();
        promised.retain(|resource, _| !is_measured(resource));
        let read = |kind: protocol::InstanceType| {
            let name = kind.name.clone();
            instance_type(kind, &promised)
                .inspect_err(|problem| warn!("leaving out the instance type {name:?}: {problem}"))
                .ok()
        };
        Ok(Catalogue {
            class: key.clone(),
            class_hash: spec.hash(),
            types: offered.into_iter().filter_map(read).collect(),
        })
    }
}

fn instance_type(given: protocol::InstanceType, promised: &Quantities) -> Result<InstanceType, String> {
    let amounts = given.capacity.into_iter().map(|(resource, amount)| Ok::<_, String>((resource, amount.parse()?)));
    let mut capacity = resources(&amounts.chain(promised.clone().into_iter().map(Ok)).collect::<Result<_, _>>()?);
    if capacity.iter().any(|(_, amount)| amount < 0) {
        return Err("its capacity is negative".into());
    }
    if capacity.get(PODS) == 0 {
        capacity.set(PODS, USUAL_PODS);
    }
    let or = |given: &str, usual: &str| if given.is_empty() { usual } else { given }.to_owned();
    let mut own = given.labels;
    own.entry(OS.into()).or_insert("linux".into());
    own.extend([(ARCHITECTURE.into(), or(&given.architecture, "amd64")), (INSTANCE_TYPE.into(), given.name.clone())]);
    let offering = |offering: &protocol::Offering| {
        let terms =
            [(ZONE.into(), offering.zone.clone()), (CAPACITY_TYPE.into(), or(&offering.capacity_type, ON_DEMAND))];
        let terms: Labels = terms.into_iter().filter(|(_, value)| !value.is_empty()).collect();
        Offering { labels: Shared::new(terms), price: offering.price_micros, available: true }
    };
    let offerings: Vec<Offering> = given.offerings.iter().map(offering).collect();
    let mut all = own.iter().chain(offerings.iter().flat_map(|offering| offering.labels.iter()));
    all.try_for_each(|(key, value)| labels::validate("its labels", key, value))
        .map_err(|invalid| invalid.to_string())?;
    let allocatable = if given.capacity_is_exact { capacity.clone() } else { estimate::reported(&capacity) };
    Ok(InstanceType { name: given.name, labels: own, capacity, allocatable, offerings })
}
