//! The driver's state, which is stored on a Machine between calls. Later releases must be able to read it.

use serde::{Deserialize, Serialize};

use crate::api::openstack::template::ServerTemplate;
use crate::cloud::openstack::{Failure, Project};

#[serde_with::apply(String => #[serde(skip_serializing_if = "String::is_empty")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct State {
    /// The ID of the machine's project. It is stored before anything is created, so that another project's "not found"
    /// is never believed.
    pub project: String,
    pub region: String,
    /// Whether the driver may have made volumes, and floating IPs. Where that is unknown, the cloud is asked.
    pub volume: Option<bool>,
    #[serde(rename = "floatingIP", skip_serializing_if = "Option::is_none")]
    pub floating_ip: Option<bool>,
    /// The ID of the server to keep if there are duplicates.
    pub server: String,
    /// Why the last server or volume could not be built.
    pub fault: String,
}

impl State {
    /// Parses the state. Any other text, such as another controller's state, reads as the empty state.
    pub fn read(text: &str) -> Self {
        serde_json::from_str(text).unwrap_or_default()
    }

    pub fn write(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn found_in(project: &Project) -> Self {
        Self { project: project.id.clone(), region: project.region.clone(), ..Self::default() }
    }

    /// Returns the state that has to be stored before the `template`'s resources are made, or `None` if this one does.
    pub fn announcing(&self, template: &ServerTemplate, project: &Project) -> Option<Self> {
        let needs_volumes = !template.volumes.is_empty();
        let needs_floating_ips = template.has_floating_ips();
        let has_news = self.project.is_empty()
            || (needs_volumes && self.volume == Some(false))
            || (needs_floating_ips && self.floating_ip != Some(true));
        has_news.then(|| Self {
            volume: Some(needs_volumes || self.volume == Some(true)),
            floating_ip: Some(needs_floating_ips || self.floating_ip == Some(true)),
            server: self.server.clone(),
            ..Self::found_in(project)
        })
    }

    pub fn failure(&self) -> Option<Failure> {
        (!self.fault.is_empty()).then(|| Failure::from_fault(&self.fault))
    }
}
