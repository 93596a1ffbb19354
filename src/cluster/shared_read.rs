//! A live read that many loops may ask for at once.

use std::time::Instant;

use tokio::sync::Mutex;

use super::Error;

/// A read that is shared between callers. All callers that arrive during one read share the next read, so that each
/// gets a result that was read after it asked.
#[derive(Default)]
pub struct SharedRead<T>(Mutex<Option<(Instant, T)>>);

impl<T: Clone> SharedRead<T> {
    pub async fn get(&self, read: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        if let Some((_, answer)) = last.as_ref().filter(|(began, _)| *began > asked) {
            return Ok(answer.clone());
        }
        let began = Instant::now();
        let answer = read.await?;
        *last = Some((began, answer.clone()));
        Ok(answer)
    }
}
