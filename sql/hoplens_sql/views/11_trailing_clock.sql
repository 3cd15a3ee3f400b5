-- A default range ends at the newest row. If that came from a clock that runs ahead, the range must reach back to
-- the other machines' rows. Machines that merely stopped reporting do not count: their rows were stored earlier too.
CREATE OR REPLACE VIEW hoplens.trailing_clock
(
    `time` DateTime64(9, 'UTC') COMMENT 'The newest row of the other taps or nodes; the year 2200 if none runs ahead'
)
AS SELECT ifNull(minOrNull(trailing), toDateTime64('2200-01-01', 9, 'UTC')) AS time
FROM
(
    SELECT min(newest) AS trailing
    FROM
    (
        SELECT clock, max(time) AS newest, argMax(ingested, time) AS stored
        FROM
        (
            SELECT 'tap' AS clock, toString(tap) AS machine, time, ingested FROM
                (SELECT tap, time, ingested FROM hoplens.captures_data ORDER BY time DESC LIMIT 1 BY tap LIMIT 2) AS captures
            UNION ALL
            SELECT 'node' AS clock, toString(node) AS machine, time, ingested FROM
                (SELECT node, time, ingested FROM hoplens.gpu_samples_data ORDER BY time DESC LIMIT 1 BY node LIMIT 2) AS gpu_samples
            UNION ALL
            SELECT 'node' AS clock, toString(node) AS machine, time, ingested FROM
                (SELECT node, time, ingested FROM hoplens.gpu_events_data ORDER BY time DESC LIMIT 1 BY node LIMIT 2) AS gpu_events
            UNION ALL
            SELECT 'node' AS clock, toString(node) AS machine, time, ingested FROM
                (SELECT node, time, ingested FROM hoplens.host_samples_data ORDER BY time DESC LIMIT 1 BY node LIMIT 2) AS host_samples
            UNION ALL
            SELECT 'node' AS clock, toString(node) AS machine, time, ingested FROM
                (SELECT node, time, ingested FROM hoplens.engine_samples_data ORDER BY time DESC LIMIT 1 BY node LIMIT 2) AS engine_samples
            UNION ALL
            SELECT 'node' AS clock, toString(node) AS machine, time, ingested FROM
                (SELECT node, time, ingested FROM hoplens.rnic_samples_data ORDER BY time DESC LIMIT 1 BY node LIMIT 2) AS rnic_samples
            UNION ALL
            SELECT 'node' AS clock, toString(node) AS machine, time, ingested FROM
                (SELECT node, time, ingested FROM hoplens.storage_samples_data ORDER BY time DESC LIMIT 1 BY node LIMIT 2) AS storage_samples
        ) AS latest
        GROUP BY clock, machine
        ORDER BY newest DESC
        LIMIT 2 BY clock
    ) AS leaders
    GROUP BY clock
    HAVING dateDiff('s', trailing, max(newest)) - dateDiff('s', argMin(stored, newest), argMax(stored, newest)) > 600
) AS skewed
COMMENT 'One row: how far back a range must reach when one clock is over ten minutes ahead of all others.';
