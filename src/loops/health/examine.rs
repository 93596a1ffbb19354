//! What a health check finds of its machines, and whether it may act on that.

use std::sync::Arc;

use engine::heal::Tally;
use engine::health_check::{Check, Finding, Symptom};
use engine::{count, heal};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::labels::ZONE;
use machinist::cluster::Lookup;
use machinist::cluster::kinds::Node;

use crate::fleet::health::{FailureDomain, HealthCheckCounts, HealthCheckSpec, HealthChecked, RemediationStop};
use crate::fleet::machine::Machine;
use crate::fleet::{Connection, ServedApi, Target};

/// No timeout counts the time before these moments. See the fields of the same name in [`Check`].
#[derive(Clone, Copy)]
pub struct Clocks {
    pub started: Timestamp,
    pub restarted: Timestamp,
}

/// One of the machines that the check selects.
pub struct Examined {
    pub machine: Arc<dyn Machine>,
    pub connection: Connection,
    /// This is `None` if the machine is healthy, or its cluster cannot be seen.
    pub finding: Option<Finding>,
}

impl Examined {
    pub fn is_healthy(&self) -> bool {
        self.finding.is_none() && self.connection.outage().is_none()
    }

    /// Returns the symptom, once its timeout has run out.
    pub fn overdue_symptom(&self, now: Timestamp) -> Option<&Symptom> {
        self.finding.as_ref().filter(|(_, due)| *due <= now).map(|(symptom, _)| symptom)
    }

    /// Whether the machine may be remediated, and has not been given up already.
    pub fn may_be_remediated(&self) -> bool {
        let observed = self.machine.observed();
        let is_exempt =
            self.machine.health_checked().is_none_or(|checked| checked.is_left_alone() || checked.skips_remediation());
        !is_exempt && observed.hold.is_none() && !observed.awaits_remediation && self.connection.outage().is_none()
    }

    /// Whether the machine was given up and replaced, and stays only for its local volumes.
    fn is_set_aside(&self) -> bool {
        self.machine.observed().awaits_remediation && self.machine.state().volume_pins.is_some()
    }
}

pub struct Examination {
    pub now: Timestamp,
    pub machines: Vec<Examined>,
    pub stop: Option<RemediationStop>,
    pub remediations_allowed: u32,
    /// The Nodes have just been read live. No machine is given up otherwise.
    pub is_confirmed: bool,
}

impl Examination {
    /// Returns `None` while a cluster is still being connected to.
    pub fn observe(api: &ServedApi, spec: &HealthCheckSpec, clocks: Clocks, now: Timestamp) -> Option<Self> {
        let check = Check {
            rules: spec.rules.clone(),
            machine_rules: spec.machine_rules.clone(),
            startup_timeout: spec.startup_timeout,
            started: clocks.started,
            restarted: clocks.restarted,
        };
        let mut machines = Vec::new();
        // Every machine of the cluster counts towards a halt, and only the check's own can be stopped by one.
        let mut health_by_domain = Vec::new();
        let mut affected_domains = Vec::new();
        for machine in api.machines.find(&Lookup::InCluster(spec.cluster.clone())) {
            let Some(checked) = machine.health_checked().filter(|_| !machine.deleted) else { continue };
            let observed = machine.observed();
            let connection = machine.connection();
            let node = connection.node(&observed);
            // A NodeClaim's Machine is healed by its NodePool, and no set would act on this check's verdict.
            let is_selected = spec.selector.matches(&machine.labels) && !machine.backs_claim();
            let finding = match connection {
                Connection::Connecting => return None,
                Connection::Up(_) | Connection::NoCluster if is_selected => {
                    check.examine(&checked.checked(node.as_deref(), now))
                }
                _ => None,
            };
            let is_unhealthy = match &finding {
                Some((symptom, _)) => symptom.may_be_shared(),
                None => {
                    !is_selected && connection.target().is_some() && !node.as_ref().is_some_and(|node| node.is("Ready"))
                }
            };
            // A machine that was given up already does not count, so failures that come one after another are each
            // healed.
            if observed.has_registered && !observed.awaits_remediation {
                let domains = failure_domains(api, &*machine, checked, node.as_deref(), is_selected);
                if is_unhealthy && is_selected {
                    affected_domains.extend(domains.clone());
                }
                health_by_domain.extend(domains.into_iter().map(|domain| (domain, is_unhealthy)));
            }
            if is_selected {
                machines.push(Examined { machine, connection, finding });
            }
        }

        let percent = api.context.settings.defaults.unhealthy_percent;
        let tally: Tally<FailureDomain> = health_by_domain.into_iter().collect();
        let halted = affected_domains.iter().find(|domain| tally.halts(domain, percent));
        let allowed = remediations_allowed(&machines, spec, halted, percent);
        Some(Self {
            now,
            machines,
            remediations_allowed: allowed.clone().unwrap_or(0),
            stop: allowed.err(),
            is_confirmed: false,
        })
    }

    pub fn counts(&self) -> HealthCheckCounts {
        HealthCheckCounts {
            targets: self.machines.iter().map(|examined| examined.machine.name().to_owned()).collect(),
            healthy: count(self.machines.iter().filter(|examined| examined.is_healthy())),
            remediations_allowed: self.remediations_allowed,
        }
    }

    /// Returns the clusters that the machines' Nodes are in.
    pub fn targets(&self) -> Vec<Arc<Target>> {
        let targets = self.machines.iter().filter_map(|examined| examined.connection.target());
        targets.unique_by(|target| Arc::as_ptr(target)).cloned().collect()
    }
}

fn failure_domains(
    api: &ServedApi,
    machine: &dyn Machine,
    checked: &dyn HealthChecked,
    node: Option<&Node>,
    is_selected: bool,
) -> Vec<FailureDomain> {
    let zone = node.and_then(|node| node.label(ZONE)).or(checked.zone());
    let domains = [
        api.deployment_of(machine).map(|deployment| FailureDomain::Pool(deployment.key().clone())),
        is_selected.then_some(FailureDomain::Check),
        zone.map(|zone| FailureDomain::Zone(zone.into())),
        Some(FailureDomain::Cluster),
    ];
    domains.into_iter().flatten().collect()
}

/// The user's own limit, if there is one, takes the place of a halt in the `halted` failure domain.
fn remediations_allowed(
    machines: &[Examined],
    spec: &HealthCheckSpec,
    halted: Option<&FailureDomain>,
    percent: u32,
) -> Result<u32, RemediationStop> {
    if let Some(outage) = machines.iter().find_map(|examined| examined.connection.outage()) {
        return Err(RemediationStop::Outage(outage.clone()));
    }
    let counted = || machines.iter().filter(|examined| !examined.is_set_aside());
    let total = count(counted());
    let unhealthy = count(counted().filter(|examined| !examined.is_healthy()));
    let allowed = match (&spec.limit, halted) {
        (Some(limit), _) => limit.room(unhealthy, total).ok_or_else(|| {
            format!("{unhealthy} of {total} machines are not healthy, which is beyond the check's limit")
        }),
        (None, Some(domain)) => Err(heal::halt_message(domain, percent) + "; remediation.triggerIf sets another limit"),
        (None, None) => Ok(heal::room(unhealthy, total, percent)),
    };
    allowed.map_err(RemediationStop::TooManyUnhealthy)
}
