//! `tests/rigs/openstack`, which all tests of a run share, and a client for it that shares no code with the driver.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::harness::http_client;
use crate::harness::objects::Merge;

/// Tokens are short-lived and pages are small, so that tests meet expired tokens and lists of several pages.
pub const TOKEN_LIFETIME: Duration = Duration::from_secs(40);
const PAGE_SIZE: &str = "6";

/// Every kind of resource that a project can hold.
pub const KINDS: [&str; 10] = [
    "servers",
    "ports",
    "floatingips",
    "volumes",
    "routers",
    "networks",
    "subnets",
    "security_groups",
    "server_groups",
    "keypairs",
];

pub struct Rig {
    /// The port of each service, by its name, such as `nova`.
    pub ports: BTreeMap<String, u16>,
    password: String,
    /// This process stops the rig when our end of its standard input closes.
    _holder: Child,
}

pub static RIG: LazyLock<Rig> = LazyLock::new(|| {
    let folder = tempfile::Builder::new().prefix("openstack-").tempdir().unwrap().keep();
    let mut holder = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rigs/openstack"))
        .arg("hold")
        .arg(&folder)
        .envs([
            ("PAGE_SIZE", PAGE_SIZE),
            ("TOKEN_SECONDS", &TOKEN_LIFETIME.as_secs().to_string()),
            ("BOOT_SECONDS", "2"),
        ])
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(holder.stdout.take().unwrap()).lines().next();
    assert_eq!(line.and_then(Result::ok).as_deref(), Some("ready"), "OpenStack did not start");
    let settings: Value = serde_json::from_slice(&std::fs::read(folder.join("settings.json")).unwrap()).unwrap();
    let password = settings["password"].as_str().unwrap().to_owned();
    Rig { ports: serde_json::from_value(settings["ports"].clone()).unwrap(), password, _holder: holder }
});

pub fn id(resource: &Value) -> String {
    resource["id"].as_str().unwrap().to_owned()
}

/// A user, and the one project that it works in.
#[derive(Clone)]
pub struct Tenant {
    pub name: String,
    pub password: String,
    pub project: String,
    pub user: String,
    client: reqwest::Client,
    token: Arc<Mutex<Option<(Instant, String)>>>,
    network: Arc<tokio::sync::OnceCell<(String, String)>>,
}

impl Tenant {
    fn existing(name: &str, password: &str, project: String, user: String) -> Self {
        Self {
            name: name.into(),
            password: password.into(),
            project,
            user,
            client: http_client(),
            token: Arc::default(),
            network: Arc::default(),
        }
    }

    pub fn admin() -> Self {
        Self::existing("admin", &RIG.password, String::new(), String::new())
    }

    /// Like [`Self::admin`], with the project's ID that Cinder's paths need.
    pub async fn admin_with_project() -> Self {
        let admin = Self::admin();
        Self { project: id(&admin.get("keystone/projects?name=admin").await["projects"][0]), ..admin }
    }

    /// Creates a user with a new, empty project, and with a password that is awkward to quote.
    pub async fn new() -> Self {
        let admin = Self::admin();
        let name = format!("t{}", rand::random::<u32>());
        let password = format!(r#"p"a\ss'#{}"#, rand::random::<u32>());
        let project =
            id(&admin.create("keystone/projects", "project", json!({"name": name, "domain_id": "default"})).await);
        let user = id(&admin.create("keystone/users", "user", json!({"name": name, "password": password})).await);
        let role = id(&admin.get("keystone/roles?name=member").await["roles"][0]);
        admin.call(Method::PUT, &format!("keystone/projects/{project}/users/{user}/roles/{role}"), Value::Null).await;
        let tenant = Self::existing(&name, &password, project, user);
        tenant.set_quotas(json!({"instances": 99, "cores": 999, "ram": 999_999, "server_group_members": 99})).await;
        tenant
    }

    /// Returns the keys of a credentials Secret, without `authURL`. The password ends with a newline, as after `kubectl
    /// create secret --from-file`.
    pub fn credentials(&self) -> Value {
        json!({"domainName": "Default", "tenantName": self.name, "username": self.name, "password": format!("{}\n", self.password)})
    }

    /// Returns a `clouds.yaml` as Horizon hands it out, with the password added. Its one cloud is called `mine`.
    pub fn clouds_yaml(&self, keystone: &str) -> String {
        let auth = json!({
            "auth_url": keystone, "username": self.name, "password": self.password, "project_id": self.project,
            "project_name": self.name, "user_domain_name": "Default",
        });
        let cloud = json!({"auth": auth, "regions": ["RegionOne"], "interface": "internal", "identity_api_version": 3});
        serde_saphyr::to_string(&json!({"clouds": {"mine": cloud}})).unwrap()
    }

    /// Sets Nova's quotas.
    pub async fn set_quotas(&self, quotas: Value) {
        Self::admin()
            .call(Method::PUT, &format!("nova/os-quota-sets/{}", self.project), json!({"quota_set": quotas}))
            .await;
    }

    fn url(&self, path: &str) -> String {
        let (service, path) = path.split_once('/').unwrap();
        let root = match service {
            "keystone" => "v3".to_owned(),
            "nova" => "v2.1".into(),
            "neutron" => "v2.0".into(),
            "glance" => "v2".into(),
            _ => format!("v3/{}", self.project),
        };
        format!("http://127.0.0.1:{}/{root}/{path}", RIG.ports[service])
    }

    /// Removes the API version from a path such as `nova/v2.1/servers`, so that [`Self::call`] takes it.
    pub fn shorten(path: &str) -> String {
        let segments: Vec<&str> = path.split('/').collect();
        let root = if segments[0] == "cinder" { 3 } else { 2 };
        format!("{}/{}", segments[0], segments[root..].join("/"))
    }

    async fn token(&self) -> String {
        if let Some((_, token)) = self.token.lock().clone().filter(|(issued, _)| issued.elapsed() < TOKEN_LIFETIME / 3)
        {
            return token;
        }
        let named = json!({"name": self.name, "domain": {"id": "default"}, "password": self.password});
        let scope = json!({"project": {"name": self.name, "domain": {"id": "default"}}});
        let login =
            json!({"auth": {"identity": {"methods": ["password"], "password": {"user": named}}, "scope": scope}});
        let began = Instant::now();
        let reply = self.client.post(self.url("keystone/auth/tokens")).json(&login).send().await.unwrap();
        let token = reply.headers()["x-subject-token"].to_str().unwrap().to_owned();
        self.token.lock().insert((began, token)).1.clone()
    }

    /// Sends a request. The `path` begins with the service's name. A GET returns null if the resource is not found.
    pub async fn call(&self, method: Method, path: &str, body: Value) -> Value {
        let request = self.client.request(method.clone(), self.url(path)).header("X-Auth-Token", self.token().await);
        let request = request.header("X-OpenStack-Nova-API-Version", "2.61");
        let reply = if body.is_null() { request } else { request.json(&body) }.send().await.unwrap();
        let status = reply.status();
        let text = reply.text().await.unwrap();
        assert!(status.is_success() || (status == 404 && method == Method::GET), "{method} {path}: {status} {text}");
        if status.is_success() { serde_json::from_str(&text).unwrap_or_default() } else { Value::Null }
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call(Method::GET, path, Value::Null).await
    }

    pub async fn delete(&self, path: &str) {
        self.call(Method::DELETE, path, Value::Null).await;
    }

    pub async fn create(&self, path: &str, kind: &str, fields: Value) -> Value {
        self.call(Method::POST, path, json!({kind: fields})).await[kind].take()
    }

    /// Lists the project's `servers`, `flavors`, `volumes`, `keypairs`, `server_groups`, or one of Neutron's kinds.
    pub async fn list(&self, kind: &str) -> Vec<Value> {
        let path = match kind {
            "servers" => "nova/servers/detail?".to_owned(),
            "flavors" => "nova/flavors?".into(),
            "volumes" => "cinder/volumes/detail?".into(),
            "keypairs" | "server_groups" => format!("nova/os-{}?", kind.replace('_', "-")),
            _ => format!("neutron/{}?project_id={}", kind.replace('_', "-"), self.project),
        };
        let mut items = Vec::new();
        let mut marker = String::new();
        loop {
            let page = self.get(&format!("{path}{marker}")).await;
            // If the marker's resource has been deleted meanwhile, the list starts over.
            let Some(found) = page[kind].as_array() else {
                items = Vec::new();
                marker = String::new();
                continue;
            };
            items.extend(found.iter().map(|item| item.get("keypair").unwrap_or(item).clone()));
            if !page[format!("{kind}_links")].to_string().contains("\"next\"") {
                return items;
            }
            marker = format!("&marker={}", id(items.last().unwrap()));
        }
    }

    /// Returns the kind and name of every resource in the project, except Neutron's default security group.
    pub async fn inventory(&self) -> Vec<String> {
        let mut all = Vec::new();
        for kind in KINDS {
            let own = self.list(kind).await.into_iter().filter(|item| item["description"] != "Default security group");
            all.extend(own.map(|item| format!("{kind} {}", item["name"].as_str().unwrap_or_default())));
        }
        all.sort();
        all
    }

    /// Returns the IDs of the network `nodes` and its subnet, which are created on first use.
    pub async fn network(&self) -> (String, String) {
        self.network.get_or_init(|| self.make_network("nodes", "10.1.0.0/24")).await.clone()
    }

    pub async fn make_network(&self, name: &str, range: &str) -> (String, String) {
        let network = id(&self.create("neutron/networks", "network", json!({"name": name})).await);
        let subnet = json!({"name": name, "network_id": network, "ip_version": 4, "cidr": range});
        (network, id(&self.create("neutron/subnets", "subnet", subnet).await))
    }

    /// Puts the subnet on a new router to the external network, so that its ports can have floating IPs.
    pub async fn route(&self, subnet: &str) {
        let public = id(&self.get("neutron/networks?name=public").await["networks"][0]);
        let router = json!({"name": "nodes", "external_gateway_info": {"network_id": public}});
        let router = id(&self.create("neutron/routers", "router", router).await);
        self.call(Method::PUT, &format!("neutron/routers/{router}/add_router_interface"), json!({"subnet_id": subnet}))
            .await;
    }

    /// Creates an image of this project's own and returns its ID. Without data it stays queued.
    pub async fn make_image(&self, fields: Value, has_data: bool) -> String {
        let fields = json!({"disk_format": "raw", "container_format": "bare"}).with(fields);
        let image = id(&self.call(Method::POST, "glance/images", fields).await);
        if has_data {
            let upload = self.client.put(self.url(&format!("glance/images/{image}/file"))).body(vec![0; 1024]);
            let upload =
                upload.header("X-Auth-Token", self.token().await).header("Content-Type", "application/octet-stream");
            upload.send().await.unwrap().error_for_status().unwrap();
        }
        image
    }

    /// Returns the user data that the server was given, which only an administrator may read.
    pub async fn user_data(server: &str) -> String {
        let stored =
            Self::admin().get(&format!("nova/servers/{server}")).await["server"]["OS-EXT-SRV-ATTR:user_data"].take();
        String::from_utf8(STANDARD.decode(stored.as_str().unwrap()).unwrap()).unwrap()
    }

    /// Creates a flavor that every project sees, and returns its ID.
    pub async fn make_flavor(name: &str, extra_specs: Value) -> String {
        let admin = Self::admin();
        let flavor = id(&admin
            .create("nova/flavors", "flavor", json!({"name": name, "vcpus": 2, "ram": 4096, "disk": 20}))
            .await);
        admin
            .call(Method::POST, &format!("nova/flavors/{flavor}/os-extra_specs"), json!({"extra_specs": extra_specs}))
            .await;
        flavor
    }
}
