# Servers for development and for `scripts/test --compose`, bound only to loopback. See docs/testing.md.
name: surebus

# The service `asb`: Microsoft's emulator if you have accepted its licence, or else the stand-in.
include:
  - scripts/servers/asb${ACCEPT_EULA:+-emulator}.yml

services:
  rabbitmq:
    image: ${SUREBUS_TEST_RABBITMQ_IMAGE:-rabbitmq:4.4}
    ports:
      - 127.0.0.1:${SUREBUS_TEST_RABBITMQ_PORT:-5672}:5672
    healthcheck:
      # The listener opens last, so it shows readiness. If rabbitmq-diagnostics ran as root during boot,
      # it could create the Erlang cookie first, and the broker could then not read the cookie.
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/5672"]
      interval: 2s
      start_period: 3m

  kafka:
    image: ${SUREBUS_TEST_KAFKA_IMAGE:-apache/kafka:4.2.2}
    # The broker connects to itself at its advertised address, so the host port and the container
    # port must be the same.
    ports:
      - 127.0.0.1:${SUREBUS_TEST_KAFKA_PORT:-9092}:${SUREBUS_TEST_KAFKA_PORT:-9092}
    volumes:
      - ./scripts/servers/kafka.properties:/mnt/shared/config/server.properties:ro
    environment:
      KAFKA_HEAP_OPTS: -Xmx512m
      KAFKA_LISTENERS: CLIENT://0.0.0.0:${SUREBUS_TEST_KAFKA_PORT:-9092},CONTROLLER://127.0.0.1:19093
      KAFKA_ADVERTISED_LISTENERS: CLIENT://127.0.0.1:${SUREBUS_TEST_KAFKA_PORT:-9092}
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:19093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/${SUREBUS_TEST_KAFKA_PORT:-9092}"]
      interval: 2s
      start_period: 3m

  postgres:
    image: ${SUREBUS_TEST_POSTGRES_IMAGE:-postgres:18}
    command: -c config_file=/etc/postgresql/postgresql.conf -c listen_addresses=*
    ports:
      - 127.0.0.1:${SUREBUS_TEST_POSTGRES_PORT:-5432}:5432
    volumes:
      - ./scripts/servers/postgresql.conf:/etc/postgresql/postgresql.conf:ro
    environment:
      POSTGRES_PASSWORD: postgres
    healthcheck:
      # This uses TCP, because the image's temporary server for set-up listens only on a Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      start_period: 3m
