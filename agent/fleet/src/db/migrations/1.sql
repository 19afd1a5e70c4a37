-- This is both SQLite and PostgreSQL. Times are microseconds since 1970.

CREATE TABLE secrets (name TEXT PRIMARY KEY, value TEXT NOT NULL);

-- It rises with each change that hosts must hear of. Whoever makes one holds this row's lock.
INSERT INTO counters VALUES ('generation', 1);

-- All of the fleet's policy, once for each change.
CREATE TABLE releases (
    version BIGINT PRIMARY KEY,
    -- What a rollback goes to.
    parent BIGINT,
    generation BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    actor TEXT NOT NULL,
    summary TEXT NOT NULL,
    definitions TEXT NOT NULL
);

CREATE TABLE hosts (
    id TEXT PRIMARY KEY,
    -- Its SHA-256.
    credential TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    -- JSON lists: from the host's command line, and from an admin.
    own_labels TEXT NOT NULL,
    labels TEXT NOT NULL DEFAULT '[]',
    agent TEXT NOT NULL,
    mode TEXT NOT NULL DEFAULT 'observing',
    version BIGINT NOT NULL DEFAULT 0,
    error TEXT,
    enrolled_at BIGINT NOT NULL,
    last_contact BIGINT NOT NULL,
    revoked_at BIGINT,
    -- Of the last change that is for this host alone.
    generation BIGINT NOT NULL DEFAULT 0,
    -- Of its last violation on record.
    sequence BIGINT NOT NULL DEFAULT 0,
    sightings BIGINT NOT NULL DEFAULT 0,
    gaps BIGINT NOT NULL DEFAULT 0,
    last_gap BIGINT
);
CREATE INDEX changed_hosts ON hosts (generation);

-- The inventory. Its counts are sums over `sightings`.
CREATE TABLE servers (
    id TEXT PRIMARY KEY,
    target TEXT NOT NULL,
    name TEXT,
    -- Its URL or command line.
    place TEXT NOT NULL,
    -- The three above, in lower case.
    words TEXT NOT NULL,
    first_seen BIGINT NOT NULL,
    last_seen BIGINT NOT NULL,
    last_called BIGINT NOT NULL DEFAULT 0,
    calls BIGINT NOT NULL DEFAULT 0,
    hosts BIGINT NOT NULL DEFAULT 0,
    users BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX servers_by_use ON servers (calls, id);

-- One server, as one user's client on one host reaches it.
CREATE TABLE sightings (
    host TEXT NOT NULL,
    -- Its row on the host, which can come to be another server when a file changes.
    source BIGINT NOT NULL,
    server TEXT NOT NULL,
    revision BIGINT NOT NULL,
    -- The server's id on the host.
    local_id TEXT NOT NULL,
    -- -1 behind a gateway.
    uid BIGINT NOT NULL,
    person TEXT NOT NULL,
    package_version TEXT,
    coverage TEXT NOT NULL,
    reason TEXT NOT NULL,
    first_seen BIGINT NOT NULL,
    last_seen BIGINT NOT NULL,
    calls BIGINT NOT NULL,
    -- JSON: the calls of each tool.
    tools TEXT NOT NULL,
    profile TEXT NOT NULL,
    PRIMARY KEY (host, source, server)
);
CREATE INDEX sightings_by_server ON sightings (server, last_seen);
CREATE INDEX sightings_by_local_id ON sightings (host, local_id);
CREATE INDEX sightings_by_age ON sightings (last_seen);

-- A server's sightings and calls by `host`, `user`, `tool` and `coverage`.
CREATE TABLE tallies (
    server TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    sightings BIGINT NOT NULL,
    calls BIGINT NOT NULL,
    PRIMARY KEY (server, kind, name)
);
CREATE INDEX tallies_by_use ON tallies (server, kind, calls);

CREATE TABLE violations (
    host TEXT NOT NULL,
    sequence BIGINT NOT NULL,
    time BIGINT NOT NULL,
    -- blocked, reported or gap
    kind TEXT NOT NULL,
    local_id TEXT,
    person TEXT,
    rule TEXT NOT NULL,
    tool TEXT,
    reason TEXT NOT NULL,
    PRIMARY KEY (host, sequence)
);
CREATE INDEX violations_by_time ON violations (time);

CREATE TABLE trend (hour BIGINT NOT NULL, kind TEXT NOT NULL, total BIGINT NOT NULL, PRIMARY KEY (hour, kind));

CREATE TABLE requests (
    id TEXT PRIMARY KEY,
    policy_id TEXT NOT NULL,
    server_id TEXT NOT NULL,
    target TEXT NOT NULL,
    host TEXT NOT NULL,
    -- The user who was blocked, and the account that asked.
    person TEXT NOT NULL,
    account TEXT NOT NULL,
    requester TEXT NOT NULL,
    note TEXT NOT NULL,
    -- pending, approved, denied or revoked
    status TEXT NOT NULL,
    -- JSON: the policies that its approval changed.
    policy_ids TEXT NOT NULL DEFAULT '[]',
    created_at BIGINT NOT NULL,
    decided_at BIGINT,
    decided_by TEXT
);
CREATE INDEX requests_by_server ON requests (server_id, status);
CREATE INDEX requests_by_status ON requests (status, created_at);

-- Held calls and changed tools, for as long as their host has them.
CREATE TABLE reviews (
    host TEXT NOT NULL,
    -- JSON: what the host knows it by.
    subject TEXT NOT NULL,
    -- Rows that one decision answers.
    id TEXT NOT NULL,
    -- call or tool
    kind TEXT NOT NULL,
    server_id TEXT,
    person TEXT NOT NULL,
    tool TEXT NOT NULL,
    why TEXT NOT NULL,
    text TEXT NOT NULL,
    time BIGINT NOT NULL,
    expires BIGINT,
    -- approve or deny
    decision TEXT,
    decided_by TEXT,
    PRIMARY KEY (host, subject)
);
CREATE INDEX reviews_by_id ON reviews (id);

CREATE TABLE accepted_tools (id TEXT PRIMARY KEY, decided_by TEXT NOT NULL);

CREATE TABLE accounts (
    -- Its kind, a colon, and its name or its OIDC subject.
    id TEXT PRIMARY KEY,
    -- key, local or oidc
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    -- admin or member
    role TEXT NOT NULL,
    -- A key's SHA-256, or a password's Argon2 hash.
    secret TEXT,
    failures BIGINT NOT NULL DEFAULT 0,
    last_attempt BIGINT NOT NULL DEFAULT 0,
    created_at BIGINT NOT NULL
);
CREATE INDEX accounts_by_secret ON accounts (secret);

CREATE TABLE sessions (
    -- The SHA-256 of its cookie.
    id TEXT PRIMARY KEY,
    account TEXT NOT NULL,
    expires BIGINT NOT NULL
);

CREATE TABLE audit (
    id TEXT PRIMARY KEY,
    time BIGINT NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    summary TEXT NOT NULL
);
CREATE INDEX audit_by_time ON audit (time);
