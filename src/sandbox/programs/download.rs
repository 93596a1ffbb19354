//! The official releases of Kubernetes, etcd and Helm.

use std::fs::Permissions;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::{KUBERNETES_PROGRAMS, KUBERNETES_VERSION, Progress, Suite};

const ETCD_VERSION: &str = "3.6.5";
const HELM_VERSION: &str = "3.19.0";

/// The URLs of the folders that hold the release files and their checksums.
pub struct Releases {
    kubernetes: String,
    etcd: String,
    helm: String,
    architecture: &'static str,
    client: reqwest::Client,
}

impl Releases {
    pub fn official() -> Result<Self> {
        let architecture = match (std::env::consts::OS, std::env::consts::ARCH) {
            ("linux", "x86_64") => "amd64",
            ("linux", "aarch64") => "arm64",
            (system, architecture) => bail!("Kubernetes publishes no servers for {system} on {architecture}"),
        };
        let folders = [
            format!("https://dl.k8s.io/release/v{KUBERNETES_VERSION}/bin/linux/{architecture}"),
            format!("https://github.com/etcd-io/etcd/releases/download/v{ETCD_VERSION}"),
            "https://get.helm.sh".into(),
        ];
        Self::at(folders, architecture)
    }

    fn at([kubernetes, etcd, helm]: [String; 3], architecture: &'static str) -> Result<Self> {
        crate::cluster::install_crypto_provider();
        let timeout = Duration::from_secs(30);
        let client = reqwest::Client::builder().connect_timeout(timeout).read_timeout(timeout).build()?;
        Ok(Self { kubernetes, etcd, helm, architecture, client })
    }

    pub async fn download(&self, suite: Suite, folder: &Path, progress: Progress<'_>) -> Result<()> {
        std::fs::create_dir_all(folder)?;
        for name in suite.programs() {
            let program = if KUBERNETES_PROGRAMS.contains(&name) {
                let url = format!("{}/{name}", self.kubernetes);
                let sum = String::from_utf8(self.get(&format!("{url}.sha256"), &|_| ()).await?)?;
                self.get_checked(&url, &sum, progress).await?
            } else {
                self.unpack(name, progress).await?
            };
            std::fs::write(folder.join(name), program)?;
            std::fs::set_permissions(folder.join(name), Permissions::from_mode(0o755))?;
        }
        Ok(())
    }

    /// Returns the folder's URL, the archive's name and the checksum file's name, for etcd or Helm.
    fn archive(&self, program: &str) -> (&str, String, String) {
        let named = |version| format!("{program}-v{version}-linux-{}.tar.gz", self.architecture);
        match program {
            "etcd" => (&self.etcd, named(ETCD_VERSION), "SHA256SUMS".into()),
            _ => (&self.helm, named(HELM_VERSION), named(HELM_VERSION) + ".sha256sum"),
        }
    }

    async fn unpack(&self, program: &str, progress: Progress<'_>) -> Result<Vec<u8>> {
        let (folder, name, sums) = self.archive(program);
        let sums = String::from_utf8(self.get(&format!("{folder}/{sums}"), &|_| ()).await?)?;
        let sum = sums
            .lines()
            .find(|line| line.ends_with(&name))
            .with_context(|| format!("no sum is published for {name}"))?;
        let archive = self.get_checked(&format!("{folder}/{name}"), sum, progress).await?;
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(&archive[..])).entries()? {
            let mut entry = entry?;
            if entry.header().entry_type().is_file() && entry.path()?.ends_with(program) {
                let mut bytes = Vec::new();
                entry.read_to_end(&mut bytes)?;
                return Ok(bytes);
            }
        }
        bail!("{name} holds no {program}")
    }

    /// Downloads the `url` and verifies its SHA-256 sum, which is the first word of `sum_line`.
    async fn get_checked(&self, url: &str, sum_line: &str, progress: Progress<'_>) -> Result<Vec<u8>> {
        let bytes = self.get(url, progress).await?;
        let expected = sum_line.split_whitespace().next().unwrap_or_default();
        let actual = hex::encode(Sha256::digest(&bytes));
        ensure!(actual == expected, "{url} has the SHA-256 sum {actual}, not the published {expected}");
        Ok(bytes)
    }

    async fn get(&self, url: &str, progress: Progress<'_>) -> Result<Vec<u8>> {
        let name = url.rsplit('/').next().unwrap_or(url);
        let mut response = self.client.get(url).send().await?.error_for_status()?;
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            bytes.extend(chunk);
            progress(&format!("Downloading {name}: {} MB", bytes.len() / 10_000_000 * 10));
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::sandbox::Programs;

    /// Downloads from a local server whose programs contain their own names. Files whose names end in `tampered` are
    /// changed after their sums were taken.
    async fn download(folder: &Path, tampered: &str) -> Result<()> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let releases = Releases::at([url.clone(), url.clone(), url], "amd64")?;

        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
        for name in ["etcdctl", "etcd", "helm"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            archive.append_data(&mut header, format!("release/{name}"), name.as_bytes())?;
        }
        let archive = archive.into_inner()?.finish()?;
        let sum = |bytes: &[u8]| hex::encode(Sha256::digest(bytes));
        let mut files: HashMap<String, Vec<u8>> = HashMap::new();
        for (_, name, sums) in ["etcd", "helm"].map(|program| releases.archive(program)) {
            files
                .extend([(sums, format!("0  other.zip\n{}  {name}\n", sum(&archive)).into()), (name, archive.clone())]);
        }
        for name in KUBERNETES_PROGRAMS {
            files.extend([(name.to_owned(), name.into()), (format!("{name}.sha256"), sum(name.as_bytes()).into())]);
        }
        for (name, bytes) in &mut files {
            if name.ends_with(tampered) {
                bytes.push(b'!');
            }
        }

        let app = axum::Router::new().fallback(async move |uri: http::Uri| files[&uri.path()[1..]].clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        releases.download(Suite::ControlPlane, folder, &|_| ()).await?;
        releases.download(Suite::Helm, folder, &|_| ()).await
    }

    #[tokio::test]
    async fn downloads_are_installed_only_if_their_sums_match() {
        let folder = tempfile::tempdir().unwrap();
        download(folder.path(), "nothing").await.unwrap();
        for (suite, name) in [(Suite::ControlPlane, "etcd"), (Suite::ControlPlane, "kubectl"), (Suite::Helm, "helm")] {
            let programs = Programs::in_folder(suite, folder.path()).unwrap();
            assert_eq!(std::fs::read_to_string(programs.path(name)).unwrap(), name);
        }

        for (tampered, program) in [("kube-scheduler", "kube-scheduler"), (".tar.gz", "etcd")] {
            let folder = tempfile::tempdir().unwrap();
            let error = download(folder.path(), tampered).await.unwrap_err().to_string();
            assert!(error.contains("not the published"), "{error}");
            assert!(!folder.path().join(program).exists());
        }
    }
}
