CREATE TABLE IF NOT EXISTS jobs (
    id          integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer    text NOT NULL,
    frames      integer NOT NULL CHECK (frames > 0),
    frames_done integer NOT NULL DEFAULT 0,
    state       text NOT NULL DEFAULT 'queued' CHECK (state IN ('queued', 'started', 'done')),
    hold_id     uuid UNIQUE
);
