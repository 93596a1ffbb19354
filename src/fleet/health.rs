//! Health checks, and the limits on healing that hold whoever finds a machine unhealthy.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use engine::heal::{self, Member};
use engine::health_check::{CheckedMachine, Limit, Rule, Symptom};
use engine::lifecycle::{Stage, Trouble};
use engine::rollout::Portion;
use engine::time::between;
use jiff::Timestamp;
use machinist::api::Invalid;
use machinist::api::labels::Selector;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Key, Lookup};
use serde_json::Value;

use super::deployment::Scalable;
use super::machine::Machine;
use super::pool::{Provisioner, ResolvedPool};
use super::{Object, ServedApi, StatusUpdate};

/// An object that says which machines are unhealthy, such as a MachineHealthCheck.
pub trait HealthCheck: Object {
    fn spec(&self) -> Result<HealthCheckSpec<'_>, Invalid>;

    /// Returns the patch that fills in the check's defaults.
    fn defaults_patch(&self) -> Option<Value>;

    /// Returns when the last outage of the check's cluster ended.
    fn last_recovery(&self) -> Timestamp;

    /// Whether the status says that too many machines are unhealthy.
    fn is_halted(&self) -> bool;

    /// Returns how many machines the status lists.
    fn target_count(&self) -> usize;

    fn status_update(&self, report: &HealthCheckReport) -> StatusUpdate;

    /// Returns who is asked to mend an unhealthy machine, if that is not the machine's owner.
    fn external_remediation(&self) -> Option<&dyn ExternalRemediation>;
}

pub struct HealthCheckSpec<'a> {
    pub cluster: Key,
    pub selector: &'a Selector,
    /// The rules for the conditions of the Node, and for those of the machine itself.
    pub rules: Vec<Rule<'a>>,
    pub machine_rules: Vec<Rule<'a>>,
    pub startup_timeout: Option<Duration>,
    /// The user's limit on unhealthy machines. Without one, healing halts as it does in the other APIs.
    pub limit: Option<Limit>,
}

pub struct HealthCheckReport {
    /// This is `None` for a check that cannot be read, whose counts stay as they were.
    pub counts: Option<HealthCheckCounts>,
    pub stop: Option<RemediationStop>,
}

pub struct HealthCheckCounts {
    pub targets: Vec<String>,
    pub healthy: u32,
    pub remediations_allowed: u32,
}

/// Why a check remediates nothing now.
#[derive(Clone)]
pub enum RemediationStop {
    TooManyUnhealthy(String),
    Outage(Trouble),
    /// The check cannot be read, or one of its writes was refused.
    Failed(Trouble),
}

#[async_trait::async_trait]
pub trait ExternalRemediation: Send + Sync {
    async fn is_requested(&self, machine: &dyn Machine) -> Result<bool, Error>;

    async fn request(&self, machine: &dyn Machine) -> Result<(), Error>;

    async fn withdraw(&self, machine: &dyn Machine) -> Result<(), Error>;
}

/// A machine that is replaced only on the verdict of a [`HealthCheck`].
pub trait HealthChecked: Send + Sync {
    /// Returns the machine as the engine's check examines it.
    fn checked<'a>(&'a self, node: Option<&'a Node>, now: Timestamp) -> CheckedMachine<'a>;

    /// Returns the zone that the machine asks for.
    fn zone(&self) -> Option<&str>;

    /// Whether no check may write anything on the machine.
    fn is_left_alone(&self) -> bool;

    /// Whether the machine gets verdicts, but is never remediated.
    fn skips_remediation(&self) -> bool;

    /// Whether the stored verdict is that the machine is unhealthy.
    fn is_found_unhealthy(&self) -> bool;

    /// Returns the name of the check that stored that verdict.
    fn found_unhealthy_by(&self) -> Option<&str>;

    fn verdict_patch(&self, verdict: &Verdict, now: Timestamp) -> Option<Value>;
}

pub enum Verdict<'a> {
    Healthy,
    Unhealthy {
        /// The symptom and its message, or `None` to leave those of another check as they are.
        finding: Option<(&'a Symptom, &'a str)>,
        /// Who is now asked to deal with the machine, if anyone is.
        remediator: Option<Remediator>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remediator {
    /// The machine's owner replaces it.
    Owner,
    External,
}

/// A group of machines that may have one cause of failure in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum FailureDomain {
    Pool(Key),
    /// The machines that one health check selects.
    Check,
    Zone(String),
    /// The machines of one workload cluster.
    Cluster,
    /// All machines of one API.
    Fleet,
}

impl fmt::Display for FailureDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool(pool) => write!(f, "the machines of {}", pool.name),
            Self::Check => write!(f, "this check's machines"),
            Self::Zone(zone) => write!(f, "the machines in zone {zone}"),
            Self::Cluster => write!(f, "the cluster's machines"),
            Self::Fleet => write!(f, "all machines"),
        }
    }
}

/// Returns the shortest timeout that a health check of the machine gives the Node's `Ready` condition as it is now.
pub fn ready_timeout(api: &ServedApi, machine: &dyn Machine, node: &Node) -> Option<Duration> {
    let checks = api.health_checks.as_ref()?.find(&Lookup::InCluster(machine.cluster()?));
    let specs =
        checks.iter().filter_map(|check| check.spec().ok()).filter(|spec| spec.selector.matches(&machine.labels));
    let applies = |rule: &Rule| rule.condition == "Ready" && node.status_of("Ready") == Some(rule.status);
    specs.flat_map(|spec| spec.rules).filter(applies).map(|rule| rule.timeout).min()
}

/// The machines that are replaced alongside one another, so that their pool loses only so many at once.
pub struct Peers {
    /// This is `None` for a pool that cannot be read or cannot launch. Such a pool replaces nothing, so none of its
    /// machines has a turn.
    replicas: Option<u32>,
    max_in_flight: Portion,
    machines: Vec<Arc<dyn Machine>>,
}

impl Peers {
    /// Returns the machines of the machine's pool, if it has a pool.
    pub fn of(api: &ServedApi, machine: &dyn Machine) -> Option<Self> {
        let one_at_a_time = Portion::Count(1);
        let Some(deployments) = &api.deployments else {
            // A Provisioner wants the machines that it has. Its launches for other pods hold up no healing.
            let mut machines = api.machines_of_provisioner(&machine.provisioned()?.provisioner()?);
            machines.retain(|peer| {
                let observed = peer.observed();
                observed.has_registered && !matches!(observed.progress.stage, Stage::Creating | Stage::Joining)
            });
            let is_broken = |pool: Arc<dyn Provisioner>| ResolvedPool::of(api, &*pool, Timestamp::now()).is_err();
            let replicas =
                machines.len().try_into().ok().filter(|_| !api.provisioner_of(machine).is_some_and(is_broken));
            return Some(Self { replicas, max_in_flight: one_at_a_time, machines });
        };
        let wanted = |pool: &dyn Scalable| pool.invalid().is_none().then(|| pool.replicas().unwrap_or(0));
        let set = api.set_of(machine)?;
        Some(match api.deployment_of(machine) {
            Some(deployment) => Self {
                replicas: wanted(&*deployment),
                max_in_flight: deployment.spec().map_or(one_at_a_time, |spec| spec.max_remediations),
                machines: deployments.machines_of(&deployment),
            },
            None => Self {
                replicas: wanted(&*set),
                max_in_flight: one_at_a_time,
                machines: api.machines.find(&set.children()),
            },
        })
    }

    /// Whether the pool may lose another machine now.
    ///
    /// A replacement that has been stuck for longer than the `stuck_timeout` is not waited for. A machine that
    /// `is_lost` waits for a turn itself, so it is no replacement under way even if it never joined.
    pub fn has_turn(&self, stuck_timeout: Duration, is_lost: impl Fn(&Key) -> bool, now: Timestamp) -> bool {
        let member = |machine: &Arc<dyn Machine>| {
            let observed = machine.observed();
            let leaving_for = between(observed.leaving_since.unwrap_or(now), now);
            match observed.progress.stage {
                _ if machine.deleted => Member::Leaving(leaving_for),
                _ if observed.awaits_remediation => Member::Leaving(Duration::ZERO),
                _ if is_lost(machine.key()) => Member::Joined,
                Stage::Failed if observed.preserved_until.is_some() => Member::Joined,
                Stage::Creating | Stage::Joining => Member::Starting(between(machine.created, now)),
                Stage::Failed | Stage::Draining | Stage::Deleting => Member::Leaving(leaving_for),
                _ => Member::Joined,
            }
        };
        let members: Vec<Member> = self.machines.iter().map(member).collect();
        self.replicas.is_some_and(|replicas| {
            heal::has_turn(replicas, self.max_in_flight.of(replicas, u64::div_ceil), &members, stuck_timeout)
        })
    }
}
