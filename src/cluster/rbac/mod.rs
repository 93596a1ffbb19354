//! Checks with an API server that we have the permissions that we will need.

pub mod needed;

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::Api;
use kube::api::PostParams;

use super::{Cluster, Error};

/// A rule as in a Role, with the verbs separated by spaces.
#[derive(Clone, Copy, Debug)]
pub struct Rule<'a> {
    pub group: &'static str,
    pub resource: &'static str,
    pub verbs: &'static str,
    /// The namespace, or `None` for the whole cluster.
    pub namespace: Option<&'a str>,
    pub name: Option<&'a str>,
}

impl<'a> Rule<'a> {
    pub const fn new(group: &'static str, resource: &'static str, verbs: &'static str) -> Self {
        Self { group, resource, verbs, namespace: None, name: None }
    }

    #[must_use]
    pub const fn within(self, namespace: Option<&'a str>) -> Self {
        Self { namespace, ..self }
    }
}

/// Returns each permission that is missing, such as `patch nodes`.
pub async fn missing(cluster: &Cluster, rules: &[Rule<'_>]) -> Result<Vec<String>, Error> {
    let permissions = rules.iter().flat_map(|rule| rule.verbs.split(' ').map(move |verb| (rule, verb)));
    let reviews = permissions.map(async |(rule, verb)| {
        let group = if rule.group.is_empty() { String::new() } else { format!(" ({})", rule.group) };
        let place = rule.namespace.map(|namespace| format!(" in namespace {namespace}")).unwrap_or_default();
        let allowed = is_allowed(cluster, rule, verb).await?;
        Ok::<_, Error>((!allowed).then(|| format!("{verb} {}{group}{place}", rule.resource)))
    });
    Ok(try_join_all(reviews).await?.into_iter().flatten().collect())
}

async fn is_allowed(cluster: &Cluster, rule: &Rule<'_>, verb: &str) -> Result<bool, Error> {
    let mut parts = rule.resource.split('/').map(String::from);
    let attributes = ResourceAttributes {
        verb: Some(verb.into()),
        group: Some(rule.group.into()),
        resource: parts.next(),
        subresource: parts.next(),
        namespace: rule.namespace.map(Into::into),
        name: rule.name.map(Into::into),
        ..ResourceAttributes::default()
    };
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), non_resource_attributes: None };
    let review = SelfSubjectAccessReview { spec, ..Default::default() };
    let reviews = Api::all(cluster.client());
    // A review is posted, but stores nothing.
    let answer = cluster.read(|| "review our rights".into(), reviews.create(&PostParams::default(), &review)).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}
