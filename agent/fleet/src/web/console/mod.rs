//! The console's pages. They only read; the script in them makes changes through `/rpc/`.

mod chart;
mod editor;
mod pages;

use askama::Template;
use axum::{
    Router,
    extract::{RawQuery, State},
    http::{HeaderMap, StatusCode, Uri, header::CONTENT_TYPE},
    response::{Html, IntoResponse, Response},
    routing::{MethodRouter, get},
};

use crate::{
    access::{Actor, Proof, Role, sessions},
    db::{Access, Link, params},
    failure::{Failure, Outcome},
    fleet::{Fleet, Work},
    hosts::reviews,
    values::Time,
};

type Routes = MethodRouter<&'static Fleet>;

/// What goes inside the frame.
pub struct Content {
    section: &'static str,
    title: String,
    html: String,
}

impl Content {
    fn of(section: &'static str, title: &str, template: impl Template) -> Outcome<Self> {
        Ok(Self { section, title: title.into(), html: template.render()? })
    }
}

#[derive(Template)]
#[template(path = "frame.html")]
struct Frame<'a> {
    content: Content,
    actor: &'a Actor,
    csrf: String,
    /// What waits for an admin.
    waiting: i64,
}

#[derive(Template)]
#[template(path = "sign_in.html")]
struct SignIn {
    has_oidc: bool,
}

#[derive(Template)]
#[template(path = "failure.html")]
pub struct PageFailure {
    failure: Failure,
}

impl From<Failure> for PageFailure {
    fn from(failure: Failure) -> Self {
        Self { failure }
    }
}

impl IntoResponse for PageFailure {
    fn into_response(self) -> Response {
        self.failure.log();
        (self.failure.status, Html(self.render().unwrap_or_default())).into_response()
    }
}

/// Whoever is not signed in gets the form at this same address, which keeps a link's fragment.
fn page(role: Role, make: fn(&mut Work, &str) -> Outcome<Content>) -> Routes {
    get(
        async move |State(fleet): State<&'static Fleet>,
                    RawQuery(query): RawQuery,
                    headers: HeaderMap| {
            let read = move |link: &mut Link| {
                let actor = &Proof::of(&headers, false)?.actor(link)?;
                actor.require(role)?;
                let waiting = format!(
                    "SELECT (SELECT count(*) FROM requests WHERE status = 'pending') + (SELECT count(DISTINCT id) FROM reviews WHERE {})",
                    reviews::OPEN
                );
                let waiting =
                    if actor.is_admin() { link.number(&waiting, params![Time::now()])? } else { 0 };
                let content = make(
                    &mut Work { link, fleet, actor, summary: None, change: None },
                    &query.unwrap_or_default(),
                )?;
                let csrf = sessions::csrf_token(
                    &sessions::cookie(&headers, sessions::COOKIE).unwrap_or_default(),
                );
                Ok(Frame { content, actor, csrf, waiting }.render()?)
            };
            match fleet.database.run(Access::Read, read).await {
                Ok(html) => Html(html).into_response(),
                Err(failure) if failure.status == StatusCode::UNAUTHORIZED => {
                    Html(SignIn { has_oidc: fleet.oidc.is_some() }.render().unwrap_or_default())
                        .into_response()
                }
                Err(failure) => PageFailure::from(failure).into_response(),
            }
        },
    )
}

fn asset(kind: &'static str, text: &'static str) -> Routes {
    get(async move || ([(CONTENT_TYPE, kind)], text))
}

pub fn router() -> Router<&'static Fleet> {
    Router::new()
        .route("/", page(Role::Member, pages::overview))
        .route("/sign-in", page(Role::Member, pages::signed_in))
        .route("/risk-policy-bypass/request", page(Role::Member, pages::ask))
        .route("/requests", page(Role::Member, pages::requests))
        .route("/inventory", page(Role::Admin, pages::inventory))
        .route("/server", page(Role::Admin, pages::server))
        .route("/search", page(Role::Admin, pages::search))
        .route("/policies", page(Role::Admin, editor::policies))
        .route("/policy", page(Role::Admin, editor::policy))
        .route("/file", page(Role::Admin, editor::file))
        .route("/hosts", page(Role::Admin, pages::hosts))
        .route("/violations", page(Role::Admin, pages::violations))
        .route("/audit", page(Role::Admin, pages::audit))
        .route("/accounts", page(Role::Admin, pages::accounts))
        .route(
            "/assets/console.css",
            asset("text/css; charset=utf-8", include_str!("../../../assets/console.css")),
        )
        .route(
            "/assets/console.js",
            asset("text/javascript; charset=utf-8", include_str!("../../../assets/console.js")),
        )
        .route("/assets/icon.svg", asset("image/svg+xml", include_str!("../../../assets/icon.svg")))
        .fallback(async |_: Uri| PageFailure::from(Failure::not_found("there is no such page")))
}

/// A count with its thousands marked.
fn grouped(count: &i64) -> String {
    let digits = count.to_string().into_bytes();
    digits.rchunks(3).rev().map(String::from_utf8_lossy).collect::<Vec<_>>().join(",")
}
