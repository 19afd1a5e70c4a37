//! Requests to the fleet server. One that fails moves the next on to another replica.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use http::{StatusCode, header::CONTENT_TYPE};
use mcpward_engine::{fleet::MAX_FILES_BYTES, web::Location};
use serde::Serialize;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The server holds a check-in for 25 s.
const READ_TIMEOUT: Duration = Duration::from_secs(40);
const TIMEOUT: Duration = Duration::from_secs(300);
const MAX_ANSWER_BYTES: usize = MAX_FILES_BYTES + (2 << 20);

/// The server knows neither this host nor its token, or has revoked it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(String);

pub struct Client {
    http: reqwest::Client,
    urls: Vec<String>,
    current: AtomicUsize,
    pub credential: String,
}

impl Client {
    pub fn new(urls: &[String]) -> Result<Self> {
        let builder = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .timeout(TIMEOUT);
        // A proxy would carry the credential off the host in the clear.
        let is_local =
            urls.iter().any(|url| Location::parse(url).is_ok_and(|url| url.has_host("localhost")));
        let http = if is_local { builder.no_proxy() } else { builder }.build()?;
        Ok(Self {
            http,
            urls: urls.into(),
            current: AtomicUsize::new(0),
            credential: String::new(),
        })
    }

    pub fn url(&self) -> &str {
        &self.urls[self.current.load(Relaxed)]
    }

    /// Tries each replica once. The answer is empty for a 204.
    pub async fn post(&self, path: &str, body: &impl Serialize) -> Result<Vec<u8>> {
        let (body, first) =
            (bytes::Bytes::from(serde_json::to_vec(body)?), self.current.load(Relaxed));
        let mut outcome = Ok(Vec::new());
        for index in (first..self.urls.len()).chain(0..first) {
            self.current.store(index, Relaxed);
            outcome = self.send(&format!("{}{path}", self.urls[index]), body.clone()).await;
            if outcome.as_ref().err().is_none_or(|error| error.is::<Refused>()) {
                break;
            }
        }
        outcome
    }

    async fn send(&self, url: &str, body: bytes::Bytes) -> Result<Vec<u8>> {
        let request = self
            .http
            .post(url)
            .bearer_auth(&self.credential)
            .header(CONTENT_TYPE, "application/json")
            .body(body);
        let (mut response, mut answer) =
            (request.send().await.map_err(reqwest::Error::without_url)?, Vec::new());
        while let Some(piece) = response.chunk().await? {
            ensure!(
                answer.len() + piece.len() <= MAX_ANSWER_BYTES,
                "its answer is over the size limit"
            );
            answer.extend_from_slice(&piece);
        }
        let message = || {
            Some(
                serde_json::from_slice::<serde_json::Value>(&answer).ok()?["message"]
                    .as_str()?
                    .chars()
                    .take(200)
                    .collect::<String>(),
            )
        };
        if response.status().is_success() {
            return Ok(answer);
        }
        match (response.status(), message()) {
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, Some(message)) => {
                Err(Refused(message).into())
            }
            (status, message) => bail!("it answered {status} {}", message.unwrap_or_default()),
        }
    }
}
