//! Who is calling, and what they may do.

pub mod accounts;
pub mod oidc;
pub mod requests;
pub mod sessions;

use anyhow::Result;
use axum::http::{HeaderMap, header::AUTHORIZATION};
use mcpward_engine::fleet::digest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    cli::variable,
    db::{Link, params},
    failure::{Failure, Outcome},
    fleet::{secret, set_secret},
    values::{Time, random},
};

pub const ENROLMENT: &str = "enrolment token";
const ADMIN_KEY: &str = "key:admin";

/// An admin has the scope `org:admin`. A member can only ask for access.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Member,
    Admin,
}

impl Role {
    pub fn word(self) -> &'static str {
        if self == Self::Admin { "admin" } else { "member" }
    }
}

#[derive(Clone, Deserialize)]
pub struct Actor {
    pub id: String,
    pub name: String,
    pub role: Role,
}

impl Actor {
    /// Whether this is, by name, that user of a host.
    pub fn is(&self, user: &str) -> bool {
        [&*self.name, self.name.split('@').next().unwrap_or_default()]
            .iter()
            .any(|name| name.eq_ignore_ascii_case(user))
    }

    pub fn is_admin(&self) -> bool {
        self.role == Role::Admin
    }

    pub fn require(&self, role: Role) -> Outcome<()> {
        (self.role >= role)
            .then_some(())
            .ok_or_else(|| Failure::forbidden("this needs the org:admin scope"))
    }
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Each holds a digest of what was shown.
pub enum Proof {
    Key(String),
    Session(String),
}

impl Proof {
    /// A cookie proves nothing of a request that `changes` something, unless the page's token is with it.
    pub fn of(headers: &HeaderMap, changes: bool) -> Outcome<Self> {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        if let Some(key) = text("gram-key").or_else(|| bearer(headers)) {
            return Ok(Self::Key(digest(key.trim())));
        }
        let session = sessions::cookie(headers, sessions::COOKIE).ok_or_else(|| {
            Failure::unauthorized("sign in, or send a key in Gram-Key or as a bearer token")
        })?;
        if changes
            && text("x-csrf-token").map(digest) != Some(digest(sessions::csrf_token(&session)))
        {
            return Err(Failure::forbidden(
                "the request does not come from a page of this session; load the page again",
            ));
        }
        Ok(Self::Session(digest(session)))
    }

    pub fn actor(&self, link: &mut Link) -> Outcome<Actor> {
        let found = match self {
            Self::Key(key) => link.first("SELECT * FROM accounts WHERE kind = 'key' AND secret = ?1", params![key])?,
            Self::Session(id) => link.first("SELECT accounts.* FROM sessions JOIN accounts ON accounts.id = account WHERE sessions.id = ?1 AND expires > ?2", params![id, Time::now()])?,
        };
        found.ok_or_else(|| Failure::unauthorized("the key is wrong, or the session has ended"))
    }
}

pub fn new_secret(prefix: &str) -> String {
    format!("mcpward_{prefix}_{}", random(24))
}

/// Takes the credentials from the environment. Returns a line for each that it had to make.
pub fn seed(link: &mut Link) -> Result<Vec<String>> {
    let mut made = Vec::new();
    let mut settle = |name: &str, prefix, stored: Option<String>| {
        variable(name).map(digest).or(stored).unwrap_or_else(|| {
            let value = new_secret(prefix);
            made.push(format!("this is shown once: {name}={value}"));
            digest(value)
        })
    };
    let stored = link.first("SELECT secret FROM accounts WHERE id = ?1", params![ADMIN_KEY])?;
    let key = settle("MCPWARD_ADMIN_KEY", "key", stored.clone());
    let token = settle("MCPWARD_ENROLL_TOKEN", "enrol", secret(link, ENROLMENT)?);
    anyhow::ensure!(
        key != token,
        "MCPWARD_ENROLL_TOKEN must differ from the admin key, since every host is given it"
    );
    if stored.as_ref() != Some(&key) {
        accounts::put(link, ADMIN_KEY, "admin", Role::Admin, Some(&key))?;
    }
    set_secret(link, ENROLMENT, &token).map(|()| made)
}
