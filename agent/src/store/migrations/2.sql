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
