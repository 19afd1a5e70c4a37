//! The pages that show what the API's own functions return.

use askama::Template;

use super::{
    Content,
    chart::Chart,
    editor::{Choice, choices},
    grouped,
};
use crate::{
    access::{
        accounts::{self, Account},
        requests::{self, AccessRequest, RequestQuery},
    },
    audit::{self, AuditLog},
    failure::Outcome,
    fleet::Work,
    hosts::{
        self, HostQuery, Hosts,
        reviews::{self, Waiting},
    },
    inventory::{
        self, Inventory, InventoryQuery, Server, ServerDetail,
        overview::{self, Overview, Period, Span},
        search::{self, Found, Search},
        violations::{self, Recorded, ViolationQuery},
    },
    values::Nothing,
    web::parse_query,
};

pub fn overview(work: &mut Work, query: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(path = "overview.html")]
    struct Page {
        overview: Overview,
        days: i64,
        chart: Chart,
        total: Period,
        servers: Vec<Server>,
        violations: Vec<Recorded>,
    }
    if !work.actor.is_admin() {
        return requests(work, "");
    }
    let span: Span = parse_query(query)?;
    let (days, overview) = (span.days.unwrap_or(1).clamp(1, 30), overview::overview(work, span)?);
    let sum = |count: fn(&Period) -> i64| overview.periods.iter().map(count).sum();
    let page = Page {
        days,
        chart: Chart::of(&overview.periods, days),
        total: Period {
            blocked: sum(|period| period.blocked),
            reported: sum(|period| period.reported),
            gaps: sum(|period| period.gaps),
            ..Period::default()
        },
        servers: inventory::list(work, InventoryQuery { limit: Some(5), ..Default::default() })?
            .servers,
        violations: violations::list(
            work,
            ViolationQuery { limit: Some(5), ..Default::default() },
        )?
        .violations,
        overview,
    };
    Content::of("overview", "Overview", page)
}

pub fn signed_in(_: &mut Work, _: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(
        ext = "html",
        source = r#"<p data-resume>You are signed in. <a href="/">Go on</a></p>"#
    )]
    struct Page;
    Content::of("", "Signed in", Page)
}

pub fn ask(_: &mut Work, _: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(path = "ask.html")]
    struct Page;
    Content::of("requests", "Request access", Page)
}

pub fn requests(work: &mut Work, _: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(path = "requests.html")]
    struct Page {
        is_admin: bool,
        pending: Vec<(AccessRequest, Option<Server>)>,
        decided: Vec<AccessRequest>,
        policies: Vec<Choice>,
        calls: Vec<Waiting>,
        tools: Vec<Waiting>,
    }
    let is_admin = work.actor.is_admin();
    let (pending, mut decided): (Vec<_>, Vec<_>) = requests::list(work, RequestQuery::default())?
        .requests
        .into_iter()
        .partition(|request| is_admin && request.status == "pending");
    decided.truncate(100);
    let pending = pending
        .into_iter()
        .take(200)
        .map(|request| {
            Ok(inventory::find(work, &request.server_id).map(|server| (request, server))?)
        })
        .collect::<Outcome<_>>()?;
    let waiting = if is_admin { reviews::list(work, Nothing {})?.reviews } else { Vec::new() };
    let (calls, tools) = waiting.into_iter().partition(|review| review.kind == "call");
    let policies = choices(&work.release()?.definitions, None);
    Content::of(
        "requests",
        if is_admin { "Requests" } else { "Your requests" },
        Page { is_admin, pending, decided, policies, calls, tools },
    )
}

pub fn inventory(work: &mut Work, query: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(path = "inventory.html")]
    struct Page {
        q: String,
        inventory: Inventory,
    }
    let query: InventoryQuery = parse_query(query)?;
    Content::of(
        "inventory",
        "Inventory",
        Page { q: query.q.clone().unwrap_or_default(), inventory: inventory::list(work, query)? },
    )
}

pub fn server(work: &mut Work, query: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(path = "server.html")]
    struct Page {
        detail: ServerDetail,
        policies: Vec<Choice>,
    }
    let detail = inventory::get(work, parse_query(query)?)?;
    let target = mcpward_engine::fleet::Target::parse(&detail.server.canonical_server_url).ok();
    let title = detail.server.server_name.clone().unwrap_or_else(|| detail.server.place.clone());
    Content::of(
        "inventory",
        &title,
        Page { policies: choices(&work.release()?.definitions, target.as_ref()), detail },
    )
}

pub fn search(work: &mut Work, query: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(path = "search.html")]
    struct Page {
        q: String,
        found: Found,
    }
    let query: Search = parse_query(query)?;
    Content::of(
        "inventory",
        "Search",
        Page { q: query.q.clone(), found: search::search(work, query)? },
    )
}

pub fn hosts(work: &mut Work, query: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(path = "hosts.html")]
    struct Page {
        q: String,
        hosts: Hosts,
    }
    let query: HostQuery = parse_query(query)?;
    Content::of(
        "hosts",
        "Hosts",
        Page { q: query.q.clone().unwrap_or_default(), hosts: hosts::list(work, query)? },
    )
}

pub fn violations(work: &mut Work, query: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(path = "violations.html")]
    struct Page {
        violations: Vec<Recorded>,
    }
    Content::of(
        "violations",
        "Violations and gaps",
        Page { violations: violations::list(work, parse_query(query)?)?.violations },
    )
}

pub fn audit(work: &mut Work, query: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(path = "audit.html")]
    struct Page {
        log: AuditLog,
    }
    Content::of("audit", "Audit log", Page { log: audit::list(work, parse_query(query)?)? })
}

pub fn accounts(work: &mut Work, _: &str) -> Outcome<Content> {
    #[derive(Template)]
    #[template(path = "accounts.html")]
    struct Page {
        accounts: Vec<Account>,
    }
    Content::of(
        "accounts",
        "Accounts",
        Page { accounts: accounts::list(work, Nothing {})?.accounts },
    )
}
