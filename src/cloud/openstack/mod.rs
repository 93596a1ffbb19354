//! OpenStack: the built-in driver, and the network that its servers live in.
//!
//! `api/` sends requests, `driver/` makes servers, and `network/` makes what an Infrastructure asks for.

mod api;
mod driver;
mod marks;
pub mod network;
pub mod server_groups;

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

pub use api::{Credentials, Failure, Project};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::api::Session;

/// After this long without use, a login and its credentials are forgotten.
const SESSION_IDLE: Duration = Duration::from_secs(3600);

pub struct OpenStack {
    requests_per_second: NonZeroU32,
    sessions: Mutex<HashMap<Credentials, (Arc<Session>, Instant)>>,
    work: driver::Work,
}

impl OpenStack {
    /// The rate is that of each credential.
    pub fn new(requests_per_second: NonZeroU32) -> Self {
        Self { requests_per_second, sessions: Mutex::default(), work: driver::Work::default() }
    }

    /// Everyone with the same credentials shares one login.
    pub async fn project(&self, credentials: Credentials, region: &str) -> Result<Project, Failure> {
        let session = {
            let mut sessions = self.sessions.lock();
            sessions.retain(|_, (_, used)| used.elapsed() < SESSION_IDLE);
            let new = |credentials: &Credentials| {
                (Session::new(credentials.clone(), self.requests_per_second), Instant::now())
            };
            let (session, used) = sessions.entry(credentials).or_insert_with_key(new);
            *used = Instant::now();
            session.clone()
        };
        Project::open(session, region).await
    }
}
