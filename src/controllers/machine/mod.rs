//! The loop that gives a Machine its VM and takes it away again, whichever API the Machine belongs to.

mod capacity;
mod drain;
mod heal;
mod node;
mod pass;
mod roster;
mod token;
mod user_data;
mod vm;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use self::drain::Drains;
pub use self::drain::Emptying;
use self::heal::Healer;
pub use self::node::Condition;
pub use self::pass::{Flow, Pass};
use super::Context;
use crate::api::Invalid;
use crate::cloud::protocol::Vm;
use crate::cluster::kinds::Node;
use crate::cluster::{Cache, Error, Indexed, Key, Lookup, Queue, Stored};
use crate::engine::drain::Outlook;
use crate::engine::lifecycle::node::NodeSettings;
use crate::engine::lifecycle::{Ailment, Guardian, NodeView, Note, Progress};

/// Lets the pods of a draining node change in a burst before it is looked at again.
const DRAIN_DEBOUNCE: Duration = Duration::from_millis(100);

/// What a Machine asks for.
pub struct Wishes {
    pub class: Key,
    pub creation_timeout: Option<Duration>,
    pub drain_timeout: Option<Duration>,
    pub max_evict_retries: Option<u32>,
    pub health_timeout: Option<Duration>,
    pub health_times_out: bool,
    /// The types of the conditions that must be False, separated by commas.
    pub node_conditions: Option<String>,
    pub force_deletion: bool,
    pub node: NodeSettings,
}

/// What a Machine records. It can be read even where the wishes cannot.
pub struct Record<'a> {
    pub progress: Progress,
    /// Its status reports a failure.
    pub failing: bool,
    /// It failed for its health.
    pub condemned: bool,
    /// It is kept for debugging.
    pub preserved: bool,
    /// The reason that it is held for.
    pub held_for: Option<&'a str>,
    pub provider_id: Option<&'a str>,
    pub node_name: Option<&'a str>,
    pub driver_state: Option<&'a str>,
}

/// A machine's part in its pool's rollout.
#[derive(Clone, Copy, Debug, Default)]
pub struct Role {
    /// An autoscaler must leave its Node alone for now.
    pub pinned: bool,
    /// It is to be replaced or updated, so new pods had better go elsewhere.
    pub outdated: bool,
    /// It is to be updated in place.
    pub candidate: bool,
}

/// How an API spells a machine.
pub trait MachineKind: Indexed {
    type Safeguard: Safeguard<Self>;

    const FINALIZER: &'static str;
    /// A finalizer that the API's own controller may have left on a Node.
    const NODE_FINALIZER: &'static str;

    fn wishes(machine: &Stored<Self>) -> Result<Wishes, &Invalid>;

    fn record(machine: &Stored<Self>) -> Record<'_>;

    /// The patch that ties the Machine to its VM.
    fn claim_vm(machine: &Stored<Self>, vm: &Vm) -> Value;

    fn report_vm(status: &mut Self::Status, vm: &Vm);

    fn report_driver_state(status: &mut Self::Status, state: String);

    fn report_node(status: &mut Self::Status, node: Option<&Node>);

    fn report_progress(status: &mut Self::Status, progress: Progress, note: &Note, now: Timestamp);

    /// Adds the API's own marks to what is `wanted` on a Node, and returns what was wanted there before.
    fn mark_node(machine: &Stored<Self>, role: Role, node: &NodeSettings, wanted: &mut NodeSettings) -> NodeSettings;

    /// The condition that tells others that the Node is on its way out, unless it has it.
    fn farewell(node: &Node) -> Option<Condition>;

    /// What is wrong with the machine, in a way that only this API knows.
    fn own_ailment(machine: &Stored<Self>, node: &Node) -> Option<Ailment>;

    /// Takes the steps that only this API knows. It is asked before each of the common ones.
    fn own_steps(pass: &mut Pass<'_, Self>, wishes: &Wishes) -> impl Future<Output = Result<Flow, Error>> + Send;
}

/// Finds out who has a say in a machine's fate.
#[async_trait::async_trait]
pub trait Safeguard<K: MachineKind>: Send + Sync + 'static {
    async fn guardian(&self, machine: &Stored<K>) -> Result<Guardian, Error>;

    /// What would replace it, such as its deployment.
    fn pool(&self, machine: &Stored<K>) -> Option<Key>;

    fn role(&self, machine: &Stored<K>) -> Role;

    /// How many machines its pool wants, and all that it has.
    fn peers(&self, machine: &Stored<K>) -> Option<(u32, Vec<Arc<Stored<K>>>)>;
}

pub struct MachineLoop<K: MachineKind> {
    context: Arc<Context>,
    machines: Arc<Cache<Stored<K>>>,
    queue: Queue,
    drains: Drains,
    healer: Healer,
    pub safeguard: K::Safeguard,
}

impl<K: MachineKind> MachineLoop<K> {
    pub fn new(context: Arc<Context>, machines: Arc<Cache<Stored<K>>>, safeguard: K::Safeguard) -> Arc<Self> {
        let queue = Queue::new("machine", Duration::ZERO);
        let (drains, healer) = Default::default();
        Arc::new(Self { context, machines, queue, drains, healer, safeguard })
    }

    pub async fn run(self: &Arc<Self>, stop: &CancellationToken) {
        self.healer.restart_clocks();
        self.subscribe();
        let reconcile = |key| {
            let this = self.clone();
            async move { Pass::reconcile(&this, &key).await }
        };
        self.queue.run(stop, reconcile).await;
    }

    pub fn wake(&self, machine: &Key) {
        self.queue.add(machine);
    }

    pub fn wake_at(&self, machine: &Key, moment: Timestamp) {
        self.queue.add_at(machine, moment);
    }

    /// The drains that are going on.
    pub fn drains(&self) -> Vec<(Key, Outlook)> {
        self.drains.outlooks()
    }

    /// The machines that the Node may belong to.
    pub fn near(&self, node: &Node) -> Vec<Arc<Stored<K>>> {
        let by_vm = node.provider_id.as_deref().and_then(Lookup::vm);
        self.machines.find(&by_vm.unwrap_or_else(|| Lookup::OnNode(node.id.key.name.clone())))
    }

    pub fn node_of(&self, record: &Record) -> Option<Arc<Node>> {
        self.context.target.as_ref()?.nodes.of_vm(record.provider_id, record.node_name)
    }

    pub fn node_view(&self, node: Option<&Node>) -> NodeView {
        node.map_or(if self.context.target.is_some() { NodeView::Absent } else { NodeView::NotExpected }, Node::view)
    }

    fn subscribe(self: &Arc<Self>) {
        let this = self.clone();
        self.machines.subscribe(move |change| {
            if change.affects(Stored::intent) {
                change.versions().for_each(|machine| this.queue.add(machine.key()));
            }
        });
        let this = self.clone();
        self.context.classes.subscribe(move |class| {
            this.machines
                .find(&Lookup::UsesClass(class.clone()))
                .iter()
                .for_each(|machine| this.queue.add(machine.key()));
        });

        let Some(target) = &self.context.target else { return };
        let this = self.clone();
        target.nodes.subscribe(move |change| {
            if change.old.is_some() != change.new.is_some() {
                let machines = change.versions().flat_map(|node| this.near(node));
                machines.for_each(|machine| this.healer.saw_node(machine.key(), change.new.is_none()));
            }
            if change.affects(|node| {
                (
                    node.view(),
                    node.statuses(),
                    &node.provider_id,
                    &node.settings,
                    &node.attached_volumes,
                    &node.extended_capacity,
                )
            }) {
                change.versions().flat_map(|node| this.near(node)).for_each(|machine| this.queue.add(machine.key()));
            }
        });
        let this = self.clone();
        target.pods.subscribe(move |change| {
            if change.affects(|pod| (&pod.node, pod.ends_at, pod.ready, pod.finished)) {
                change.versions().filter_map(|pod| pod.node.as_deref()).for_each(|node| this.wake_drain_of(node));
            }
        });
        let this = self.clone();
        target
            .attachments
            .subscribe(move |change| change.versions().for_each(|volume| this.wake_drain_of(&volume.node)));
        let this = self.clone();
        target.budgets.subscribe(move |change| {
            let blocked = change.versions().take(1).flat_map(|budget| this.drains.blocked_in(&budget.id.key.namespace));
            blocked.for_each(|machine| this.queue.add_after(&machine, DRAIN_DEBOUNCE));
        });
    }

    fn wake_drain_of(&self, node: &str) {
        let node = self.context.target.as_ref().and_then(|target| target.nodes.get(&Key::global(node)));
        for machine in node.iter().flat_map(|node| self.near(node)) {
            if machine.deleted || self.drains.is_going_on(machine.key()) {
                self.queue.add_after(machine.key(), DRAIN_DEBOUNCE);
            }
        }
    }
}
