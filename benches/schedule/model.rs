//! A fleet whose pods are placed as kube-scheduler would: in any order, each on the emptiest node that it fits.

#![allow(clippy::cast_precision_loss, reason = "floats only rank nodes")]

use engine::disrupt::{self, Allowance, Budget, Candidate, Choice, DisruptionReason, MinSavings};
use engine::rollout::Portion;
use engine::schedule::selection::Labels;
use engine::schedule::{self, InstanceType, Launch, Node, Place, Pod, Problem, Readiness, Resources, Simulator};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

/// These are the manager's defaults.
const MIN_SAVINGS: MinSavings = MinSavings { minimum: 20_000, per_pod: 500 };

pub struct Machine {
    pub kind: usize,
    pub pods: Vec<Pod>,
}

pub struct Fleet {
    pub types: Vec<InstanceType>,
    pub machines: Vec<Machine>,
    pub evicted: usize,
    pub random: StdRng,
}

impl Fleet {
    pub fn new(types: Vec<InstanceType>, seed: u64) -> Self {
        Self { types, machines: Vec::new(), evicted: 0, random: StdRng::seed_from_u64(seed) }
    }

    pub fn price(&self) -> u64 {
        self.machines.iter().map(|machine| self.types[machine.kind].offerings[0].price).sum()
    }

    pub fn budget(&self) -> usize {
        Budget { nodes: Portion::Percent(10), windows: Vec::new() }.allows(
            self.machines.len(),
            0,
            jiff::Timestamp::UNIX_EPOCH,
        )
    }

    /// Scores the node for the pod as kube-scheduler does, by the room that would be left. Returns `None` if the pod
    /// does not fit.
    fn score(&self, machine: &Machine, pod: &Pod) -> Option<f64> {
        let whole = &self.types[machine.kind].allocatable;
        let mut used = Resources::default();
        for pod in machine.pods.iter().chain([pod]) {
            used.add(&pod.needs.requests);
        }
        let [cpu, memory] = ["cpu", "memory"].map(|name| used.get(name) as f64 / whole.get(name) as f64);
        whole.exceeded_by(&used).is_none().then(|| 2.0 - cpu.midpoint(memory) - (cpu - memory).abs() / 2.0)
    }

    /// Places the pods on the existing machines, and returns the pods that fit nowhere.
    fn spread(&mut self, mut pods: Vec<Pod>) -> Vec<Pod> {
        pods.shuffle(&mut self.random);
        pods.retain(|pod| {
            let scores = self
                .machines
                .iter()
                .enumerate()
                .filter_map(|(index, machine)| Some((self.score(machine, pod)?, index)));
            let Some((_, best)) = scores.max_by(|one, other| one.0.total_cmp(&other.0)) else { return true };
            self.machines[best].pods.push(pod.clone());
            false
        });
        pods
    }

    pub fn add(&mut self, pods: Vec<Pod>) {
        let pending = self.spread(pods);
        let problem = super::cases::problem(pending, self.types.clone());
        for Launch { instance_type, pods, .. } in schedule::plan(&problem).launches {
            self.machines.push(Machine {
                kind: instance_type,
                pods: pods.iter().map(|&pod| problem.pods[pod].clone()).collect(),
            });
        }
    }

    /// Removes each pod with the probability `share`.
    pub fn remove_random_pods(&mut self, share: f64) {
        for machine in &mut self.machines {
            machine.pods.retain(|_| !self.random.random_bool(share));
        }
    }

    pub fn problem(&self) -> Problem<'static> {
        static NONE: Labels = Labels::new();
        let mut problem = super::cases::problem(Vec::new(), self.types.clone());
        for (index, machine) in self.machines.iter().enumerate() {
            let allocatable = self.types[machine.kind].allocatable.clone().into();
            problem.nodes.push(Node {
                name: "",
                labels: &NONE,
                taints: Vec::new(),
                allocatable,
                readiness: Readiness::Up,
            });
            problem.pods.extend(machine.pods.iter().map(|pod| Pod { place: Place::Movable(index), ..pod.clone() }));
        }
        problem
    }

    pub fn choose(&self, problem: &Problem) -> Choice {
        let candidate = |(node, machine): (usize, &Machine)| Candidate {
            node,
            pool: 0,
            price: self.types[machine.kind].offerings[0].price,
            reason: DisruptionReason::Underutilized,
        };
        let candidates: Vec<_> = self.machines.iter().enumerate().map(candidate).collect();
        disrupt::choose(
            &mut Simulator::new(problem),
            &candidates,
            Allowance { pools: vec![self.budget()], fleet: usize::MAX },
            MIN_SAVINGS,
        )
    }

    /// Carries out the commands of one consolidation reconcile, and returns how many nodes were removed.
    pub fn consolidate(&mut self) -> usize {
        let problem = self.problem();
        let commands = self.choose(&problem).commands;
        let mut going: Vec<usize> = commands.iter().flat_map(|each| each.candidates.clone()).collect();
        going.sort_unstable();
        let evicted: Vec<Pod> = going.iter().rev().flat_map(|&node| self.machines.remove(node).pods).collect();
        self.evicted += evicted.len();
        // The replacements are reserved, and get the pods that fit nowhere else.
        let mut pending = self.spread(evicted);
        for launch in commands.iter().flat_map(|each| &each.launches) {
            let take = |&planned: &usize| {
                Some(pending.swap_remove(pending.iter().position(|pod| pod.needs == problem.pods[planned].needs)?))
            };
            self.machines
                .push(Machine { kind: launch.instance_type, pods: launch.pods.iter().filter_map(take).collect() });
        }
        self.add(pending);
        going.len()
    }
}
