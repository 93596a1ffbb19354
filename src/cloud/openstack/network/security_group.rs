//! The nodes' security group. Rules that others added are kept.

use serde_json::{Value, json};

use super::Site;
use crate::api::openstack::rules::{Peer, Rule};
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::resources::{SecurityGroup, SecurityGroupRule};

impl Site<'_> {
    pub(super) async fn security_group(&mut self, wanted: &[Rule]) -> Result<SecurityGroup, Failure> {
        let group = match self.existing::<SecurityGroup>().await? {
            Some(group) => self.correct(group, Vec::new()).await?,
            None => self.make(json!({})).await?,
        };
        let present: Vec<_> = group.rules.iter().map(|stored| (stored, read(stored, &group.id))).collect();
        let mut same_as_wanted = Vec::new();
        for rule in wanted.iter().filter(|rule| present.iter().all(|(_, other)| other != *rule)) {
            match self.project.create::<SecurityGroupRule>(self.write(rule, &group.id)).await {
                // It is there in another spelling, such as a protocol's number. The message names it.
                Err(failure) if failure.is("SecurityGroupRuleExists") => same_as_wanted.push(failure.message),
                outcome => drop(outcome?),
            }
        }
        for (stored, rule) in &present {
            let is_wanted = wanted.contains(rule) || same_as_wanted.iter().any(|message| message.contains(&stored.id));
            if stored.description == self.mark && !is_wanted {
                self.project.delete::<SecurityGroupRule>(&stored.id).await?;
            }
        }
        Ok(group)
    }

    fn write(&self, rule: &Rule, group: &str) -> Value {
        let mut fields = json!({
            "security_group_id": group,
            "description": self.mark,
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
}

fn read(stored: &SecurityGroupRule, group: &str) -> Rule {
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
