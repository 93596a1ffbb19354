//! Requests to OpenStack.

mod credentials;
mod failure;
mod project;
pub mod resources;
mod session;
mod token;
mod transport;

pub use credentials::Credentials;
pub use failure::{Cause, Failure};
pub use project::Project;
pub use session::Session;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
            Self::Cinder => &["volumev3", "block-storage"],
        }
    }

    /// Returns the root URL of the service's API. Clouds differ in whether the published `url` includes the version.
    fn root(self, url: &url::Url) -> url::Url {
        let version = match self {
            Self::Keystone | Self::Cinder => "v3",
            Self::Nova => "v2.1",
            Self::Neutron => "v2.0",
            Self::Glance => "v2",
        };
        let mut root = url.clone();
        let versioned = url.path().split('/').any(|segment| segment == version);
        if let Ok(mut segments) = root.path_segments_mut() {
            segments.pop_if_empty();
            if !versioned {
                segments.push(version);
            }
        }
        root
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_version_is_added() {
        for (service, published, root) in [
            (Service::Keystone, "", "/v3"),
            (Service::Keystone, "/identity/v3/", "/identity/v3"),
            (Service::Neutron, "/network/", "/network/v2.0"),
            (Service::Nova, "/v2.1/project", "/v2.1/project"),
        ] {
            assert_eq!(service.root(&format!("https://cloud.invalid{published}").parse().unwrap()).path(), root);
        }
    }
}
