//! The routes, and the headers that every response has.

pub mod console;
mod door;
mod openapi;
mod routes;
mod rpc;

use std::time::Duration;

use axum::{
    Json, Router,
    extract::{Request, State},
    http::{HeaderValue, header},
    middleware::map_response_with_state,
    response::Response,
    routing::{any, get, post},
};
use mcpward_engine::fleet::{CHECK_IN, ENROL, REPORT};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::{door::Door, openapi::openapi};
use crate::{
    access::{oidc, sessions},
    db::Access,
    failure::{Failure, Outcome},
    fleet::Fleet,
    hosts::{news, sync},
};

const READ_TIMEOUT: Duration = Duration::from_secs(30);
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'; require-trusted-types-for 'script'";

fn router(fleet: &'static Fleet) -> Router {
    console::router()
        .route("/rpc/{route}", any(rpc::serve))
        .route("/openapi.json", get(async || Json(openapi())))
        .route("/health", get(health))
        .route("/auth/sign-in", post(sessions::sign_in))
        .route("/auth/sign-out", post(sessions::sign_out))
        .route("/auth/oidc", get(oidc::start))
        .route(oidc::CALLBACK, get(oidc::finish))
        .layer(map_response_with_state(fleet, guard))
        .route(ENROL, post(sync::enrol))
        .route(CHECK_IN, post(sync::check_in))
        .route(REPORT, post(sync::report))
        .with_state(fleet)
}

async fn guard(State(fleet): State<&'static Fleet>, mut response: Response) -> Response {
    let always = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    let headers = always
        .into_iter()
        .chain(fleet.is_secure.then_some((header::STRICT_TRANSPORT_SECURITY, "max-age=31536000")));
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

async fn health(State(fleet): State<&'static Fleet>) -> Outcome<Json<Value>> {
    let read = fleet.database.run(Access::Read, |link| Ok(news::generation(link)?)).await;
    read.map_err(|_| Failure::unavailable("the database does not answer"))?;
    Ok(Json(json!({"status": "healthy", "version": env!("CARGO_PKG_VERSION")})))
}

async fn read_body(request: Request, max_bytes: usize) -> Outcome<bytes::Bytes> {
    let read =
        tokio::time::timeout(READ_TIMEOUT, axum::body::to_bytes(request.into_body(), max_bytes))
            .await;
    read.map_err(|_| Failure::bad_request("the body did not come within 30 s"))?.map_err(|_| {
        Failure::too_large(format!("the body is over {max_bytes} bytes, or broke off"))
    })
}

/// An empty body is an empty object.
fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Outcome<T> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
    let mut json = serde_json::Deserializer::from_slice(if body.is_empty() { b"{}" } else { body });
    let refuse = |error: &dyn std::fmt::Display| {
        Failure::bad_request(format!("the body is not what this route takes: {error}"))
    };
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| refuse(&error))?;
    json.end().map_err(|error| refuse(&error)).map(|()| value)
}

fn parse_query<T: DeserializeOwned>(query: &str) -> Outcome<T> {
    serde_html_form::from_str(query).map_err(|error| {
        Failure::bad_request(format!("the query is not what this route takes: {error}"))
    })
}

pub async fn read_json<T: DeserializeOwned>(request: Request, max_bytes: usize) -> Outcome<T> {
    parse_json(&read_body(request, max_bytes).await?)
}
