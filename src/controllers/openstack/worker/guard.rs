//! The edits that a Worker refuses, because its machines could not follow them.

use machinist::api::extensions::{Worker, names};
use machinist::api::gardener::{MachineClass, NodeTemplate};
use machinist::api::{Invalid, MADE_FOR};
use machinist::cluster::Stored;

use super::zone::{Shared, ZonePlan};
use crate::controllers::openstack::pass::Pass;
use crate::controllers::openstack::problem::Problem;

impl Pass<Worker> {
    pub(super) fn guard(&self, plans: &[ZonePlan], shared: &Shared) -> Result<(), Problem> {
        let context = &self.parent.context;
        for deployment in self.own(&context.deployments).iter().filter(|deployment| !deployment.deleted) {
            let renamed = |pool: &String| !deployment.name().starts_with(&format!("{}-{pool}-z", shared.cluster));
            if deployment.labels.get(names::POOL).is_some_and(renamed) {
                let field = format!("Cluster {}: spec.shoot.status.technicalID", shared.namespace);
                let problem = format!("cannot change: the machines of {} would all be replaced", deployment.name());
                return Err(Invalid::new(field, problem).into());
            }
        }

        let mut in_use = self.own(&context.classes.cache);
        let has_server = |class: &Stored<MachineClass>| {
            let machines = self.machines_of(class.name());
            machines.iter().any(|machine| machine.spec.as_ref().is_ok_and(|spec| spec.provider_id().is_some()))
        };
        in_use.retain(|class| has_server(class));
        for class in &in_use {
            let settings = class.spec.as_ref().ok().and_then(|spec| spec.provider_spec.as_ref()?.get("spec"));
            if let Some(region) =
                settings.and_then(|spec| spec["region"].as_str()).filter(|region| *region != self.region())
            {
                return Err(Invalid::new("spec.region", format!("cannot change: there are servers in {region}")).into());
            }
        }
        plans.iter().try_for_each(|plan| {
            let is_its =
                |class: &str| class.rsplit_once('-').is_some_and(|(deployment, _hash)| deployment == plan.name);
            self.guard_deployment(plan, in_use.iter().any(|class| is_its(class.name())))
        })
    }

    fn guard_deployment(&self, plan: &ZonePlan, has_servers: bool) -> Result<(), Problem> {
        let Some(deployment) = self.deployment(&plan.name) else { return Ok(()) };
        let (made_for, adoptable) = (deployment.annotation(MADE_FOR), deployment.labels.contains_key(names::POOL));
        self.claim("MachineDeployment", &plan.name, made_for, adoptable)?;
        // Its replicas are then unknown, and must not be taken for none.
        let unreadable = |invalid| Problem::misconfigured(format!("MachineDeployment {}: {invalid}", plan.name));
        let template = deployment.spec.as_ref().map_err(unreadable)?.template.spec.node_template.as_ref();
        match template.map(NodeTemplate::settings).unwrap_or_default().labels.get(names::CINDER_ZONE) {
            Some(zone) if zone != plan.zone && has_servers => {
                let problem =
                    format!("{} has servers in {zone}: zones may only be added, or taken away, at the end", plan.name);
                Err(Invalid::new(format!("{}.zones", plan.pool.field), problem).into())
            }
            _ => Ok(()),
        }
    }
}
