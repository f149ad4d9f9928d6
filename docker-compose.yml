# Three ZooKeeper nodes, three servers, a client under load, and a dashboard at http://127.0.0.1:8080.
# docs/guides/compose.md walks through it.

x-build: &build
  context: .
  # Each is taken from the environment if it is set there.
  args: [DEBIAN_IMAGE, RUST_IMAGE, CARGO_PROFILE]

x-zookeeper: &zookeeper
  build: { <<: *build, target: zookeeper }

x-ensemble: &ensemble
  ZOOKEEPER_NODES: zk1 zk2 zk3

x-zklb: &zklb
  build: { <<: *build, target: zklb }
  environment:
    ZKLB_ZK: zk1,zk2,zk3
  read_only: true
  cap_drop: [ALL]
  # Longer than a server's drain timeout.
  stop_grace_period: 15s
  healthcheck:
    test: [CMD, probe, /readyz]
    interval: 2s
    timeout: 2s
    start_period: 60s
  depends_on:
    zk1: { condition: service_healthy }
    zk2: { condition: service_healthy }
    zk3: { condition: service_healthy }

services:
  zk1:
    <<: *zookeeper
    environment: { <<: *ensemble, ZOOKEEPER_ID: 1 }
    volumes: ["zk1:/data"]
  zk2:
    <<: *zookeeper
    environment: { <<: *ensemble, ZOOKEEPER_ID: 2 }
    volumes: ["zk2:/data"]
  zk3:
    <<: *zookeeper
    environment: { <<: *ensemble, ZOOKEEPER_ID: 3 }
    volumes: ["zk3:/data"]

  # Three services, so that each can be killed by name; `--scale server-a=4` adds more. They listen
  # on every address, so that they go on working if Docker gives them a new one.
  server-a:
    <<: *zklb
    command: work-server --zone a --bind 0.0.0.0 --admin 0.0.0.0:9090
  server-b:
    <<: *zklb
    command: work-server --zone b --bind 0.0.0.0 --admin 0.0.0.0:9090
  server-c:
    <<: *zklb
    command: work-server --zone c --bind 0.0.0.0 --admin 0.0.0.0:9090

  client:
    <<: *zklb
    command: client-runner --sessions 60 --rate 5 --heartbeat 500ms --admin 0.0.0.0:9090
    depends_on:
      server-a: { condition: service_healthy }
      server-b: { condition: service_healthy }
      server-c: { condition: service_healthy }

  dashboard:
    <<: *zklb
    command: zklb dashboard --listen 0.0.0.0:9090
    ports: ["127.0.0.1:${DASHBOARD_PORT:-8080}:9090"]

volumes:
  zk1:
  zk2:
  zk3:
