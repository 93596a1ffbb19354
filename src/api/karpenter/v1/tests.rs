//! What the manager makes of objects that got past a CRD which is not ours.

use engine::disrupt::{DisruptionReason, NodeLimit};
use engine::rollout::Portion;
use engine::schedule::overlay::PriceChange;
use serde_json::{Value, json};

use super::*;
use crate::api::{self, Invalid, Kind};

fn pool(edit: &Value) -> Result<NodePoolSpec, Invalid> {
    let mut spec = json!({"template": {"spec": {"nodeClassRef": NodeClassRef::ours("default"), "requirements": []}}});
    json_patch::merge(&mut spec, edit);
    api::read("spec", &spec).and_then(|spec| NodePool::validate(&spec).map(|()| spec))
}

#[test]
fn a_pool_has_karpenters_defaults() {
    let spec = pool(&json!({})).unwrap();
    assert_eq!(spec.template.spec.expire_after.to_string(), "720h");
    assert_eq!(spec.disruption.consolidate_after.to_string(), "0s");
    assert_eq!(spec.disruption.consolidation_policy, ConsolidationPolicy::WhenEmptyOrUnderutilized);
    assert_eq!(spec.disruption.limits().unwrap(), [NodeLimit::always(Portion::Percent(10))]);
}

#[test]
fn a_budget_for_drift_holds_for_expiry_too() {
    let budgets = json!([{"nodes": "0", "reasons": ["Drifted", "Unhealthy"]}, {"nodes": "3", "reasons": []}]);
    let limits = pool(&json!({"disruption": {"budgets": budgets}})).unwrap().disruption.limits().unwrap();
    assert_eq!(limits[0].reasons, Some(vec![DisruptionReason::Drifted, DisruptionReason::Expired]));
    assert_eq!(limits[1], NodeLimit::always(Portion::Count(3)));
}

#[test]
fn a_bad_value_is_reported_by_its_field() {
    let template = |spec: Value| json!({"template": {"spec": spec}});
    let requirement = |requirement: Value| template(json!({"requirements": [requirement]}));
    let budget = |budget: Value| json!({"disruption": {"budgets": [{}, budget]}});
    for (edit, field) in [
        (template(json!({"expireAfter": "-1h"})), "template.spec.expireAfter"),
        (template(json!({"expireAfter": "30d"})), "template.spec.expireAfter"),
        (template(json!({"expireAfter": "9999999999h"})), "template.spec.expireAfter"),
        (template(json!({"terminationGracePeriod": "Never"})), "template.spec.terminationGracePeriod"),
        (template(json!({"nodeClassRef": {"kind": "MachineClass"}})), "template.spec.nodeClassRef.kind"),
        (requirement(json!({"key": "a", "operator": "Gte", "values": ["-1"]})), "template.spec.requirements[0]"),
        (
            requirement(json!({"key": "a", "operator": "In", "values": ["x"], "minValues": 2})),
            "template.spec.requirements[0]",
        ),
        (requirement(json!({"key": "kubernetes.io/hostname", "operator": "Exists"})), "template.spec.requirements[0]"),
        (requirement(json!({"key": "karpenter.sh/nodepool", "operator": "Exists"})), "template.spec.requirements"),
        (json!({"template": {"metadata": {"labels": {"karpenter.sh/x": "y"}}}}), "template.metadata.labels"),
        (budget(json!({"nodes": "101%"})), "disruption.budgets[1].nodes"),
        (budget(json!({"schedule": "@daily"})), "disruption.budgets[1]"),
        (budget(json!({"schedule": "0 0 30 2 *", "duration": "1h"})), "disruption.budgets[1].schedule"),
        (json!({"disruption": {"consolidateAfter": "soon"}}), "disruption.consolidateAfter"),
        (json!({"replicas": 1, "limits": {"cpu": 1}}), "limits"),
        (json!({"replicas": 1, "weight": 1}), "weight"),
    ] {
        assert_eq!(pool(&edit).unwrap_err().field, format!("spec.{field}"), "{edit}");
    }
}

#[test]
fn an_overlays_price_is_read_exactly() {
    for (field, text, expected) in [
        ("price", "0.000123", Some(PriceChange::Set(123))),
        ("price", "12", Some(PriceChange::Set(12_000_000))),
        ("price", "-1", None),
        ("price", "1e3", None),
        ("priceAdjustment", "-.5", Some(PriceChange::Add(-500_000))),
        ("priceAdjustment", "+12.5%", Some(PriceChange::AddShare(125_000))),
        ("priceAdjustment", "-100%", Some(PriceChange::AddShare(-1_000_000))),
        ("priceAdjustment", "-101%", None),
        ("priceAdjustment", "5", None),
    ] {
        let spec: NodeOverlaySpec = api::read("spec", &json!({"requirements": [], field: text})).unwrap();
        let read = spec.read("x").map(|overlay| overlay.price).map_err(|invalid| invalid.field);
        assert_eq!(read, expected.map(Some).ok_or(format!("spec.{field}")), "{text}");
    }
}
