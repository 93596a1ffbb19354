//! Against upstream's own CRDs and examples, which are not part of this repository. `MACHINIST_UPSTREAM` names a
//! folder with `gardener/crds/` and `gardener/examples/` in it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use machinist::api::crds::Api;
use serde_json::Value;

use crate::api::the_manager_reports_bad_objects_and_serves_the_rest;
use crate::harness::World;

fn folder(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MACHINIST_UPSTREAM").expect("MACHINIST_UPSTREAM is not set"))
        .join("gardener")
        .join(name)
}

fn their_crd(name: &str) -> String {
    let plural = name.split('.').next().unwrap();
    std::fs::read_to_string(folder("crds").join(format!("machine.sapcloud.io_{plural}.yaml"))).unwrap()
}

fn their_crds() -> String {
    Api::Gardener.crds().iter().map(|crd| their_crd(&crd.name)).collect::<Vec<_>>().join("\n---\n")
}

/// The type of each field, by its path.
fn fields(path: &str, schema: &Value) -> BTreeMap<String, Value> {
    let properties = schema["properties"].as_object().into_iter().flatten();
    let inner = properties
        .map(|(name, field)| (format!("{path}.{name}"), field))
        .chain(schema.get("items").map(|items| (format!("{path}[]"), items)));
    inner.flat_map(|(path, field)| fields(&path, field)).chain([(path.to_owned(), schema["type"].clone())]).collect()
}

#[test]
#[ignore = "needs MACHINIST_UPSTREAM"]
fn our_crds_have_all_that_upstreams_have() {
    for crd in Api::Gardener.crds() {
        let [ours, theirs] = [&crd.yaml, &their_crd(&crd.name)]
            .map(|yaml| serde_saphyr::from_str::<Value>(yaml).unwrap()["spec"].take());
        for name in ["kind", "plural", "singular", "shortNames"] {
            assert_eq!(ours["names"][name], theirs["names"][name]);
        }
        let [ours, theirs] = [&ours["versions"][0], &theirs["versions"][0]];
        assert_eq!(ours["subresources"], theirs["subresources"], "{}", crd.name);
        let columns = |version: &Value| -> Vec<_> {
            let columns = version["additionalPrinterColumns"].as_array().into_iter().flatten();
            columns.map(|column| ["name", "type", "jsonPath", "priority"].map(|key| column[key].clone())).collect()
        };
        assert_eq!(columns(ours), columns(theirs), "{}", crd.name);

        let [mut ours, theirs] = [ours, theirs].map(|version| fields("", &version["schema"]["openAPIV3Schema"]));
        // Upstream leaves a template's metadata open, where we describe it.
        ours.retain(|path, _| !path.contains(".metadata."));
        assert_eq!(ours, theirs, "{}", crd.name);
    }
}

async fn accepted_examples(crds: &str) -> BTreeMap<String, Result<(), String>> {
    let world = World::bare(crds).await;
    let mut verdicts = BTreeMap::new();
    for file in folder("examples").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let text = std::fs::read_to_string(&file).unwrap();
        let documents: Vec<Value> =
            if text.contains("machine.sapcloud.io") { serde_saphyr::from_multiple(&text).unwrap() } else { Vec::new() };
        for (index, mut object) in documents
            .into_iter()
            .enumerate()
            .filter(|(_, object)| object["apiVersion"] == "machine.sapcloud.io/v1alpha1")
        {
            object["metadata"]["namespace"] = "default".into();
            for validation in ["--validate=strict", "--validate=ignore"] {
                let verdict = world
                    .sandbox
                    .kubectl(&["apply", "--dry-run=server", validation, "--filename=-"], &object.to_string())
                    .await;
                verdicts.insert(
                    format!("{} {index} {validation}", file.display()),
                    verdict.map(drop).map_err(|error| error.to_string()),
                );
            }
        }
    }
    verdicts
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn every_example_that_upstream_accepts_is_accepted() {
    let mut theirs = accepted_examples(&their_crds()).await;
    theirs.retain(|_, verdict| verdict.is_ok());
    assert!(theirs.len() >= 8, "{theirs:?}");
    let mut ours = accepted_examples(&Api::Gardener.manifests()).await;
    ours.retain(|example, _| theirs.contains_key(example));
    assert_eq!(ours, theirs);
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn the_manager_runs_on_upstreams_crds() {
    the_manager_reports_bad_objects_and_serves_the_rest(&their_crds()).await;
}
