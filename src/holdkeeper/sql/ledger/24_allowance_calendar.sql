-- When an allowance renews: on the anniversaries of its start, by its budget's calendar. Nothing here writes.

-- Counted from the anchor each time, so that 31 January leads to 28 February and then to 31 March.
CREATE OR REPLACE FUNCTION holdkeeper.anniversary(account holdkeeper.credit_account, number integer) RETURNS timestamp
LANGUAGE sql STABLE AS $$ SELECT account.anchor + number * ('1 ' || account.anchor_every)::interval $$;

-- The number of the last anniversary that is not after `at`, or 0.
CREATE OR REPLACE FUNCTION holdkeeper.last_anniversary(account holdkeeper.credit_account, at timestamptz)
RETURNS integer LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- No period is longer than this, so the search starts at or before the answer.
    number integer := greatest(((at AT TIME ZONE account.timezone)::date - account.anchor::date) / CASE
        account.anchor_every WHEN 'day' THEN 1 WHEN 'week' THEN 7 WHEN 'month' THEN 31 ELSE 366 END - 1, 0);
BEGIN
    WHILE holdkeeper.anniversary(account, number + 1) AT TIME ZONE account.timezone <= at LOOP
        number := number + 1;
    END LOOP;
    RETURN number;
END $$;

-- The account with an allowance that has granted nothing yet. If `start` has passed, the running period is due at once.
CREATE OR REPLACE FUNCTION holdkeeper.with_start(
    INOUT account holdkeeper.credit_account, start timestamptz, at timestamptz
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    account.starts_at := start;
    account.anchor := start AT TIME ZONE account.timezone;
    account.anchor_every := account.allowance ->> 'every';
    account.renewal := holdkeeper.last_anniversary(account, at);
    account.renews_at := CASE WHEN account.allowance IS NOT NULL THEN greatest(start, at) END;
END $$;

-- Whether an allowance that has begun would renew as it does if it had this `start`. One after its next renewal would
-- mean a pause.
CREATE OR REPLACE FUNCTION holdkeeper.is_on_schedule(account holdkeeper.credit_account, start timestamptz)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT start IS NULL OR start <= account.renews_at AND start IN (
        account.starts_at, account.renews_at,
        holdkeeper.anniversary(account, holdkeeper.last_anniversary(account, start)) AT TIME ZONE account.timezone)
$$;

-- The account after the renewals that are due by `at`. `times` has each of them, and then the next, if there is one.
CREATE OR REPLACE FUNCTION holdkeeper.renewals(
    INOUT account holdkeeper.credit_account, at timestamptz, OUT times timestamptz[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    next_at timestamptz;
BEGIN
    times := array_remove(ARRAY[account.renews_at], NULL);
    IF account.renews_at <= at AND account.allowance IS NULL THEN
        account.renews_at := NULL;
    ELSIF account.renews_at <= at AND account.allowance ->> 'every' <> account.anchor_every THEN
        account.anchor := holdkeeper.anniversary(account, account.renewal);
        account.anchor_every := account.allowance ->> 'every';
        account.renewal := 0;
    END IF;
    WHILE account.renews_at <= at LOOP
        account.renewal := account.renewal + 1;
        next_at := holdkeeper.anniversary(account, account.renewal) AT TIME ZONE account.timezone;
        CONTINUE WHEN next_at <= account.renews_at;  -- a change of zone can skip a day
        account.renews_at := next_at;
        times := array_append(times, next_at);
    END LOOP;
END $$;

-- A stopped allowance has no next renewal, though its credit lapses at that time.
CREATE OR REPLACE FUNCTION holdkeeper.next_renewal(account holdkeeper.credit_account) RETURNS timestamptz
LANGUAGE sql IMMUTABLE AS $$ SELECT CASE WHEN account.allowance IS NOT NULL THEN account.renews_at END $$;
