-- How often a server was reached without its messages being seen.
ALTER TABLE sightings ADD COLUMN connections INTEGER NOT NULL DEFAULT 0;

-- One version of an MCP client program, as one user runs it.
CREATE TABLE clients (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL UNIQUE,
    uid INTEGER NOT NULL,
    profile TEXT NOT NULL,
    coverage TEXT NOT NULL,
    first_seen INTEGER NOT NULL,
    last_seen INTEGER NOT NULL
) STRICT;

-- The hosts that its TLS reached unread.
CREATE TABLE client_hosts (
    client INTEGER NOT NULL REFERENCES clients ON DELETE CASCADE,
    host TEXT NOT NULL,
    -- Why, in JSON.
    unread TEXT NOT NULL,
    is_server INTEGER NOT NULL,
    connections INTEGER NOT NULL,
    last_seen INTEGER NOT NULL,
    -- The client has rejected the agent's certificate, and is not shown one again until then.
    spared_until INTEGER,
    PRIMARY KEY (client, host)
) STRICT, WITHOUT ROWID;
