//! Signing in to the console, and out.

use anyhow::Result;
use argon2::{Argon2, PasswordHash, PasswordVerifier};
use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, StatusCode,
        header::{self, CONTENT_TYPE, SET_COOKIE},
    },
    response::{IntoResponse, Response},
};
use cookie::{Cookie, SameSite};
use mcpward_engine::fleet::digest;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::{ADMIN_KEY, Actor, Proof, accounts};
use crate::{
    audit,
    db::{Access, Link, params, wait_for},
    failure::{Failure, Outcome},
    fleet::Fleet,
    values::{HOUR, SECOND, Time, random},
    web::read_json,
};

pub const COOKIE: &str = "mcpward_session";
const LIFETIME: i64 = 12 * HOUR;
/// After so many wrong passwords, an account gets one try in each pause.
const FREE_TRIES: i64 = 5;
const PAUSE: i64 = 30 * SECOND;
/// Each hash takes 19 MiB.
static HASHING: Semaphore = Semaphore::const_new(2);

pub fn cookie(headers: &HeaderMap, name: &str) -> Option<String> {
    let lines = headers.get_all(header::COOKIE).into_iter().filter_map(|value| value.to_str().ok());
    lines
        .flat_map(Cookie::split_parse)
        .flatten()
        .find(|cookie| cookie.name() == name)
        .map(|cookie| cookie.value().to_owned())
}

pub fn set_cookie(fleet: &Fleet, name: &str, value: &str, lifetime: i64) -> String {
    let cookie = Cookie::build((name, value))
        .path("/")
        .http_only(true)
        .same_site(SameSite::Lax)
        .secure(fleet.is_secure);
    cookie.max_age(cookie::time::Duration::microseconds(lifetime)).to_string()
}

pub fn csrf_token(session: &str) -> String {
    digest(format!("csrf {session}"))
}

/// Returns the header that sets its cookie.
pub fn open(fleet: &Fleet, link: &mut Link, actor: &Actor) -> Result<String> {
    let session = random(32);
    link.run(
        "INSERT INTO sessions VALUES (?1, ?2, ?3)",
        params![digest(&session), actor.id, Time::now().0 + LIFETIME],
    )?;
    link.run("UPDATE accounts SET failures = 0 WHERE id = ?1", params![actor.id])?;
    audit::record(link, &actor.name, "signIn", &format!("Signed in as {}", actor.role.word()))?;
    Ok(set_cookie(fleet, COOKIE, &session, LIFETIME))
}

pub fn expire(link: &mut Link) -> Outcome<bool> {
    Ok(link.run("DELETE FROM sessions WHERE expires < ?1", params![Time::now()]).map(|()| false)?)
}

#[derive(Deserialize)]
struct SignIn {
    name: String,
    password: String,
}

#[derive(Deserialize)]
struct Known {
    #[serde(flatten)]
    actor: Actor,
    secret: String,
}

/// Counts the try before it is made, so that tries at once count too.
fn begin_try(link: &mut Link, name: &str) -> Outcome<Option<Known>> {
    let (id, now) = (format!("local:{name}"), Time::now().0);
    let sql = "UPDATE accounts SET failures = failures + 1, last_attempt = ?2 WHERE id = ?1 AND (failures < ?3 OR last_attempt < ?4) RETURNING *";
    match link.first(sql, params![id, now, FREE_TRIES, now - PAUSE])? {
        None if link.number("SELECT count(*) FROM accounts WHERE id = ?1", params![id])? > 0 => {
            Err(Failure::rate_limit_exceeded("too many wrong passwords; try again in 30 seconds"))
        }
        known => Ok(known),
    }
}

async fn authenticate(
    fleet: &'static Fleet,
    SignIn { name, password }: SignIn,
) -> Outcome<Option<Actor>> {
    let name = name.trim().to_lowercase();
    if name == "admin" {
        let read = move |link: &mut Link| {
            Ok(link.first(
                "SELECT * FROM accounts WHERE id = ?1 AND secret = ?2",
                params![ADMIN_KEY, digest(password.trim())],
            )?)
        };
        return fleet.database.run(Access::Read, read).await;
    }
    let turn = wait_for(&HASHING).await?;
    let known = fleet.database.run(Access::Write, move |link| begin_try(link, &name)).await?;
    let verify = move || {
        let _turn = turn;
        match known {
            Some(Known { actor, secret }) => Argon2::default()
                .verify_password(password.as_bytes(), &PasswordHash::new(&secret).ok()?)
                .ok()
                .map(|()| actor),
            // So that the time does not tell whether there is such an account.
            None => accounts::hash(&password).ok().and(None),
        }
    };
    Ok(tokio::task::spawn_blocking(verify).await?)
}

pub async fn sign_in(State(fleet): State<&'static Fleet>, request: Request) -> Outcome<Response> {
    // Another site's form cannot send this type, and its script may not.
    if request.headers().get(CONTENT_TYPE).is_none_or(|kind| kind != "application/json") {
        return Err(Failure::forbidden("signing in takes application/json"));
    }
    let actor = authenticate(fleet, read_json(request, 16 * 1024).await?).await?;
    let actor = actor.ok_or_else(|| Failure::unauthorized("the name or the password is wrong"))?;
    let cookie =
        fleet.database.run(Access::Write, move |link| Ok(open(fleet, link, &actor)?)).await?;
    Ok((StatusCode::NO_CONTENT, [(SET_COOKIE, cookie)]).into_response())
}

pub async fn sign_out(
    State(fleet): State<&'static Fleet>,
    headers: HeaderMap,
) -> Outcome<Response> {
    if let Proof::Session(id) = Proof::of(&headers, true)? {
        fleet
            .database
            .run(Access::Write, move |link| {
                Ok(link.run("DELETE FROM sessions WHERE id = ?1", params![id])?)
            })
            .await?;
    }
    Ok((StatusCode::NO_CONTENT, [(SET_COOKIE, set_cookie(fleet, COOKIE, "", 0))]).into_response())
}
