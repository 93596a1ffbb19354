//! Finds the control plane's programs, or installs them.

mod download;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use self::download::Releases;
use super::processes::ProcessGroup;

const KUBERNETES_VERSION: &str = "1.34.3";
const KUBERNETES_PROGRAMS: [&str; 4] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"];
/// The file that marks a finished install. It is written last, so that an interrupted install is repeated.
const COMPLETE_MARKER: &str = "complete";

type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// Programs that are found or installed together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    ControlPlane,
    /// Helm, which only the tests need.
    Helm,
}

impl Suite {
    fn name(self) -> String {
        match self {
            Self::ControlPlane => format!("kubernetes-{KUBERNETES_VERSION}"),
            Self::Helm => "helm".into(),
        }
    }

    fn programs(self) -> Vec<&'static str> {
        match self {
            Self::ControlPlane => std::iter::once("etcd").chain(KUBERNETES_PROGRAMS).collect(),
            Self::Helm => vec!["helm"],
        }
    }

    fn conda_packages(self) -> Vec<String> {
        let kubernetes = |part| format!("kubernetes-{part}={KUBERNETES_VERSION}");
        match self {
            Self::ControlPlane => vec![kubernetes("server"), kubernetes("client"), "etcd".into()],
            Self::Helm => vec!["kubernetes-helm".into()],
        }
    }
}

#[derive(Clone, Debug)]
pub struct Programs(BTreeMap<&'static str, PathBuf>);

impl Programs {
    /// Finds the suite's programs in `folder` if one is given, else on PATH, else in a cache that is filled on first
    /// use.
    pub async fn find(suite: Suite, folder: Option<&Path>, progress: Progress<'_>) -> Result<Self> {
        if let Some(folder) = folder {
            return Self::in_folder(suite, folder);
        }
        if let Ok(programs) = Self::find_each(suite, |name| Ok(which::which(name)?)) {
            return Ok(programs);
        }

        let home = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let home = home
            .or_else(|| Some(std::env::home_dir()?.join(".cache")))
            .context("no cache folder: set XDG_CACHE_HOME")?;
        let cache = std::path::absolute(home)?.join("machinist");
        let prefix = cache.join(suite.name());
        std::fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
        let lock = File::create(cache.join("lock")).with_context(|| format!("cannot write to {}", cache.display()))?;
        let _lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;

        if !prefix.join(COMPLETE_MARKER).exists() || Self::in_folder(suite, &prefix.join("bin")).is_err() {
            install(suite, &prefix, progress).await.with_context(|| {
                let programs = suite.programs().join(", ");
                format!(
                    "cannot install {}; put {programs} on PATH, or in a folder that MACHINIST_BIN_DIR names",
                    suite.name()
                )
            })?;
            File::create(prefix.join(COMPLETE_MARKER))?;
        }
        Self::in_folder(suite, &prefix.join("bin"))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0[name].clone()
    }

    fn in_folder(suite: Suite, folder: &Path) -> Result<Self> {
        Self::find_each(suite, |name| {
            which::which(folder.join(name))
                .ok()
                .with_context(|| format!("there is no program {name} in {}", folder.display()))
        })
    }

    fn find_each(suite: Suite, find: impl Fn(&str) -> Result<PathBuf>) -> Result<Self> {
        suite
            .programs()
            .into_iter()
            .map(|name| Ok((name, std::path::absolute(find(name)?)?)))
            .collect::<Result<_>>()
            .map(Self)
    }
}

async fn install(suite: Suite, prefix: &Path, progress: Progress<'_>) -> Result<()> {
    let clear = || if prefix.exists() { std::fs::remove_dir_all(prefix) } else { Ok(()) };
    let mut failure = None;
    if let Some(conda) = ["micromamba", "conda"].into_iter().find_map(|name| which::which(name).ok()) {
        progress(&format!("Installing {} from conda-forge into {}", suite.name(), prefix.display()));
        clear()?;
        match install_with_conda(suite, &conda, prefix).await {
            Ok(()) => return Ok(()),
            Err(error) => failure = Some(error),
        }
    }
    clear()?;
    let downloaded = Releases::official()?.download(suite, &prefix.join("bin"), progress).await;
    match failure {
        Some(failure) => downloaded.with_context(|| format!("{failure:#}; and the official releases failed too")),
        None => downloaded,
    }
}

async fn install_with_conda(suite: Suite, conda: &Path, prefix: &Path) -> Result<()> {
    let group = ProcessGroup::new()?;
    let mut command = tokio::process::Command::new(conda);
    command.process_group(group.id()).stdin(Stdio::null());
    command
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(prefix);
    command.args(suite.conda_packages());
    let output = command.output().await.with_context(|| format!("cannot run {}", conda.display()))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{} failed: {}",
        conda.display(),
        stderr.trim().lines().last().unwrap_or_default()
    );
    Ok(())
}
