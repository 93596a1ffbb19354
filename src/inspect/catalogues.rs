//! The instance types of each class, for a command that has no way to ask the cloud.

use engine::lifecycle::Trouble;
use engine::schedule::Resources;
use machinist::api::openstack::Pattern;
use machinist::api::openstack::node_class::OpenStackSpec;
use machinist::cloud::catalogue::{Catalogue, NotReady};
use machinist::cloud::protocol::InstanceTypesResponse;
use machinist::cloud::{Classes, Spec, bad_class};
use machinist::cluster::Key;

use crate::fleet::Context;
use crate::loops::classes::Published;

pub struct KnownTypes {
    pub published: Vec<Published>,
    /// The user's own catalogue, which stands for every class.
    pub catalogue: Option<InstanceTypesResponse>,
}

impl KnownTypes {
    /// Gives each class, as it is in the cache now, the catalogue that the manager would have fetched for it.
    pub fn assume(&self, context: &Context) {
        let classes = &context.classes;
        for class in classes.all() {
            let key = class.key();
            let catalogue = classes.validate(key).map_err(NotReady::Broken).and_then(|()| {
                let offered = class.spec().ok().and_then(|spec| self.offered(classes, key, spec));
                let offered = offered.ok_or_else(|| NotReady::NoInstanceTypes(not_published(classes, key)))?;
                Catalogue::new(classes, key, offered).map_err(NotReady::Broken)
            });
            // The manager has counted its launches in what it has published.
            context.catalogues.store(key, catalogue, &Resources::default());
        }
        for class in classes.node_classes.all() {
            if let Err(trouble) = classes.require_served(class.key()) {
                context.catalogues.store(class.key(), Err(NotReady::Broken(trouble)), &Resources::default());
            }
        }
    }

    /// A class that is new or edited is taken to offer what it did before, or what another class of its driver does.
    fn offered(&self, classes: &Classes, key: &Key, spec: Spec) -> Option<InstanceTypesResponse> {
        let hash = spec.offer_hash();
        let has_same_driver = |other: &&Published| {
            let other = classes.get(&other.class).filter(|_| *other.namespace == *classes.namespace_of(key));
            other.is_some_and(|other| other.spec().is_ok_and(|other| other.provider() == spec.provider()))
        };
        let usable = self.published.iter().filter(|other| !other.offered.instance_types.is_empty());
        let nearest =
            usable.filter(has_same_driver).min_by_key(|other| (other.class_hash != hash, other.class != *key));
        if self.catalogue.is_none()
            && let Some(exact) = nearest.filter(|nearest| nearest.class_hash == hash)
        {
            return Some(exact.offered.clone());
        }
        let mut offered = self.catalogue.as_ref().or(nearest.map(|nearest| &nearest.offered))?.clone();
        // Other credentials may be another project's.
        let credentials = |key: &Key| classes.secrets_of(&classes.get(key)?)?.pop();
        if self.catalogue.is_none() && nearest.is_some_and(|nearest| credentials(&nearest.class) != credentials(key)) {
            offered.quotas.clear();
        }
        let spec = match spec {
            Spec::Machine(spec) => spec,
            Spec::OpenStack(spec) => return narrow(offered, spec),
            Spec::ClusterApi(spec) => {
                let is_listed = |name: &String| spec.infrastructure_refs.iter().any(|template| template.name == *name);
                offered.instance_types.retain(|each| is_listed(&each.name));
                return (offered.instance_types.len() == spec.infrastructure_refs.len()).then_some(offered);
            }
        };
        let instance_type =
            spec.stated_instance_type().or(self.catalogue.as_ref().map(|catalogue| &*catalogue.default_type));
        offered.default_type = instance_type.unwrap_or_default().into();
        offered.default_zone = spec.stated_zone().unwrap_or_default().into();
        Some(offered)
    }
}

/// Keeps what the `spec`'s flavors and zones select. Returns `None` if they name something that is not `offered`.
fn narrow(mut offered: InstanceTypesResponse, spec: &OpenStackSpec) -> Option<InstanceTypesResponse> {
    let types = &mut offered.instance_types;
    let patterns: Vec<Pattern> = spec.flavors.iter().map(|text| text.parse().ok()).collect::<Option<_>>()?;
    types.retain(|each| Pattern::select(&patterns, &each.name));
    for each in types.iter_mut() {
        each.offerings.retain(|offering| spec.zones.is_empty() || spec.zones.contains(&offering.zone));
    }
    let has_flavor = |text: &String| !Pattern::is_literal(text) || types.iter().any(|each| each.name == *text);
    let has_zone = |zone: &String| types.iter().flat_map(|each| &each.offerings).any(|each| each.zone == *zone);
    let is_known = !types.is_empty() && spec.flavors.iter().all(has_flavor) && spec.zones.iter().all(has_zone);
    is_known.then_some(offered)
}

fn not_published(classes: &Classes, class: &Key) -> Trouble {
    let namespace = classes.namespace_of(class);
    bad_class(
        class,
        format!("no manager has published its instance types in the namespace {namespace}; --catalogue gives some"),
    )
}
