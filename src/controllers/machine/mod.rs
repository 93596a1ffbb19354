//! The loop that gives a Machine its VM and takes it away again, whichever API the Machine belongs to.

mod capacity;
mod consent;
mod drain;
mod drain_memory;
mod heal;
mod mass_deletion;
mod node;
mod node_setup;
mod pass;
mod roster;
mod token;
mod user_data;
mod vm;

use std::sync::Arc;
use std::time::Duration;

use engine::drain::{DrainStatus, Policy};
use engine::lifecycle::node::NodeSettings;
use engine::lifecycle::{Cascade, DeletionGuard, NodeView, Note, Progress, UnhealthyReason};
use jiff::Timestamp;
use machinist::api::Invalid;
use machinist::api::karpenter::KubeletConfiguration;
use machinist::cloud::protocol::{Placement, Vm};
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Cache, Error, Indexed, Key, Lookup, Reconciler, Stored};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

pub(crate) use self::consent::delete;
pub use self::drain::{Emptying, Part, Terms};
use self::drain_memory::Drains;
use self::heal::Healer;
use self::mass_deletion::MassDeletions;
pub use self::node::{Condition, remember_template};
pub use self::pass::{Flow, Pass, drain_blocked, report_obstacles};
use self::token::Tokens;
use super::{Context, MachineDefaults, Reach, Target};

/// Lets the pods of a draining node change in a burst before it is looked at again.
const DRAIN_DEBOUNCE: Duration = Duration::from_millis(100);

/// What a Machine asks for.
#[derive(Default)]
pub struct Wishes {
    pub class: Key,
    /// These two win over the class's. The user data is that Secret's `value`.
    pub placement: Option<Placement>,
    pub user_data: Option<Key>,
    /// After this long, a Node that cannot be deleted is left behind.
    pub node_deletion_timeout: Option<Duration>,
    pub creation_timeout: Option<Duration>,
    pub health_timeout: Option<Duration>,
    pub health_times_out: bool,
    /// The types of the conditions that must be False, separated by commas.
    pub node_conditions: Option<String>,
    pub force_deletion: bool,
    pub node: NodeSettings,
    pub kubelet: Option<KubeletConfiguration>,
}

/// What a Machine records. It can be read even where the wishes cannot.
#[derive(Default)]
pub struct Record<'a> {
    /// Another controller makes its VM, and the API's own steps answer for the driver.
    pub external: bool,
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
    /// The CRDs whose deletion deletes every Machine of this kind: its own, and then its owners'.
    const DEFINITIONS: &[&str];
    /// Whether this loop gives a machine up for its health, or for not joining in time.
    const HEALS: bool;
    /// Whether its `managedFields` are needed, to notice another controller.
    const WATCHES_WRITERS: bool = false;
    /// The annotation that holds the driver's state, where the status has no field for it.
    const STATE_ANNOTATION: Option<&'static str> = None;

    fn wishes(machine: &Stored<Self>) -> Result<Wishes, &Invalid>;

    fn record(machine: &Stored<Self>) -> Record<'_>;

    /// In the API's own word.
    fn phase(status: &Self::Status) -> String;

    /// What the status says is going on.
    fn account(status: &Self::Status) -> Option<&str>;

    /// The patch that ties the Machine to its VM.
    fn claim_vm(machine: &Stored<Self>, vm: &Vm) -> Value;

    fn report_vm(status: &mut Self::Status, vm: &Vm);

    fn report_driver_state(_status: &mut Self::Status, _state: String) {}

    /// It comes last before each write of the status.
    fn report_node(machine: &Stored<Self>, status: &mut Self::Status, node: Option<&Node>, view: NodeView);

    fn report_progress(
        machine: &Stored<Self>,
        status: &mut Self::Status,
        progress: Progress,
        note: &Note,
        now: Timestamp,
    );

    /// Adds the API's own marks to what is `wanted` on a Node, and returns what was wanted there before.
    fn mark_node(machine: &Stored<Self>, role: Role, node: &NodeSettings, wanted: &mut NodeSettings) -> NodeSettings;

    /// The condition that tells others that the Node is on its way out, unless it has it.
    fn farewell(_node: &Node) -> Option<Condition> {
        None
    }

    /// What is wrong with the machine, in a way that only this API knows.
    fn own_ailment(_machine: &Stored<Self>, _node: &Node) -> Option<UnhealthyReason> {
        None
    }

    /// Whether a Node that pods could use still lacks something that this API waits for.
    fn is_unfinished(_machine: &Stored<Self>, _node: &Node) -> bool {
        false
    }

    /// The limits after which its drain uses force.
    fn drain_policy(machine: &Stored<Self>, defaults: &MachineDefaults) -> Policy;

    /// The name that its Node has or had.
    fn last_node_name(machine: &Stored<Self>) -> Option<&str> {
        Self::record(machine).node_name
    }

    /// Takes the steps that only this API knows. It is asked before each of the common ones.
    fn own_steps(pass: &mut Pass<'_, Self>, wishes: &Wishes) -> impl Future<Output = Result<Flow, Error>> + Send;
}

/// Finds out who has a say in a machine's fate.
#[async_trait::async_trait]
pub trait Safeguard<K: MachineKind>: Send + Sync + 'static {
    /// Whether it is this manager's to act on now.
    fn serves(&self, _machine: &Stored<K>) -> bool {
        true
    }

    fn reach(&self, machine: &Stored<K>) -> Reach;

    fn role(&self, machine: &Stored<K>) -> Role;

    async fn guard(&self, _machine: &Stored<K>, _deleted_with: Option<Cascade>) -> Result<DeletionGuard, Error> {
        Ok(DeletionGuard::None)
    }

    /// Whether its pool lets local volumes go, if it speaks of them.
    fn pool_consent(&self, machine: &Stored<K>) -> Option<bool>;

    /// Whether a deleted Machine goes with its set or pool, or by that pool's choice, as far as the caches show.
    fn is_removed_by_pool(&self, machine: &Stored<K>) -> bool;

    async fn refresh_owner(&self, machine: &Stored<K>) -> Result<(), Error>;

    /// How long this Node may stay as it is before it is dead, where something else than the Machine says so.
    fn health_timeout(&self, _machine: &Stored<K>, _node: &Node) -> Option<Duration> {
        None
    }

    /// The clusters beside the target that this namespace's machines may join.
    fn clusters_in(&self, _namespace: &str) -> Vec<Reach> {
        Vec::new()
    }

    /// What would replace it, such as its deployment.
    fn pool(&self, _machine: &Stored<K>) -> Option<Key> {
        None
    }

    /// How many machines its pool wants, and all that it has.
    fn peers(&self, _machine: &Stored<K>) -> Option<(u32, Vec<Arc<Stored<K>>>)> {
        None
    }
}

pub struct MachineLoop<K: MachineKind> {
    pub context: Arc<Context>,
    pub machines: Arc<Cache<Stored<K>>>,
    queue: Reconciler,
    drains: Drains,
    healer: Healer,
    tokens: Tokens,
    mass_deletions: MassDeletions,
    pub safeguard: K::Safeguard,
}

impl<K: MachineKind> MachineLoop<K> {
    pub fn new(
        name: &'static str,
        context: Arc<Context>,
        machines: Arc<Cache<Stored<K>>>,
        safeguard: K::Safeguard,
    ) -> Arc<Self> {
        let queue = Reconciler::new(name, Duration::ZERO);
        let (drains, healer, tokens, mass_deletions) = Default::default();
        Arc::new(Self { context, machines, queue, drains, healer, tokens, mass_deletions, safeguard })
    }

    pub async fn run(self: &Arc<Self>, stop: &CancellationToken) {
        self.healer.restart_clocks();
        self.subscribe();
        let reconcile = |key| {
            let this = self.clone();
            // A pass is large, and most end at once. So it takes no room before it starts.
            async move { Box::pin(Pass::reconcile(&this, &key)).await }
        };
        self.queue.run(stop, reconcile).await;
    }

    pub fn wake(&self, machine: &Key) {
        self.queue.trigger(machine);
    }

    pub fn wake_at(&self, machine: &Key, moment: Timestamp) {
        self.queue.trigger_at(machine, moment);
    }

    pub fn wake_soon(&self, machine: &Key) {
        self.queue.trigger_after(machine, DRAIN_DEBOUNCE);
    }

    /// The drains that are going on.
    pub fn drains(&self) -> Vec<(Key, DrainStatus)> {
        self.drains.outlooks()
    }

    /// The machines that the Node may belong to.
    pub fn near(&self, node: &Node) -> Vec<Arc<Stored<K>>> {
        let by_vm = node.provider_id.as_deref().and_then(Lookup::vm);
        self.machines.find(&by_vm.unwrap_or_else(|| Lookup::OnNode(node.name().into())))
    }

    pub fn node_of(&self, machine: &Stored<K>) -> Option<Arc<Node>> {
        self.safeguard.reach(machine).node(&K::record(machine))
    }

    fn subscribe(self: &Arc<Self>) {
        let this = self.clone();
        self.machines.subscribe(move |change| {
            if change.affects(|machine| machine.intent_but(K::STATE_ANNOTATION)) {
                change.versions().for_each(|machine| this.queue.trigger(machine.key()));
            }
        });
        let this = self.clone();
        self.context.classes.subscribe(move |class| {
            this.machines
                .find(&Lookup::UsesClass(class.clone()))
                .iter()
                .for_each(|machine| this.queue.trigger(machine.key()));
        });

        self.context.target.as_ref().inspect(|target| self.watch(target));
    }

    /// From now on, what happens in this cluster wakes its machines.
    pub fn watch(self: &Arc<Self>, target: &Target) {
        let this = self.clone();
        target.nodes.subscribe(move |change| {
            if change.old.is_some() != change.new.is_some() {
                let machines = change.versions().flat_map(|node| this.near(node));
                machines.for_each(|machine| this.healer.saw_node(machine.key(), change.new.is_none()));
            }
            if change.affects(|node| {
                (
                    node.view(),
                    node.deleted,
                    &node.allocatable,
                    node.statuses(),
                    &node.provider_id,
                    &node.settings,
                    &node.attached_volumes,
                    &node.extended_capacity,
                )
            }) {
                change
                    .versions()
                    .flat_map(|node| this.near(node))
                    .for_each(|machine| this.queue.trigger(machine.key()));
            }
        });
        let (this, nodes) = (self.clone(), target.nodes.clone());
        target.pods.subscribe(move |change| {
            if change.affects(Pod::eviction_inputs) {
                change
                    .versions()
                    .filter_map(|pod| pod.node.as_deref())
                    .for_each(|node| this.wake_drain_of(&nodes, node));
            }
        });
        let (this, nodes) = (self.clone(), target.nodes.clone());
        target
            .attachments
            .subscribe(move |change| change.versions().for_each(|volume| this.wake_drain_of(&nodes, &volume.node)));
        let this = self.clone();
        target.subscribe_to_local_volumes(move |node| {
            this.near(node).iter().for_each(|machine| this.wake(machine.key()));
        });
        let this = self.clone();
        target.budgets.subscribe(move |change| {
            let blocked = change.versions().take(1).flat_map(|budget| this.drains.blocked_in(&budget.id.key.namespace));
            blocked.for_each(|machine| this.queue.trigger_after(&machine, DRAIN_DEBOUNCE));
        });
    }

    fn wake_drain_of(&self, nodes: &Cache<Node>, node: &str) {
        for machine in nodes.get(&Key::global(node)).iter().flat_map(|node| self.near(node)) {
            if machine.deleted || self.drains.is_going_on(machine.key()) {
                self.queue.trigger_after(machine.key(), DRAIN_DEBOUNCE);
            }
        }
    }
}
