//! Requests to OpenStack.

mod cache;
mod credentials;
mod failure;
mod login;
mod lookup;
mod paging;
mod project;
pub mod resources;
mod session;
mod throttle;
mod token;
mod transport;

pub use credentials::Credentials;
pub use failure::{Cause, Failure};
pub use lookup::{Named, choices, pick};
pub use project::Project;
pub use session::Session;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Service {
    Keystone,
    Nova,
    Neutron,
    Glance,
    Cinder,
}

impl Service {
    /// Returns the service types under which Keystone's catalog may list this service.
    fn types(self) -> &'static [&'static str] {
        match self {
            Self::Keystone => &["identity"],
            Self::Nova => &["compute"],
            Self::Neutron => &["network"],
            Self::Glance => &["image"],
            Self::Cinder => &["volumev3", "block-storage", "block-store"],
        }
    }

    /// Returns the path segment that names the API version that we speak.
    fn version(self) -> &'static str {
        match self {
            Self::Keystone | Self::Cinder => "v3",
            Self::Nova => "v2.1",
            Self::Neutron => "v2.0",
            Self::Glance => "v2",
        }
    }

    /// Returns the root URL of the service's API. The published `url` may lack the version, or name an older one,
    /// which the same host serves beside ours.
    fn root(self, url: &url::Url) -> url::Url {
        let is_version = |segment: &str| {
            segment.strip_prefix('v').is_some_and(|number| number.split('.').all(|part| part.parse::<u8>().is_ok()))
        };
        let mut segments: Vec<&str> = url.path().split('/').filter(|segment| !segment.is_empty()).collect();
        match segments.iter().rposition(|segment| is_version(segment)) {
            Some(index) => segments[index] = self.version(),
            None => segments.push(self.version()),
        }
        let mut root = url.clone();
        root.set_path(&segments.join("/"));
        root
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_older_version_gives_way_to_ours() {
        for (service, published, root) in [
            (Service::Keystone, "", "/v3"),
            (Service::Keystone, "/identity/v3/", "/identity/v3"),
            (Service::Neutron, "/network/", "/network/v2.0"),
            (Service::Nova, "/v2.1/project", "/v2.1/project"),
            (Service::Nova, "/v2/project", "/v2.1/project"),
            (Service::Keystone, "/v2.0", "/v3"),
            (Service::Cinder, "/volume", "/volume/v3"),
        ] {
            assert_eq!(service.root(&format!("https://cloud.invalid{published}").parse().unwrap()).path(), root);
        }
    }
}
