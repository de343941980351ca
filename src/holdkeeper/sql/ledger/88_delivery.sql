-- The delivery of events by webhook. The ledger only inserts events, so nothing here can make one of its calls wait.

-- Has a row while the webhook is in use: until no daemon has had its URL for as long as an event is tried.
-- The limit tells the planner that there is at most one.
CREATE OR REPLACE VIEW holdkeeper.webhook_in_use AS
SELECT seen_at FROM holdkeeper.webhook WHERE seen_at > (SELECT holdkeeper.clock()) - interval '72 hours' LIMIT 1;

CREATE OR REPLACE VIEW holdkeeper.events AS
SELECT seq, id, at, type, tenant_id AS tenant, data, shown.delivery, attempts, last_attempt_at,
       CASE WHEN shown.delivery = 'pending' THEN greatest(next_attempt_at, at) END AS next_attempt_at, last_error
FROM holdkeeper.event, LATERAL (
    SELECT CASE WHEN delivery <> 'pending' OR EXISTS (SELECT FROM holdkeeper.webhook_in_use) THEN delivery
                ELSE 'unsent' END) shown(delivery);

-- Records that a daemon has the URL. When the webhook comes into use, the events over an hour old are first set aside,
-- some at each call, so that they do not flood the receiver. Returns false until that is done.
CREATE OR REPLACE FUNCTION holdkeeper.note_webhook(moment timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    last_seen_at CONSTANT timestamptz := (SELECT seen_at FROM holdkeeper.webhook_in_use);
BEGIN
    IF last_seen_at IS NULL THEN
        UPDATE holdkeeper.event SET delivery = CASE WHEN attempts = 0 THEN 'unsent' ELSE 'failed' END
        WHERE delivery = 'pending' AND seq = ANY (ARRAY(
            SELECT seq FROM holdkeeper.event WHERE delivery = 'pending' AND at < moment - interval '1 hour'
            ORDER BY next_attempt_at, seq LIMIT 10000 FOR UPDATE));
        IF FOUND THEN
            RETURN false;
        END IF;
    END IF;
    IF last_seen_at IS NULL OR last_seen_at NOT BETWEEN moment - interval '2 s' AND moment + interval '2 s' THEN
        INSERT INTO holdkeeper.webhook (seen_at) VALUES (moment)
        ON CONFLICT (is_only_row) DO UPDATE SET seen_at = excluded.seen_at;
    END IF;
    RETURN true;
END $$;

-- Takes up to `most` events that are due, new ones first. Each comes back `pending`, for this caller alone to send
-- within `claim_seconds`, or `failed` if its three days are over.
-- The commit is durable and the log is sequential, so no crash or failover can undo an event that has been sent.
CREATE OR REPLACE FUNCTION holdkeeper.claim_events(most integer, with_retries boolean, claim_seconds double precision)
RETURNS SETOF holdkeeper.event LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
DECLARE
    moment CONSTANT timestamptz := holdkeeper.clock();
    due_by CONSTANT timestamptz := CASE WHEN with_retries THEN moment ELSE '-infinity' END;
    -- A claim covers a request that takes real time, so it must not follow a clock that a test has stopped or moved.
    real_time CONSTANT timestamptz := clock_timestamp();
    due bigint[];
BEGIN
    PERFORM holdkeeper.commit_durably();
    IF NOT holdkeeper.note_webhook(moment) THEN
        RETURN;
    END IF;
    due := ARRAY(
        SELECT seq FROM holdkeeper.event
        WHERE delivery = 'pending' AND next_attempt_at <= due_by AND coalesce(claimed_until < real_time, true)
        ORDER BY next_attempt_at, seq LIMIT most FOR UPDATE SKIP LOCKED);
    RETURN QUERY
        UPDATE holdkeeper.event SET delivery = 'failed', claimed_until = NULL
        WHERE seq = ANY (due) AND at < moment - interval '72 hours' RETURNING *;
    RETURN QUERY
        UPDATE holdkeeper.event
        SET attempts = attempts + 1, last_attempt_at = moment,
            claimed_until = real_time + claim_seconds * interval '1 s'
        WHERE seq = ANY (due) AND at >= moment - interval '72 hours' RETURNING *;
END $$;

-- Records how attempts ended; one with no error delivered its event. Safe to repeat. A failure counts only while its
-- attempt is the event's latest. The pause doubles from 2 s to an hour, less up to a quarter to spread retries. It is
-- at least the seconds that the receiver asked to wait, up to that hour.
CREATE OR REPLACE FUNCTION holdkeeper.finish_attempts(
    seqs bigint[], numbers integer[], errors text[], asked_waits double precision[] DEFAULT NULL
) RETURNS void LANGUAGE sql SET lock_timeout = '2s' AS $$
    UPDATE holdkeeper.event SET
        delivery = CASE WHEN ended.error IS NULL THEN 'delivered' ELSE delivery END,
        next_attempt_at = holdkeeper.clock() + interval '1 s' * least(
            greatest(least(2 ^ least(attempts, 12), 3600) * (1 - random() / 4), ended.asked_wait), 3600),
        claimed_until = NULL,
        last_error = ended.error
    FROM unnest(seqs, numbers, errors, asked_waits) ended(seq, number, error, asked_wait)
    WHERE event.seq = ended.seq AND delivery <> 'delivered'
      AND (ended.error IS NULL OR attempts = ended.number AND claimed_until IS NOT NULL)
$$;

-- Makes every failing event due. A daemon calls it at its start, which often follows a correction of the URL or secret.
CREATE OR REPLACE FUNCTION holdkeeper.retry_events() RETURNS void
LANGUAGE sql SET lock_timeout = '2s' AS $$
    UPDATE holdkeeper.event SET next_attempt_at = holdkeeper.clock()
    WHERE seq = ANY (ARRAY(
        SELECT seq FROM holdkeeper.event WHERE delivery = 'pending' AND next_attempt_at > (SELECT holdkeeper.clock())
        FOR UPDATE SKIP LOCKED))
$$;
