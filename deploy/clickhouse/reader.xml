<!-- The account for Grafana and for people. It can read the database and nothing else. -->
<clickhouse>
    <users>
        <reader>
            <password from_env="READER_PASSWORD"/>
            <networks>
                <ip>::/0</ip>
            </networks>
            <profile>default</profile>
            <quota>default</quota>
            <grants>
                <query>GRANT SELECT ON hoplens.*</query>
            </grants>
        </reader>
    </users>
</clickhouse>
