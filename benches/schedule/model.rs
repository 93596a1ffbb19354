//! A fleet whose new pods are placed as kube-scheduler would: in any order, each on the emptiest node that it fits. A
//! pod that is moved lands where it is steered to.

#![allow(clippy::cast_precision_loss, reason = "floats only rank nodes")]

use engine::disrupt::{
    self, Allowance, Budget, Candidate, Choice, DisruptionReason, MinSavings, NodeLimit, PerReason, Situation,
};
use engine::rollout::Portion;
use engine::schedule::selection::Labels;
use engine::schedule::{
    self, Destination, InstanceType, Launch, Node, Place, Pod, Problem, Readiness, Resources, Simulator,
};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

/// These are the manager's defaults.
const MIN_SAVINGS: MinSavings = MinSavings { minimum: 20_000, per_pod: 500 };

pub struct Machine {
    pub kind: usize,
    pub pods: Vec<Pod>,
    /// See the fields of the same names in [`Candidate`].
    was_going: bool,
    has_moved_pods: bool,
}

impl Machine {
    pub fn new(kind: usize, pods: Vec<Pod>) -> Self {
        Self { kind, pods, was_going: false, has_moved_pods: false }
    }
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
        Budget {
            limits: vec![NodeLimit::always(Portion::Percent(10))],
            windows: Vec::new(),
            zone: jiff::tz::TimeZone::UTC,
        }
        .allows(DisruptionReason::Underutilized, self.machines.len(), 0, jiff::Timestamp::UNIX_EPOCH)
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
            self.machines
                .push(Machine::new(instance_type, pods.iter().map(|&pod| problem.pods[pod].clone()).collect()));
        }
    }

    /// Removes each pod with the probability `share`.
    pub fn remove_random_pods(&mut self, share: f64) {
        for machine in &mut self.machines {
            machine.pods.retain(|_| !self.random.random_bool(share));
            machine.has_moved_pods = false;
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
            was_going: machine.was_going,
            has_moved_pods: machine.has_moved_pods,
            ..Candidate::new(node, self.types[machine.kind].offerings[0].price, DisruptionReason::Underutilized)
        };
        let candidates: Vec<_> = self.machines.iter().enumerate().map(candidate).collect();
        let situation = Situation {
            allowance: Allowance { pools: vec![PerReason::new(|_| self.budget())], fleet: usize::MAX },
            min_savings: MIN_SAVINGS,
            replacements: &[],
            is_consolidating: false,
        };
        disrupt::choose(&mut Simulator::new(problem), &candidates, situation)
    }

    /// Carries out the commands of one consolidation reconcile, and returns how many nodes were removed.
    pub fn consolidate(&mut self) -> usize {
        let problem = self.problem();
        let Choice { commands, going_later, .. } = self.choose(&problem);
        for (node, machine) in self.machines.iter_mut().enumerate() {
            machine.was_going = going_later.contains(&node);
        }
        for plan in commands.iter().map(|command| &command.plan) {
            let first_launch = self.machines.len();
            self.machines.extend(plan.launches.iter().map(|launch| Machine::new(launch.instance_type, Vec::new())));
            for &(pod, destination) in &plan.placements {
                let machine = match destination {
                    Destination::Node(node) => &mut self.machines[node],
                    Destination::Launch(launch) => &mut self.machines[first_launch + launch],
                };
                machine.pods.push(problem.pods[pod].clone());
                machine.has_moved_pods = true;
                self.evicted += 1;
            }
        }
        let mut going: Vec<usize> = commands.iter().flat_map(|each| each.candidates.clone()).collect();
        going.sort_unstable();
        for &node in going.iter().rev() {
            self.machines.remove(node);
        }
        going.len()
    }
}
