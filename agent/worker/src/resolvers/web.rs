//! The resolvers that are asked over HTTP.

use std::error::Error;

use anyhow::Result;
use http::{
    HeaderMap, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use mcpward_os::Invalid;
use reqwest::{Certificate, Client, Url, redirect};
use serde_json::{Value, json};

use super::{Fetched, MAX_ANSWER_BYTES, NOT_JSON, TOO_LARGE, roots};
use crate::{settings, settings::secret};

pub struct Service {
    client: Client,
    url: Url,
    is_vault: bool,
}

impl Service {
    pub fn opa() -> Result<Self> {
        let headers = secret("OPA_TOKEN", "Bearer ")?.map(|token| (AUTHORIZATION, token));
        Self::new("OPA_URL", "OPA_CACERT", headers.into_iter().collect(), false)
    }

    pub fn vault() -> Result<Self> {
        let mut headers = HeaderMap::new();
        let token = secret("VAULT_TOKEN", "")?
            .ok_or_else(|| Invalid("ENABLE_VAULT_SECRETS needs VAULT_TOKEN".into()))?;
        headers.insert("x-vault-token", token);
        secret("VAULT_NAMESPACE", "")?.map(|name| headers.insert("x-vault-namespace", name));
        Self::new("VAULT_ADDR", "VAULT_CACERT", headers, true)
    }

    fn new(address: &str, authority: &str, headers: HeaderMap, is_vault: bool) -> Result<Self> {
        let url = settings::text(address)
            .and_then(|url| Url::parse(&url).ok())
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| Invalid(format!("{address} needs an http or https URL")))?;
        // A redirect or a proxy would get the token and the callers' keys.
        let mut client = Client::builder()
            .default_headers(headers)
            .redirect(redirect::Policy::none())
            .no_proxy();
        if let Some(roots) = roots(authority)? {
            client = client.tls_certs_only(
                roots
                    .iter()
                    .map(|root| Certificate::from_der(root))
                    .collect::<Result<Vec<_>, _>>()?,
            );
        } else if url.scheme() == "http" {
            client = client.tls_certs_only([]);
        }
        Ok(Self { client: client.build()?, url, is_vault })
    }

    pub async fn fetch(&self, key: &str) -> Fetched {
        let request = if self.is_vault {
            // Vault decodes the path before it splits it, so no escape would keep these in their place.
            if key.contains(['/', '\\'])
                || key.contains(char::is_control)
                || matches!(key, "." | "..")
            {
                return Ok(None);
            }
            let mut url = self.url.clone();
            if let Ok(mut path) = url.path_segments_mut() {
                path.pop_if_empty().extend(["v1", "secret", "data", "shield", "tenant", key]);
            }
            self.client.get(url)
        } else {
            let input = json!({"input": {"virtual_key": key}});
            self.client
                .post(self.url.clone())
                .header(CONTENT_TYPE, "application/json")
                .body(input.to_string())
        };
        let mut response = request.send().await.map_err(cause)?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND if self.is_vault => return Ok(None),
            status => return Err(format!("it answered {status}")),
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(cause)? {
            body.extend(chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err(TOO_LARGE.into());
            }
        }
        let mut answer: Value =
            serde_json::from_slice(&body).ok().filter(Value::is_object).ok_or(NOT_JSON)?;
        match answer
            .pointer_mut(if self.is_vault { "/data/data/policy" } else { "/result" })
            .map(Value::take)
        {
            // As `vault kv put` stores it.
            Some(Value::String(text)) if self.is_vault => {
                serde_json::from_str(&text).map(Some).map_err(|_| NOT_JSON.into())
            }
            None if self.is_vault => Err("the secret has no `policy`".into()),
            role => Ok(role.filter(|role| !role.is_null())),
        }
    }
}

/// The innermost cause, which has no URL and so no key.
fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    std::iter::successors(Some(&error as &dyn Error), |&error| error.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}
