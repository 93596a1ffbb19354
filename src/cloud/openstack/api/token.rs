//! Keystone's answer to a login: the token, its project and its catalog.

use std::time::Duration;

use http::{HeaderValue, Response};
use itertools::Itertools;
use jiff::Timestamp;
use serde::Deserialize;
use url::Url;

use super::{Failure, Service, choices};
use crate::cloud::ErrorKind;

/// The lifetime that is assumed where Keystone does not say when it issued the token.
const ASSUMED_LIFETIME: Duration = Duration::from_mins(5);
const MAX_LIFETIME: Duration = Duration::from_hours(24);

/// A Keystone token. The type has no `Debug`, so that it cannot be logged.
pub(super) struct Token {
    /// The value of the `X-Auth-Token` header.
    pub secret: HeaderValue,
    pub project: String,
    pub lifetime: Duration,
    /// The names of the roles that the user has in the project.
    pub roles: Vec<String>,
    interface: String,
    endpoints: Vec<Endpoint>,
}

struct Endpoint {
    service_type: String,
    region: String,
    url: Url,
}

#[derive(Deserialize)]
struct Reply {
    token: Details,
}

#[derive(Deserialize)]
struct Details {
    issued_at: Option<String>,
    expires_at: Option<String>,
    project: Option<Scope>,
    roles: Option<Vec<Role>>,
    catalog: Option<Vec<CatalogService>>,
}

#[derive(Deserialize)]
struct Scope {
    id: Option<String>,
}

#[derive(Deserialize)]
struct Role {
    name: Option<String>,
}

#[derive(Deserialize)]
struct CatalogService {
    #[serde(rename = "type")]
    service_type: Option<String>,
    endpoints: Option<Vec<CatalogEndpoint>>,
}

#[derive(Deserialize)]
struct CatalogEndpoint {
    interface: Option<String>,
    region_id: Option<String>,
    region: Option<String>,
    url: Option<String>,
}

impl Token {
    /// Reads the token, and the catalog's endpoints for this `interface`.
    pub fn from_reply(reply: &Response<Vec<u8>>, interface: &str) -> Result<Self, Failure> {
        let lacks = |what: &str| Failure::new(ErrorKind::Transient, format!("Keystone's reply has no {what}"));
        let mut secret = reply.headers().get("X-Subject-Token").cloned().ok_or_else(|| lacks("token"))?;
        secret.set_sensitive(true);
        // The parser's error is dropped, because it could quote the reply.
        let Reply { token } = serde_json::from_slice(reply.body()).map_err(|_| lacks("readable token"))?;
        Ok(Self {
            secret,
            lifetime: token.lifetime().unwrap_or(ASSUMED_LIFETIME).min(MAX_LIFETIME),
            project: token.project.and_then(|project| project.id).ok_or_else(|| lacks("project"))?,
            roles: token.roles.into_iter().flatten().filter_map(|role| role.name).collect(),
            interface: interface.into(),
            endpoints: token.catalog.into_iter().flatten().flat_map(|service| service.endpoints(interface)).collect(),
        })
    }

    fn endpoints_of(&self, service: Service) -> impl Iterator<Item = &Endpoint> {
        self.endpoints.iter().filter(move |endpoint| service.types().contains(&endpoint.service_type.as_str()))
    }

    pub fn regions(&self, service: Service) -> Vec<&str> {
        self.endpoints_of(service).map(|endpoint| endpoint.region.as_str()).unique().collect()
    }

    pub fn endpoint(&self, service: Service, region: &str) -> Result<Url, Failure> {
        let found = self.endpoints_of(service).find(|endpoint| endpoint.region == region);
        found.map(|endpoint| service.root(&endpoint.url)).ok_or_else(|| {
            let problem = match self.regions(service) {
                regions if regions.is_empty() => {
                    format!("the cloud has no {service:?} with a {} endpoint", self.interface)
                }
                regions => {
                    format!("the cloud has no {service:?} in region {region}; {}", choices(regions.into_iter(), region))
                }
            };
            Failure::new(ErrorKind::BadClass, problem)
        })
    }
}

impl Details {
    /// Returns the time from issue to expiry. Both are by Keystone's clock, which need not agree with ours.
    fn lifetime(&self) -> Option<Duration> {
        let issued: Timestamp = self.issued_at.as_ref()?.parse().ok()?;
        let expires: Timestamp = self.expires_at.as_ref()?.parse().ok()?;
        expires.duration_since(issued).try_into().ok()
    }
}

impl CatalogService {
    /// Returns the service's endpoints for this `interface`. A malformed endpoint is skipped, since it may belong to a
    /// service that we never call.
    fn endpoints(self, interface: &str) -> impl Iterator<Item = Endpoint> {
        let endpoints = self.endpoints.into_iter().flatten();
        endpoints.filter(move |endpoint| endpoint.interface.as_deref() == Some(interface)).filter_map(move |endpoint| {
            Some(Endpoint {
                service_type: self.service_type.clone()?,
                region: endpoint.region_id.or(endpoint.region)?,
                url: endpoint.url?.parse().ok()?,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(details: &Value) -> Result<Token, Failure> {
        let body = json!({"token": details}).to_string().into_bytes();
        Token::from_reply(&Response::builder().header("X-Subject-Token", "secret").body(body).unwrap(), "public")
    }

    #[test]
    fn the_lifetime_is_by_keystones_own_clock() {
        for (issued, expires, seconds) in [
            (json!("2001-01-01T00:00:00.000000Z"), json!("2001-01-01T01:00:00.000000Z"), 3600),
            (json!("2001-01-01T00:00:00Z"), json!("2002-01-01T00:00:00Z"), 86_400),
            (json!("2001-01-01T01:00:00Z"), json!("2001-01-01T00:00:00Z"), 300),
            (json!(null), json!("2001-01-01T00:00:00Z"), 300),
            (json!("yesterday"), json!(null), 300),
        ] {
            let token = read(&json!({"project": {"id": "p"}, "issued_at": issued, "expires_at": expires})).unwrap();
            assert_eq!(token.lifetime.as_secs(), seconds, "{issued} to {expires}");
        }
    }

    #[test]
    fn the_public_endpoint_of_the_region_is_found_among_broken_ones() {
        let endpoint = |interface, region, url| json!({"interface": interface, "region": region, "url": url});
        let endpoints = [
            endpoint("internal", Some("one"), "https://inside.invalid"),
            endpoint("public", None, "https://nowhere.invalid"),
            endpoint("public", Some("one"), "no URL"),
            endpoint("public", Some("one"), "https://one.invalid"),
        ];
        let catalog = json!([{"type": "dns"}, {"endpoints": endpoints}, {"type": "network", "endpoints": endpoints}]);
        let token = read(&json!({"project": {"id": "p"}, "catalog": catalog})).unwrap();
        assert_eq!(token.endpoint(Service::Neutron, "one").unwrap().as_str(), "https://one.invalid/v2.0");
        assert_eq!(
            token.endpoint(Service::Neutron, "two").unwrap_err().message,
            "the cloud has no Neutron in region two; the choices are one"
        );
    }

    #[test]
    fn a_reply_that_lacks_something_says_what() {
        let problem = |reply: Result<Token, Failure>| reply.err().unwrap().message;
        assert_eq!(problem(read(&json!({}))), "Keystone's reply has no project");
        assert_eq!(problem(read(&json!("secret"))), "Keystone's reply has no readable token");
        assert_eq!(problem(Token::from_reply(&Response::default(), "public")), "Keystone's reply has no token");
    }
}
