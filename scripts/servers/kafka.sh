# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # scripts/brokers documents the shared variables

version=4.2.2
image=apache/kafka:$version
ready_line='Kafka Server started'
port_names=(client controller)

print_dependency() {
    echo "<dependency><groupId>$1</groupId><artifactId>$2</artifactId><version>$3</version></dependency>"
}

server_install() {
    require_program java "it runs Kafka; install Java 25"
    [[ ! -d $prefix/$version ]] || return 0
    require_program mvn "it installs Kafka; install Maven from your package manager"
    log_message "installing kafka $version"
    rm -rf "$prefix/partial"
    mkdir -p "$prefix"
    cat >"$prefix/pom.xml" <<POM
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>surebus</groupId><artifactId>kafka</artifactId><version>0</version>
  <dependencies>
    $(print_dependency org.apache.kafka kafka_2.13 "$version")
    $(print_dependency org.apache.kafka kafka-tools "$version")
    $(print_dependency org.slf4j slf4j-simple 1.7.36)
  </dependencies>
</project>
POM
    mvn --batch-mode --quiet --file "$prefix/pom.xml" \
        org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies \
        -DoutputDirectory="$prefix/partial" -DexcludeArtifactIds=log4j-slf4j-impl
    mv "$prefix/partial" "$prefix/$version"
}

server_configure() {
    cat "$root/scripts/servers/kafka.properties" - >"$dir/config/server.properties" <<PROPERTIES
listeners=CLIENT://127.0.0.1:$(get_port client),CONTROLLER://127.0.0.1:$(get_port controller)
controller.quorum.voters=1@127.0.0.1:$(get_port controller)
log.dirs=$dir/data
PROPERTIES
}

server_start() {
    local properties=$dir/config/server.properties
    # Compile a test's plugins, such as a topic policy.
    local sources=("$dir"/config/*.java)
    ((${#sources[@]} == 0)) ||
        javac -proc:none -Xlint:all,-path -Werror -cp "$prefix/$version/*" -d "$dir/plugins" "${sources[@]}"
    [[ -f $dir/data/meta.properties ]] ||
        server_ctl kafka.tools.StorageTool format --config "$properties" \
            --cluster-id c3VyZWJ1cy10ZXN0LWthZg >/dev/null
    touch "$dir/config/jvm.options"
    spawn_process server java -Xmx512m "@$dir/config/jvm.options" -cp "$prefix/$version/*:$dir/plugins" kafka.Kafka "$properties"
}

server_url() { echo "kafka://127.0.0.1:$1"; }

# server_ctl CLASS ARG…: takes the same arguments as kafka-run-class.sh.
server_ctl() {
    java -Xmx256m -XX:TieredStopAtLevel=1 -Dorg.slf4j.simpleLogger.defaultLogLevel=warn \
        -cp "$prefix/$version/*:$dir/plugins" "$@"
}
