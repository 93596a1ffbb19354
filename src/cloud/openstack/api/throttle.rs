//! The pace of a session's requests: our own rate limit, and the pauses that a cloud asks for.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::time::Duration;

use http::{HeaderMap, Response, StatusCode};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use parking_lot::Mutex;
use tokio::sync::Mutex as AsyncMutex;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::{Failure, Service};

/// The standard header, and those of SAP's rate limiter.
const RETRY_HEADERS: [&str; 3] = ["retry-after", "x-retry-after", "x-ratelimit-retry-after"];
/// The pause after a 429 that does not say how long to wait.
const DEFAULT_PAUSE: Duration = Duration::from_millis(200);
/// A longer pause is taken for a mistake of the cloud's.
const MAX_PAUSE: Duration = Duration::from_mins(15);
/// A request waits for a pause of up to this long. During a longer one it fails, so that no reconcile hangs.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Throttle {
    ticks: AsyncMutex<Interval>,
    paused_until: Mutex<HashMap<Service, Instant>>,
}

impl Throttle {
    pub fn new(requests_per_second: NonZeroU32) -> Self {
        let period = (Duration::from_secs(1) / requests_per_second.get()).max(Duration::from_micros(1));
        let mut ticks = tokio::time::interval(period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { ticks: ticks.into(), paused_until: Mutex::default() }
    }

    /// Waits until a request may go to the `service`.
    pub async fn admit(&self, service: Service) -> Result<(), Failure> {
        loop {
            self.ticks.lock().await.tick().await;
            let until = self.paused_until.lock().get(&service).copied();
            match until.map(|until| until.saturating_duration_since(Instant::now())) {
                None | Some(Duration::ZERO) => return Ok(()),
                Some(left) if left > MAX_WAIT => return Err(Failure::throttled(service)),
                Some(left) => tokio::time::sleep(left).await,
            }
        }
    }

    /// Pauses the `service` if its `reply` asks for that. Returns whether the request was turned away unprocessed.
    pub fn heed(&self, service: Service, reply: &Response<Vec<u8>>) -> bool {
        let is_throttled = reply.status() == StatusCode::TOO_MANY_REQUESTS;
        let asked = retry_after(reply.headers(), Timestamp::now());
        // Cinder sends a full quota as 413 with a pause of zero, and older limiters use that status too.
        let may_ask = matches!(reply.status().as_u16(), 413 | 429 | 498 | 503);
        if let Some(pause) = asked.filter(|_| may_ask).or(is_throttled.then_some(DEFAULT_PAUSE)) {
            let until = Instant::now() + pause.min(MAX_PAUSE);
            self.paused_until.lock().entry(service).and_modify(|known| *known = until.max(*known)).or_insert(until);
        }
        is_throttled
    }
}

/// Returns the pause that the `headers` ask for, in seconds or as a date.
fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let values = RETRY_HEADERS.iter().filter_map(|name| headers.get(*name)?.to_str().ok());
    let pauses = values.filter_map(|text| match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => Some(engine::time::between(now, DateTimeParser::new().parse_timestamp(text).ok()?)),
    });
    pauses.max()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(status: u16, header: &str, value: &str) -> Response<Vec<u8>> {
        Response::builder().status(status).header(header, value).body(Vec::new()).unwrap()
    }

    #[test]
    fn each_spelling_of_a_pause_is_read() {
        let now = "2030-01-01T00:00:00Z".parse().unwrap();
        for (header, value, millis) in [
            ("Retry-After", "30", Some(30_000)),
            ("X-Retry-After", "1.5", Some(1500)),
            ("X-RateLimit-Retry-After", "7", Some(7000)),
            ("Retry-After", "Tue, 01 Jan 2030 00:01:00 GMT", Some(60_000)),
            ("Retry-After", "-1", None),
            ("Retry-After", "NaN", None),
            ("Retry-After", "soon", None),
        ] {
            let pause = retry_after(reply(429, header, value).headers(), now);
            assert_eq!(pause.map(|pause| pause.as_millis()), millis, "{header}: {value}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_service_gets_no_request_before_its_pause_is_over() {
        let throttle = Throttle::new(100.try_into().unwrap());
        let began = Instant::now();
        assert!(throttle.heed(Service::Nova, &reply(429, "X-Retry-After", "60")));
        assert!(!throttle.heed(Service::Nova, &reply(503, "Retry-After", "1")));
        assert!(throttle.admit(Service::Nova).await.is_err());
        assert!(throttle.admit(Service::Neutron).await.is_ok());
        tokio::time::advance(Duration::from_secs(56)).await;
        assert!(throttle.admit(Service::Nova).await.is_ok());
        assert_eq!(began.elapsed().as_secs(), 60);
    }
}
