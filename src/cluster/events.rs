//! Kubernetes Events. They are sent in the background, and losing one fails nothing.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::{Cluster, Meta};

const MAX_QUEUED_EVENTS: usize = 1024;
const MAX_MESSAGE_LENGTH: usize = 1024;
/// The same warning about the same object is sent once in this time.
const WARNING_REPEAT_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Recorder {
    jobs: mpsc::Sender<Job>,
    source: &'static str,
}

enum Job {
    Send(Box<Event>),
    /// The sender is dropped when this job is reached, which tells the receiver that all earlier jobs are done.
    Flush(oneshot::Sender<()>),
}

impl Recorder {
    pub fn start(cluster: &Cluster) -> Self {
        let (sender, events) = mpsc::channel(MAX_QUEUED_EVENTS);
        tokio::spawn(publish(cluster.clone(), events));
        Self { jobs: sender, source: "machinist" }
    }

    /// Returns a recorder whose events name this `source`, for events that users know from another program.
    #[must_use]
    pub fn with_source(&self, source: &'static str) -> Self {
        Self { source, ..self.clone() }
    }

    /// Returns once all events so far have been sent.
    pub async fn flush(&self) {
        let (sender, reached) = oneshot::channel();
        drop(self.jobs.send(Job::Flush(sender)).await);
        drop(reached.await);
    }

    pub fn normal(&self, object: &Meta, reason: impl AsRef<str>, message: &str) {
        let reason = reason.as_ref();
        info!(reason, "{message}");
        self.record(object.object_reference(), "Normal", reason, message);
    }

    pub fn warning(&self, object: &Meta, reason: impl AsRef<str>, message: &str) {
        let reason = reason.as_ref();
        warn!(reason, "{message}");
        self.record(object.object_reference(), "Warning", reason, message);
    }

    /// Queues an event without logging it, and returns whether the queue had room.
    pub fn record(&self, object: ObjectReference, type_: &str, reason: &str, message: &str) -> bool {
        let now = Timestamp::now();
        let name = object.name.as_deref().unwrap_or_default();
        let name = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        let event = Event {
            metadata: ObjectMeta {
                name: Some(format!("{name}.{:x}", now.as_nanosecond())),
                namespace: object.namespace.clone().or(Some("default".into())),
                ..ObjectMeta::default()
            },
            involved_object: object,
            type_: Some(type_.into()),
            reason: Some(reason.into()),
            message: Some(message[..message.floor_char_boundary(MAX_MESSAGE_LENGTH)].into()),
            count: Some(1),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            source: Some(EventSource { component: Some(self.source.into()), host: None }),
            ..Event::default()
        };
        let is_queued = self.jobs.try_send(Job::Send(event.into())).is_ok();
        if !is_queued {
            debug!("dropped an event: too many are waiting");
        }
        is_queued
    }
}

async fn publish(cluster: Cluster, mut jobs: mpsc::Receiver<Job>) {
    let mut warned = HashMap::new();
    while let Some(job) = jobs.recv().await {
        let event = match job {
            Job::Send(event) => event,
            Job::Flush(_reached) => continue,
        };
        if event.type_.as_deref() == Some("Warning") {
            warned.retain(|_, at: &mut Instant| at.elapsed() < WARNING_REPEAT_INTERVAL);
            let warning = (event.involved_object.uid.clone(), event.message.clone());
            if warned.contains_key(&warning) {
                continue;
            }
            warned.insert(warning, Instant::now());
        }
        let api = Api::<Event>::namespaced(cluster.client(), event.metadata.namespace.as_deref().unwrap_or_default());
        if let Err(error) = cluster.write(|| "create an Event".into(), api.create(&PostParams::default(), &event)).await
        {
            warn!("{error}");
        }
    }
}
