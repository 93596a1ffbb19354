//! Telling a site's own parts from everyone else's.

use serde_json::{Map, Value, json};

use super::Site;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::{Network, Resource, Router, SecurityGroup, Subnet};
use crate::cloud::openstack::{Failure, marks};

/// Where a recorded part came from. One that has neither was recorded by Gardener's extension, and is adopted: it is
/// kept in repair, and never deleted.
const MADE: &str = "made";
const GIVEN: &str = "given";

pub trait Part: Resource {
    /// The key of its ID in the state, as Gardener's extension spells it.
    const KEY: &'static str;

    fn id(&self) -> &str;
    fn name(&self) -> &str;
    fn description(&self) -> &str;
}

macro_rules! parts {
    ($($kind:ident),*) => {$(
        impl Part for $kind {
            const KEY: &'static str = stringify!($kind);

            fn id(&self) -> &str { &self.id }
            fn name(&self) -> &str { &self.name }
            fn description(&self) -> &str { &self.description }
        }
    )*};
}
parts!(Network, Router, SecurityGroup, Subnet);

fn origin_key<T: Part>() -> String {
    format!("machinist/{}", T::KEY)
}

impl Site<'_> {
    pub(super) fn recorded<T: Part>(&self) -> Option<&str> {
        self.state.get(T::KEY)
    }

    /// Whether the config, which names the one with this `id` or leaves it empty, means another than before.
    pub(super) fn is_exchanged<T: Part>(&self, id: &str) -> bool {
        if id.is_empty() { self.was_given::<T>() } else { self.recorded::<T>() != Some(id) }
    }

    fn was_given<T: Part>(&self) -> bool {
        self.state.get(&origin_key::<T>()) == Some(GIVEN)
    }

    /// Also if somebody has since written over its mark.
    pub(super) fn is_made<T: Part>(&self, part: &T) -> bool {
        let remembered = self.recorded::<T>() == Some(part.id()) && self.state.get(&origin_key::<T>()) == Some(MADE);
        part.description() == self.mark || (remembered && marks::from_description(part.description()).is_none())
    }

    /// The recorded one, unless it was given, followed by all others with our mark.
    pub(super) async fn find<T: Part>(&self) -> Result<Vec<T>, Failure> {
        let mut parts =
            self.project.list::<T>(&[("description", &self.mark), ("project_id", &self.project.id)]).await?;
        parts.retain(|part| part.description() == self.mark);
        let recorded = self.recorded::<T>().filter(|_| !self.was_given::<T>());
        if let Some(id) = recorded.filter(|id| parts.iter().all(|part| part.id() != *id)) {
            parts.extend(self.project.get::<T>(id).await?);
        }
        parts.sort_by_cached_key(|part| (Some(part.id()) != recorded, part.id().to_owned()));
        Ok(parts)
    }

    /// The one to keep, if there is any. A second comes from a request that was repeated while it was under way.
    pub(super) async fn existing<T: Part>(&mut self) -> Result<Option<T>, Failure> {
        let mut parts = self.find::<T>().await?.into_iter();
        let Some(part) = parts.next() else { return Ok(None) };
        if let Some(other) = marks::from_description(part.description()).filter(|other| *other != self.owner) {
            let message = format!(
                "status.state names the {} {}, which belongs to the Infrastructure {}/{} of --installation {}",
                T::ONE,
                part.id(),
                other.namespace,
                other.name,
                other.installation,
            );
            return Err(Failure::new(ErrorKind::BadClass, message));
        }
        self.record(&part, if self.is_made(&part) { MADE } else { "" });
        for spare in parts {
            match self.project.delete::<T>(spare.id()).await {
                Err(failure) if !failure.is_conflict() => return Err(failure),
                _ => {}
            }
        }
        Ok(Some(part))
    }

    pub(super) async fn make<T: Part>(&mut self, mut fields: Value) -> Result<T, Failure> {
        (fields["name"], fields["description"]) = (self.name_of::<T>().into(), self.mark.as_str().into());
        let part = self.project.create::<T>(fields).await?;
        self.record(&part, MADE);
        Ok(part)
    }

    /// One that the config names, which is never changed or deleted.
    pub(super) async fn take<T: Part>(&mut self, id: &str) -> Result<T, Failure> {
        let part = self.project.require::<T>(id).await?;
        self.record(&part, GIVEN);
        Ok(part)
    }

    /// Sets those of the `fields` that have drifted, and its name and mark if they have.
    pub(super) async fn correct<T: Part>(&self, part: T, fields: Vec<(&str, Value, bool)>) -> Result<T, Failure> {
        let common = [
            ("name", json!(self.name_of::<T>()), part.name() != self.name_of::<T>()),
            ("description", json!(self.mark), self.is_made(&part) && part.description() != self.mark),
        ];
        let drifted = fields.into_iter().chain(common).filter(|(.., drifted)| *drifted);
        let patch: Map<_, _> = drifted.map(|(field, value, _)| (field.to_owned(), value)).collect();
        if patch.is_empty() { Ok(part) } else { self.project.update(part.id(), patch.into()).await }
    }

    /// Parts are called like the namespace, but Neutron keeps one name for a security group of its own.
    fn name_of<T: Part>(&self) -> &str {
        match self.owner.namespace.as_str() {
            "default" if T::KEY == SecurityGroup::KEY => "default-nodes",
            namespace => namespace,
        }
    }

    fn record<T: Part>(&mut self, part: &T, origin: &str) {
        self.state.set(T::KEY, part.id());
        self.state.set(&origin_key::<T>(), origin);
    }
}
