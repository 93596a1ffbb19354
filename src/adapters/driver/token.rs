//! Issues and revokes each machine's bootstrap token. For that the manager needs only to get, create and delete Secrets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::time::after;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use machinist::cluster::{Cluster, Error, Identity, Key};
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use secrecy::{ExposeSecret, SecretString};
use sha2::digest::Output;
use sha2::{Digest, Sha256};

const ALPHABET: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";
/// The annotation that says whose token a Secret is.
const MACHINE_UID: &str = "machinist/machine-uid";
const MIN_LIFETIME: Duration = Duration::from_secs(120);

pub struct Token {
    id: String,
    secret: SecretString,
}

impl Token {
    pub fn text(&self) -> String {
        format!("{}.{}", self.id, self.secret())
    }

    pub fn secret(&self) -> &str {
        self.secret.expose_secret()
    }
}

/// Where a machine's token is stored.
struct IssuedToken {
    machine: Arc<str>,
    id: String,
    uid: Option<String>,
}

/// The tokens that this manager has issued. Losing them costs a request for each.
#[derive(Default)]
pub struct Tokens(Mutex<HashMap<Key, IssuedToken>>);

impl Tokens {
    /// Returns a token that is good for at least `lifetime`. It is the same each time, since a VM may already have it.
    pub async fn issue(
        &self,
        cluster: &Cluster,
        machine: &Identity,
        groups: &str,
        lifetime: Duration,
        now: Timestamp,
    ) -> Result<Token, Error> {
        let lifetime = lifetime.max(MIN_LIFETIME);
        let expires = after(now, lifetime.saturating_mul(2));
        if !self.0.lock().contains_key(&machine.key) {
            let token = Token { id: id_of(&first_digest(machine)), secret: random_secret().into() };
            match create(cluster, machine, &token, groups, expires).await {
                Err(error) if error.is_already_exists() => {}
                created => return Ok(self.remember(machine, token, &created?)),
            }
        }
        let (id, stored) = find(cluster, machine).await?;
        let field = |key: &str| String::from_utf8(stored.as_ref()?.data.as_ref()?.get(key)?.0.clone()).ok();
        let secret = field("token-secret");
        let expiry = field("expiration").and_then(|text| text.parse().ok());
        let is_good = secret.is_some() && expiry >= Some(after(now, lifetime));
        let token = Token { id, secret: secret.unwrap_or_else(random_secret).into() };
        match stored {
            Some(stored) if is_good => return Ok(self.remember(machine, token, &stored)),
            // The token would expire before the VM has had its time to join, so it is stored anew.
            Some(stored) => delete(cluster, &token.id, stored.uid()).await?,
            None => {}
        }
        let created = create(cluster, machine, &token, groups, expires).await?;
        Ok(self.remember(machine, token, &created))
    }

    pub async fn revoke(&self, cluster: &Cluster, machine: &Identity) -> Result<(), Error> {
        let known = self.0.lock().remove(&machine.key).filter(|issued| issued.machine == machine.uid);
        if let Some(IssuedToken { id, uid, .. }) = known {
            match delete(cluster, &id, uid).await {
                Err(error) if error.is_conflict() => {}
                outcome => return outcome,
            }
        }
        match find(cluster, machine).await? {
            (id, Some(stored)) => delete(cluster, &id, stored.uid()).await,
            (_, None) => Ok(()),
        }
    }

    pub fn forget(&self, machine: &Key) {
        self.0.lock().remove(machine);
    }

    fn remember(&self, machine: &Identity, token: Token, stored: &Secret) -> Token {
        let issued = IssuedToken { machine: machine.uid.clone(), id: token.id.clone(), uid: stored.uid() };
        self.0.lock().insert(machine.key.clone(), issued);
        token
    }
}

async fn create(
    cluster: &Cluster,
    machine: &Identity,
    token: &Token,
    groups: &str,
    expires: Timestamp,
) -> Result<Secret, Error> {
    let fields = [
        ("token-id", token.id.as_str()),
        ("token-secret", token.secret()),
        ("description", &format!("Lets the Machine {} join.", machine.key)),
        ("expiration", &format!("{expires:.0}")),
        ("usage-bootstrap-authentication", "true"),
        ("usage-bootstrap-signing", "true"),
        ("auth-extra-groups", groups),
    ];
    let fields = fields.into_iter().filter(|(_, value)| !value.is_empty());
    let secret = Secret {
        metadata: ObjectMeta {
            name: Some(secret_name(&token.id)),
            annotations: Some([(MACHINE_UID.to_owned(), machine.uid.to_string())].into()),
            ..ObjectMeta::default()
        },
        type_: Some("bootstrap.kubernetes.io/token".into()),
        string_data: Some(fields.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()),
        ..Secret::default()
    };
    cluster.write(|| "create a bootstrap token".into(), secrets(cluster).create(&PostParams::default(), &secret)).await
}

fn first_digest(machine: &Identity) -> Output<Sha256> {
    Sha256::digest(machine.uid.as_bytes())
}

fn id_of(digest: &[u8]) -> String {
    digest[..6].iter().map(|&byte| char::from(ALPHABET[usize::from(byte) % ALPHABET.len()])).collect()
}

/// Returns the first of the machine's token ids that no other machine has, and its Secret if there is one.
async fn find(cluster: &Cluster, machine: &Identity) -> Result<(String, Option<Secret>), Error> {
    let mut digest = first_digest(machine);
    loop {
        let id = id_of(&digest);
        let stored =
            cluster.read(|| "get a bootstrap token".into(), secrets(cluster).get_opt(&secret_name(&id))).await?;
        if stored
            .as_ref()
            .is_none_or(|secret| secret.annotations().get(MACHINE_UID).is_some_and(|uid| **uid == *machine.uid))
        {
            return Ok((id, stored));
        }
        digest = Sha256::digest(digest);
    }
}

async fn delete(cluster: &Cluster, id: &str, uid: Option<String>) -> Result<(), Error> {
    let params = DeleteParams::default().preconditions(Preconditions { uid, resource_version: None });
    cluster
        .write(|| "delete a bootstrap token".into(), secrets(cluster).delete(&secret_name(id), &params))
        .await
        .map(drop)
}

fn secrets(cluster: &Cluster) -> Api<Secret> {
    Api::namespaced(cluster.client(), "kube-system")
}

fn secret_name(id: &str) -> String {
    format!("bootstrap-token-{id}")
}

fn random_secret() -> String {
    (0..16).filter_map(|_| ALPHABET.choose(&mut rand::rng())).map(|&byte| char::from(byte)).collect()
}
