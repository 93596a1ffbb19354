//! A live read that many loops may ask for at once.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use super::Error;

/// The longest pause between two reads, so that one slow answer does not hold up the next for as long again.
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// A read that is shared between callers. Each caller gets a result that was read after it asked.
///
/// After a read comes a pause as long as the read took. All callers that arrive during a read or its pause share the
/// next read, so a busy API server is asked less often.
#[derive(Default)]
pub struct SharedRead<T>(Mutex<Option<LastRead<T>>>);

struct LastRead<T> {
    answer: T,
    began: Instant,
    pause_ends: Instant,
}

impl<T: Clone> SharedRead<T> {
    pub async fn get(&self, read: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        match &*last {
            Some(last) if last.began > asked => return Ok(last.answer.clone()),
            Some(last) => sleep_until(last.pause_ends).await,
            None => {}
        }
        let began = Instant::now();
        let answer = read.await?;
        let pause_ends = Instant::now() + began.elapsed().min(MAX_PAUSE);
        *last = Some(LastRead { answer: answer.clone(), began, pause_ends });
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn callers_share_a_read_that_began_after_they_asked() {
        // Each row has how long a read takes, when the callers ask, and when the read that each gets began, all in ms.
        for (duration, asks, expected) in [
            (100, vec![0, 10, 150, 250, 900], vec![0, 200, 200, 400, 900]),
            (5000, vec![0, 10, 5500], vec![0, 6000, 6000]),
        ] {
            let shared = SharedRead::default();
            let start = Instant::now();
            let read = async || {
                let began = start.elapsed().as_millis();
                sleep(Duration::from_millis(duration)).await;
                Ok(began)
            };
            let ask = async |at| {
                sleep(Duration::from_millis(at)).await;
                shared.get(read()).await.unwrap()
            };
            assert_eq!(join_all(asks.into_iter().map(ask)).await, expected);
        }
    }
}
