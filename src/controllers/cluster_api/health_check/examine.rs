//! What a check makes of its machines, and whether it may act on that.

use std::sync::Arc;

use engine::heal::Tally;
use engine::health_check::{self, CheckedMachine, Finding, NodeObservation, Rule, Symptom};
use engine::{count, heal};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::NodeCondition;
use machinist::api::cluster_api::{CheckSpec, Condition, Machine, Severity, names};
use machinist::api::condition::HELD;
use machinist::api::labels;
use machinist::api::removal::VOLUME_PINS;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Lookup, Stored};

use super::{ALLOWED, Check, Checks, TOO_MANY};
use crate::controllers::cluster_api::machine::conditions::{INFRASTRUCTURE_READY, NODE_HEALTHY, OWNER_REMEDIATED};
use crate::controllers::machine::MachineKind;
use crate::controllers::{Reach, Target};

pub struct Case {
    pub machine: Arc<Stored<Machine>>,
    pub reach: Reach,
    /// `None` if it is healthy, or cannot be seen.
    pub finding: Option<Finding>,
}

impl Case {
    pub fn is_healthy(&self) -> bool {
        self.finding.is_none() && self.reach.trouble().is_none()
    }

    pub fn fatal(&self, now: Timestamp) -> Option<&Symptom> {
        self.finding.as_ref().filter(|(_, due)| *due <= now).map(|(symptom, _)| symptom)
    }

    /// It was given up and replaced, and stays only for its local volumes.
    fn is_set_aside(&self) -> bool {
        self.machine.status.conditions.is(OWNER_REMEDIATED, "False") && self.machine.annotation(VOLUME_PINS).is_some()
    }

    pub fn is_left_alone(&self) -> bool {
        [names::PAUSED, names::OTHER_CONTROLLER].iter().any(|key| self.machine.annotation(key).is_some())
    }

    /// Whether it may be remediated, and has not been given up already.
    pub fn is_open(&self) -> bool {
        let (machine, conditions) = (&self.machine, &self.machine.status.conditions);
        let spared = self.is_left_alone() || machine.annotation(names::SKIP_REMEDIATION).is_some();
        !spared
            && conditions.get(HELD).is_none()
            && !conditions.is(OWNER_REMEDIATED, "False")
            && self.reach.trouble().is_none()
    }
}

pub struct Round {
    pub now: Timestamp,
    pub cases: Vec<Case>,
    /// Why nothing is remediated.
    pub stop: Option<Condition>,
    pub room: u32,
    /// The Nodes have just been read live. No machine is given up otherwise.
    pub confirmed: bool,
}

impl Round {
    pub fn total(&self) -> u32 {
        count(self.cases.iter())
    }

    pub fn healthy(&self) -> u32 {
        count(self.cases.iter().filter(|case| case.is_healthy()))
    }

    pub fn targets(&self) -> Vec<Arc<Target>> {
        let mut targets: Vec<_> = self.cases.iter().filter_map(|case| case.reach.target()).collect();
        targets.sort_by_key(Arc::as_ptr);
        targets.dedup_by_key(|target| Arc::as_ptr(target));
        targets
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Scope {
    Check,
    Deployment(String),
    Zone(String),
    Cluster,
}

fn patient<'a>(machine: &Stored<Machine>, reach: &Reach, node: Option<&'a Node>, now: Timestamp) -> CheckedMachine<'a> {
    let conditions = &machine.status.conditions;
    let since = |kind, applies: bool| conditions.get(kind).filter(|_| applies).and_then(Condition::since);
    let sight = match (
        node.filter(|node| (node.provider_id.is_some() || machine.status.node_ref.is_some()) && !node.deleted),
        reach,
    ) {
        (Some(node), _) => {
            let timed = |found: &'a NodeCondition| {
                (&*found.type_, &*found.status, found.last_transition_time.as_ref().map_or(node.created, |time| time.0))
            };
            NodeObservation::Node(node.conditions.iter().map(timed).collect())
        }
        (None, Reach::Nowhere) if machine.status.infrastructure_ready => NodeObservation::Node(Vec::new()),
        _ if machine.status.node_ref.is_some() => NodeObservation::NodeLost(
            since(NODE_HEALTHY, conditions.reason(NODE_HEALTHY) == Some("NodeNotFound")).unwrap_or(now),
        ),
        _ => NodeObservation::NoNodeYet(
            since(INFRASTRUCTURE_READY, conditions.is(INFRASTRUCTURE_READY, "True")).unwrap_or(machine.created),
        ),
    };
    CheckedMachine {
        requested: machine.annotation(names::REMEDIATE).is_some(),
        has_failed: machine.status.has_failed(),
        sight,
    }
}

impl Checks {
    /// `None` while a cluster is connecting.
    pub(super) fn examine(&self, check: &Check, spec: &CheckSpec) -> Option<Round> {
        let (now, cluster, management) = (Timestamp::now(), check.key().sibling(&spec.cluster_name), &self.management);
        let rules = spec.unhealthy_conditions.iter().map(|rule| Rule {
            condition: &rule.r#type,
            status: &rule.status,
            timeout: rule.timeout.get(),
        });
        let restarted = self.restarted.lock().get(check.key()).copied().unwrap_or(Timestamp::MIN);
        let judge = health_check::Check {
            rules: rules.collect(),
            startup_timeout: spec.startup_timeout(),
            started: *self.started.lock(),
            restarted: restarted.max(management.workloads.recovered(&cluster)),
        };

        let (mut cases, mut ailments, mut suspects) = (Vec::new(), Vec::new(), Vec::new());
        for machine in management
            .families
            .machines
            .find(&Lookup::InCluster(cluster))
            .into_iter()
            .filter(|machine| !machine.deleted)
        {
            let reach = management.reach_of_machine(&machine);
            let (node, is_target) = (reach.node(&Machine::record(&machine)), spec.selector.matches(&machine.labels));
            let finding = match reach {
                Reach::Connecting => return None,
                Reach::Up(_) | Reach::Nowhere if is_target => {
                    judge.examine(&patient(&machine, &reach, node.as_deref(), now))
                }
                _ => None,
            };
            let ails = match &finding {
                Some((symptom, _)) => symptom.may_be_shared(),
                None => !is_target && reach.target().is_some() && !node.as_ref().is_some_and(|node| node.is("Ready")),
            };
            // Those that were given up already do not count, so failures that come one after another are each healed.
            if machine.status.node_ref.is_some() && !machine.status.conditions.is(OWNER_REMEDIATED, "False") {
                let scopes = scopes(&machine, node.as_deref(), is_target);
                suspects.extend(scopes.iter().filter(|_| ails && is_target).cloned());
                ailments.extend(scopes.into_iter().map(|scope| (scope, ails)));
            }
            cases.extend(is_target.then(|| Case { machine, reach, finding }));
        }

        let mut round = Round { now, cases, stop: None, room: 0, confirmed: false };
        let counted = || round.cases.iter().filter(|case| !case.is_set_aside());
        let (total, unhealthy) = (count(counted()), count(counted().filter(|case| !case.is_healthy())));
        let percent = management.context.defaults.unhealthy_percent;
        let tally: Tally<Scope> = ailments.into_iter().collect();
        let room = match (spec.limit().ok()?, suspects.iter().find(|scope| tally.halts(scope, percent))) {
            (Some(limit), _) => limit
                .room(unhealthy, total)
                .ok_or(format!("{unhealthy} of {total} machines are not healthy, which is beyond the check's limit")),
            (None, Some(scope)) => Err(halt(scope, percent)),
            (None, None) => Ok(heal::room(unhealthy, total, percent)),
        };
        match (round.cases.iter().find_map(|case| case.reach.trouble()), room) {
            (Some(outage), _) => {
                round.stop =
                    Some(Condition::fails(ALLOWED, Severity::Warning, outage.reason.as_str(), &outage.message));
            }
            (None, Err(why)) => round.stop = Some(Condition::fails(ALLOWED, Severity::Warning, TOO_MANY, &why)),
            (None, Ok(room)) => round.room = room,
        }
        Some(round)
    }
}

fn scopes(machine: &Stored<Machine>, node: Option<&Node>, is_target: bool) -> Vec<Scope> {
    let zone =
        node.and_then(|node| node.label(labels::ZONE)).or(machine.spec.as_ref().ok().and_then(|spec| spec.zone()));
    let deployment = machine.labels.get(names::DEPLOYMENT_NAME).cloned().map(Scope::Deployment);
    [deployment, is_target.then_some(Scope::Check), zone.map(|zone| Scope::Zone(zone.into())), Some(Scope::Cluster)]
        .into_iter()
        .flatten()
        .collect()
}

fn halt(scope: &Scope, percent: u32) -> String {
    let machines = match scope {
        Scope::Check => "this check's machines".into(),
        Scope::Deployment(name) => format!("the machines of {name}"),
        Scope::Zone(zone) => format!("the machines in zone {zone}"),
        Scope::Cluster => "the cluster's machines".into(),
    };
    heal::halt(machines, percent) + "; maxUnhealthy sets another limit"
}
