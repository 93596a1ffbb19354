//! From a reference's group and kind to the version that keeps Cluster API's contract.

use engine::Reason;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ApiResource, GroupVersionKind};
use kube::core::Version;
use kube::{Api, ResourceExt};

use crate::api::cluster_api::names::CONTRACTS;
use crate::api::labels::Labels;
use crate::cluster::{Cluster, Error};

/// A kind that a reference names.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WantedKind {
    pub group: String,
    pub kind: String,
    /// A reference outside the contract, such as that to a remediation template, keeps the version that it names.
    pub version: Option<String>,
}

impl WantedKind {
    fn action(&self) -> String {
        format!("find the kind {} of {}", self.kind, self.group)
    }

    pub fn error(&self, problem: &str) -> Error {
        Error::permanent(&self.action(), problem).with_reason(Reason::ReferenceNotFound)
    }

    /// Returns `None` if the kind's CRD is not installed.
    pub async fn discover(&self, cluster: &Cluster) -> Result<Option<ApiResource>, Error> {
        let served = self.served_versions(cluster).await?;
        let Some(any) = served.first() else { return Ok(None) };
        if let Some(named) = served.iter().find(|resource| Some(&resource.version) == self.version.as_ref()) {
            return Ok(Some(named.clone()));
        }
        let crds = Api::<CustomResourceDefinition>::all(cluster.client());
        let name = format!("{}.{}", any.plural, self.group);
        let crd = cluster.read(|| self.action(), crds.get_metadata(&name)).await?;
        let chosen = by_contract(crd.labels(), &served).ok_or_else(|| {
            self.error(&format!(
                "no contract label of its CRD names a version that is served; upgrade its provider, or run: \
                 kubectl label crd {name} --overwrite {}={}",
                CONTRACTS[0], any.version
            ))
        })?;
        Ok(Some(chosen.clone()))
    }

    async fn served_versions(&self, cluster: &Cluster) -> Result<Vec<ApiResource>, Error> {
        let client = cluster.client();
        let action = || self.action();
        let groups = cluster.read(action, client.list_api_groups()).await?.groups;
        let mut served = Vec::new();
        for version in groups.into_iter().filter(|found| found.name == self.group).flat_map(|found| found.versions) {
            let listed = cluster.read(action, client.list_api_group_resources(&version.group_version)).await?.resources;
            let found = listed
                .into_iter()
                .find(|found| found.kind == self.kind && found.namespaced && !found.name.contains('/'));
            let gvk = GroupVersionKind::gvk(&self.group, &version.version, &self.kind);
            served.extend(found.map(|found| ApiResource::from_gvk_with_plural(&gvk, &found.name)));
        }
        Ok(served)
    }
}

/// Returns the highest `served` version that a CRD's `labels` name for the newest contract that it keeps.
fn by_contract<'a>(labels: &Labels, served: &'a [ApiResource]) -> Option<&'a ApiResource> {
    CONTRACTS.iter().filter_map(|contract| labels.get(*contract)).find_map(|versions| {
        let named = served.iter().filter(|resource| versions.split('_').any(|version| version == resource.version));
        named.max_by_key(|resource| Version::parse(&resource.version).priority())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_version_of_the_newest_contract_is_chosen_wherever_it_stands() {
        let served = ["v1alpha1", "v1beta1", "v1beta2", "v1"]
            .map(|version| ApiResource::from_gvk(&GroupVersionKind::gvk("a.io", version, "A")));
        for (newer, older, expected) in [
            (None, None, None),
            (None, Some("v1beta1_v1alpha1"), Some("v1beta1")),
            (None, Some("v1alpha1_v1_v1beta2"), Some("v1")),
            (Some("v1beta2"), Some("v1"), Some("v1beta2")),
            (Some("v2"), Some("v1beta1"), Some("v1beta1")),
            (Some(""), None, None),
        ] {
            let given = CONTRACTS.into_iter().zip([newer, older]);
            let labels = given.filter_map(|(key, value)| Some((key.into(), value?.into()))).collect();
            assert_eq!(by_contract(&labels, &served).map(|resource| &*resource.version), expected, "{labels:?}");
        }
    }
}
