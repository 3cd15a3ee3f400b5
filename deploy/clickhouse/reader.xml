<!-- The account for Grafana and for people. It can read the database and nothing else. -->
<clickhouse>
    <profiles>
        <reader>
            <!-- Not 1: Grafana's plugin sets max_execution_time on every query. -->
            <readonly>2</readonly>
            <max_execution_time>60</max_execution_time>
        </reader>
    </profiles>
    <users>
        <reader>
            <password from_env="READER_PASSWORD"/>
            <networks>
                <ip>::/0</ip>
            </networks>
            <profile>reader</profile>
            <quota>default</quota>
            <grants>
                <query>GRANT SELECT ON hoplens.*</query>
            </grants>
        </reader>
    </users>
</clickhouse>
