//! Carries out one call of the API: in one transaction, with its line in the audit log.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, Request, State},
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::Semaphore;

use super::{parse_json, parse_query, read_body, routes::ROUTES};
use crate::{
    access::{Actor, Proof, Role},
    audit,
    db::{Access, Link, wait_for},
    failure::{Failure, Outcome},
    fleet::{Fleet, Work, lock_changes},
    policies::{
        Definitions,
        preview::{Preview, preview},
        release::Release,
    },
};

const MAX_ADMIN_BODY_BYTES: usize = 20 << 20;
const MAX_MEMBER_BODY_BYTES: usize = 64 * 1024;
/// Each reads the whole inventory.
static PREVIEWS: Semaphore = Semaphore::const_new(1);

type Handler = Box<dyn Fn(&mut Work, &str, &[u8]) -> Outcome<Value> + Send + Sync>;

pub struct Route {
    pub method: Method,
    pub name: &'static str,
    pub summary: &'static str,
    pub role: Role,
    pub status: StatusCode,
    /// It changes the policy, and takes `?preview=true`.
    pub has_preview: bool,
    /// Of its input and its output.
    pub schemas: [fn(&mut SchemaGenerator) -> Schema; 2],
    handler: Handler,
}

impl Route {
    pub fn new<I: DeserializeOwned + JsonSchema + 'static, O: Serialize + JsonSchema + 'static>(
        method: Method,
        name: &'static str,
        work: fn(&mut Work, I) -> Outcome<O>,
        summary: &'static str,
    ) -> Self {
        let has_body = matches!(method, Method::POST | Method::PUT);
        let handler = Box::new(move |context: &mut Work, query: &str, body: &[u8]| {
            let input = if has_body { parse_json(body)? } else { parse_query(query)? };
            Ok(serde_json::to_value(work(context, input)?)?)
        });
        Self {
            method,
            name,
            summary,
            role: Role::Admin,
            status: StatusCode::OK,
            has_preview: false,
            schemas: [I::json_schema, SchemaGenerator::subschema_for::<O>],
            handler,
        }
    }

    pub fn for_members(self) -> Self {
        Self { role: Role::Member, ..self }
    }

    pub fn creating(self) -> Self {
        Self { status: StatusCode::CREATED, ..self }
    }

    pub fn previewed(self) -> Self {
        Self { has_preview: true, ..self }
    }

    fn carry_out(
        &self,
        fleet: &Fleet,
        link: &mut Link,
        actor: &Actor,
        query: &str,
        body: &[u8],
        previews: bool,
    ) -> Outcome<(Value, Change)> {
        if self.method != Method::GET {
            lock_changes(link)?;
            link.script("SAVEPOINT change")?;
        }
        let mut work = Work { link, fleet, actor, summary: None, change: None };
        let output = (self.handler)(&mut work, query, body)?;
        match &work.summary {
            _ if previews => work.link.script("ROLLBACK TO SAVEPOINT change")?,
            Some(summary) => audit::record(work.link, &actor.name, self.name, summary)?,
            None => {}
        }
        Ok((output, work.change))
    }
}

type Change = Option<(Arc<Release>, Definitions)>;

/// Takes `preview` out of a query.
fn split_preview(query: &str) -> Outcome<(String, bool)> {
    let (asked, rest): (Vec<_>, Vec<_>) =
        query.split('&').partition(|pair| pair.to_ascii_lowercase().starts_with("preview"));
    match asked.concat().to_ascii_lowercase().as_str() {
        "" | "preview=false" => Ok((rest.join("&"), false)),
        "preview" | "preview=true" | "preview=1" => Ok((rest.join("&"), true)),
        _ => Err(Failure::bad_request("`preview` is true or false")),
    }
}

pub async fn serve(
    State(fleet): State<&'static Fleet>,
    Path(name): Path<String>,
    request: Request,
) -> Outcome<Response> {
    let route = ROUTES
        .iter()
        .find(|route| route.name == name)
        .ok_or_else(|| Failure::not_found("there is no such route; see /openapi.json"))?;
    if request.method() != route.method {
        return Err(Failure::method_not_allowed(format!("this route takes {}", route.method)));
    }
    let access = if route.method == Method::GET { Access::Read } else { Access::Write };
    let proof = Proof::of(request.headers(), access == Access::Write)?;
    let actor = fleet.database.run(Access::Read, move |link| proof.actor(link)).await?;
    actor.require(route.role)?;
    let (query, previews) = split_preview(request.uri().query().unwrap_or_default())?;
    if previews && !route.has_preview {
        return Err(Failure::bad_request("this route has no preview"));
    }
    let body = read_body(
        request,
        if actor.is_admin() { MAX_ADMIN_BODY_BYTES } else { MAX_MEMBER_BODY_BYTES },
    )
    .await?;
    let attempt = || {
        let (actor, query, body) = (actor.clone(), query.clone(), body.clone());
        fleet
            .database
            .run(access, move |link| route.carry_out(fleet, link, &actor, &query, &body, previews))
    };
    let mut outcome = attempt().await;
    // An access link can be opened before its host's report has come.
    for _ in 0..if route.status == StatusCode::CREATED { 20 } else { 0 } {
        if outcome.as_ref().is_err_and(|failure| failure.status == StatusCode::SERVICE_UNAVAILABLE)
        {
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
            outcome = attempt().await;
        }
    }
    let (output, change) = outcome?;
    if !previews {
        (access == Access::Write).then(|| fleet.news.is_due.notify_one());
        return Ok((route.status, Json(output)).into_response());
    }
    let _turn = wait_for(&PREVIEWS).await?;
    let read = move |link: &mut Link| {
        change.map_or(Ok(Preview::default()), |(before, after)| {
            preview(link, &before.definitions, &after)
        })
    };
    Ok(Json(fleet.database.run(Access::Read, read).await?).into_response())
}
