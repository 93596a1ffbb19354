//! Kubernetes Events, which are looked up by their reason and the object that they are about.

use http::Method;
use serde::Deserialize;
use serde_json::Value;

use super::{World, until_some};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Event {
    pub involved_object: InvolvedObject,
    #[serde(rename = "type", default)]
    pub severity: String,
    #[serde(default)]
    pub reason: String,
    #[serde(default)]
    pub message: String,
}

#[derive(Debug, Deserialize)]
pub struct InvolvedObject {
    pub name: String,
}

impl World {
    /// The Events of all namespaces that the field selector picks.
    async fn events(&self, selector: &str) -> Vec<Event> {
        let path = format!("/api/v1/events?fieldSelector={selector}");
        let mut list = self.send(Method::GET, &path, &Value::Null).await.unwrap();
        serde_json::from_value(list["items"].take()).unwrap()
    }

    pub async fn events_with_reason(&self, reason: &str) -> Vec<Event> {
        self.events(&format!("reason={reason}")).await
    }

    pub async fn events_about(&self, object: &str) -> Vec<Event> {
        self.events(&format!("involvedObject.name={object}")).await
    }

    pub async fn until_event(&self, object: &str, reason: &str, words: &str) {
        self.until_event_about_one_of(&[object], reason, words).await;
    }

    /// For where the manager may choose which of the `objects` gets the Event.
    pub async fn until_event_about_one_of(&self, objects: &[impl AsRef<str>], reason: &str, words: &str) {
        let objects: Vec<&str> = objects.iter().map(AsRef::as_ref).collect();
        let is_it = |event: &Event| objects.contains(&&*event.involved_object.name) && event.message.contains(words);
        until_some(&format!("one of {objects:?} has an event {reason} that says {words:?}"), async || {
            self.events_with_reason(reason).await.into_iter().find(is_it)
        })
        .await;
    }

    /// The reason and the message of a Warning about the object that has these words in it.
    pub async fn until_warning(&self, object: &str, words: &str) -> String {
        until_some(&format!("a warning about {object} says {words:?}"), async || {
            let warnings = self.events_about(object).await.into_iter().filter(|event| event.severity == "Warning");
            warnings.map(|event| format!("{:?} {:?}", event.reason, event.message)).find(|text| text.contains(words))
        })
        .await
    }
}
