//! `.ci/release`, and installing from the archive that it makes. `real_node` installs its chart and its image.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::harness::World;
use crate::harness::chart::helm;
use crate::harness::objects::{class, pool};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub struct Release(TempDir);

async fn script() -> Command {
    let helm = helm().await;
    let path = std::env::var_os("PATH").unwrap();
    let path = std::env::join_paths(std::env::split_paths(&path).chain(helm.parent().map(PathBuf::from)));
    let mut script = Command::new(Path::new(ROOT).join(".ci/release"));
    script.env("PATH", path.unwrap()).env("BUILDAH", Path::new(ROOT).join("tests/rigs/buildah"));
    script.env_remove("REGISTRY").env_remove("TAG");
    script
}

impl Release {
    pub async fn build() -> Self {
        let folder = tempfile::tempdir().unwrap();
        assert!(script().await.arg(folder.path()).status().unwrap().success());
        Self(folder)
    }

    pub fn file(&self, ending: &str) -> PathBuf {
        let mut files = std::fs::read_dir(self.0.path()).unwrap().map(|entry| entry.unwrap().path());
        files.find(|path| path.to_string_lossy().ends_with(ending)).unwrap()
    }
}

#[tokio::test]
#[ignore = "needs root, buildah and jq, and compiles a release"]
async fn the_archive_matches_its_checksum_and_its_binary_rolls_a_deployment() {
    let release = Release::build().await;
    let mut world = World::bare("").await;
    let checked = world.run(Command::new("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(&release.0)).await;
    assert_eq!(checked.unwrap().matches(": OK").count(), 3);
    let mut unpack = world.sandbox.command(Path::new("tar"));
    world.run(unpack.args(["--extract", "--strip-components=1", "--file"]).arg(release.file(".tar.gz"))).await.unwrap();

    world.binary = world.sandbox.path("machinist");
    world.sandbox.install_crds(&world.machinist(&["crds"]).await.unwrap()).await.unwrap();
    world.start_cloud(&[]).await;
    world.start_manager(&[]).await;
    world.create_all([class("a", json!({})), class("b", json!({})), pool(2, 1, 0)]).await;
    world.until_rolled_out().await;
    world.roll_to("b").await;
    world.until_rolled_out().await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (4, 2));
}

#[tokio::test]
#[ignore = "needs jq"]
async fn a_wrong_tag_or_a_folder_in_use_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let complaint = async |tag: &str| {
        let output = script().await.env("TAG", tag).arg(folder.path()).output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(complaint("v9.9.9").await.starts_with("the tag is v9.9.9, and the version in Cargo.toml is"));
    std::fs::write(folder.path().join("kept"), "").unwrap();
    assert!(complaint("").await.contains("is not an empty folder"));
}
