<!-- The account for Grafana and for people. It can read the database and nothing else. -->
<clickhouse>
    <profiles>
        <reader>
            <!-- Not 1: clients such as Grafana's plugin send settings with every query. -->
            <readonly>2</readonly>
            <max_execution_time>60</max_execution_time>
            <max_memory_usage>4000000000</max_memory_usage>
            <max_concurrent_queries_for_user>64</max_concurrent_queries_for_user>
            <!-- It may lower its limits. It may not raise them, or set 0, which means none. -->
            <constraints>
                <!-- Grafana's driver asks for 5 s more than its own timeout of 60 s. -->
                <max_execution_time><min>1</min><max>65</max></max_execution_time>
                <max_memory_usage><min>1</min><max>4000000000</max></max_memory_usage>
                <max_concurrent_queries_for_user><const/></max_concurrent_queries_for_user>
                <max_untracked_memory><const/></max_untracked_memory>
            </constraints>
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
