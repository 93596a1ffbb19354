//! The Helm chart, from which every test's manager gets its rights and its arguments.

use std::path::PathBuf;

use machinist::sandbox::{Programs, Suite};
use serde_json::Value;

use super::bin_dir;

/// The folder of the chart.
pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
/// The user name of the manager's ServiceAccount.
pub const ACCOUNT: &str = "system:serviceaccount:default:machinist";

/// Returns the path of the `helm` binary.
pub async fn helm() -> PathBuf {
    let folder = bin_dir().filter(|folder| folder.join("helm").exists());
    Programs::find(Suite::Helm, folder.as_deref(), &|_| ()).await.unwrap().path("helm")
}

/// Returns the objects whose kind ends with the `suffix`.
pub fn of_kind<'a>(objects: &'a [Value], suffix: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"].as_str().is_some_and(|kind| kind.ends_with(suffix)))
}
