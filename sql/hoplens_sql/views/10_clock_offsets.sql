-- How far one tap's clock is ahead of another's, from the traffic that both saw. The way in and the way out
-- are taken to be equally long, so an estimate is off by at most half the round trip between the taps.
CREATE OR REPLACE VIEW hoplens.clock_offsets
(
    `time` DateTime64(9, 'UTC') COMMENT 'Start of the minute',
    `tap` String COMMENT 'The tap whose clock is measured',
    `reference_tap` String COMMENT 'The tap that it is measured against',
    `offset_ms` Nullable(Float64) COMMENT 'How far it is ahead, as a median [ms]',
    `error_bound_ms` Nullable(Float64) COMMENT 'The most that this can be off [ms]',
    `matches` UInt64 COMMENT 'Requests and storage operations behind it'
)
AS SELECT
    toDateTime64(toStartOfMinute(start), 9, 'UTC') AS time,
    measured AS tap,
    reference AS reference_tap,
    median(clock_offset_ms) AS offset_ms,
    median(between_ms) / 2 AS error_bound_ms,
    count() AS matches
FROM
(
    SELECT start, taps[2] AS measured, taps[1] AS reference, clock_offset_ms, switch_ms AS between_ms
    FROM hoplens.requests
    UNION ALL
    SELECT start, assumeNotNull(far_tap), tap, clock_offset_ms, greatest(latency_ms - server_ms, 0)
    FROM hoplens.storage_ops
) AS matched
WHERE clock_offset_ms IS NOT NULL
GROUP BY time, measured, reference;
