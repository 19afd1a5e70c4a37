-- Times are microseconds since 1970. All text is masked first, but for what an approver is shown.

CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;

-- One server, as one user's client reaches it.
CREATE TABLE sightings (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL UNIQUE,
    server TEXT NOT NULL,
    uid INTEGER,
    profile TEXT NOT NULL,
    coverage TEXT NOT NULL,
    first_seen INTEGER NOT NULL,
    last_seen INTEGER NOT NULL,
    calls INTEGER NOT NULL DEFAULT 0
) STRICT;

-- How often each tool, resource and prompt was asked for.
CREATE TABLE uses (
    sighting INTEGER NOT NULL REFERENCES sightings ON DELETE CASCADE,
    method TEXT NOT NULL,
    target TEXT NOT NULL,
    calls INTEGER NOT NULL,
    last_seen INTEGER NOT NULL,
    PRIMARY KEY (sighting, method, target)
) STRICT, WITHOUT ROWID;

-- The attributes that the events of one session share.
CREATE TABLE sessions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    server TEXT NOT NULL,
    uid INTEGER,
    user TEXT,
    package TEXT,
    version TEXT,
    attributes TEXT NOT NULL
) STRICT;

CREATE TABLE events (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    time INTEGER NOT NULL,
    id INTEGER NOT NULL,
    severity INTEGER NOT NULL,
    session INTEGER,
    tool TEXT,
    name TEXT NOT NULL,
    -- NULL where it is the event's name.
    body TEXT,
    attributes TEXT NOT NULL
) STRICT;
CREATE INDEX warnings ON events (sequence) WHERE severity > 9;

-- Only under --record-content.
CREATE TABLE contents (
    call INTEGER PRIMARY KEY,
    time INTEGER NOT NULL,
    sighting TEXT NOT NULL,
    was_masked INTEGER NOT NULL,
    request TEXT NOT NULL,
    answer TEXT
) STRICT;

CREATE TABLE pins (
    server TEXT NOT NULL,
    -- -1 behind the gateway.
    uid INTEGER NOT NULL,
    tool TEXT NOT NULL,
    pinned TEXT NOT NULL,
    offered TEXT,
    pinned_at INTEGER NOT NULL,
    changed_at INTEGER,
    -- Rises with each change to any row, which is how a running agent notices.
    generation INTEGER NOT NULL,
    PRIMARY KEY (server, uid, tool)
) STRICT;
CREATE INDEX generations ON pins (generation);

CREATE TABLE approvals (
    id TEXT PRIMARY KEY,
    -- A digest of the caller, the server, the tool and the arguments.
    binding TEXT NOT NULL,
    caller TEXT NOT NULL,
    -- The caller's, where the kernel vouches for it.
    uid INTEGER,
    -- What an approver is shown. Its arguments are as the server would get them, and not masked.
    request TEXT NOT NULL,
    -- pending, approved, denied, used or cancelled
    state TEXT NOT NULL,
    -- The caller has not had the outcome yet.
    is_open INTEGER NOT NULL,
    requested INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    decided INTEGER,
    approver TEXT,
    -- No event tells of the decision yet.
    is_news INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE INDEX open_approvals ON approvals (binding) WHERE is_open;
CREATE INDEX new_decisions ON approvals (decided) WHERE is_news;
