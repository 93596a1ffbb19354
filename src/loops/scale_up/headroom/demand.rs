//! From a CapacityBuffer's spec to the placeholders that it wants now.

use std::collections::BTreeMap;
use std::sync::Arc;

use engine::buffer::Size;
use engine::schedule::{Needs, Shared};
use engine::{Explanation, Reason};
use jiff::Timestamp;
use machinist::api::capacity_buffer::{CapacityBuffer, CapacityBufferSpec, ScalableRef};
use machinist::api::labels::Labels;
use machinist::api::{Invalid, resources, schedules};
use machinist::cluster::kinds::{Pod, Template, Workload};
use machinist::cluster::{Key, Meta, Stored};

use crate::fleet::buffers::BufferReport;
use crate::fleet::snapshot::{Inputs, Scheduling};

/// What a buffer asks for now.
pub struct Demand {
    pub wanted: u32,
    /// These two are as in [`BufferReport`].
    is_off_hours: bool,
    pod_template: Option<(String, Option<i64>)>,
    needs: Shared<Needs>,
    labels: Shared<Labels>,
}

fn unresolved(problem: impl std::fmt::Display) -> Explanation {
    Explanation::new(Reason::ResolutionFailed, problem.to_string())
}

impl Demand {
    pub fn of(buffer: &Stored<CapacityBuffer>, scheduling: &Scheduling, now: Timestamp) -> Result<Self, Explanation> {
        let spec = buffer.spec.as_ref().map_err(unresolved)?;
        let timetable = schedules::of_buffer(&buffer.annotations).map_err(unresolved)?;
        let Source { field, template, replicas, pod_template } = Source::of(buffer.key(), spec, scheduling)?;
        let needs = template.needs.map_err(|why| unresolved(Invalid::new(field, why.as_str())))?;
        let limits = spec.limits.as_ref().map(resources);
        if let Some(name) = spec
            .limits
            .iter()
            .flat_map(BTreeMap::keys)
            .find(|name| name.starts_with("requests.") || name.starts_with("limits."))
        {
            return Err(unresolved(Invalid::new(
                format!("spec.limits[{name}]"),
                "it must be the bare name of a resource",
            )));
        }
        let size = Size { replicas: spec.replicas, share: spec.percentage.zip(replicas), limits: limits.as_ref() };
        let no_size = "it needs replicas, a percentage of a scalableRef, or a limit on something that its pods ask for";
        let wanted = size.wanted(&needs.requests).ok_or_else(|| unresolved(Invalid::new("spec", no_size)))?;
        let is_off_hours = timetable.is_some_and(|timetable| timetable.count(0, now) == 0);
        Ok(Self {
            wanted: if is_off_hours { 0 } else { wanted },
            is_off_hours,
            pod_template,
            needs: Shared::new(Needs { priority: i32::MIN, is_placeholder: true, ..Needs::clone(&needs) }),
            labels: template.labels,
        })
    }

    /// Returns the first `count` placeholders of the `buffer`. Each has the same uid in every plan.
    pub fn placeholders(&self, buffer: &Meta, count: u32) -> impl Iterator<Item = Arc<Pod>> {
        let prefix = tag_prefix(&buffer.id.uid);
        (0..count).map(move |index| {
            let uid = format!("{}-{prefix}{index:x}", buffer.id.uid).into();
            Arc::new(Pod::placeholder(&buffer.id, uid, self.needs.clone(), self.labels.clone()))
        })
    }
}

/// Returns the report of a buffer that has no room yet.
pub fn initial_report(buffer: &Meta, demand: &Result<Demand, Explanation>) -> BufferReport {
    let resolved = demand.as_ref().ok();
    BufferReport {
        key: buffer.key().clone(),
        uid: buffer.id.uid.clone(),
        generation: buffer.generation,
        unresolved: demand.as_ref().err().cloned(),
        wanted: resolved.map_or(0, |demand| demand.wanted),
        is_off_hours: resolved.is_some_and(|demand| demand.is_off_hours),
        pod_template: resolved.and_then(|demand| demand.pod_template.clone()),
        ready: 0,
        coming: 0,
        limited: None,
        price: 0,
        unpriced_machines: 0,
    }
}

/// Returns how the [tags](Pod::tag) of the placeholders begin whose buffer has this `uid`. No real pod's does so.
pub fn tag_prefix(uid: &str) -> String {
    format!("p{}", uid.split('-').next().unwrap_or_default())
}

/// The object that a buffer's placeholders have their shape from.
struct Source {
    field: &'static str,
    template: Template,
    replicas: Option<u32>,
    pod_template: Option<(String, Option<i64>)>,
}

impl Source {
    fn of(buffer: &Key, spec: &CapacityBufferSpec, scheduling: &Scheduling) -> Result<Self, Explanation> {
        if let Some(reference) = &spec.scalable_ref {
            let Workload { replicas, template } = workload(buffer, reference, &scheduling.inputs)?;
            return Ok(Self { field: "spec.scalableRef", template, replicas: Some(replicas), pod_template: None });
        }
        let field = "spec.podTemplateRef";
        let name = spec.pod_template_ref.as_ref().map_or("", |reference| &reference.name);
        let key = buffer.sibling(name);
        let not_found =
            || Explanation::new(Reason::PodTemplateNotFound, format!("{field}: there is no PodTemplate {key}"));
        let found = scheduling.buffers.pod_templates.get(&key).ok_or_else(not_found)?;
        let pod_template = Some((name.into(), found.generation));
        Ok(Self { field, template: found.template.clone(), replicas: None, pod_template })
    }
}

fn workload(
    buffer: &Key,
    ScalableRef { api_group, kind, name }: &ScalableRef,
    inputs: &Inputs,
) -> Result<Workload, Explanation> {
    let key = buffer.sibling(name);
    let found = match (api_group.as_deref().unwrap_or_default(), kind.as_str()) {
        ("" | "apps", "Deployment") => inputs.deployments.get(&key).map(|found| found.workload.clone()),
        ("" | "apps", "StatefulSet") => inputs.stateful_sets.get(&key).map(|found| found.workload.clone()),
        ("" | "apps", "ReplicaSet") => inputs.replica_sets.get(&key).map(|found| found.workload.clone()),
        _ => {
            let problem =
                "it must be a Deployment, StatefulSet or ReplicaSet of the group apps; use a PodTemplate for any other";
            return Err(unresolved(Invalid::new("spec.scalableRef", problem)));
        }
    };
    found.ok_or_else(|| {
        Explanation::new(Reason::ScalableRefNotFound, format!("spec.scalableRef: there is no {kind} {key}"))
    })
}
