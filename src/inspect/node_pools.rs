//! What `status` and `explain` say of the objects that NodePools go with.

use engine::Reason;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::crds::Api;
use machinist::api::karpenter::names::NODE_CLASS_GROUP;
use machinist::cluster::Lookup;

use super::details::Detail;
use super::{Error, Inspector, Kind, Subject};
use crate::fleet::ServedApi;
use crate::fleet::pool::{NodeClass, Provisioners};
use crate::loops::pool_status::overlay_problems;

/// Returns what is wrong with the NodeClasses and NodeOverlays, and names the NodePools that nobody serves.
pub fn problems(inspector: &Inspector) -> Vec<Detail> {
    let Some(api) = inspector.fleet.api(Api::NodePool) else { return Vec::new() };
    let classes = api.node_classes.iter().flat_map(|classes| classes.all()).sorted_by_key(|class| class.key().clone());
    let of_classes = classes.filter_map(|class| {
        Some(class_problem(api, &*class)?.about(&Subject::new(Kind::NodeClass, api.api, class.key())))
    });
    of_classes.chain(of_overlays(inspector)).chain(unserved_pools(inspector)).collect()
}

fn class_problem(api: &ServedApi, class: &dyn NodeClass) -> Option<Detail> {
    if class.deleted {
        let claims = api.machines.find(&Lookup::UsesNodeClass(class.key().name.clone())).len();
        let message = format!("It is being deleted, and stays while {claims} NodeClaims use it");
        return Some(Detail::new(Reason::NodeClassTerminating, message, None));
    }
    match class.readiness() {
        Some(readiness) => readiness.err().map(|(trouble, since)| Detail::new(trouble.reason, trouble.message, since)),
        None => Some(Detail::new(Reason::Unobserved, "No manager has seen its last edit", None)),
    }
}

pub fn of_overlays(inspector: &Inspector) -> Vec<Detail> {
    let verdicts = inspector.fleet.api(Api::NodePool).and_then(|api| overlay_problems(api, Timestamp::now()));
    let problems = verdicts.into_iter().flatten().filter_map(|(overlay, problem)| Some((overlay, problem?)));
    let describe = problems.map(|(overlay, problem)| {
        Detail::new(problem.reason, problem.message, None).about(&Subject::new(
            Kind::NodeOverlay,
            Api::NodePool,
            overlay.key(),
        ))
    });
    describe.collect()
}

/// A pool of another provider's class has conditions if that provider's Karpenter is running.
pub fn unserved_pools(inspector: &Inspector) -> Vec<Detail> {
    let pools = inspector.adapters.node_pools.iter().flat_map(|adapter| adapter.pools.all());
    let unserved = pools.filter(|pool| pool.is_foreign && pool.status.conditions.is_empty());
    let message = format!("Its nodeClassRef is not of {NODE_CLASS_GROUP}, and no other controller has reported on it");
    let describe = unserved.sorted_by_key(|pool| pool.key().clone()).map(|pool| {
        let remedy = Some("`machinist convert` gives it a NodeClass.");
        let detail = Detail { remedy, ..Detail::new(Reason::Unserved, &message, None) };
        detail.about(&Subject::new(Kind::NodePool, Api::NodePool, pool.key()))
    });
    describe.collect()
}

/// Returns a summary and its details.
pub fn explain_class(inspector: &Inspector, object: &Subject) -> Result<(String, Vec<Detail>), Error> {
    let api = inspector.fleet.api(Api::NodePool).ok_or_else(|| Error::gone(object))?;
    let class = api.node_classes.as_ref().and_then(|classes| classes.get(&object.key));
    let class = class.ok_or_else(|| Error::gone(object))?;
    let claims = api.machines.find(&Lookup::UsesNodeClass(object.key.name.clone())).len();
    let source = class.vm_class().ok();
    let offers = inspector.catalogue(source.as_ref()).map(|catalogue| {
        let source = if catalogue.class == object.key {
            "OpenStack".into()
        } else {
            format!("MachineClass {}", catalogue.class)
        };
        format!("offers {} instance types of {source}, and ", catalogue.types.len())
    });
    let summary = format!("{}is used by {claims} NodeClaims", offers.unwrap_or_default());
    Ok((summary, class_problem(api, &*class).into_iter().collect()))
}

/// Returns a summary and its details.
pub fn explain_overlay(inspector: &Inspector, object: &Subject) -> (String, Vec<Detail>) {
    let mut problems = of_overlays(inspector);
    problems.retain(|problem| problem.object.as_ref() == Some(object));
    let pools = Provisioners::observe(&inspector.fleet, Timestamp::now()).ready;
    let changed = pools.iter().filter(|ready| ready.resolved.overlaid.applied.contains(&*object.key.name));
    let summary =
        match changed.map(|ready| Subject::new(Kind::Provisioner, ready.api.api, ready.provisioner.key())).join(", ") {
            pools if pools.is_empty() => "changes the instance types of no NodePool".into(),
            pools => format!("changes the instance types of {pools}"),
        };
    (summary, problems.into_iter().map(|problem| Detail { object: None, ..problem }).collect())
}
