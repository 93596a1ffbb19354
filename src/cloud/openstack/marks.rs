//! How an owner is written on what it owns. Later releases must read all of these.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use crate::cloud::protocol::Owner;

/// The keys of a server's or a volume's metadata, which may have no `/`.
const INSTALLATION: &str = "machinist.installation";
const API_GROUP: &str = "machinist.api-group";
const NAMESPACE: &str = "machinist.namespace";
pub const NAME: &str = "machinist.machine";
const PREFIX: &str = "machinist:";

pub fn metadata(owner: &Owner) -> BTreeMap<String, String> {
    let Owner { installation, api_group, namespace, name } = owner.clone();
    let marks = [(INSTALLATION, installation), (API_GROUP, api_group), (NAMESPACE, namespace), (NAME, name)];
    marks.map(|(key, value)| (key.to_owned(), value)).into()
}

pub fn from_metadata(metadata: &BTreeMap<String, String>) -> Option<Owner> {
    let mark = |key| metadata.get(key).cloned();
    Some(Owner {
        installation: mark(INSTALLATION)?,
        api_group: mark(API_GROUP)?,
        namespace: mark(NAMESPACE)?,
        name: mark(NAME)?,
    })
}

/// For Neutron, whose tags cannot be set by the request that makes a thing.
pub fn description(Owner { installation, api_group, namespace, name }: &Owner) -> String {
    format!("{PREFIX}{api_group}/{namespace}/{name}/{installation}")
}

pub fn from_description(description: &str) -> Option<Owner> {
    let mut parts = description.strip_prefix(PREFIX)?.splitn(4, '/').map(String::from);
    Some(Owner { api_group: parts.next()?, namespace: parts.next()?, name: parts.next()?, installation: parts.next()? })
}

/// For where there is little room.
pub fn digest(owner: &Owner) -> String {
    short_hash(&description(owner))
}

/// Nova cannot find a server by its metadata, so it also has these two tags.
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

    #[test]
    fn the_marks_never_change() {
        let owner =
            Owner { installation: "eu/1".into(), api_group: "g".into(), namespace: "n".into(), name: "m".into() };
        assert_eq!(description(&owner), "machinist:g/n/m/eu/1");
        assert_eq!(owner_tag(&owner), "machinist:machine:5e7b25486579022530c8f6e4839a23cd");
        assert_eq!(installation_tag("eu/1"), "machinist:installation:799252dfd5dc3c0e33efa58dd2848217");
        let keys = ["machinist.api-group", "machinist.installation", "machinist.machine", "machinist.namespace"];
        assert!(metadata(&owner).keys().eq(keys));
        assert_eq!(from_description(&description(&owner)).as_ref(), Some(&owner));
        assert_eq!(from_metadata(&metadata(&owner)), Some(owner));
        assert_eq!(from_description("Cluster Nodes"), None);
    }
}
