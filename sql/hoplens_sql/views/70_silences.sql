-- A later silence with the same names ends the one before it.
CREATE OR REPLACE VIEW hoplens.incident_silences
(
    `start` DateTime64(9, 'UTC') COMMENT 'When it was given',
    `end` DateTime64(9, 'UTC') COMMENT 'When it ends, or was replaced',
    `covers` String COMMENT 'The incident, replica, node, model or service, in words',
    `who` String COMMENT 'Who gave it',
    `why` String COMMENT 'Their reason'
)
AS SELECT * FROM
(
    SELECT
        time AS start,
        least(ifNull(until, time), leadInFrame(time, 1, toDateTime64('2200-01-01', 9, 'UTC'))
            OVER (PARTITION BY covers ORDER BY time ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING)) AS end,
        arrayStringConcat(['incident ' || toString(incident_id), 'replica ' || replica, 'node ' || node,
            'model ' || model, 'service ' || service], ' and ') AS covers,
        who,
        why
    FROM hoplens.incident_controls
    WHERE action = 'silence'
) AS given
WHERE end > start
COMMENT 'The span of one silence.';
