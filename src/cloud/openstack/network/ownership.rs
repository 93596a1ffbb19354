//! Finds, creates and records a site's Neutron resources, and tells them from everyone else's.

use serde_json::{Map, Value, json};

use super::Site;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::Named;
use crate::cloud::openstack::api::resources::{Network, Resource, Router, SecurityGroup, Subnet};
use crate::cloud::openstack::{Failure, marks};
use crate::cloud::protocol::Owner;

/// The origins of a recorded resource: we created it, or the config names it. A resource with neither origin was
/// recorded by Gardener's extension, and is adopted: its drift is corrected, but it is never deleted.
const MADE: &str = "made";
const GIVEN: &str = "given";

/// A Neutron resource of which a site has one.
pub trait SiteResource: Resource + Named {
    /// The key under which the state records the resource's ID. Gardener's extension uses the same key.
    const KEY: &'static str;
    /// What follows the namespace in the resource's name, if a site has several resources of its kind.
    const SUFFIX: &'static str = "";

    fn description(&self) -> &str;
}

macro_rules! site_resources {
    ($($kind:ident),*) => {$(
        impl SiteResource for $kind {
            const KEY: &'static str = stringify!($kind);

            fn description(&self) -> &str { &self.description }
        }
    )*};
}
site_resources!(Network, Router, SecurityGroup, Subnet);

fn origin_key<T: SiteResource>() -> String {
    format!("machinist/{}", T::KEY)
}

impl Site<'_> {
    /// Returns the owner that the resource's mark names. Where a site has several resources of a kind, the mark has
    /// the key in place of the owner's kind.
    fn owner_of<T: SiteResource>(&self) -> Owner {
        Owner { kind: if T::SUFFIX.is_empty() { "" } else { T::KEY }.into(), ..self.owner.clone() }
    }

    fn mark_of<T: SiteResource>(&self) -> String {
        marks::description(&self.owner_of::<T>())
    }

    pub(super) fn recorded<T: SiteResource>(&self) -> Option<&str> {
        self.state.get(T::KEY)
    }

    /// Returns whether the config now means another resource than the recorded one. `id` is the ID in the config, and
    /// is empty if we are to create the resource.
    pub(super) fn is_replaced<T: SiteResource>(&self, id: &str) -> bool {
        if id.is_empty() { self.was_given::<T>() } else { self.recorded::<T>() != Some(id) }
    }

    fn was_given<T: SiteResource>(&self) -> bool {
        self.state.get(&origin_key::<T>()) == Some(GIVEN)
    }

    /// Returns whether we created the resource, even if somebody has since overwritten its mark.
    pub(super) fn is_managed<T: SiteResource>(&self, resource: &T) -> bool {
        let remembered =
            self.recorded::<T>() == Some(resource.id()) && self.state.get(&origin_key::<T>()) == Some(MADE);
        resource.description() == self.mark_of::<T>()
            || (remembered && marks::from_description(resource.description()).is_none())
    }

    /// Returns the recorded resource, unless the config named it, followed by all others that have our mark.
    pub(super) async fn find<T: SiteResource>(&self) -> Result<Vec<T>, Failure> {
        let mark = self.mark_of::<T>();
        let mut resources = self.project.list::<T>(&[("description", &mark), ("project_id", &self.project.id)]).await?;
        resources.retain(|resource| resource.description() == mark);
        let recorded = if self.was_given::<T>() { None } else { self.recorded::<T>() };
        if let Some(id) = recorded.filter(|id| resources.iter().all(|resource| resource.id() != *id)) {
            resources.extend(self.project.get::<T>(id).await?);
        }
        resources.sort_by_cached_key(|resource| (Some(resource.id()) != recorded, resource.id().to_owned()));
        Ok(resources)
    }

    /// Returns and records the resource to keep, if there is any, and deletes its duplicates. A duplicate comes from a
    /// request that was repeated while the first was still under way.
    pub(super) async fn existing<T: SiteResource>(&mut self) -> Result<Option<T>, Failure> {
        let mut resources = self.find::<T>().await?.into_iter();
        let Some(resource) = resources.next() else { return Ok(None) };
        if let Some(other) =
            marks::from_description(resource.description()).filter(|other| *other != self.owner_of::<T>())
        {
            let message = format!(
                "status.state names the {} {}, which belongs to the Infrastructure {}/{} of --installation {}",
                T::ONE,
                resource.id(),
                other.namespace,
                other.name,
                other.installation,
            );
            return Err(Failure::new(ErrorKind::BadClass, message));
        }
        self.record(&resource, if self.is_managed(&resource) { MADE } else { "" });
        for duplicate in resources {
            match self.project.delete::<T>(duplicate.id()).await {
                Err(failure) if !failure.is_conflict() => return Err(failure),
                _ => {}
            }
        }
        Ok(Some(resource))
    }

    pub(super) async fn create<T: SiteResource>(&mut self, mut fields: Value) -> Result<T, Failure> {
        fields["name"] = self.name_of::<T>().into();
        fields["description"] = self.mark_of::<T>().into();
        let resource = self.project.create::<T>(fields).await?;
        self.record(&resource, MADE);
        Ok(resource)
    }

    /// Reads and records a resource that the config names. Such a resource is never changed or deleted.
    pub(super) async fn use_given<T: SiteResource>(&mut self, id: &str) -> Result<T, Failure> {
        let resource = self.project.require::<T>(id).await?;
        self.record(&resource, GIVEN);
        Ok(resource)
    }

    /// Updates the fields that have drifted, including the resource's name and mark. Each of the `fields` is a name,
    /// the desired value, and whether the field has drifted.
    pub(super) async fn correct_drift<T: SiteResource>(
        &self,
        resource: T,
        fields: Vec<(&str, Value, bool)>,
    ) -> Result<T, Failure> {
        let mark = self.mark_of::<T>();
        let common = [
            ("name", json!(self.name_of::<T>()), resource.name() != self.name_of::<T>()),
            ("description", json!(mark), self.is_managed(&resource) && resource.description() != mark),
        ];
        let drifted = fields.into_iter().chain(common).filter(|(.., drifted)| *drifted);
        let patch: Map<_, _> = drifted.map(|(field, value, _)| (field.to_owned(), value)).collect();
        if patch.is_empty() { Ok(resource) } else { self.project.update(resource.id(), patch.into()).await }
    }

    /// Returns the name for a resource, which is the namespace's, except that Neutron reserves the security group name
    /// `default`.
    fn name_of<T: SiteResource>(&self) -> String {
        match self.owner.namespace.as_str() {
            "default" if T::KEY == SecurityGroup::KEY => "default-nodes".into(),
            namespace => format!("{namespace}{}", T::SUFFIX),
        }
    }

    fn record<T: SiteResource>(&mut self, resource: &T, origin: &str) {
        self.state.set(T::KEY, resource.id());
        self.state.set(&origin_key::<T>(), origin);
    }
}
