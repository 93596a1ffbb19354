//! What the deployments and sets of every API have in common: taking turns, waking one another, owning, numbering, and
//! creating and deleting in batches. An API's own loops translate its objects and its status.

mod batches;
pub mod ownership;
pub mod progress;
pub mod revisions;
mod scaling;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use machinist::cluster::events::Recorder;
use machinist::cluster::{Cache, Error, Indexed, Key, Locks, Lookup, Reconciler, Requeue, Stored};
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;

pub use self::batches::Batch;
use self::ownership::Parent;
pub use self::survey::{Family, Survey};
use super::Context;

/// A set or a deployment counts all of its machines on each pass, and writes what it counted.
const PACE: Duration = Duration::from_millis(100);

/// An object, and the right to act on its family.
type Turn<K> = Option<(Arc<Stored<K>>, OwnedMutexGuard<()>)>;

pub struct Families<D: Parent, S: Parent, M: Indexed> {
    pub deployments: Arc<Cache<Stored<D>>>,
    pub sets: Arc<Cache<Stored<S>>>,
    pub machines: Arc<Cache<Stored<M>>>,
    pub deployment_queue: Reconciler,
    pub set_queue: Reconciler,
    /// A deployment and its sets take turns, so that no two of them spend the same allowance.
    turns: Locks<Key>,
    events: Recorder,
}

impl<D: Parent, S: Parent, M: Indexed> Families<D, S, M> {
    /// The `names` are those of the two queues.
    pub fn new(
        context: &Context,
        names: [&'static str; 2],
        deployments: Arc<Cache<Stored<D>>>,
        sets: Arc<Cache<Stored<S>>>,
        machines: Arc<Cache<Stored<M>>>,
    ) -> Arc<Self> {
        let [deployment_queue, set_queue] = names.map(|name| Reconciler::new(name, PACE));
        let (turns, events) = (Locks::default(), context.events.clone());
        Arc::new(Self { deployments, sets, machines, deployment_queue, set_queue, turns, events })
    }

    pub async fn run<F, G>(
        &self,
        stop: &CancellationToken,
        deployment: impl Fn(Key) -> F + Send + Sync,
        set: impl Fn(Key) -> G + Send + Sync,
    ) where
        F: Future<Output = Result<Requeue, Error>> + Send + 'static,
        G: Future<Output = Result<Requeue, Error>> + Send + 'static,
    {
        let size = |head: Option<Arc<Stored<D>>>| head.map_or(0, |head| self.machines_of(&head.children()).len());
        let head_of = |set: &Key| self.deployment_of(&*self.sets.get(set)?);
        tokio::join!(
            self.set_queue.run_sized(stop, |key| size(head_of(key)), set),
            self.deployment_queue.run_sized(stop, |key| size(self.deployments.get(key)), deployment),
        );
    }

    pub async fn turn_of_deployment(&self, key: &Key) -> Result<Turn<D>, Error> {
        let turn = self.turns.lock(key).await;
        self.sets.settle(&key.namespace).await?;
        Ok(self.deployments.get(key).zip(Some(turn)))
    }

    pub async fn turn_of_set(&self, key: &Key) -> Result<Turn<S>, Error> {
        let head = self.sets.get(key).and_then(|set| set.parent::<D>());
        let turn = self.turns.lock(head.as_ref().unwrap_or(key)).await;
        self.machines.settle(&key.namespace).await?;
        match self.sets.get(key) {
            Some(set) if set.parent::<D>() != head => {
                Err(Error::conflict(&format!("act on {key}"), "it has another owner"))
            }
            set => Ok(set.zip(Some(turn))),
        }
    }

    pub fn deployment_of(&self, set: &Stored<S>) -> Option<Arc<Stored<D>>> {
        let (head, owner) = (set.parent::<D>()?, set.controller()?);
        self.deployments.get(&head).filter(|deployment| *deployment.id.uid == *owner.uid)
    }

    pub fn set_of(&self, machine: &Stored<M>) -> Option<Arc<Stored<S>>> {
        self.sets.get(&machine.parent::<S>()?)
    }

    /// Whether the machine's set or deployment lets local volumes go.
    pub fn consent(&self, machine: &Stored<M>) -> Option<bool> {
        ownership::consent(machine, &self.sets, &self.deployments)
    }

    pub fn siblings(&self, set: &Stored<S>) -> Vec<Arc<Stored<S>>> {
        let mut siblings = self.deployment_of(set).map(|head| self.sets.find(&head.children())).unwrap_or_default();
        siblings.retain(|sibling| sibling.key() != set.key());
        siblings
    }

    pub fn machines_of(&self, sets: &Lookup) -> Vec<Arc<Stored<M>>> {
        self.sets.find(sets).iter().flat_map(|set| self.machines.find(&set.children())).collect()
    }

    /// The latest version of the set, unless it has been edited. No status may claim to have observed such an edit.
    pub fn unedited(&self, set: &Stored<S>) -> Option<Arc<Stored<S>>> {
        self.sets.get(set.key()).filter(|latest| (&latest.id.uid, latest.generation) == (&set.id.uid, set.generation))
    }

    /// Adopts sets, and their machines too: restored sets must not be counted before they have those.
    pub async fn claim_all(&self, deployment: &Stored<D>) -> Result<(), Error> {
        ownership::claim(&self.deployments, deployment, &self.sets).await?;
        if self.machines.any(&Lookup::OwnerlessIn(deployment.key().namespace.clone())) {
            for set in self.sets.find(&deployment.children()).iter().filter(|set| !set.deleted) {
                match ownership::claim(&self.sets, set, &self.machines).await {
                    // The set says so itself.
                    Err(error) if error.is_permanent() => {}
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }

    /// Adopts and releases Machines. The set's status has `observed` a generation, and `counted` so many.
    pub async fn claim_machines(&self, set: &Stored<S>, observed: Option<i64>, counted: u32) -> Result<(), Error> {
        ownership::claim(&self.sets, set, &self.machines).await?;
        if set.controller().is_none() && observed != set.generation {
            self.shrinkage_of(set, Some(counted)).await?;
        }
        Ok(())
    }

    /// What the deployment's replicas were before a manifest without any took them away, if it has had any.
    pub fn former_replicas(&self, deployment: &Stored<D>) -> Option<u32> {
        let sets = self.sets.find(&deployment.children());
        let sizes = || sets.iter().filter_map(|set| S::replicas(set.spec.as_ref().ok()?));
        self.noted_replicas(deployment).or_else(|| sizes().reduce(u32::saturating_add))
    }

    /// As they were when its sets were last sized.
    fn noted_replicas(&self, deployment: &Stored<D>) -> Option<u32> {
        let sets = self.sets.find(&deployment.children());
        let active =
            sets.iter().filter(|set| !set.deleted && set.spec.as_ref().is_ok_and(|spec| S::replicas(spec) > Some(0)));
        active.filter_map(|set| set.parsed_annotation(S::KEYS.desired)).max()
    }

    /// By how much the deployment has been scaled down since its sets were sized.
    pub async fn shrinkage(&self, deployment: &Stored<D>) -> Result<u32, Error> {
        self.shrinkage_of(deployment, self.noted_replicas(deployment)).await
    }

    /// If the `parent` wants fewer than `before`, its Machines are read anew: the mark that chooses one comes by another
    /// watch than the lower count, and may lag behind it.
    async fn shrinkage_of<P: Parent>(&self, parent: &Stored<P>, before: Option<u32>) -> Result<u32, Error> {
        let Ok(spec) = &parent.spec else { return Ok(0) };
        let (replicas, selector) = (P::replicas(spec).unwrap_or(0), P::selector(spec));
        let shrinkage = before.unwrap_or(0).saturating_sub(replicas);
        if shrinkage > 0 && replicas > 0 {
            self.machines.refresh_labelled(&parent.key().namespace, &selector.match_labels).await?;
        }
        Ok(shrinkage)
    }

    /// Sends a Warning event with a bad condition's reason and message, unless it had those `before`.
    pub fn warn_if_new<K: Indexed>(&self, object: &Stored<K>, before: Option<(&str, &str)>, now: Option<(&str, &str)>) {
        if let Some((reason, message)) = now.filter(|_| now != before) {
            self.events.warning(object, reason, message);
        }
    }

    pub fn subscribe(self: &Arc<Self>) {
        let this = self.clone();
        self.machines.subscribe(move |change| change.versions().for_each(|machine| this.wake_above(machine)));
        let this = self.clone();
        self.sets.subscribe(move |change| {
            for set in change.versions() {
                if change.affects(Stored::intent) {
                    this.set_queue.trigger(set.key());
                }
                ownership::suitors(set, &this.deployments).for_each(|key| this.deployment_queue.trigger(&key));
            }
        });
        let this = self.clone();
        self.deployments.subscribe(move |change| {
            if change.affects(Stored::intent) {
                change.versions().for_each(|deployment| this.wake_family(deployment));
            }
        });
    }

    pub fn wake_above(&self, machine: &Stored<M>) {
        ownership::suitors(machine, &self.sets).for_each(|set| self.wake_set(&set));
    }

    pub fn wake_set(&self, key: &Key) {
        self.set_queue.trigger(key);
        let deployment = self.sets.get(key).and_then(|set| self.deployments.get(&set.parent::<D>()?));
        deployment.inspect(|deployment| self.wake_family(deployment));
    }

    /// Any machine changes what every set of its deployment is allowed to do.
    pub fn wake_family(&self, deployment: &Stored<D>) {
        self.deployment_queue.trigger(deployment.key());
        for set in self.sets.find(&deployment.children()) {
            if set.spec.as_ref().is_ok_and(|spec| S::replicas(spec) > Some(0)) || self.machines.any(&set.children()) {
                self.set_queue.trigger(set.key());
            }
        }
    }
}
