//! CloudProfileConfig: what a cloud offers, and how to find the entry that applies.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;

use super::control_plane::LoadBalancerClass;
use super::worker::ImageInUse;
use super::{Typed, given, unsupported};
use crate::api::{GoDuration, Invalid};

/// The path of the CloudProfileConfig within a Cluster.
pub const FIELD: &str = "spec.cloudProfile.spec.providerConfig";
pub const DEFAULT_ARCHITECTURE: &str = "amd64";

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct CloudProfileConfig {
    pub constraints: Constraints,
    pub dns_servers: Vec<IpAddr>,
    pub dhcp_domain: String,
    #[serde(rename = "keystoneURL")]
    keystone_url: String,
    #[serde(rename = "keystoneURLs")]
    keystone_urls: Vec<RegionalKeystone>,
    #[serde(rename = "keystoneCACert")]
    keystone_ca_cert: String,
    keystone_force_insecure: bool,
    machine_images: Vec<Image>,
    pub request_timeout: Option<GoDuration>,
    #[serde(rename = "useSNAT")]
    pub use_snat: Option<bool>,
    #[serde(rename = "ignoreVolumeAZ")]
    pub ignore_volume_az: bool,
    pub server_group_policies: Vec<String>,
    rescan_block_storage_on_resize: Option<bool>,
    node_volume_attach_limit: Option<u32>,
    resolv_conf_options: Vec<String>,
    storage_classes: Vec<Value>,
}

impl Typed for CloudProfileConfig {
    const KIND: &'static str = "CloudProfileConfig";
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Constraints {
    floating_pools: Vec<FloatingPool>,
    load_balancer_providers: Vec<LoadBalancerProvider>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct FloatingPool {
    name: String,
    region: String,
    domain: String,
    non_constraining: bool,
    pub default_floating_subnet: String,
    pub load_balancer_classes: Vec<LoadBalancerClass>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct LoadBalancerProvider {
    name: String,
    region: String,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct RegionalKeystone {
    region: String,
    url: String,
    #[serde(default)]
    ca_cert: String,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Image {
    name: String,
    versions: Vec<ImageVersion>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct ImageVersion {
    version: String,
    image: String,
    regions: Vec<RegionalImage>,
    capability_flavors: Vec<Value>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct RegionalImage {
    name: String,
    id: String,
    architecture: Option<String>,
}

impl CloudProfileConfig {
    /// Returns the settings for reaching the region's Keystone, under the keys that a credentials Secret uses.
    pub fn keystone(&self, region: &str) -> Vec<(&'static str, &str)> {
        let regional = self.keystone_urls.iter().find(|entry| entry.region == region);
        let url = regional.and_then(|entry| given(&entry.url)).or(given(&self.keystone_url));
        let authority = regional.and_then(|entry| given(&entry.ca_cert)).or(given(&self.keystone_ca_cert));
        let settings =
            [("authURL", url), ("caCert", authority), ("insecure", self.keystone_force_insecure.then_some("true"))];
        settings.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }

    /// Looks up the `wanted` image. Returns `None` if the profile has no such image for the region and the
    /// architecture.
    pub fn image(&self, wanted: &ImageInUse, region: &str) -> Result<Option<ImageInUse>, Invalid> {
        let images = self.machine_images.iter().filter(|image| image.name == wanted.name);
        let versions = images.flat_map(|image| &image.versions).filter(|entry| entry.version == wanted.version);
        if versions.clone().any(|entry| !entry.capability_flavors.is_empty()) {
            return Err(unsupported(
                format!("{FIELD}.machineImages[].versions[].capabilityFlavors"),
                "choosing by capabilities",
            ));
        }
        let fits = |entry: &&RegionalImage| {
            entry.name == region
                && entry.architecture.as_deref().unwrap_or(DEFAULT_ARCHITECTURE) == wanted.architecture()
        };
        let by_id = versions.clone().flat_map(|entry| &entry.regions).find(fits);
        // An image that is given only by name has no architecture, so it counts as having the default architecture.
        let by_name = if wanted.architecture() == DEFAULT_ARCHITECTURE {
            versions.clone().find_map(|entry| given(&entry.image))
        } else {
            None
        };
        Ok(match (by_id, by_name) {
            (Some(regional), _) => Some(ImageInUse { id: regional.id.clone(), ..wanted.clone() }),
            (None, name) => name.map(|name| ImageInUse { image: name.into(), ..wanted.clone() }),
        })
    }

    /// Returns the settings that are set but have no effect, because they are for programs that we do not deploy.
    pub fn not_applied(&self) -> Vec<String> {
        let settings = [
            ("storageClasses", !self.storage_classes.is_empty()),
            ("resolvConfOptions", !self.resolv_conf_options.is_empty()),
            ("nodeVolumeAttachLimit", self.node_volume_attach_limit.is_some()),
            ("rescanBlockStorageOnResize", self.rescan_block_storage_on_resize == Some(true)),
        ];
        settings.iter().filter(|(_, set)| *set).map(|(name, _)| format!("the profile's {name}")).collect()
    }
}

impl FloatingPool {
    /// Returns the number of literal characters in the pool's name pattern, if the pattern matches `network`.
    fn score(&self, network: &str) -> Option<usize> {
        let (literal, matches) = match (self.name.strip_suffix('*'), self.name.strip_prefix('*')) {
            (Some(prefix), _) => (prefix, network.starts_with(prefix)),
            (None, Some(suffix)) => (suffix, network.ends_with(suffix)),
            (None, None) => (self.name.as_str(), self.name == network),
        };
        matches.then_some(literal.len())
    }
}

impl Constraints {
    /// Returns the floating pool that best matches the external `network`, or `None` if the profile lists no pool at
    /// all.
    pub fn floating_pool(&self, network: &str, region: &str, domain: &str) -> Result<Option<&FloatingPool>, String> {
        let within = |limit: &str, actual: &str| limit.is_empty() || limit == actual;
        let offered =
            self.floating_pools.iter().filter(|pool| within(&pool.region, region) && within(&pool.domain, domain));
        let ranked = offered.clone().filter_map(|pool| {
            let score = pool.score(network)?;
            let regional = !pool.region.is_empty();
            Some(((regional && score > 0, !pool.non_constraining, score, !pool.domain.is_empty(), regional), pool))
        });
        match ranked.rev().max_by_key(|(rank, _)| *rank) {
            None if !self.floating_pools.is_empty() => {
                let names: Vec<&str> = offered.map(|pool| pool.name.as_str()).collect();
                Err(format!("{network:?} is not among the profile's floating pools for region {region}: {names:?}"))
            }
            best => Ok(best.map(|(_, pool)| pool)),
        }
    }

    /// Checks that the profile offers the load balancer provider in the region. A region that has providers of its own
    /// does not get the global providers.
    pub fn check_provider(&self, provider: &str, region: &str) -> Result<(), String> {
        let of = |region: &str| -> Vec<&str> {
            let entries = self.load_balancer_providers.iter().filter(|entry| entry.region == region);
            entries.map(|entry| entry.name.as_str()).collect()
        };
        let offered = Some(of(region)).filter(|own| !own.is_empty()).unwrap_or_else(|| of(""));
        if self.load_balancer_providers.is_empty() || offered.contains(&provider) {
            return Ok(());
        }
        Err(format!("{provider:?} is not among the profile's providers for region {region}: {offered:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(yaml: &str) -> CloudProfileConfig {
        CloudProfileConfig::decode(FIELD, Some(&serde_saphyr::from_str(yaml).unwrap())).unwrap()
    }

    #[test]
    fn the_closest_floating_pool_applies() {
        let constraints = profile(
            "constraints: {floatingPools: [
               {name: '*', region: open, defaultFloatingSubnet: any},
               {name: fip-a, defaultFloatingSubnet: everywhere},
               {name: fip-a, defaultFloatingSubnet: second},
               {name: 'fip-*', region: eu, defaultFloatingSubnet: prefix},
               {name: '*-long-b', region: eu, defaultFloatingSubnet: suffix},
               {name: fip-c, region: eu, nonConstraining: true, defaultFloatingSubnet: loose},
               {name: own, domain: acme, defaultFloatingSubnet: private}]}",
        )
        .constraints;
        for (network, region, domain, expected) in [
            ("fip-a", "us", "d", Some("everywhere")),
            ("fip-a", "open", "d", Some("everywhere")),
            ("other", "open", "d", Some("any")),
            ("fip-a", "eu", "d", Some("prefix")),
            ("fip-long-b", "eu", "d", Some("suffix")),
            ("fip-c", "eu", "d", Some("prefix")),
            ("own", "eu", "acme", Some("private")),
            ("own", "eu", "d", None),
            ("fip-b", "us", "d", None),
        ] {
            let found = constraints.floating_pool(network, region, domain).ok().flatten();
            assert_eq!(found.map(|pool| pool.default_floating_subnet.as_str()), expected, "{network} {region}");
        }
        assert!(Constraints::default().floating_pool("any", "eu", "d").unwrap().is_none());
    }

    #[test]
    fn a_regions_own_entries_win() {
        let config = profile(
            "keystoneURL: all\nkeystoneCACert: ca\nkeystoneURLs: [{region: eu, url: near}]\n\
             constraints: {loadBalancerProviders: [{name: amphora}, {name: ovn, region: eu}]}",
        );
        assert_eq!(config.keystone("eu"), [("authURL", "near"), ("caCert", "ca")]);
        assert_eq!(config.keystone("us"), [("authURL", "all"), ("caCert", "ca")]);
        let allowed = |provider, region| config.constraints.check_provider(provider, region).is_ok();
        assert_eq!([allowed("ovn", "eu"), allowed("amphora", "us")], [true; 2]);
        assert_eq!([allowed("amphora", "eu"), allowed("ovn", "us")], [false; 2]);
    }

    #[test]
    fn an_image_is_found_by_region_and_architecture() {
        let config = profile(
            "machineImages: [{name: os, versions: [
               {version: '1', image: os-1, regions: [{name: eu, id: x86}, {name: eu, id: arm, architecture: arm64}]},
               {version: '2', capabilityFlavors: [{image: os-2}]}]}]",
        );
        let find = |version: &str, architecture: &str, region| {
            let name = "os".into();
            let version = version.into();
            let architecture = architecture.into();
            let found = config.image(&ImageInUse { name, version, architecture, ..ImageInUse::default() }, region);
            found.map(|found| found.map(|image| format!("{}/{}", image.id, image.image)))
        };
        assert_eq!(find("1", "amd64", "eu"), Ok(Some("x86/".into())));
        assert_eq!(find("1", "arm64", "eu"), Ok(Some("arm/".into())));
        assert_eq!(find("1", "amd64", "us"), Ok(Some("/os-1".into())));
        assert_eq!([find("1", "arm64", "us"), find("3", "amd64", "eu")], [Ok(None), Ok(None)]);
        assert!(find("2", "amd64", "eu").unwrap_err().field.ends_with("capabilityFlavors"));
    }
}
