//! A client that counts its requests, and reloads its kubeconfig when the credentials in it are rotated.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use parking_lot::RwLock;
use tokio::time::Instant;
use tracing::{info, warn};

use super::metrics::METRICS;

/// The `User-Agent` header. The API server takes the part before the slash as the field manager in `managedFields`.
pub const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("found no cluster: pass --kubeconfig, set KUBECONFIG, or run in a pod")]
    Missing,
    #[error("that means the pod's own cluster, and this is no pod")]
    NoPod,
    #[error("cannot use the kubeconfig{}: {cause}", path.as_ref().map(|path| format!(" {}", path.display())).unwrap_or_default())]
    Bad { path: Option<PathBuf>, cause: String },
}

/// A configuration, with the contents of every file that went into it.
struct Loaded {
    config: Config,
    sources: Vec<Vec<u8>>,
}

/// Returns the client and its server's address. `role` labels the requests in the metrics.
pub async fn build(kubeconfig: Option<&Path>, role: &'static str) -> Result<(Client, http::Uri), ConfigError> {
    let bad = |cause: String| ConfigError::Bad { path: kubeconfig.map(Into::into), cause };
    let loaded = match kubeconfig {
        Some(path) => load(path).await.map_err(bad)?,
        None => Loaded { config: Config::infer().await.map_err(|_| ConfigError::Missing)?, sources: Vec::new() },
    };
    let server = loaded.config.cluster_url.clone();
    let namespace = loaded.config.default_namespace.clone();
    let current = Arc::new(RwLock::new(connect(loaded.config.clone()).map_err(bad)?));
    // A pod's own token is reloaded by the library.
    if let Some(path) = kubeconfig {
        tokio::spawn(reload_credentials(path.to_owned(), loaded, Arc::downgrade(&current)));
    }
    let service = tower::service_fn(move |request| send(current.read().clone(), role, request));
    Ok((Client::new(service, namespace), server))
}

/// Loads the configuration that kubectl would use with these `--kubeconfig` and `--context` flags.
pub async fn load_context(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Config, ConfigError> {
    let bad = |cause: String| ConfigError::Bad { path: kubeconfig.map(Into::into), cause };
    let file = match (kubeconfig, context) {
        (None, None) => return Config::infer().await.map_err(|_| ConfigError::Missing),
        (None, _) => Kubeconfig::read(),
        (Some(path), _) => Kubeconfig::read_from(path),
    };
    let options = KubeConfigOptions { context: context.map(Into::into), ..KubeConfigOptions::default() };
    Config::from_custom_kubeconfig(file.map_err(first_line).map_err(bad)?, &options)
        .await
        .map_err(first_line)
        .map_err(bad)
}

/// Builds a client like [`build`], but from a configuration that is never reloaded.
pub fn build_static(config: Config, role: &'static str) -> Result<(Client, http::Uri), ConfigError> {
    let server = config.cluster_url.clone();
    let namespace = config.default_namespace.clone();
    let client = connect(config).map_err(|cause| ConfigError::Bad { path: None, cause })?;
    Ok((Client::new(tower::service_fn(move |request| send(client.clone(), role, request)), namespace), server))
}

async fn send(client: Client, role: &'static str, request: http::Request<Body>) -> kube::Result<http::Response<Body>> {
    let cluster = ("cluster", role.to_owned());
    let method = ("method", request.method().to_string());
    let sent = Instant::now();
    let response = client.send(request).await;
    let code = response.as_ref().map_or("none".into(), |response| response.status().as_str().to_owned());
    METRICS.api_requests.get_or_create(&[cluster.clone(), method.clone(), ("code", code)]).inc();
    METRICS.api_request_duration.get_or_create(&[cluster, method]).observe(sent.elapsed().as_secs_f64());
    response
}

/// Makes ring the default provider of rustls. reqwest cannot build a client without a default, unless it is compiled
/// with its own provider, which is aws-lc.
pub fn install_crypto_provider() {
    // It fails only if a provider is installed already.
    #[allow(deprecated, reason = "it is the provider that kube and tonic use")]
    drop(rustls::crypto::ring::default_provider().install_default());
}

fn connect(mut config: Config) -> Result<Client, String> {
    // kube's default retry would repeat a refused eviction for minutes. Our reconcilers do the retrying.
    config.default_retry = false;
    config.connect_timeout = Some(Duration::from_secs(5));
    config.headers.push((http::header::USER_AGENT, http::HeaderValue::from_static(USER_AGENT)));
    Client::try_from(config).map_err(first_line)
}

async fn load(path: &Path) -> Result<Loaded, String> {
    let mut sources = vec![std::fs::read(path).map_err(first_line)?];
    let kubeconfig = Kubeconfig::read_from(path).map_err(first_line)?;
    let mut config =
        Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await.map_err(first_line)?;
    let user = &mut config.auth_info;
    if let Some(file) = user.token_file.take() {
        let token = std::fs::read_to_string(&file).map_err(|error| format!("tokenFile {file}: {error}"))?;
        user.token = Some(token.trim().into());
        sources.push(token.into());
    }
    sources.extend([&user.client_certificate, &user.client_key].into_iter().flatten().flat_map(std::fs::read));
    sources.extend(config.root_cert.iter().flatten().cloned());
    Ok(Loaded { config, sources })
}

/// Parses a kubeconfig that a user has stored, and rejects it if it would run a program or read a file.
pub async fn load_untrusted(text: &[u8]) -> Result<Config, String> {
    // The parser's own message may quote the credentials.
    let kubeconfig = Kubeconfig::from_yaml(&String::from_utf8_lossy(text)).or(Err("it is not a kubeconfig"))?;
    let users = kubeconfig.auth_infos.iter().flat_map(|named| &named.auth_info).flat_map(|user| {
        [
            ("exec", user.exec.is_some()),
            ("auth-provider", user.auth_provider.is_some()),
            ("tokenFile", user.token_file.is_some()),
            ("client-certificate", user.client_certificate.is_some()),
            ("client-key", user.client_key.is_some()),
        ]
    });
    let clusters = kubeconfig.clusters.iter().flat_map(|named| &named.cluster);
    let clusters = clusters.map(|cluster| ("certificate-authority", cluster.certificate_authority.is_some()));
    if let Some((field, _)) = users.chain(clusters).find(|(_, is_set)| *is_set) {
        return Err(format!("{field}: it may neither run a program nor read a file; embed the credentials"));
    }
    Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await.map_err(first_line)
}

/// Rereads the kubeconfig periodically and replaces the client when the credentials change, until the client is
/// dropped.
async fn reload_credentials(path: PathBuf, mut loaded: Loaded, client: Weak<RwLock<Client>>) {
    let mut last_error = None;
    loop {
        tokio::time::sleep(RELOAD_INTERVAL).await;
        let Some(client) = client.upgrade() else { return };
        let outcome = load(&path).await.and_then(|new| {
            if new.config.cluster_url != loaded.config.cluster_url {
                return Err("it names another server, which takes a restart".to_owned());
            }
            if new.sources != loaded.sources {
                *client.write() = connect(new.config.clone())?;
                info!(kubeconfig = %path.display(), "using new credentials");
                loaded = new;
            }
            Ok(())
        });
        if let Err(cause) = &outcome
            && last_error.as_ref() != Some(cause)
        {
            warn!(kubeconfig = %path.display(), "keeping the old credentials: {cause}");
        }
        last_error = outcome.err();
    }
}

/// Returns the first line of an error's message. Later lines may quote the kubeconfig, credentials included.
#[expect(clippy::needless_pass_by_value, reason = "it is given to `map_err`")]
fn first_line(error: impl ToString) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stored_kubeconfig_may_neither_run_a_program_nor_read_a_file() {
        let config = |user: &str, cluster: &str| {
            let context = "current-context: a, contexts: [{name: a, context: {cluster: a, user: a}}]";
            let cluster = format!("{{name: a, cluster: {{server: 'https://127.0.0.1:1', {cluster}}}}}");
            format!("{{{context}, users: [{{name: a, user: {{{user}}}}}], clusters: [{cluster}]}}")
        };
        assert!(load_untrusted(config("token: secret", "").as_bytes()).await.is_ok());
        for (user, cluster, field) in [
            ("exec: {command: absent}", "", "exec"),
            ("auth-provider: {name: gcp}", "", "auth-provider"),
            ("tokenFile: absent", "", "tokenFile"),
            ("client-certificate: absent", "", "client-certificate"),
            ("client-key: absent", "", "client-key"),
            ("", "certificate-authority: absent", "certificate-authority"),
            ("token: [secret", "", "it is not a kubeconfig"),
        ] {
            let problem = load_untrusted(config(user, cluster).as_bytes()).await.unwrap_err();
            assert!(problem.starts_with(field) && !problem.contains("secret"), "{problem}");
        }
    }
}
