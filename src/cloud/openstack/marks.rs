//! Owner marks: how a resource's owner is recorded on the resource. Later releases must read all of these formats.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use crate::cloud::protocol::Owner;

/// The keys of the marks in a server's or a volume's metadata. Such a key may not contain `/`.
pub const INSTALLATION: &str = "machinist.installation";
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

/// The tag of a new server, and the filter that finds the servers with that tag in any of its spellings.
///
/// Nova cannot filter servers by metadata, so each server also has a tag for its owner and one for its installation.
pub struct ServerTag {
    tag: String,
    all_spellings: String,
}

impl ServerTag {
    /// Returns both tags of the `owner`'s servers.
    pub fn all(owner: &Owner) -> [String; 2] {
        [Self::of_installation(&owner.installation).tag, Self::of_owner(owner).tag]
    }

    pub fn of_owner(owner: &Owner) -> Self {
        Self::new("machine", &digest(owner))
    }

    pub fn of_installation(installation: &str) -> Self {
        Self::new("installation", &short_hash(installation))
    }

    /// Strict clouds take only letters, digits, `-` and `_` in a tag, and 36 of those. Servers of format 1 have the
    /// longer spelling with colons.
    fn new(noun: &str, hash: &str) -> Self {
        let tag = format!("machinist-{}-{}", &noun[..1], &hash[..24]);
        Self { all_spellings: format!("{tag},{PREFIX}{noun}:{hash}"), tag }
    }

    pub fn filter(&self) -> (&'static str, &str) {
        ("tags-any", &self.all_spellings)
    }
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
        assert_eq!(
            ServerTag::of_owner(&owner).all_spellings,
            "machinist-m-5e7b25486579022530c8f6e4,machinist:machine:5e7b25486579022530c8f6e4839a23cd"
        );
        assert_eq!(
            ServerTag::of_installation("eu/1").all_spellings,
            "machinist-i-799252dfd5dc3c0e33efa58d,machinist:installation:799252dfd5dc3c0e33efa58dd2848217"
        );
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
        assert_ne!(ServerTag::of_owner(&claim).tag, ServerTag::of_owner(&machine).tag);
        for (owner, kind) in [(machine, "Machine"), (claim, "NodeClaim")] {
            for read in [from_description(&description(&owner)), from_metadata(&metadata(&owner))] {
                assert_eq!(read.as_ref(), Some(&owner));
                assert_eq!(read.unwrap().machine_kind(), kind);
            }
        }
    }
}
