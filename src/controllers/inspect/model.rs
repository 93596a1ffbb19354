//! The fleet in terms that no API has a part in. Each API's `inspect` translates to these.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use engine::keep::{Blocker, Removal};
use engine::lifecycle::{NodeView, Stage};
use engine::rollout::progress::Progress;
use engine::rollout::set::{self, Kept, Member};
use engine::rollout::{Allowance, Strategy, forecast};
use engine::schedule::{Resources, resources};
use jiff::Timestamp;
use machinist::api::cluster_api::names::OTHER_CONTROLLER;
use machinist::api::crds::Api;
use machinist::api::labels::{INSTANCE_TYPE, ZONE};
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Key, Stored};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::controllers::Occupancy;
use crate::controllers::family::ownership::Parent;
use crate::controllers::family::{Survey, revisions};
use crate::controllers::machine::{MachineKind, MachineLoop, Safeguard};
use crate::controllers::scheduling::Why;

pub const CHANGE_CAUSE: &str = "kubernetes.io/change-cause";

pub trait Inspected {
    fn machines(&self) -> Vec<Machine>;

    fn deployments(&self, _wanted: &dyn Fn(&Key) -> bool) -> Vec<Deployment> {
        Vec::new()
    }

    fn provisioners(&self) -> Vec<Provisioner> {
        Vec::new()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub enum Kind {
    #[serde(rename = "MachineDeployment")]
    Deployment,
    Provisioner,
    #[serde(rename = "MachineSet")]
    Set,
    Machine,
    Node,
    Pod,
}

impl Kind {
    pub fn word(self) -> &'static str {
        match self {
            Self::Deployment => "deployment",
            Self::Provisioner => "provisioner",
            Self::Set => "set",
            Self::Machine => "machine",
            Self::Node => "node",
            Self::Pod => "pod",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Subject {
    pub kind: Kind,
    pub key: Key,
    pub api: Option<Api>,
}

impl Subject {
    pub fn new(kind: Kind, api: Api, key: &Key) -> Self {
        Self { kind, api: Some(api), key: key.clone() }
    }

    /// As it has to be typed to mean no other.
    pub fn in_full(&self) -> String {
        let kind = if self.kind == Kind::Deployment { "machinedeployment" } else { self.kind.word() };
        let group = self.api.map(|api| format!(".{}", api.group())).unwrap_or_default();
        let place = if self.key.namespace.is_empty() { String::new() } else { format!(" -n {}", self.key.namespace) };
        format!("{kind}{group}/{}{place}", self.key.name)
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind.word(), self.key.name)
    }
}

impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Key { namespace, name } = &self.key;
        json!({"kind": self.kind, "apiGroup": self.api.map_or("", Api::group), "namespace": namespace, "name": name})
            .serialize(to)
    }
}

/// For an hour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Price {
    #[serde(rename = "perHour", serialize_with = "in_units")]
    pub micros: u64,
    /// They are not in it.
    pub unpriced_machines: u32,
}

#[expect(
    clippy::cast_precision_loss,
    clippy::trivially_copy_pass_by_ref,
    reason = "as serde passes it; no price comes near"
)]
fn in_units<S: Serializer>(micros: &u64, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_f64(*micros as f64 / 1e6)
}

impl FromIterator<Option<u64>> for Price {
    fn from_iter<I: IntoIterator<Item = Option<u64>>>(prices: I) -> Self {
        prices.into_iter().fold(Self::default(), |sum, price| Self {
            micros: sum.micros.saturating_add(price.unwrap_or(0)),
            unpriced_machines: sum.unpriced_machines + u32::from(price.is_none()),
        })
    }
}

impl fmt::Display for Price {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.micros, self.unpriced_machines) {
            (micros, 0) => f.write_str(&resources::price(micros)),
            (0, _) => f.write_str("?"),
            (micros, _) => write!(f, "{}+?", resources::price(micros)),
        }
    }
}

/// What kind of VM a machine has. What is not known is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Shape {
    pub instance_type: String,
    pub zone: String,
    #[serde(skip)]
    pub price: Option<u64>,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.instance_type.is_empty() { "of an unknown type" } else { &self.instance_type })?;
        if self.zone.is_empty() { Ok(()) } else { write!(f, " in {}", self.zone) }
    }
}

#[derive(Clone)]
pub struct Machine {
    pub subject: Subject,
    pub created: Timestamp,
    pub deleted: bool,
    pub stage: Stage,
    pub since: Option<Timestamp>,
    pub phase: String,
    /// What its status says is going on.
    pub account: String,
    pub failing: bool,
    pub held_for: Option<String>,
    pub node: Option<Arc<Node>>,
    pub node_view: NodeView,
    pub class: Option<Key>,
    pub shape: Shape,
    pub occupancy: Option<Occupancy>,
    /// Why it is being drained, or would be.
    pub removal: Removal,
    pub drain_limit: Option<Duration>,
}

impl Machine {
    pub fn is_in_service(&self) -> bool {
        !self.deleted
            && self.stage == Stage::Running
            && matches!(self.node_view, NodeView::Usable { .. } | NodeView::NotExpected)
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.stage, Stage::Draining | Stage::Vacating)
    }

    /// What its drain waits for, or would.
    pub fn blockers(&self) -> Vec<Blocker> {
        self.occupancy.as_ref().map(|occupancy| occupancy.blockers(self.removal)).unwrap_or_default()
    }

    /// Whether it may take a person.
    pub fn is_troubled(&self) -> bool {
        let is_down = !self.deleted
            && self.stage == Stage::Running
            && matches!(self.node_view, NodeView::Absent | NodeView::NotReady);
        self.failing || self.held_for.is_some() || self.stage.is_ailing() || self.stage == Stage::Failed || is_down
    }
}

impl<K: MachineKind> MachineLoop<K> {
    pub fn inspect(&self, api: Api, stored: &Stored<K>) -> Machine {
        let (record, reach, defaults) = (K::record(stored), self.safeguard.reach(stored), &self.context.defaults);
        let (node, recorded) =
            (reach.node(&record), self.verified_vm(stored).map(|vm| vm.node_labels).unwrap_or_default());
        let label = |key| {
            recorded.get(key).map(String::as_str).or_else(|| node.as_ref()?.label(key)).unwrap_or_default().to_owned()
        };
        Machine {
            subject: Subject::new(Kind::Machine, api, stored.key()),
            created: stored.created,
            deleted: stored.deleted,
            stage: record.progress.stage,
            since: record.progress.held_since.or(record.progress.since),
            phase: K::phase(&stored.status),
            account: match (&stored.spec, stored.annotation(OTHER_CONTROLLER)) {
                (Err(invalid), _) => invalid.to_string(),
                (Ok(_), notice) => notice.or(K::account(&stored.status)).unwrap_or_default().into(),
            },
            failing: record.failing || stored.spec.is_err(),
            held_for: record.held_for.map(Into::into),
            node_view: reach.view(node.as_deref()),
            class: K::wishes(stored).ok().map(|wishes| wishes.class),
            shape: Shape { instance_type: label(INSTANCE_TYPE), zone: label(ZONE), price: None },
            occupancy: Occupancy::of(stored, &reach, self.safeguard.pool_consent(stored)),
            removal: self.removal_of(stored),
            drain_limit: K::drain_policy(stored, defaults).timeout.filter(|_| !defaults.never_force_drain),
            node,
        }
    }

    pub fn inspect_all(&self, api: Api) -> Vec<Machine> {
        self.machines.all().iter().map(|stored| self.inspect(api, stored)).collect()
    }
}

#[derive(Clone)]
pub struct Set {
    pub subject: Subject,
    pub created: Timestamp,
    pub revision: u64,
    pub change_cause: Option<String>,
    pub replicas: u32,
    /// As its deployment would have it, without the labels that the manager adds.
    pub template: Value,
    pub machines: Vec<(Machine, Member)>,
    /// It is only the part of its set that predates an edit of this class.
    pub predates: Option<String>,
}

impl Set {
    pub fn of<S: Parent, M: MachineKind>(
        api: Api,
        survey: &Survey<S, M>,
        machines: &MachineLoop<M>,
        template: Value,
    ) -> Self {
        let weighed = |(stored, member): &(Arc<Stored<M>>, Member)| {
            let machine = machines.inspect(api, stored);
            let kept = Kept::by(&machine.blockers());
            (machine, Member { kept, ..*member })
        };
        Self {
            subject: Subject::new(Kind::Set, api, survey.set.key()),
            created: survey.set.created,
            revision: revisions::of(&survey.set),
            change_cause: survey.set.annotation(CHANGE_CAUSE).map(Into::into),
            replicas: survey.view.replicas,
            template,
            machines: survey.machines.iter().map(weighed).collect(),
            predates: None,
        }
    }
}

pub struct Deployment {
    pub subject: Subject,
    pub created: Timestamp,
    pub annotations: BTreeMap<String, String>,
    pub replicas: u32,
    pub strategy: Strategy,
    pub paused: bool,
    /// Why the manager leaves it as it is.
    pub halt: Option<String>,
    /// Why no new machine can be made, as far as the cluster shows.
    pub obstacle: Option<String>,
    pub template: Value,
    /// What tells one template's machines from another's.
    pub identity: fn(&Value) -> Option<String>,
    pub source: Source,
    /// Oldest first, and then the current one if it `has_current`.
    pub sets: Vec<Set>,
    pub has_current: bool,
    /// How many machines predate an edit of their class, and stay.
    pub outdated_by_class: usize,
    /// How many are in sets that its selector no longer matches. They stay, without it.
    pub released: usize,
    /// The patch of its spec that replaces every machine.
    pub restart: Value,
    /// One that it asks for is due within a moment.
    pub awaits_restart: bool,
    /// The rest is from its status. Whether that is about this spec:
    pub is_observed: bool,
    pub progress: Option<Progress>,
    pub progress_message: String,
    pub failure: Option<(String, Option<Timestamp>)>,
    /// All, updated and available.
    pub counted: [u32; 3],
}

impl Deployment {
    pub fn machines(&self) -> impl Iterator<Item = &(Machine, Member)> + Clone {
        self.sets.iter().flat_map(|set| &set.machines)
    }

    pub fn current(&self) -> Option<&Set> {
        self.sets.last().filter(|_| self.has_current)
    }

    /// The machines that their sets would delete now, but for their local volumes.
    pub fn withheld(&self) -> Vec<&Machine> {
        let mut withheld = Vec::new();
        for own in &self.sets {
            let members: Vec<Member> = own.machines.iter().map(|(_, member)| *member).collect();
            let plan = set::plan(own.replicas, &members, Allowance::UNBOUNDED);
            withheld.extend(plan.withheld.into_iter().map(|index| &own.machines[index].0));
        }
        withheld
    }

    pub fn pool(&self) -> forecast::Pool<'_> {
        let set = |set: &Set| forecast::Set {
            replicas: set.replicas,
            members: set.machines.iter().map(|(_, member)| *member).collect(),
        };
        let Self { replicas, strategy, paused, has_current, .. } = *self;
        forecast::Pool {
            replicas,
            strategy,
            paused,
            obstacle: self.obstacle.as_deref(),
            sets: self.sets.iter().map(set).collect(),
            has_current,
        }
    }
}

pub struct Provisioner {
    pub subject: Subject,
    pub created: Timestamp,
    /// Why it launches nothing, or not all that it should.
    pub problems: Vec<(String, Option<Timestamp>)>,
    /// Why nothing can be worked out for it, such as a class that is invalid or has no known instance types.
    pub unusable: Option<String>,
    pub paused: bool,
    /// How many of its machines may go at once.
    pub budget: usize,
    pub limits: Resources,
    pub usage: Resources,
    /// Each with what differs, if it has drifted.
    pub machines: Vec<(Machine, Option<String>)>,
}

/// Machines that a Provisioner would add, and those that would go for them.
pub struct Launch {
    pub cause: String,
    pub new: Vec<(Subject, Shape)>,
    pub old: Vec<(Subject, Subject)>,
}

#[derive(Clone, Debug)]
pub enum Placing {
    /// The name of a Node or a machine that has room.
    Fits(String),
    Brings(Subject, String),
    /// What each group and Provisioner has against it.
    Refused(Vec<(Option<Subject>, Why)>),
}

/// What the autoscaler and the Provisioners would do now.
#[derive(Default)]
pub struct Outlook {
    /// By the pod's uid.
    pub placings: HashMap<Arc<str>, Placing>,
    /// A deployment's new replicas, and why.
    pub increases: HashMap<Subject, (u32, String)>,
    pub launches: Vec<Launch>,
    /// By the Machine: why it stays, and since when. One that would go has the reason `Goes`.
    pub stays: HashMap<Subject, (Why, Option<Timestamp>)>,
}

impl Outlook {
    pub const GOES: &str = "Goes";

    /// What the groups have said of a pod still holds, unless a Provisioner has a place for it.
    pub fn place(&mut self, pod: &Pod, placing: Placing) {
        match (self.placings.get_mut(&pod.id.uid), placing) {
            (Some(Placing::Refused(before)), Placing::Refused(more)) => before.extend(more),
            (_, placing) => drop(self.placings.insert(pod.id.uid.clone(), placing)),
        }
    }
}

/// Gives the class of a template, and the zone if it names one.
pub type Source = Box<dyn Fn(&Value) -> (Option<Key>, Option<String>)>;
