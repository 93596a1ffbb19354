//! A machine's own bootstrap token. It needs no rights but to get, create and delete Secrets.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, ResourceExt};
use rand::seq::IndexedRandom;
use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};

use crate::cluster::{Cluster, Error, Identity};
use crate::engine::time::after;

const ALPHABET: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";
/// The annotation that says whose token a Secret is.
const MACHINE_UID: &str = "machinist/machine-uid";
const SHORTEST_LIFETIME: Duration = Duration::from_secs(120);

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

/// The machine's token, good for at least `lifetime`. It is the same each time, since a VM may already have it.
pub async fn issue(cluster: &Cluster, machine: &Identity, groups: &str, lifetime: Duration) -> Result<Token, Error> {
    let (now, lifetime) = (Timestamp::now(), lifetime.max(SHORTEST_LIFETIME));
    let (id, stored) = find(cluster, machine).await?;
    let field = |key: &str| String::from_utf8(stored.as_ref()?.data.as_ref()?.get(key)?.0.clone()).ok();
    let (secret, expires) = (field("token-secret"), field("expiration").and_then(|text| text.parse().ok()));
    let good = secret.is_some() && expires >= Some(after(now, lifetime));
    let token = Token { id, secret: secret.unwrap_or_else(random_secret).into() };
    if good {
        return Ok(token);
    }

    // The VM has been long in coming, and still needs time to join.
    if let Some(stored) = &stored {
        delete(cluster, stored).await?;
    }
    let fields = [
        ("token-id", token.id.as_str()),
        ("token-secret", token.secret()),
        ("description", &format!("Lets the Machine {} join.", machine.key)),
        ("expiration", &format!("{:.0}", after(now, lifetime.saturating_mul(2)))),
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
    cluster
        .write(|| "create a bootstrap token".into(), secrets(cluster).create(&PostParams::default(), &secret))
        .await?;
    Ok(token)
}

pub async fn revoke(cluster: &Cluster, machine: &Identity) -> Result<(), Error> {
    match find(cluster, machine).await? {
        (_, Some(stored)) => delete(cluster, &stored).await,
        (_, None) => Ok(()),
    }
}

/// The first of the machine's token ids that no one else has, and its Secret if there is one.
async fn find(cluster: &Cluster, machine: &Identity) -> Result<(String, Option<Secret>), Error> {
    let mut digest = Sha256::digest(machine.uid.as_bytes());
    loop {
        let id: String =
            digest[..6].iter().map(|&byte| char::from(ALPHABET[usize::from(byte) % ALPHABET.len()])).collect();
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

async fn delete(cluster: &Cluster, secret: &Secret) -> Result<(), Error> {
    let params = DeleteParams::default().preconditions(Preconditions { uid: secret.uid(), resource_version: None });
    cluster
        .write(|| "delete a bootstrap token".into(), secrets(cluster).delete(&secret.name_any(), &params))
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
