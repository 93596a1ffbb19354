//! A NodeClass's infrastructure templates as instance types.

use engine::autoscale::template::NodeTemplate;
use engine::schedule::resources::{CPU, MEMORY};
use kube::ResourceExt;
use machinist::api::autoscaler::annotated_template;
use machinist::api::autoscaler::names::CAPACITY;
use machinist::api::cluster_api::node_class::FIELD;
use machinist::api::labels::ARCHITECTURE;
use machinist::api::{Invalid, quantities};
use machinist::cloud::protocol::{InstanceType, InstanceTypesResponse, ON_DEMAND, Offering};
use machinist::cluster::{Error, External};

use super::Settings;
use crate::adapters::cluster_api::ClusterApi;
use crate::adapters::cluster_api::templates::{ExternalTemplate, reported_node};

/// A pool replaces the VMs whose image is no longer offered, and so those whose template has left the class.
pub fn image_id(kind: &str, name: &str) -> String {
    format!("{kind}Template/{name}")
}

pub async fn template(api: &ClusterApi, settings: &Settings, index: usize) -> Result<ExternalTemplate, Error> {
    let reference = settings.spec.infrastructure_refs[index].reference();
    ExternalTemplate::get(api, &format!("{FIELD}.infrastructureRefs[{index}]"), &settings.cluster, &reference).await
}

/// Fails if any is missing, since the Machines of a type that is left out would be replaced.
pub async fn templates(api: &ClusterApi, settings: &Settings) -> Result<Vec<ExternalTemplate>, Error> {
    let mut all = Vec::new();
    for index in 0..settings.spec.infrastructure_refs.len() {
        all.push(template(api, settings, index).await?);
    }
    Ok(all)
}

pub async fn offer(api: &ClusterApi, settings: &Settings, zones: &[&str]) -> Result<InstanceTypesResponse, Error> {
    let mut offered = InstanceTypesResponse::default();
    for (index, ExternalTemplate { template, .. }) in templates(api, settings).await?.iter().enumerate() {
        let title =
            format!("{FIELD}.infrastructureRefs[{index}]: {} {}", template.resource.kind, template.object.name_any());
        offered.instance_types.push(instance_type(template, zones).map_err(|invalid| Error::from(invalid).at(&title))?);
    }
    Ok(offered)
}

/// The autoscaler's annotations win over the status, as they do for a node group.
fn instance_type(template: &External, zones: &[&str]) -> Result<InstanceType, Invalid> {
    let NodeTemplate { mut capacity, mut labels, .. } = reported_node(template);
    let annotated = annotated_template(template.object.annotations())?;
    for (resource, amount) in annotated.capacity.iter() {
        capacity.set(resource, amount);
    }
    labels.extend(annotated.labels);
    if capacity.get(CPU) <= 0 || capacity.get(MEMORY) <= 0 {
        let remedy =
            format!("its provider reports no cpu and memory; annotate it with {CAPACITY}cpu and {CAPACITY}memory");
        return Err(Invalid::new("status.capacity", remedy));
    }

    let name = template.object.name_any();
    let price_micros = engine::schedule::estimate::price(&capacity);
    let offering = |zone: &&str| Offering {
        zone: (*zone).into(),
        capacity_type: ON_DEMAND.into(),
        price_micros,
        ..Offering::default()
    };
    Ok(InstanceType {
        image_id: image_id(template.resource.kind.trim_end_matches("Template"), &name),
        name,
        architecture: labels.remove(ARCHITECTURE).unwrap_or_default(),
        capacity: quantities(&capacity).into_iter().map(|(resource, amount)| (resource, amount.to_string())).collect(),
        labels,
        offerings: if zones.is_empty() { &[""] } else { zones }.iter().map(offering).collect(),
        ..InstanceType::default()
    })
}
