//! Renders the cloud provider's config files. For the same settings they have the same bytes as those of Gardener's
//! extension, since any change restarts the pods that read them.

use machinist::api::Invalid;
use machinist::api::openstack::control_plane::LoadBalancerClass;
use machinist::api::openstack::given;
use machinist::api::openstack::infrastructure::InfrastructureStatus;
use machinist::api::openstack::profile::CloudProfileConfig;
use machinist::cloud::openstack::Credentials;

/// The name of the Secret that the cloud-controller-manager reads.
pub const MAIN: &str = "cloud-provider-config";
/// The key under which each Secret holds Keystone's CA certificates.
pub const AUTHORITY_KEY: &str = "keystone-ca.crt";

pub struct CloudConfig<'a> {
    pub credentials: &'a Credentials,
    pub region: &'a str,
    pub profile: &'a CloudProfileConfig,
    /// The load balancer provider, which is empty on a cloud without load balancers.
    pub provider: &'a str,
    pub classes: &'a [LoadBalancerClass],
    pub infrastructure: &'a InfrastructureStatus,
    /// The pods have no overlay network, and need routes.
    pub routes: bool,
}

/// The lines of a config file, in the dialect of Go's `gcfg`.
#[derive(Clone, Default)]
struct File(Vec<String>);

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\t', r"\t"))
}

impl File {
    fn line(&mut self, line: impl Into<String>) -> &mut Self {
        self.0.push(line.into());
        self
    }

    fn text(&mut self, key: &str, value: &str) -> &mut Self {
        self.line(format!("{key}={}", quoted(value)))
    }

    fn text_if_set(&mut self, key: &str, value: &str) -> &mut Self {
        if value.is_empty() { self } else { self.text(key, value) }
    }

    fn finish(&self) -> Result<String, Invalid> {
        match self.0.iter().find(|line| line.contains(char::is_control)) {
            Some(line) => {
                let key = line.split('=').next().unwrap_or_default();
                Err(Invalid::new(key, "has a control character, which the config file cannot hold"))
            }
            None => Ok(self.0.join("\n")),
        }
    }
}

impl CloudConfig<'_> {
    /// Returns the name of each Secret, with the file that it holds.
    pub fn files(&self) -> Result<[(&'static str, String); 3], Invalid> {
        let mut disk = File::default();
        self.global(&mut disk);
        disk.line("[Metadata]");
        if let Some(timeout) = &self.profile.request_timeout {
            disk.line(format!("request-timeout={}", timeout.normalised()));
        }
        disk.text_if_set("dhcp-domain", &self.profile.dhcp_domain);

        let networks = &self.infrastructure.networks;
        let mut main = disk.clone();
        self.load_balancers(&mut main)?;
        main.line("[Networking]").text_if_set("internal-network-name", &networks.name).line("[Route]");
        if self.routes {
            main.text("router-id", &networks.router.id);
        }

        let mut csi = disk.clone();
        csi.line("").line("[BlockStorage]").line("rescan-on-resize=false");
        csi.line(format!("ignore-volume-az={}", self.profile.ignore_volume_az));
        Ok([
            (MAIN, main.finish()?),
            ("cloud-provider-disk-config", disk.finish()?),
            ("cloud-provider-disk-config-csi", csi.finish()?),
        ])
    }

    fn global(&self, file: &mut File) {
        let credentials = self.credentials;
        file.line("[Global]").text("auth-url", &credentials.auth_url_text);
        // The cloud provider takes `domain-*` for the user's domain too, and refuses a user with a name and an ID.
        let (domain, user_domain) = (&credentials.domain, &credentials.user_domain);
        let is_mixed = user_domain.is_given() && domain.name.is_empty() != user_domain.name.is_empty();
        let domain_stem = if is_mixed { "tenant-domain" } else { "domain" };
        for (stem, value) in [(domain_stem, domain), ("user-domain", user_domain), ("tenant", &credentials.project)] {
            match given(&value.name) {
                Some(name) => file.text(&format!("{stem}-name"), name),
                None => file.text_if_set(&format!("{stem}-id"), &value.id),
            };
        }
        file.text("username", &credentials.user.name).text_if_set("user-id", &credentials.user.id);
        file.text_if_set("password", &credentials.password);
        if !credentials.application_secret.is_empty() {
            file.text("application-credential-id", &credentials.application.id)
                .text("application-credential-name", &credentials.application.name)
                .text("application-credential-secret", &credentials.application_secret);
        }
        file.text("region", self.region);
        if credentials.interface != "public" {
            file.text("os-endpoint-type", &credentials.interface);
        }
        if credentials.insecure {
            file.line("tls-insecure=true");
        }
        if !credentials.authority.is_empty() {
            file.text("ca-file", &format!("/etc/kubernetes/cloudprovider/{AUTHORITY_KEY}"));
        }
    }

    fn load_balancers(&self, file: &mut File) -> Result<(), Invalid> {
        // The cloud-controller-manager exits at its start if load balancers are on and the cloud has no Octavia.
        if self.provider.is_empty() {
            file.line("[LoadBalancer]").line("enabled=false");
            return Ok(());
        }
        let subnet = self.infrastructure.nodes_subnet();
        let subnet = subnet.ok_or_else(|| Invalid::new("the InfrastructureStatus", "has no subnet for the nodes"))?;
        file.line("[LoadBalancer]")
            .line("create-monitor=true")
            .text("monitor-delay", "20s")
            .text("monitor-timeout", "30s");
        file.line("monitor-max-retries=2").text("lb-version", "v2").text("lb-provider", self.provider);
        if self.provider == "ovn" {
            file.text("lb-method", "SOURCE_IP_PORT").line("manage-security-groups=true");
        }

        let class = |purpose| self.classes.iter().find(|class| class.serves(purpose));
        let private_subnet = class("private").and_then(|class| given(&class.subnet_id));
        let fallbacks =
            [&self.infrastructure.networks.floating_pool.id, "", "", "", private_subnet.unwrap_or(&subnet.id)];
        let default = class("default").or(self.classes.first()).cloned().unwrap_or_default();
        for ((key, own), fallback) in default.settings().into_iter().zip(fallbacks) {
            file.text_if_set(key, given(own).unwrap_or(fallback));
        }
        for class in self.classes {
            file.line(format!("[LoadBalancerClass {}]", quoted(&class.name)));
            for (key, value) in class.settings() {
                file.text_if_set(key, value);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use machinist::api::openstack::Typed;

    use super::*;

    fn files(secret: &[(&str, &str)], profile: &str, provider: &str, classes: &str) -> Result<[String; 3], Invalid> {
        let standard = [("authURL", "https://keystone.invalid"), ("domainName", "d"), ("tenantName", "t")];
        let secret = standard.iter().chain(secret).map(|&(key, value)| (key.into(), value.into())).collect();
        let status =
            "networks: {name: net, floatingPool: {id: pool}, router: {id: r}, subnets: [{purpose: nodes, id: sub}]}";
        let config = CloudConfig {
            credentials: &Credentials::read(&secret)?,
            region: "eu",
            profile: &CloudProfileConfig::decode("", Some(&serde_saphyr::from_str(profile).unwrap()))?,
            provider,
            classes: &serde_saphyr::from_str::<Vec<_>>(classes).unwrap(),
            infrastructure: &serde_saphyr::from_str(status).unwrap(),
            routes: provider == "ovn",
        };
        Ok(config.files()?.map(|(_, file)| file))
    }

    #[test]
    fn every_setting_has_its_place() {
        let secret = [("username", "u"), ("password", "a\"b\\c;#\nd\n"), ("insecure", "true")];
        let classes = "[{name: 'in\"ner', purpose: private, subnetID: own}, {name: default, floatingNetworkID: other}]";
        let [main, disk, csi] = files(&secret, "{requestTimeout: 90.5s, dhcpDomain: nova}", "ovn", classes).unwrap();
        let shared = r#"[Global]
auth-url="https://keystone.invalid"
domain-name="d"
tenant-name="t"
username="u"
password="a\"b\\c;#\nd"
region="eu"
tls-insecure=true
[Metadata]
request-timeout=1m30.5s
dhcp-domain="nova""#;
        let rest = r#"
[LoadBalancer]
create-monitor=true
monitor-delay="20s"
monitor-timeout="30s"
monitor-max-retries=2
lb-version="v2"
lb-provider="ovn"
lb-method="SOURCE_IP_PORT"
manage-security-groups=true
floating-network-id="other"
subnet-id="own"
[LoadBalancerClass "in\"ner"]
subnet-id="own"
[LoadBalancerClass "default"]
floating-network-id="other"
[Networking]
internal-network-name="net"
[Route]
router-id="r""#;
        assert_eq!([main, disk], [format!("{shared}{rest}"), shared.into()]);
        assert_eq!(csi, format!("{shared}\n\n[BlockStorage]\nrescan-on-resize=false\nignore-volume-az=false"));
    }

    #[test]
    fn the_user_never_gets_both_a_name_and_an_id_for_its_domain() {
        for (domains, lines) in [
            (
                [("domainName", ""), ("domainID", "p"), ("userDomainName", "u")],
                "tenant-domain-id=\"p\"\nuser-domain-name=\"u\"",
            ),
            (
                [("domainName", "p"), ("domainID", ""), ("userDomainID", "u")],
                "tenant-domain-name=\"p\"\nuser-domain-id=\"u\"",
            ),
            (
                [("domainName", "p"), ("domainID", ""), ("userDomainName", "u")],
                "domain-name=\"p\"\nuser-domain-name=\"u\"",
            ),
            (
                [("domainName", ""), ("tenantID", "t"), ("userDomainName", "u")],
                "user-domain-name=\"u\"\ntenant-id=\"t\"",
            ),
        ] {
            let secret = [&domains[..], &[("username", "me"), ("password", "x")]].concat();
            let [main, ..] = files(&secret, "{}", "amphora", "[]").unwrap();
            assert!(main.contains(&format!("invalid\"\n{lines}\n")), "{main}");
        }
    }

    #[test]
    fn without_a_provider_load_balancers_are_off() {
        let secret = [("username", "u"), ("password", "p"), ("interface", "internal")];
        let [main, ..] = files(&secret, "{}", "", "[]").unwrap();
        assert!(
            main.contains("os-endpoint-type=\"internal\"\n[Metadata]\n[LoadBalancer]\nenabled=false\n[Networking]"),
            "{main}"
        );
    }

    #[test]
    fn what_is_not_set_is_left_out() {
        let secret = [("applicationCredentialID", "i"), ("applicationCredentialSecret", "s")];
        let [main, disk, _] = files(&secret, "{}", "amphora", "[]").unwrap();
        let login = r#"username=""
application-credential-id="i"
application-credential-name=""
application-credential-secret="s""#;
        assert!(disk.ends_with(&format!("{login}\nregion=\"eu\"\n[Metadata]")), "{disk}");
        assert!(
            main.contains("\"amphora\"\nfloating-network-id=\"pool\"\nsubnet-id=\"sub\"\n[Networking]")
                && main.ends_with("[Route]"),
            "{main}"
        );
    }

    #[test]
    fn a_value_that_cannot_be_written_is_named_and_not_shown() {
        let invalid = files(&[("username", "u"), ("password", "top\rsecret")], "{}", "amphora", "[]").unwrap_err();
        assert!(invalid.field == "password" && !invalid.to_string().contains("secret"), "{invalid}");
    }
}
