//! ControlPlaneConfig.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::infrastructure::field;
use super::profile::{Constraints, FloatingPool};
use super::{Switch, Typed, unsupported};
use crate::api::Invalid;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct ControlPlaneConfig {
    pub load_balancer_provider: String,
    pub zone: String,
    load_balancer_classes: Option<Vec<LoadBalancerClass>>,
    cloud_controller_manager: CloudControllerManager,
    storage: Storage,
}

impl Typed for ControlPlaneConfig {
    const KIND: &'static str = "ControlPlaneConfig";
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct CloudControllerManager {
    feature_gates: BTreeMap<String, bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Storage {
    csi_manila: Switch,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct LoadBalancerClass {
    pub name: String,
    pub purpose: String,
    #[serde(rename = "floatingNetworkID")]
    floating_network_id: String,
    #[serde(rename = "floatingSubnetID")]
    floating_subnet_id: String,
    floating_subnet_name: String,
    floating_subnet_tags: String,
    #[serde(rename = "subnetID")]
    pub subnet_id: String,
}

impl LoadBalancerClass {
    /// Returns the settings under the keys that the cloud provider's config file uses. An unset value is empty.
    pub fn settings(&self) -> [(&'static str, &str); 5] {
        [
            ("floating-network-id", &self.floating_network_id),
            ("floating-subnet-id", &self.floating_subnet_id),
            ("floating-subnet", &self.floating_subnet_name),
            ("floating-subnet-tags", &self.floating_subnet_tags),
            ("subnet-id", &self.subnet_id),
        ]
    }

    pub fn serves(&self, purpose: &str) -> bool {
        self.purpose == purpose || self.name == purpose
    }

    /// Returns what is wrong with this class, alone or together with the `earlier` classes in its list.
    fn problem(&self, earlier: &[Self], purposes: &[&str]) -> Option<String> {
        let subnets = [&self.floating_subnet_id, &self.floating_subnet_name, &self.floating_subnet_tags];
        let shared = ["default", "private"]
            .into_iter()
            .find(|purpose| self.serves(purpose) && earlier.iter().any(|other| other.serves(purpose)));
        if self.name.is_empty() || self.name.contains(char::is_control) {
            Some("needs a name, on one line".into())
        } else if earlier.iter().any(|other| other.name == self.name) {
            Some(format!("the name {:?} is taken", self.name))
        } else if !self.purpose.is_empty() && !purposes.contains(&self.purpose.as_str()) {
            Some(format!("purpose must be one of {}", purposes.join(", ")))
        } else if subnets.iter().filter(|subnet| !subnet.is_empty()).count() > 1 {
            Some("give at most one of floatingSubnetID, floatingSubnetName and floatingSubnetTags".into())
        } else {
            shared.map(|purpose| format!("another class is the {purpose} one"))
        }
    }

    fn validate_all(field: &str, classes: &[Self], purposes: &[&str]) -> Result<(), Invalid> {
        for (index, class) in classes.iter().enumerate() {
            if let Some(problem) = class.problem(&classes[..index], purposes) {
                return Err(Invalid::new(format!("{field}[{index}]"), problem));
            }
        }
        Ok(())
    }
}

impl ControlPlaneConfig {
    pub fn validate(&self, constraints: &Constraints, region: &str) -> Result<(), Invalid> {
        if self.storage.csi_manila.enabled {
            return Err(unsupported(field("storage.csiManila"), "Manila"));
        }
        let is_name = |gate: &&String| !gate.is_empty() && gate.chars().all(|c| c.is_ascii_alphanumeric());
        if let Some(gate) = self.cloud_controller_manager.feature_gates.keys().find(|gate| !is_name(gate)) {
            let problem = format!("{gate:?} is no feature gate: use letters and digits");
            return Err(Invalid::new(field("cloudControllerManager.featureGates"), problem));
        }
        match self.load_balancer_provider.as_str() {
            "" => Ok(()),
            provider => constraints.check_provider(provider, region),
        }
        .map_err(|problem| Invalid::new(field("loadBalancerProvider"), problem))
    }

    /// Returns the config's own load balancer classes if it has a list, even an empty list, and otherwise those of the
    /// floating `pool`. The pool's VPN class is always included.
    pub fn classes(&self, pool: Option<&FloatingPool>) -> Result<Vec<LoadBalancerClass>, Invalid> {
        let offered = pool.map_or(&[][..], |pool| &pool.load_balancer_classes);
        let in_profile = "the profile's constraints.floatingPools[].loadBalancerClasses";
        LoadBalancerClass::validate_all(in_profile, offered, &["default", "private", "vpn"])?;
        let Some(own) = &self.load_balancer_classes else { return Ok(offered.to_vec()) };
        LoadBalancerClass::validate_all(&field("loadBalancerClasses"), own, &["default", "private"])?;
        let is_foreign = |class: &LoadBalancerClass| offered.iter().all(|other| other.settings() != class.settings());
        if !offered.is_empty()
            && let Some(index) = own.iter().position(is_foreign)
        {
            let problem = "must have the networks and subnets of one of the floating pool's classes in the profile";
            return Err(Invalid::new(field(&format!("loadBalancerClasses[{index}]")), problem));
        }
        let vpn = offered.iter().find(|class| class.purpose == "vpn" && own.iter().all(|own| own.name != class.name));
        Ok(own.iter().chain(vpn).cloned().collect())
    }

    /// Returns the `--feature-gates` argument for the cloud-controller-manager. The argument is valid even with no
    /// gates.
    pub fn feature_gates_argument(&self) -> String {
        let gates = self.cloud_controller_manager.feature_gates.iter().map(|(gate, on)| format!("{gate}={on}"));
        format!("--feature-gates={}", gates.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classes(own: &str) -> Result<Vec<String>, Invalid> {
        let pool = "loadBalancerClasses: [{name: a, subnetID: one}, {name: tunnel, purpose: vpn, subnetID: two}]";
        let config = ControlPlaneConfig::decode("", Some(&serde_saphyr::from_str(own).unwrap())).unwrap();
        let classes = config.classes(Some(&serde_saphyr::from_str(pool).unwrap()))?;
        Ok(classes.into_iter().map(|class| class.name).collect())
    }

    #[test]
    fn own_classes_replace_the_pools_but_for_vpn() {
        assert_eq!(classes("{}").unwrap(), ["a", "tunnel"]);
        assert_eq!(classes("loadBalancerClasses: []").unwrap(), ["tunnel"]);
        assert_eq!(classes("loadBalancerClasses: [{name: b, subnetID: one, purpose: null}]").unwrap(), ["b", "tunnel"]);
    }

    #[test]
    fn a_bad_class_is_named() {
        for (second, words) in [
            ("{name: default, subnetID: one}", "is taken"),
            ("{name: b, purpose: default, subnetID: one}", "the default one"),
            ("{name: b, purpose: vpn, subnetID: one}", "purpose must be"),
            ("{name: b, floatingSubnetID: x, floatingSubnetName: z}", "at most one"),
            ("{name: \"b\\n[Global]\"}", "one line"),
            ("{name: b, subnetID: three}", "floating pool's classes"),
        ] {
            let invalid =
                classes(&format!("loadBalancerClasses: [{{name: default, subnetID: one}}, {second}]")).unwrap_err();
            assert!(invalid.field.ends_with("loadBalancerClasses[1]") && invalid.problem.contains(words), "{invalid}");
        }
    }
}
