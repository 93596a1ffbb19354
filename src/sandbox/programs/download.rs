//! The official releases of Kubernetes and etcd.

use std::fs::Permissions;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::{KUBERNETES_PROGRAMS, KUBERNETES_VERSION};

const ETCD_VERSION: &str = "3.6.5";

pub struct Releases {
    /// The folder with each program and its `.sha256`.
    kubernetes: String,
    /// The folder with the archive and `SHA256SUMS`.
    etcd: String,
    etcd_archive: String,
    client: reqwest::Client,
}

impl Releases {
    pub fn official() -> Result<Self> {
        let architecture = match (std::env::consts::OS, std::env::consts::ARCH) {
            ("linux", "x86_64") => "amd64",
            ("linux", "aarch64") => "arm64",
            (system, architecture) => bail!("Kubernetes publishes no servers for {system} on {architecture}"),
        };
        Self::at(
            format!("https://dl.k8s.io/release/v{KUBERNETES_VERSION}/bin/linux/{architecture}"),
            format!("https://github.com/etcd-io/etcd/releases/download/v{ETCD_VERSION}"),
            architecture,
        )
    }

    fn at(kubernetes: String, etcd: String, architecture: &str) -> Result<Self> {
        // It fails only if a provider is installed already.
        #[allow(deprecated, reason = "it is the provider that kube and tonic use")]
        drop(rustls::crypto::ring::default_provider().install_default());
        let patience = Duration::from_secs(30);
        let client = reqwest::Client::builder().connect_timeout(patience).read_timeout(patience).build()?;
        Ok(Self { kubernetes, etcd, etcd_archive: format!("etcd-v{ETCD_VERSION}-linux-{architecture}.tar.gz"), client })
    }

    pub async fn download(&self, folder: &Path, progress: &(dyn Fn(&str) + Sync)) -> Result<()> {
        std::fs::create_dir_all(folder)?;
        let install = |name: &str, program: &[u8]| {
            std::fs::write(folder.join(name), program)?;
            std::fs::set_permissions(folder.join(name), Permissions::from_mode(0o755))
        };
        for name in KUBERNETES_PROGRAMS {
            let url = format!("{}/{name}", self.kubernetes);
            let sum = String::from_utf8(self.get(&format!("{url}.sha256"), &|_| ()).await?)?;
            install(name, &self.get_checked(&url, &sum, progress).await?)?;
        }

        let sums = String::from_utf8(self.get(&format!("{}/SHA256SUMS", self.etcd), &|_| ()).await?)?;
        let sum = sums
            .lines()
            .find(|line| line.ends_with(&self.etcd_archive))
            .context("etcd lists no sum for its archive")?;
        let archive = self.get_checked(&format!("{}/{}", self.etcd, self.etcd_archive), sum, progress).await?;
        for entry in tar::Archive::new(flate2::read::GzDecoder::new(&archive[..])).entries()? {
            let mut entry = entry?;
            if entry.header().entry_type().is_file() && entry.path()?.ends_with("etcd") {
                let mut program = Vec::new();
                entry.read_to_end(&mut program)?;
                return Ok(install("etcd", &program)?);
            }
        }
        bail!("{} holds no etcd", self.etcd_archive)
    }

    /// The sum is the first word of `sum_line`.
    async fn get_checked(&self, url: &str, sum_line: &str, progress: &(dyn Fn(&str) + Sync)) -> Result<Vec<u8>> {
        let bytes = self.get(url, progress).await?;
        let (expected, actual) =
            (sum_line.split_whitespace().next().unwrap_or_default(), hex::encode(Sha256::digest(&bytes)));
        ensure!(actual == expected, "{url} has the SHA-256 sum {actual}, not the published {expected}");
        Ok(bytes)
    }

    async fn get(&self, url: &str, progress: &(dyn Fn(&str) + Sync)) -> Result<Vec<u8>> {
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

    /// Serves releases whose programs hold their own names, with one file `tampered` with after its sum was taken.
    async fn download(folder: &Path, tampered: &str) -> Result<()> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let releases = Releases::at(url.clone(), url, "amd64")?;

        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
        for name in ["etcdctl", "etcd"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            archive.append_data(&mut header, format!("release/{name}"), name.as_bytes())?;
        }
        let archive = archive.into_inner()?.finish()?;
        let sum = |bytes: &[u8]| hex::encode(Sha256::digest(bytes));
        let sums = format!("0  other.zip\n{}  {}\n", sum(&archive), releases.etcd_archive);
        let mut files =
            HashMap::from([("SHA256SUMS".to_owned(), sums.into()), (releases.etcd_archive.clone(), archive)]);
        for name in KUBERNETES_PROGRAMS {
            files.extend([(name.to_owned(), name.into()), (format!("{name}.sha256"), sum(name.as_bytes()).into())]);
        }
        files.iter_mut().filter(|(name, _)| name.ends_with(tampered)).for_each(|(_, bytes)| bytes.push(b'!'));

        let app = axum::Router::new().fallback(async move |uri: http::Uri| files[&uri.path()[1..]].clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        releases.download(folder, &|_| ()).await
    }

    #[tokio::test]
    async fn downloads_are_installed_only_if_their_sums_match() {
        let folder = tempfile::tempdir().unwrap();
        download(folder.path(), "nothing").await.unwrap();
        let programs = Programs::in_folder(folder.path()).unwrap();
        for name in ["etcd", "kubectl"] {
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
