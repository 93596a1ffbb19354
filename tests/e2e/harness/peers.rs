//! Upstream's own programs: Cluster API's core, its kubeadm bootstrap provider, its OpenStack provider, and clusterctl.
//!
//! `MACHINIST_PEERS` names a folder that has them, and each one's rendered manifests in `manifests/`.

use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::Method;
use machinist::sandbox::{Process, free_port};
use serde_json::{Value, json};

use super::{World, until};

pub const CORE: &str = "capi-core";
pub const PROVIDERS: [&str; 2] = ["capi-kubeadm-bootstrap", "capo"];

fn peer(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MACHINIST_PEERS").expect("MACHINIST_PEERS is not set")).join(path)
}

impl World {
    /// Applies a program's manifests, with each webhook on a loopback port, and starts it with its own ServiceAccount.
    pub async fn install_peer(&self, program: &str) -> Process {
        let port = free_port();
        let authority = BASE64_STANDARD.encode(std::fs::read(self.sandbox.path("ca.crt")).unwrap());
        let to_loopback = |config: &mut Value| {
            let path = config["service"]["path"].as_str().unwrap();
            *config = json!({"url": format!("https://127.0.0.1:{port}{path}"), "caBundle": authority});
        };
        let text = std::fs::read_to_string(peer(&format!("manifests/{program}.yaml"))).unwrap();
        let mut objects: Vec<Value> = text.split("\n---\n").map(|text| serde_saphyr::from_str(text).unwrap()).collect();
        objects.retain(|object| {
            !["Deployment", "Service", "Certificate", "Issuer"].iter().any(|kind| object["kind"] == *kind)
        });
        for object in &mut objects {
            object.pointer_mut("/spec/conversion/webhook/clientConfig").map(to_loopback);
            for webhook in object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
                to_loopback(&mut webhook["clientConfig"]);
            }
        }
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        self.sandbox.write("peer.json", &list.to_string()).unwrap();
        self.kubectl("apply --server-side --force-conflicts --filename=peer.json").await;
        self.kubectl("wait crd --all --for=condition=Established").await;

        let account = &objects.iter().find(|object| object["kind"] == "ServiceAccount").unwrap()["metadata"];
        let [namespace, name] = ["namespace", "name"].map(|field| account[field].as_str().unwrap());
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token");
        let issued = self.send(Method::POST, &path, &json!({"spec": {}})).await.unwrap();
        let kubeconfig = self.sandbox.write_kubeconfig(program, issued["status"]["token"].as_str().unwrap()).unwrap();

        for (own, expected) in [("server.crt", "tls.crt"), ("server.key", "tls.key")] {
            std::fs::copy(self.sandbox.path(own), self.sandbox.path(expected)).unwrap();
        }
        let mut command = self.sandbox.command(&peer(program));
        command.arg(format!("--kubeconfig={}", kubeconfig.display())).args([
            &format!("--webhook-port={port}"),
            &format!("--health-addr=127.0.0.1:{}", free_port()),
            "--webhook-cert-dir=.",
            "--diagnostics-address=0",
        ]);
        if program == "capo" {
            // Without this it reports no capacity in its templates.
            command.arg("--feature-gates=AutoScaleFromZero=true");
        }
        let mut process = self.sandbox.spawn(program, &mut command).unwrap();
        until(&format!("{program} serves its webhooks"), async || {
            process.ensure_alive().unwrap();
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
        process
    }

    /// Returns what clusterctl prints, with single spaces.
    pub async fn clusterctl(&self, arguments: &str) -> String {
        let mut command = self.sandbox.command(&peer("clusterctl"));
        command.envs([("CLUSTERCTL_DISABLE_VERSIONCHECK", "true"), ("NO_COLOR", "1")]);
        command.args(arguments.split(' ')).args(["--kubeconfig=admin.kubeconfig", "--namespace=default"]);
        self.run(&mut command).await.unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    }
}
