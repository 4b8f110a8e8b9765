# Microsoft's Service Bus emulator. Part of docker-compose.yml, when ACCEPT_EULA is set.
# This has never run with Microsoft's images.
services:
  asb-sql:
    image: &sql-image mcr.microsoft.com/mssql/server:2022-latest
    environment: &sql
      ACCEPT_EULA: ${ACCEPT_EULA:?}
      MSSQL_SA_PASSWORD: Only-for-tests-1

  asb-emulator:
    image: ${SUREBUS_TEST_ASB_IMAGE:-mcr.microsoft.com/azure-messaging/servicebus-emulator:2.0.1}
    depends_on: [asb-sql]
    volumes:
      - ./asb-emulator.json:/ServiceBus_Emulator/ConfigFiles/Config.json:ro
    environment:
      <<: *sql
      SQL_SERVER: asb-sql
    ports:
      - 127.0.0.1:${SUREBUS_TEST_ASB_PORT:-5673}:5672
      - 127.0.0.1:${SUREBUS_TEST_ASB_HTTP_PORT:-5300}:5300

  # Runs the emulator's health check, because the emulator's image has no shell.
  asb:
    image: *sql-image
    depends_on: [asb-emulator]
    entrypoint: sleep infinity
    init: true
    healthcheck:
      test:
        - CMD
        - bash
        - -c
        - >-
          exec 3<>/dev/tcp/asb-emulator/5300 &&
          printf 'GET /health HTTP/1.0\r\n\r\n' >&3 && head -1 <&3 | grep -q ' 200 '
      interval: 2s
      start_period: 5m
