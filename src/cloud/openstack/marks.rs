//! Owner marks: how a resource's owner is recorded on the resource. Later releases must read all of these formats.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use crate::cloud::protocol::Owner;

/// The keys of the marks in a server's or a volume's metadata. Such a key may not contain `/`.
const INSTALLATION: &str = "machinist.installation";
const API_GROUP: &str = "machinist.api-group";
const KIND: &str = "machinist.kind";
const NAMESPACE: &str = "machinist.namespace";
pub const NAME: &str = "machinist.machine";
const PREFIX: &str = "machinist:";

pub fn metadata(owner: &Owner) -> BTreeMap<String, String> {
    let Owner { installation, api_group, namespace, name, kind } = owner.clone();
    let marks = [(INSTALLATION, installation), (API_GROUP, api_group), (NAMESPACE, namespace), (NAME, name)];
    let mut metadata = BTreeMap::from(marks.map(|(key, value)| (key.to_owned(), value)));
    if !kind.is_empty() {
        metadata.insert(KIND.into(), kind);
    }
    metadata
}

pub fn from_metadata(metadata: &BTreeMap<String, String>) -> Option<Owner> {
    let mark = |key| metadata.get(key).cloned();
    Some(Owner {
        installation: mark(INSTALLATION)?,
        api_group: mark(API_GROUP)?,
        namespace: mark(NAMESPACE)?,
        name: mark(NAME)?,
        kind: mark(KIND).unwrap_or_default(),
    })
}

/// Returns the description that marks a Neutron resource. Tags would not do, because the request that creates a
/// resource cannot set them.
pub fn description(Owner { installation, api_group, namespace, name, kind }: &Owner) -> String {
    let separator = if kind.is_empty() { "" } else { ":" };
    format!("{PREFIX}{api_group}{separator}{kind}/{namespace}/{name}/{installation}")
}

pub fn from_description(description: &str) -> Option<Owner> {
    let mut parts = description.strip_prefix(PREFIX)?.splitn(4, '/');
    let group_and_kind = parts.next()?;
    let (api_group, kind) = group_and_kind.split_once(':').unwrap_or((group_and_kind, ""));
    Some(Owner {
        api_group: api_group.into(),
        kind: kind.into(),
        namespace: parts.next()?.into(),
        name: parts.next()?.into(),
        installation: parts.next()?.into(),
    })
}

/// Returns a short hash of the owner, for places where the full description does not fit.
pub fn digest(owner: &Owner) -> String {
    short_hash(&description(owner))
}

/// Returns the tag that finds the owner's servers. Nova cannot filter servers by metadata, so each server also has this
/// tag and the [`installation_tag`].
pub fn owner_tag(owner: &Owner) -> String {
    format!("{PREFIX}machine:{}", digest(owner))
}

pub fn installation_tag(installation: &str) -> String {
    format!("{PREFIX}installation:{}", short_hash(installation))
}

fn short_hash(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Key;

    #[test]
    fn the_marks_never_change() {
        let owner = Owner::new("eu/1", "g", "Machine", &Key::new("n", "m"));
        assert_eq!(description(&owner), "machinist:g/n/m/eu/1");
        assert_eq!(owner_tag(&owner), "machinist:machine:5e7b25486579022530c8f6e4839a23cd");
        assert_eq!(installation_tag("eu/1"), "machinist:installation:799252dfd5dc3c0e33efa58dd2848217");
        let keys = ["machinist.api-group", "machinist.installation", "machinist.machine", "machinist.namespace"];
        assert!(metadata(&owner).keys().eq(keys));
        assert_eq!(from_description(&description(&owner)).as_ref(), Some(&owner));
        assert_eq!(from_metadata(&metadata(&owner)), Some(owner));
        assert_eq!(from_description("Cluster Nodes"), None);
    }

    #[test]
    fn another_kind_of_the_same_group_and_name_has_other_marks() {
        let [machine, claim] = ["Machine", "NodeClaim"].map(|kind| Owner::new("eu/1", "g", kind, &Key::new("n", "m")));
        assert_eq!(description(&claim), "machinist:g:NodeClaim/n/m/eu/1");
        assert_ne!(owner_tag(&claim), owner_tag(&machine));
        for (owner, kind) in [(machine, "Machine"), (claim, "NodeClaim")] {
            for read in [from_description(&description(&owner)), from_metadata(&metadata(&owner))] {
                assert_eq!(read.as_ref(), Some(&owner));
                assert_eq!(read.unwrap().machine_kind(), kind);
            }
        }
    }
}
