//! The nodes' key pair. It belongs to the user rather than the project, and only the key's comment can carry a mark.

use serde_json::json;

use super::Site;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::KeyPair;
use crate::cloud::openstack::{Failure, Project, marks};

const STATE_KEY: &str = "KeyPair";

/// Ensures that a key pair holds the `public_key`, and returns its name. If `public_key` is empty, any key pair of ours
/// is deleted and the name is empty.
pub(super) async fn ensure(site: &mut Site<'_>, public_key: &str) -> Result<String, Failure> {
    let digest = marks::digest(&site.owner);
    let mark = format!(" machinist:{digest}");
    let marked = format!("{public_key}{mark}");
    // Key pair names are unique, so there is a second name in case someone else has the first.
    let mut names = [site.owner.namespace.clone(), format!("{}-{}", site.owner.namespace, &digest[..8])];
    let recorded = site.state.get(STATE_KEY).map(String::from);
    names.sort_by_key(|name| recorded.as_ref() != Some(name));

    let mut kept = None;
    // The first name that is free, with the key of ours that was just deleted under that name, if any.
    let mut free = None;
    for name in names {
        match site.project.get::<KeyPair>(&name).await?.as_ref().map(|pair| pair.public_key.trim()) {
            None => free = free.or(Some((name, None))),
            Some(stored) if stored.ends_with(&mark) && (stored != marked || kept.is_some()) => {
                site.project.delete::<KeyPair>(&name).await?;
                free = free.or(Some((name, Some(stored.to_owned()))));
            }
            Some(stored) if stored == marked || (stored == public_key && recorded.as_ref() == Some(&name)) => {
                kept = Some(name);
            }
            Some(_) => {}
        }
    }
    if public_key.is_empty() {
        site.state.set(STATE_KEY, "");
        return Ok(String::new());
    }
    let name = match (kept, free) {
        (Some(name), _) => name,
        (None, Some((name, former))) => {
            import(site.project, &name, &marked, former.as_deref()).await?;
            name
        }
        (None, None) => return Err(Failure::new(ErrorKind::BadClass, "both names for the key pair are taken")),
    };
    site.state.set(STATE_KEY, &name);
    Ok(name)
}

/// Imports the `key`. If Nova refuses it, the `former` key is restored, because no server could be created without a
/// key pair of this name.
async fn import(project: &Project, name: &str, key: &str, former: Option<&str>) -> Result<(), Failure> {
    let create = |key| project.create::<KeyPair>(json!({"name": name, "public_key": key}));
    let Err(failure) = create(key).await else { return Ok(()) };
    if let Some(former) = former
        && failure.kind == ErrorKind::BadClass
    {
        create(former).await?;
    }
    Err(failure.context("spec.sshPublicKey"))
}
