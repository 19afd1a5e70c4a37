//! The routes that hosts call. A credential says which host is calling; no request names one.

use std::{convert::Infallible, time::Duration};

use aws_lc_rs::signature::KeyPair;
use axum::{
    Json,
    body::Body,
    extract::{Request, State},
    http::{StatusCode, header::CONTENT_LENGTH},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use mcpward_engine::fleet::{
    CheckIn, Decision, Enrolled, Enrolment, MAX_REPORT_BYTES, MAX_REPORTED, Report, Signed,
    Statement, digest,
};
use tokio::{sync::Semaphore, time::Instant};

use super::{Host, contacts, news, reviews, roll};
use crate::{
    access::{ENROLMENT, bearer},
    db::{Access, Link, params, wait_for},
    failure::{Failure, Outcome},
    fleet::{Fleet, secret},
    inventory::{ingest, violations},
    values::Time,
    web::read_json,
};

/// Under the 30 s after which some load balancers drop a quiet connection.
const WAIT: Duration = Duration::from_secs(25);
const MAX_BODY_BYTES: usize = 64 * 1024;
const MIN_CREDENTIAL_BYTES: usize = 32;
/// Reports of over a few entries that are in memory at once.
static LARGE_REPORTS: Semaphore = Semaphore::const_new(16);

fn credential(request: &Request) -> Outcome<String> {
    let given =
        bearer(request.headers()).filter(|credential| credential.len() >= MIN_CREDENTIAL_BYTES);
    given.map(digest).ok_or_else(|| Failure::unauthorized("this needs a host's credential"))
}

fn find(link: &mut Link, credential: &str) -> Outcome<Host> {
    match link.first::<Host>("SELECT * FROM hosts WHERE credential = ?1", params![credential])? {
        Some(host) if host.revoked_at.is_some() => {
            Err(Failure::forbidden("this host's credential is revoked"))
        }
        Some(host) => Ok(host),
        None => Err(Failure::unauthorized(
            "this host is not enrolled here; to enrol anew, run `mcpward fleet leave` first",
        )),
    }
}

pub async fn enrol(
    State(fleet): State<&'static Fleet>,
    request: Request,
) -> Outcome<Json<Enrolled>> {
    let credential = credential(&request)?;
    let Enrolment { token, former, about } = read_json(request, MAX_BODY_BYTES).await?;
    if fleet.for_host(Access::Read, |link| Ok(secret(link, ENROLMENT)?)).await?
        != Some(digest(token.trim()))
    {
        return Err(Failure::unauthorized("the enrolment token is wrong"));
    }
    let enrol = move |link: &mut Link| {
        roll::add(link, &credential, former.as_deref(), &about)?;
        let host = find(link, &credential)?.id;
        contacts::store(link, &host, Time::now(), &about).map(|()| host)
    };
    let host = fleet.for_host(Access::Write, enrol).await?;
    Ok(Json(Enrolled {
        public_key: hex::encode(fleet.signing_key.public_key()),
        link_key: fleet.link_key(&host),
        host,
    }))
}

/// What the database had for a host at one generation.
struct Standing {
    host: Host,
    decisions: Vec<Decision>,
    generation: i64,
}

async fn standing(fleet: &'static Fleet, credential: String) -> Outcome<Standing> {
    let read = move |link: &mut Link| {
        let host = find(link, &credential)?;
        let decisions =
            if host.generation > 0 { reviews::decisions(link, &host.id)? } else { Vec::new() };
        Ok(Standing { host, decisions, generation: news::generation(link)? })
    };
    fleet.for_host(Access::Read, read).await
}

pub async fn check_in(State(fleet): State<&'static Fleet>, request: Request) -> Outcome<Response> {
    let credential = credential(&request)?;
    let check_in: CheckIn = read_json(request, MAX_BODY_BYTES).await?;
    let (mut news, ends) = (fleet.news.latest.subscribe(), Instant::now() + WAIT);
    let mut known = standing(fleet, credential.clone()).await?;
    fleet.contacts.note(&known.host.id, check_in.about.clone());
    loop {
        let latest =
            news.borrow_and_update().clone().filter(|latest| latest.generation >= known.generation);
        match latest {
            None => fleet.news.is_due.notify_one(),
            Some(latest) if latest.touched.get(&known.host.id) > Some(&known.generation) => {
                known = standing(fleet, credential.clone()).await?;
                continue;
            }
            Some(latest)
                if !check_in.waits
                    || latest.release.generation.max(known.host.generation) > check_in.counter =>
            {
                return deliver(fleet, known, &latest, &check_in);
            }
            Some(_) => {}
        }
        if tokio::time::timeout_at(ends, news.changed()).await.is_err() {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
    }
}

fn deliver(
    fleet: &Fleet,
    known: Standing,
    latest: &news::Latest,
    check_in: &CheckIn,
) -> Outcome<Response> {
    let (files, digest) =
        latest.release.files(&[&check_in.about.labels[..], &known.host.labels].concat())?;
    let files = if digest == check_in.digest { Bytes::new() } else { files };
    let statement = serde_json::to_string(&Statement {
        host: known.host.id,
        counter: latest.generation,
        version: latest.release.version,
        digest,
        console: fleet.public_url.clone(),
        decisions: known.decisions,
    })?;
    let signature = hex::encode(fleet.signing_key.sign(statement.as_bytes()));
    let line = Bytes::from(serde_json::to_string(&Signed { statement, signature })? + "\n");
    // In two parts, so that all hosts share one copy of the files.
    let length = line.len() + files.len();
    let body =
        Body::from_stream(futures_util::stream::iter([line, files].map(Ok::<_, Infallible>)));
    Ok(([(CONTENT_LENGTH, length)], body).into_response())
}

pub async fn report(State(fleet): State<&'static Fleet>, request: Request) -> Outcome<StatusCode> {
    let credential = credential(&request)?;
    let host = fleet.for_host(Access::Read, move |link| find(link, &credential)).await?.id;
    let is_small = hyper::body::Body::size_hint(request.body())
        .upper()
        .is_some_and(|bytes| bytes <= MAX_BODY_BYTES as u64);
    let _room = if is_small { None } else { Some(wait_for(&LARGE_REPORTS).await?) };
    let mut report: Report = read_json(request, MAX_REPORT_BYTES).await?;
    if [
        report.sightings.len(),
        report.violations.len(),
        report.reviews.as_ref().map_or(0, Vec::len),
    ]
    .iter()
    .any(|&length| length > MAX_REPORTED)
    {
        return Err(Failure::too_large(format!(
            "each list may have at most {MAX_REPORTED} entries"
        )));
    }
    fleet.contacts.note(&host, std::mem::take(&mut report.about));
    if report.sightings.is_empty() && report.violations.is_empty() && report.reviews.is_none() {
        return Ok(StatusCode::NO_CONTENT);
    }
    let store = move |link: &mut Link| {
        if report.reviews.is_some() {
            crate::fleet::lock_changes(link)?;
        }
        // It takes the host's lock, so that a report and its repeat at another replica take turns.
        let sequence = link.number(
            "UPDATE hosts SET sequence = sequence WHERE id = ?1 RETURNING sequence",
            params![host],
        )?;
        ingest::store(link, &host, report.sightings)?;
        report.reviews.map(|waiting| reviews::store(link, &host, waiting)).transpose()?;
        Ok(violations::store(link, &host, sequence, report.violations)?)
    };
    fleet.for_host(Access::Write, store).await.map(|()| StatusCode::NO_CONTENT)
}
