//! The nodes' key pair. It belongs to the user rather than the project, and only the key's comment can carry a mark.

use serde_json::json;

use super::Site;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::KeyPair;
use crate::cloud::openstack::{Failure, marks};

const KEY: &str = "KeyPair";

impl Site<'_> {
    /// Its name, which is empty if there is no `public_key`. With none, any key pair of ours is deleted.
    pub(super) async fn key_pair(&mut self, public_key: &str) -> Result<String, Failure> {
        let digest = marks::digest(&self.owner);
        let mark = format!(" machinist:{digest}");
        let marked = format!("{public_key}{mark}");
        // A name can be taken only once, so there is a second for when the first is someone else's.
        let mut names = [self.owner.namespace.clone(), format!("{}-{}", self.owner.namespace, &digest[..8])];
        let recorded = self.state.get(KEY).map(String::from);
        names.sort_by_key(|name| recorded.as_ref() != Some(name));

        let (mut kept, mut free) = (None, None);
        for name in names {
            match self.project.get::<KeyPair>(&name).await?.as_ref().map(|pair| pair.public_key.trim()) {
                None => free = free.or(Some((name, None))),
                Some(stored) if stored.ends_with(&mark) && (stored != marked || kept.is_some()) => {
                    self.project.delete::<KeyPair>(&name).await?;
                    free = free.or(Some((name, Some(stored.to_owned()))));
                }
                Some(stored) if stored == marked || (stored == public_key && recorded.as_ref() == Some(&name)) => {
                    kept = Some(name);
                }
                Some(_) => {}
            }
        }
        let name = match (kept, free) {
            _ if public_key.is_empty() => String::new(),
            (Some(name), _) => name,
            (None, Some((name, former))) => self.import(&name, &marked, former.as_deref()).await.map(|()| name)?,
            (None, None) => return Err(Failure::new(ErrorKind::BadClass, "both names for the key pair are taken")),
        };
        self.state.set(KEY, &name);
        Ok(name)
    }

    /// If Nova refuses the `key`, the `former` one is put back: no server could be made without a key pair of this name.
    async fn import(&self, name: &str, key: &str, former: Option<&str>) -> Result<(), Failure> {
        let create = |key| self.project.create::<KeyPair>(json!({"name": name, "public_key": key}));
        let Err(failure) = create(key).await else { return Ok(()) };
        if let Some(former) = former.filter(|_| failure.kind == ErrorKind::BadClass) {
            create(former).await?;
        }
        Err(failure.context("spec.sshPublicKey"))
    }
}
