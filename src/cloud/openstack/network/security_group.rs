//! The nodes' security group. Rules that others added are kept.

use serde_json::{Value, json};

use super::Site;
use crate::api::openstack::rules::{Peer, Rule};
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::resources::{SecurityGroup, SecurityGroupRule};

/// Finds or creates the group, adds the `wanted` rules, and deletes the rules of ours that are no longer wanted.
pub(super) async fn ensure(site: &mut Site<'_>, wanted: &[Rule]) -> Result<SecurityGroup, Failure> {
    let group = match site.existing::<SecurityGroup>().await? {
        Some(group) => site.correct_drift(group, Vec::new()).await?,
        None => site.create(json!({})).await?,
    };
    let present: Vec<_> = group.rules.iter().map(|stored| (stored, from_wire(stored, &group.id))).collect();
    let mut already_exists_messages = Vec::new();
    for rule in wanted.iter().filter(|rule| present.iter().all(|(_, other)| other != *rule)) {
        match site.project.create::<SecurityGroupRule>(to_wire(rule, &group.id, &site.mark)).await {
            // The rule exists in another form, such as with the protocol's number. The message has its ID.
            Err(failure) if failure.is("SecurityGroupRuleExists") => already_exists_messages.push(failure.message),
            outcome => drop(outcome?),
        }
    }
    for (stored, rule) in &present {
        let is_wanted =
            wanted.contains(rule) || already_exists_messages.iter().any(|message| message.contains(&stored.id));
        if stored.description == site.mark && !is_wanted {
            site.project.delete::<SecurityGroupRule>(&stored.id).await?;
        }
    }
    Ok(group)
}

fn to_wire(rule: &Rule, group: &str, mark: &str) -> Value {
    let mut fields = json!({
        "security_group_id": group,
        "description": mark,
        "direction": if rule.egress { "egress" } else { "ingress" },
        "ethertype": if rule.ipv6 { "IPv6" } else { "IPv4" },
        "protocol": rule.protocol,
        "port_range_min": rule.ports.map(|(first, _)| first),
        "port_range_max": rule.ports.map(|(_, last)| last),
    });
    match &rule.peer {
        Peer::Anyone => fields["remote_ip_prefix"] = if rule.ipv6 { "::/0" } else { "0.0.0.0/0" }.into(),
        Peer::Range(range) => fields["remote_ip_prefix"] = json!(range),
        Peer::Members => fields["remote_group_id"] = group.into(),
        Peer::Group(other) => fields["remote_group_id"] = json!(other),
    }
    fields
}

fn from_wire(stored: &SecurityGroupRule, group: &str) -> Rule {
    let peer = match (&stored.remote_group_id, &stored.remote_ip_prefix) {
        (Some(id), _) if id == group => Peer::Members,
        (Some(id), _) => Peer::Group(id.clone()),
        (None, Some(range)) => range.parse().map_or_else(|_| Peer::Group(range.clone()), Peer::Range),
        (None, None) => Peer::Anyone,
    };
    let ports = stored.port_range_min.zip(stored.port_range_max);
    Rule {
        egress: stored.direction == "egress",
        ipv6: stored.ethertype == "IPv6",
        protocol: stored.protocol.clone(),
        ports,
        peer,
    }
    .canonical()
}
