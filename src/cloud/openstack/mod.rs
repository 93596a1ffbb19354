//! OpenStack: the built-in driver, and the network that its servers live in.
//!
//! `api/` sends requests, `driver/` creates servers, `network/` creates what an Infrastructure asks for, and `setup`
//! chooses a first NodeClass.

mod api;
mod driver;
mod marks;
pub mod network;
pub mod server_groups;
pub mod setup;

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

pub use api::{Cause, Credentials, Failure, Project};
pub use driver::NODE_IPS;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::api::Session;

/// How long a session may go unused before its login and its credentials are forgotten.
const SESSION_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct OpenStack {
    requests_per_second: NonZeroU32,
    sessions: Mutex<HashMap<Credentials, (Arc<Session>, Instant)>>,
    shared: driver::SharedState,
}

impl OpenStack {
    /// `requests_per_second` limits each set of credentials separately.
    pub fn new(requests_per_second: NonZeroU32) -> Self {
        Self { requests_per_second, sessions: Mutex::default(), shared: driver::SharedState::default() }
    }

    /// Returns a client for the credentials' project in the `region`, or if that is empty in their default region. All
    /// callers with the same credentials share one login.
    pub async fn project(&self, credentials: Credentials, region: &str) -> Result<Project, Failure> {
        let session = {
            let mut sessions = self.sessions.lock();
            sessions.retain(|_, (_, last_used)| last_used.elapsed() < SESSION_IDLE_TIMEOUT);
            let new = |credentials: &Credentials| {
                (Session::new(credentials.clone(), self.requests_per_second), Instant::now())
            };
            let (session, last_used) = sessions.entry(credentials).or_insert_with_key(new);
            *last_used = Instant::now();
            session.clone()
        };
        Project::open(session, region).await
    }
}
