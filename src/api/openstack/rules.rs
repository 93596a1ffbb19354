//! The rules of the nodes' security group: Gardener's, and those of an Infrastructure's annotation.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::read_annotation;
use crate::api::Invalid;
use crate::api::extensions::names::SECURITY_GROUP_RULES;

/// A security group rule. Equivalent rules compare equal once they are in [`Rule::canonical`] form.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub egress: bool,
    pub ipv6: bool,
    pub protocol: Option<String>,
    pub ports: Option<(u16, u16)>,
    pub peer: Peer,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Peer {
    #[default]
    Anyone,
    Range(IpNet),
    /// The members of the security group that has the rule.
    Members,
    Group(String),
}

impl Rule {
    #[must_use]
    pub fn canonical(mut self) -> Self {
        self.ports = self.ports.filter(|ports| *ports != (1, u16::MAX));
        if let Peer::Range(range) = self.peer {
            self.peer = if range.prefix_len() == 0 { Peer::Anyone } else { Peer::Range(range.trunc()) };
        }
        self
    }

    /// Returns the rules that every nodes' security group has, followed by the rules in the `annotation`.
    pub fn all(is_dual_stack: bool, annotation: &str) -> Result<Vec<Self>, Invalid> {
        let ingress = |ipv6| {
            let node_ports = |protocol: &str| Self {
                ipv6,
                protocol: Some(protocol.into()),
                ports: Some((30000, 32767)),
                ..Self::default()
            };
            [Self { ipv6, peer: Peer::Members, ..Self::default() }, node_ports("tcp"), node_ports("udp")]
        };
        let mut rules =
            vec![Self { egress: true, ..Self::default() }, Self { egress: true, ipv6: true, ..Self::default() }];
        rules.extend(ingress(false));
        if is_dual_stack {
            rules.extend(ingress(true));
        }
        for (index, extra) in read_annotation::<Vec<Extra>>(SECURITY_GROUP_RULES, annotation)?.iter().enumerate() {
            let field = |name| format!("annotation {SECURITY_GROUP_RULES}[{index}].{name}");
            let rule = extra.rule().map_err(|(name, problem)| Invalid::new(field(name), problem))?;
            if !rules.contains(&rule) {
                rules.push(rule);
            }
        }
        Ok(rules)
    }
}

/// A rule as it is written in the annotation.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Extra {
    from: String,
    #[serde(default, deserialize_with = "keep_null")]
    protocol: Option<Value>,
    #[serde(default, deserialize_with = "keep_null")]
    ports: Option<Value>,
}

/// Reads a key that is present as `Some`, even if its value is null. A key that was left empty must not allow all
/// traffic, as an omitted key does.
fn keep_null<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(from).map(Some)
}

impl Extra {
    fn rule(&self) -> Result<Rule, (&'static str, &'static str)> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase());
        let from = self.from.trim();
        let peer = match from.parse::<IpNet>().or_else(|_| from.parse::<IpAddr>().map(IpNet::from)) {
            Ok(range) if range != range.trunc() => return Err(("from", "has bits set beyond its prefix")),
            Ok(range) => Peer::Range(range),
            Err(_) if uuid::Uuid::try_parse(from).is_ok() => Peer::Group(from.to_lowercase()),
            Err(_) => return Err(("from", "must be an address, a CIDR or a security group's ID")),
        };
        if self.protocol.as_ref().is_some_and(|protocol| protocol.is_null() || protocol == "") {
            return Err(("protocol", "is empty; leave it out to allow every protocol"));
        }
        let protocol = self.protocol.as_ref().map(text).filter(|protocol| protocol != "any");
        let ports = self.ports.as_ref().map(text).map(|ports| {
            let (first, last) = ports.split_once('-').unwrap_or((&ports, &ports));
            let range = first.trim().parse::<u16>().ok().zip(last.trim().parse().ok());
            range.filter(|(first, last)| (1..=*last).contains(first))
        });
        let ports =
            ports.map(|ports| ports.ok_or(("ports", "must be a port, or a range such as 30000-32767"))).transpose()?;
        if ports.is_some() && !matches!(protocol.as_deref(), Some("tcp" | "udp" | "sctp")) {
            return Err(("protocol", "must be tcp, udp or sctp where ports are given"));
        }
        let ipv6 = matches!(peer, Peer::Range(IpNet::V6(_)));
        Ok(Rule { egress: false, ipv6, protocol, ports, peer }.canonical())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extra_rules_follow_the_standard_ones_without_repeating_them() {
        let rules = Rule::all(
            false,
            "- {from: 10.0.0.7, protocol: TCP, ports: 10250}\r\n\
             - {from: 0.0.0.0/0, protocol: udp, ports: 30000 - 32767}\r\n\
             - {from: 'fd00::/8', protocol: 4}\r\n",
        )
        .unwrap();
        let from = |range: &str| Rule { peer: Peer::Range(range.parse().unwrap()), ..Rule::default() };
        assert_eq!(
            rules[Rule::all(false, "").unwrap().len()..],
            [
                Rule { protocol: Some("tcp".into()), ports: Some((10250, 10250)), ..from("10.0.0.7/32") },
                Rule { protocol: Some("4".into()), ipv6: true, ..from("fd00::/8") },
            ]
        );
    }

    #[test]
    fn a_bad_rule_is_named() {
        for (rule, name) in [
            ("{from: office}", "from"),
            ("{from: 10.0.0.0/8, protocol: }", "protocol"),
            ("{from: 10.0.0.0/8, protocol: tcp, ports: }", "ports"),
            ("{from: 10.0.0.7/8}", "from"),
            ("{from: 10.0.0.0/8, ports: 22}", "protocol"),
            ("{from: 10.0.0.0/8, protocol: tcp, ports: 9-1}", "ports"),
            ("{from: 10.0.0.0/8, protocol: tcp, ports: 70000}", "ports"),
            ("{from: 10.0.0.0/8, protocol: tcp, port: 22}", "port"),
        ] {
            let invalid = Rule::all(false, &format!("[{rule}]")).unwrap_err();
            assert_eq!(invalid.field, format!("annotation {SECURITY_GROUP_RULES}[0].{name}"));
        }
    }
}
