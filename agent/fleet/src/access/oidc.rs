//! Signing in at an OpenID Connect provider, by the code flow with PKCE. What the flow must remember
//! is in a cookie, so any replica can finish it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::{
    extract::{RawQuery, State},
    http::{HeaderMap, header::SET_COOKIE},
    response::{AppendHeaders, IntoResponse, Redirect, Response},
};
use openidconnect::{
    AdditionalClaims, AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointMaybeSet,
    EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IdToken, IssuerUrl, Nonce,
    PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, Scope, TokenResponse,
    core::{
        CoreAuthenticationFlow, CoreClient, CoreGenderClaim, CoreJweContentEncryptionAlgorithm,
        CoreJwsSigningAlgorithm, CoreProviderMetadata,
    },
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Actor, Role, accounts, sessions};
use crate::{
    args::Serve,
    cli::variable,
    db::{Access, Link, params},
    failure::{Failure, Outcome},
    fleet::Fleet,
    values::{SECOND, is_loopback, tidy},
    web::console::PageFailure,
};

pub const CALLBACK: &str = "/auth/oidc/callback";
const COOKIE: &str = "mcpward_oidc";
const LIFETIME: i64 = 600 * SECOND;
const TIMEOUT: Duration = Duration::from_secs(10);

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

#[derive(Debug, Serialize, Deserialize)]
struct Groups {
    /// A list, or one name.
    #[serde(default)]
    groups: Value,
}

impl AdditionalClaims for Groups {}

pub struct Oidc {
    issuer: IssuerUrl,
    id: ClientId,
    secret: Option<ClientSecret>,
    redirect: RedirectUrl,
    admin_group: Option<String>,
    http: reqwest::Client,
}

impl Oidc {
    pub fn new(flags: &Serve, public_url: Option<String>) -> Result<Option<Self>> {
        let (Some(issuer), Some(id), Some(public_url)) =
            (&flags.oidc_issuer, &flags.oidc_client_id, public_url)
        else {
            return Ok(None);
        };
        let issuer = IssuerUrl::new(issuer.trim().into()).context("--oidc-issuer takes a URL")?;
        ensure!(
            issuer.url().scheme() == "https" || issuer.url().host_str().is_some_and(is_loopback),
            "--oidc-issuer must be https, except on loopback"
        );
        Ok(Some(Self {
            issuer,
            id: ClientId::new(id.trim().into()),
            secret: variable("MCPWARD_OIDC_CLIENT_SECRET").map(ClientSecret::new),
            redirect: RedirectUrl::new(public_url + CALLBACK)?,
            admin_group: flags.oidc_admin_group.as_deref().map(|group| group.trim().into()),
            http: reqwest::Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .timeout(TIMEOUT)
                .build()?,
        }))
    }

    async fn send(http: reqwest::Client, request: HttpRequest) -> reqwest::Result<HttpResponse> {
        let answer = http.execute(request.try_into()?).await?;
        let mut response = HttpResponse::default();
        (*response.status_mut(), *response.headers_mut()) =
            (answer.status(), answer.headers().clone());
        *response.body_mut() = answer.bytes().await?.into();
        Ok(response)
    }

    /// Asked anew each time, so that the provider's keys are never stale. Also returns whether it
    /// has a scope for groups.
    async fn client(&self) -> Result<(Client, bool)> {
        let provider = CoreProviderMetadata::discover_async(self.issuer.clone(), &|request| {
            Self::send(self.http.clone(), request)
        })
        .await?;
        let has_groups = provider
            .scopes_supported()
            .is_some_and(|scopes| scopes.iter().any(|scope| **scope == "groups"));
        Ok((
            CoreClient::from_provider_metadata(provider, self.id.clone(), self.secret.clone())
                .set_redirect_uri(self.redirect.clone()),
            has_groups,
        ))
    }

    /// Returns the subject, the name, and the role if the provider decides that.
    async fn identify(
        &self,
        code: String,
        nonce: &str,
        verifier: &str,
    ) -> Result<(String, String, Option<Role>)> {
        let (client, _) = self.client().await?;
        let exchange = client
            .exchange_code(AuthorizationCode::new(code))?
            .set_pkce_verifier(PkceCodeVerifier::new(verifier.into()));
        let tokens =
            exchange.request_async(&|request| Self::send(self.http.clone(), request)).await?;
        let token: IdToken<
            Groups,
            CoreGenderClaim,
            CoreJweContentEncryptionAlgorithm,
            CoreJwsSigningAlgorithm,
        > = tokens.id_token().context("it gave no ID token")?.to_string().parse()?;
        let claims = token.claims(&client.id_token_verifier(), &Nonce::new(nonce.into()))?;
        let email = claims
            .email()
            .filter(|_| claims.email_verified() != Some(false))
            .map(|email| email.as_str());
        let name = email
            .or(claims.preferred_username().map(|name| name.as_str()))
            .unwrap_or(claims.subject());
        let groups = &claims.additional_claims().groups;
        let is_in = |group: &String| {
            groups
                .as_array()
                .map_or(std::slice::from_ref(groups), Vec::as_slice)
                .iter()
                .any(|name| name == group)
        };
        let role = self
            .admin_group
            .as_ref()
            .map(|group| if is_in(group) { Role::Admin } else { Role::Member });
        Ok((claims.subject().to_string(), tidy(name, 200), role))
    }
}

fn configured(fleet: &Fleet) -> Outcome<&Oidc> {
    fleet.oidc.as_ref().ok_or_else(|| Failure::not_found("single sign-on is not set up"))
}

fn refusal(cause: anyhow::Error) -> Failure {
    tracing::warn!("single sign-on failed: {}", format!("{cause:#}").escape_debug());
    Failure::unauthorized("single sign-on failed; the server's log says why")
}

pub async fn start(State(fleet): State<&'static Fleet>) -> Result<Response, PageFailure> {
    let oidc = configured(fleet)?;
    let (client, has_groups) = oidc.client().await.map_err(refusal)?;
    let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
    let scopes = ["email", "profile"]
        .into_iter()
        .chain((has_groups && oidc.admin_group.is_some()).then_some("groups"));
    let (url, state, nonce) = client
        .authorize_url(
            CoreAuthenticationFlow::AuthorizationCode,
            CsrfToken::new_random,
            Nonce::new_random,
        )
        .add_scopes(scopes.map(|scope| Scope::new(scope.into())))
        .set_pkce_challenge(challenge)
        .url();
    let kept = [state.secret(), nonce.secret(), verifier.secret()].map(String::as_str).join(".");
    Ok((
        [(SET_COOKIE, sessions::set_cookie(fleet, COOKIE, &kept, LIFETIME))],
        Redirect::to(url.as_str()),
    )
        .into_response())
}

pub async fn finish(
    State(fleet): State<&'static Fleet>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> Result<Response, PageFailure> {
    #[derive(Deserialize)]
    struct Answer {
        code: String,
        state: String,
    }
    let answer: Answer = serde_html_form::from_str(&query.unwrap_or_default())
        .map_err(|_| Failure::unauthorized("the provider did not sign you in"))?;
    let kept = sessions::cookie(&headers, COOKIE).unwrap_or_default();
    let (subject, name, role) = match kept.split('.').collect::<Vec<_>>()[..] {
        [state, nonce, verifier] if state == answer.state => {
            configured(fleet)?.identify(answer.code, nonce, verifier).await.map_err(refusal)?
        }
        _ => {
            return Err(Failure::unauthorized(
                "this browser did not begin that sign-in, or took too long; try again",
            )
            .into());
        }
    };
    let open = move |link: &mut Link| {
        let id = format!("oidc:{subject}");
        let stored = link.first("SELECT role FROM accounts WHERE id = ?1", params![id])?;
        let actor = Actor { id, name, role: role.or(stored).unwrap_or(Role::Member) };
        accounts::put(link, &actor.id, &actor.name, actor.role, None)?;
        Ok(sessions::open(fleet, link, &actor)?)
    };
    let cookies = [
        fleet.database.run(Access::Write, open).await?,
        sessions::set_cookie(fleet, COOKIE, "", 0),
    ];
    Ok((AppendHeaders(cookies.map(|cookie| (SET_COOKIE, cookie))), Redirect::to("/sign-in"))
        .into_response())
}
