-- A sighting is due at the fleet while its revision is past the one that was reported.
ALTER TABLE sightings ADD COLUMN revision INTEGER NOT NULL DEFAULT 1;
ALTER TABLE sightings ADD COLUMN reported INTEGER NOT NULL DEFAULT 0;
CREATE INDEX unreported ON sightings (id) WHERE revision > reported;

CREATE TRIGGER revise AFTER UPDATE OF profile, coverage, last_seen, calls ON sightings BEGIN
    UPDATE sightings SET revision = revision + 1 WHERE id = new.id;
END;

-- This host's place in a fleet. All agents that share the folder are that one host.
CREATE TABLE fleet (
    only INTEGER PRIMARY KEY CHECK (only = 1),
    credential TEXT NOT NULL,
    -- JSON. NULL until the server has answered.
    enrolled TEXT,
    -- The policy that it last put in force: the statement's counter, the statement, and the files.
    counter INTEGER NOT NULL DEFAULT 0,
    signed TEXT,
    files TEXT,
    -- Of the last event that was reported.
    sequence INTEGER NOT NULL DEFAULT 0
) STRICT;

-- Batches of JSON Lines that a sink has yet to take.
CREATE TABLE spool (
    id INTEGER PRIMARY KEY,
    sink TEXT NOT NULL,
    created INTEGER NOT NULL DEFAULT (unixepoch() * 1000000),
    tries INTEGER NOT NULL DEFAULT 0,
    -- When it was taken for delivery, and by which process.
    claimed INTEGER NOT NULL DEFAULT 0,
    claimant INTEGER,
    events INTEGER NOT NULL,
    lines TEXT NOT NULL
) STRICT;
CREATE INDEX spool_order ON spool (sink, tries, id);

CREATE TABLE spool_size (events INTEGER NOT NULL, bytes INTEGER NOT NULL) STRICT;
INSERT INTO spool_size VALUES (0, 0);
CREATE TRIGGER spooled AFTER INSERT ON spool BEGIN
    UPDATE spool_size SET events = events + new.events, bytes = bytes + octet_length(new.lines);
END;
CREATE TRIGGER respooled AFTER UPDATE OF lines ON spool BEGIN
    UPDATE spool_size SET events = events - old.events + new.events,
        bytes = bytes - octet_length(old.lines) + octet_length(new.lines);
END;
CREATE TRIGGER unspooled AFTER DELETE ON spool BEGIN
    UPDATE spool_size SET events = events - old.events, bytes = bytes - octet_length(old.lines);
END;

-- The two hash chains: 0 of the events of severity 9, and 1 of the rest.
CREATE TABLE chains (
    id INTEGER PRIMARY KEY,
    -- The events up to here are older than the chain.
    after INTEGER NOT NULL,
    -- What the oldest stored event follows, and the hash of the newest.
    start TEXT NOT NULL,
    head TEXT NOT NULL
) STRICT;
INSERT INTO chains SELECT value, (SELECT coalesce(max(sequence), 0) FROM events),
    '00000000000000000000000000000000', '00000000000000000000000000000000' FROM json_each('[0, 1]');
