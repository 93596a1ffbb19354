//! The loop that gives machines back: it takes each move a step on, and starts new ones.

mod drift;
mod moves;
mod preview;
mod standing;
mod survey;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::disrupt::MinSavings;
use engine::disrupt::progress::{CALLED_OFF, Step};
use engine::keep::Blocker;
use engine::rollout::Portion;
use engine::schedule::{Evacuation, Launch, Simulator};
use engine::time::{after, between};
use futures::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::karpenter::{Command, Machine, budget, names};
use machinist::cluster::kinds::{Pod, Verdict};
use machinist::cluster::{Error, Key, Lookup, Reconciler, Requeue, Stored};
use parking_lot::Mutex;

use self::moves::{Underway, takes_part};
pub use self::standing::CLOSED;
use super::Provisioning;
use super::launch::Occasion;
use super::machine::stage;
use crate::controllers::scheduling::{Snapshot, think};

/// For the last evicted pods to come back, before their replacements are open to all.
const AFTERMATH: Duration = Duration::from_secs(5);
const AFTERMATH_AT_MOST: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug)]
pub struct DisruptionSettings {
    pub drift: bool,
    pub consolidate_after: Duration,
    pub min_savings: MinSavings,
    pub retry_after: Duration,
    pub fleet: Portion,
}

/// Losing this makes some waits start anew, and lets an undone move be tried again at once.
#[derive(Default)]
struct Memory {
    /// By the Node's name.
    last_pod_event: HashMap<Arc<str>, Timestamp>,
    /// By the Machine's.
    undone: HashMap<String, (Timestamp, String)>,
    ended: HashMap<String, Timestamp>,
}

pub struct Disruptor {
    pub queue: Reconciler,
    memory: Mutex<Memory>,
}

impl Disruptor {
    pub fn new() -> Self {
        Self { queue: Reconciler::new("disruption", Duration::from_millis(100)), memory: Mutex::default() }
    }

    pub fn wake(&self) {
        self.queue.trigger(&Key::all());
    }

    fn wake_later(&self) {
        self.queue.trigger_after(&Key::all(), Duration::from_secs(2));
    }

    fn last_pod_event(&self, node: &str) -> Timestamp {
        self.memory.lock().last_pod_event.get(node).copied().unwrap_or(Timestamp::MIN)
    }

    fn undone(&self, machine: &str) -> Option<(Timestamp, String)> {
        self.memory.lock().undone.get(machine).cloned()
    }

    fn note_undone(&self, machine: &str, why: &str) {
        self.memory.lock().undone.insert(machine.into(), (Timestamp::now(), why.into()));
    }
}

impl Provisioning {
    pub(super) fn subscribe_to_disruption(self: &Arc<Self>) {
        let this = self.clone();
        self.provisioners.subscribe(move |change| {
            if change.affects(Stored::intent) {
                this.disruptor.wake();
            }
        });
        let this = self.clone();
        self.target.budgets.subscribe(move |change| {
            if change.affects(|budget| (budget.state.room > 0, budget.state.lets_unready_pods_go)) {
                this.disruptor.wake_later();
            }
        });
        let this = self.clone();
        self.target.subscribe_to_local_volumes(move |_| this.disruptor.wake_later());
        let this = self.clone();
        self.machines.subscribe(move |change| {
            if let (Some(gone), None) = (&change.old, &change.new) {
                this.disruptor.memory.lock().undone.remove(gone.name());
            }
            if change.versions().any(takes_part) {
                this.disruptor.wake();
            } else if change.affects(|machine| (machine.intent(), stage(&machine.status))) {
                this.disruptor.wake_later();
            }
        });
        let this = self.clone();
        self.target.nodes.subscribe(move |change| {
            if let (Some(gone), None) = (&change.old, &change.new) {
                this.disruptor.memory.lock().last_pod_event.remove(gone.name());
            }
            if change.affects(|node| [names::DISRUPTED, names::RESERVED].map(|taint| node.has_taint(taint)))
                && change.old.is_some()
            {
                this.disruptor.wake();
            } else if change.affects(|node| (node.view(), &node.settings)) {
                this.disruptor.wake_later();
            }
        });
        let this = self.clone();
        self.target.pods.subscribe(move |change| {
            let [old, new] = [&change.old, &change.new]
                .map(|pod| pod.as_ref().filter(|pod| pod.is_workload()).and_then(|pod| pod.node.clone()));
            if old != new {
                let nodes = old.iter().chain(&new).filter(|node| this.target.nodes.get(&Key::global(node)).is_some());
                let events: Vec<_> = nodes.map(|node| (Arc::from(&**node), Timestamp::now())).collect();
                this.disruptor.memory.lock().last_pod_event.extend(events);
            }
            if old != new || change.affects(Pod::eviction_inputs) {
                this.disruptor.wake_later();
            }
        });
    }

    pub(super) async fn disrupt(self: Arc<Self>) -> Result<Requeue, Error> {
        self.machines.settle("").await?;
        self.drop_damaged_records().await?;
        let ((moves, ended), now) = (self.moves(), Timestamp::now());
        let mut steps = self.next_steps(&moves, now);
        let (is_due, mut unread) = (|step: &Step| matches!(step, Step::Launch | Step::Commit), None);
        if steps.iter().any(is_due) {
            unread = self.provisioners.catch_up().await.err();
            steps = self.next_steps(&moves, now);
            steps.iter_mut().filter(|step| unread.is_some() && is_due(step)).for_each(|step| *step = Step::Wait);
        }
        let outcomes = join_all(moves.iter().zip(steps).map(|(underway, step)| self.take(underway, step))).await;
        let reviews = outcomes.iter().positions(|outcome| matches!(outcome, Ok(true))).collect_vec();
        let failure = unread.or(outcomes.into_iter().find_map(Result::err));
        let releasing = self.release_ended(&ended, now).await?;
        let is_underway = !moves.is_empty();
        let next = if reviews.is_empty() { self.survey().await? } else { self.review(moves, reviews).await? };
        let own = [releasing.then_some(Duration::from_secs(1)), is_underway.then_some(Duration::from_secs(30))];
        failure.map_or(Ok(Requeue::earliest(own.into_iter().flatten().map(|wait| after(now, wait)).chain(next))), Err)
    }

    /// Whether the move is due for its review.
    async fn take(&self, underway: &Underway, step: Step) -> Result<bool, Error> {
        match step {
            Step::Wait => {}
            Step::Undo(why) => self.undo(underway, why).await?,
            Step::Drain => self.drain(underway).await?,
            Step::Launch | Step::Commit => match self.look_again(underway).await? {
                Some(why) => self.undo(underway, &why).await?,
                None => return Ok(true),
            },
        }
        Ok(false)
    }

    /// Whether some are left.
    async fn release_ended(&self, ended: &[Arc<Stored<Machine>>], now: Timestamp) -> Result<bool, Error> {
        let since: HashMap<String, Timestamp> = {
            let known = &mut self.disruptor.memory.lock().ended;
            *known = ended
                .iter()
                .map(|machine| (machine.name().into(), known.get(machine.name()).copied().unwrap_or(now)))
                .collect();
            known.clone()
        };
        for machine in ended {
            let is_untried = |pod: &Arc<Pod>| pod.verdict() == Some(&Verdict::None);
            let is_busy =
                !self.awaited_by(machine).is_empty() || self.target.pods.find(&Lookup::Unbound).iter().any(is_untried);
            if between(since[machine.name()], now) >= if is_busy { AFTERMATH_AT_MOST } else { AFTERMATH } {
                self.release(machine).await?;
            }
        }
        Ok(!ended.is_empty())
    }

    /// Reads the tainted Nodes and their pods live. Returns why the move is off, if it is.
    async fn look_again(&self, underway: &Underway) -> Result<Option<String>, Error> {
        let (motive, since) = (Command::motive_of(&underway.record.reason), underway.record.since);
        let is_first = underway.record.replacements.is_none() && underway.replacements.is_empty();
        self.target.catch_up_on_volumes().await?;
        for machine in &underway.members {
            let Some(cached) = self.node_of(machine) else { return Ok(Some("its Node is gone".into())) };
            let node = self.target.nodes.refresh(&cached.id.key).await?.unwrap_or(cached);
            self.target.live_pods_on(&node).await?;
            let provisioner = machine.provisioner().and_then(|name| self.provisioners.get(&Key::global(name)));
            let budget = provisioner.and_then(|provisioner| budget(&provisioner.annotations).ok());
            if !budget.is_some_and(|budget| budget.lets_a_move_go_on(!is_first, Timestamp::now())) {
                return Ok(Some(CALLED_OFF.into()));
            }
            if let Some(pod) = self.target.workload_of(&node).iter().find(|pod| motive.is_spoilt_by(pod.created, since))
            {
                return Ok(Some(format!("pod {} has come", pod.id.key)));
            }
            // Once replacements are paid for, a budget that other drains have used up stops no move: its drain waits.
            let mut blockers = self.blockers(machine, motive);
            blockers.retain(|blocker| is_first || !matches!(blocker, Blocker::Budget { .. }));
            if let Some((_, why)) = self.obstacle(blockers.first(), &node) {
                return Ok(Some(why));
            }
            if let Some(launch) = machine.launch()
                && let Err(trouble) =
                    self.context.classes.check(&Key::new(&launch.class_namespace, &launch.class)).await
            {
                return Ok(Some(trouble.message));
            }
        }
        Ok(None)
    }

    /// Tries the moves again on the cluster as it is now, and launches or commits those that still hold.
    async fn review(self: &Arc<Self>, moves: Vec<Underway>, due: Vec<usize>) -> Result<Option<Timestamp>, Error> {
        let _alone = self.scheduling.launching.lock().await;
        let sources = match self.sources() {
            Ok((sources, _)) => sources,
            Err(until) => return Ok(Some(until)),
        };
        let (this, pools) = (self.clone(), sources.iter().map(|source| source.supply.pool.clone()).collect());
        let (moves, snapshot, outcomes) = think(move || {
            let snapshot = this.snapshot(pools, true);
            let outcomes = retry(&mut Simulator::new(&snapshot.problem()), &snapshot, &moves);
            (moves, snapshot, outcomes)
        })
        .await?;
        for (underway, outcome) in due.into_iter().map(|index| (&moves[index], &outcomes[index])) {
            match outcome {
                Some(_) if underway.record.replacements.is_some() => self.commit(underway).await?,
                Some(launches) => {
                    let occasion = Occasion::Command(&underway.record.id);
                    match self.launch_all(launches, &snapshot.cast, &sources, occasion).await {
                        Ok(()) => self.count_launched(underway, underway.replacements.len() + launches.len()).await?,
                        Err(error) if error.is_permanent() => self.undo(underway, &error.to_string()).await?,
                        Err(error) => return Err(error),
                    }
                }
                None => self.undo(underway, "its pods no longer have a place at that price").await?,
            }
        }
        Ok(Some(Timestamp::MIN))
    }
}

/// Lets the moves claim their room, those that are furthest first. Returns what each still has to launch, if it holds.
fn retry(trials: &mut Simulator, snapshot: &Snapshot, moves: &[Underway]) -> Vec<Option<Vec<Launch>>> {
    let (hosts, mut outcomes) = (snapshot.hosts_by_machine(), vec![None; moves.len()]);
    trials.expect(moves.len());
    let mut order: Vec<usize> = (0..moves.len()).collect();
    order.sort_by_key(|&index| (moves[index].record.replacements.is_none(), moves[index].record.since));
    for index in order {
        let Underway { record, members, .. } = &moves[index];
        let nodes: Vec<usize> = members.iter().filter_map(|machine| hosts.get(machine.name()).copied()).collect();
        let wary = record.replacements.is_none();
        let most = if wary { moves[index].left_to_spend() } else { 0 };
        outcomes[index] = trials.settle(&Evacuation { nodes: &nodes, most, wary }).ok();
        // Other pods may have got there before the reservation.
        let mut replacements = moves[index].replacements.iter().filter_map(|machine| hosts.get(machine.name()));
        outcomes[index].take_if(|_| replacements.any(|&host| trials.is_overfull(host)));
    }
    outcomes
}
