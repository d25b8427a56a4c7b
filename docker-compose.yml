# Skerry on one Linux machine, with each service in a container. docs/deploy.md explains it.
#
#   deploy/compose/init
#   docker compose up --wait
name: skerry

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

x-health: &health
  interval: 30s
  start_period: 10m
  start_interval: 2s

x-settings: &settings
  SKERRY_CLUSTER_SECRETS: /etc/skerry/cluster
  SKERRY_CONTROLLER_ADDRESS: controller:7421
  SKERRY_CREDENTIAL_ADDRESS: credential:7423
  SKERRY_METRICS_LISTEN: 0.0.0.0:7430
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4318/v1/traces

x-skerry: &skerry
  <<: *confined
  image: ${IMAGE:-localhost/skerry}
  pull_policy: never
  env_file: [{path: deploy/compose/settings.env, required: false}]

x-control: &control
  <<: *skerry
  tmpfs: ["/run:mode=1777", "/var/lib/skerry:mode=1777"]
  networks: [default, storage]
  depends_on: {postgres: {condition: service_healthy}}

x-control-settings: &control-settings
  <<: *settings
  SKERRY_DATABASE_URL: postgresql://skerry@postgres/skerry
  PGPASSWORD: ${POSTGRES_PASSWORD:?run deploy/compose/init}

x-node-settings: &node-settings
  <<: *settings
  # Cgroups are named after this path, so it is the same in the containers as on the machine.
  SKERRY_HOME: ${NODE_HOME:-/var/lib/skerry-node}
  SKERRY_NODE_NAME: compose
  SKERRY_VMM: ${SKERRY_VMM:-auto}
  SKERRY_DATAPLANE_LISTEN: 0.0.0.0:7422
  SKERRY_DATAPLANE_ADVERTISE: dataplane:7422

x-node: &node
  <<: *skerry
  user: "0:0"
  environment: *node-settings
  depends_on: {node: {condition: service_healthy}}

# Mounts made under a shared one reach the machine, and so outlast the container that made them.
x-mounts:
  - &sockets /run/skerry-node:/run:rslave
  - &namespaces /run/skerry-node:/run:rshared
  - &pool ${NODE_HOME:-/var/lib/skerry-node}:${NODE_HOME:-/var/lib/skerry-node}:rshared
  - &cgroups /sys/fs/cgroup:/sys/fs/cgroup

services:
  api:
    <<: *control
    command: [serve, api]
    environment:
      <<: *control-settings
      SKERRY_API_LISTEN: 0.0.0.0:7420
    secrets:
      - {source: api-token, target: /etc/skerry/cluster/api-token}
      - {source: api-key, target: /etc/skerry/cluster/api-key}
    ports: ["127.0.0.1:7420:7420", "127.0.0.1:7424:7424", "127.0.0.1:7425:7425"]
    healthcheck: {<<: *health, test: [CMD, curl, -fsS, "http://127.0.0.1:7430/readyz"]}

  controller:
    <<: *control
    command: [serve, controller]
    environment:
      <<: *control-settings
      SKERRY_CONTROLLER_LISTEN: 0.0.0.0:7421
      SKERRY_OBJECT_STORE_URL: s3://skerry
      AWS_ENDPOINT: http://s3:8333
      AWS_ACCESS_KEY_ID: skerry
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run deploy/compose/init}
    secrets:
      - {source: controller-token, target: /etc/skerry/cluster/controller-token}
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_healthy}
    healthcheck: {<<: *health, test: [CMD, curl, -fsS, "http://127.0.0.1:7431/readyz"]}

  credential:
    <<: *control
    command: [serve, credential]
    environment:
      <<: *control-settings
      SKERRY_CREDENTIAL_LISTEN: 0.0.0.0:7423
    secrets:
      - {source: master-key, target: /etc/skerry/cluster/master-key}
      - {source: authority, target: /etc/skerry/cluster/authority}
    healthcheck: {<<: *health, test: [CMD, curl, -fsS, "http://127.0.0.1:7432/readyz"]}

  e2b:
    <<: *control
    command: [serve, e2b]
    environment:
      <<: *settings
      SKERRY_API_ADDRESS: api:7420
      SKERRY_E2B_LISTEN: 0.0.0.0:7426
    networks: [default]
    ports: ["127.0.0.1:7426:7426"]
    healthcheck: {<<: *health, test: [CMD, curl, -fsS, "http://127.0.0.1:7433/readyz"]}

  # Builds the guest, mounts the pool and enrols the node. It listens on nothing, and stays so that
  # it runs again after a reboot, and can clear up after the six below.
  node:
    <<: *node
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args: [BASE_IMAGE, PIP_INDEX_URL]
    command: [serve, node, --ready-file, /tmp/ready]
    cap_add:
      - CHOWN
      - DAC_OVERRIDE
      - FOWNER
      - SYS_ADMIN # Mounts.
      - KILL # The VMs of warm slots, when clearing up.
      # These are for installing Debian into the guest's disks.
      - FSETID
      - MKNOD
      - SETGID
      - SETUID
      - SYS_CHROOT
    security_opt: ["no-new-privileges:true", "apparmor=unconfined"]
    pid: host
    cgroup: host
    # A loop device is made on demand, and appears in the machine's /dev alone.
    device_cgroup_rules: ["c 10:237 rw", "b 7:* rw"]
    volumes: [*namespaces, *pool, *cgroups, "/dev:/dev"]
    tmpfs: [/tmp]
    secrets:
      - {source: node-token, target: /etc/skerry/cluster/node-token}
    depends_on: {credential: {condition: service_healthy}}
    healthcheck: {<<: *health, start_period: 30m, test: [CMD, test, -e, /tmp/ready]}

  volume:
    <<: *node
    command: [serve, volume]
    # Each VM's files belong to a uid of its own.
    cap_add: [CHOWN, DAC_OVERRIDE]
    volumes:
      - *sockets
      - ${NODE_HOME:-/var/lib/skerry-node}:${NODE_HOME:-/var/lib/skerry-node}:rslave
    healthcheck: {<<: *health, test: [CMD, curl, -fsS, "http://127.0.0.1:7436/readyz"]}

  network:
    <<: *node
    command: [serve, network]
    cap_add:
      - DAC_OVERRIDE # The gateway's socket.
      - NET_ADMIN
      - NET_BIND_SERVICE
      - SYS_ADMIN # Namespaces, and the mounts that name them.
    # It sets each new namespace's own entries in /proc/sys.
    security_opt: ["no-new-privileges:true", "apparmor=unconfined", "systempaths=unconfined"]
    devices: [/dev/net/tun]
    volumes: [*namespaces]
    healthcheck: {<<: *health, test: [CMD, curl, -fsS, "http://127.0.0.1:7437/readyz"]}

  dataplane:
    <<: *node
    command: [serve, dataplane]
    cap_add:
      - CHOWN
      - DAC_OVERRIDE
      - FOWNER
      - KILL
      - MKNOD # The jailer gives each VM a /dev/kvm of its own.
      - NET_ADMIN
      - SETGID
      - SETUID
      - SYS_ADMIN
    # Docker's filter refuses the jailer's pivot_root. Each VMM installs a stricter one.
    security_opt: ["no-new-privileges:true", "apparmor=unconfined", "seccomp=unconfined"]
    # With these, a VM belongs to the machine and not to this container.
    pid: host
    cgroup: host
    devices: [/dev/net/tun]
    volumes: [*sockets, *pool, *cgroups]
    healthcheck: {<<: *health, test: [CMD, curl, -fsS, "http://127.0.0.1:7438/readyz"]}

  # These three use their two capabilities to become users of their own, and so lose them.
  gateway:
    <<: *node
    command: [serve, gateway]
    cap_add: [SETGID, SETUID]
    volumes:
      - *sockets
      - ${NODE_HOME:-/var/lib/skerry-node}/services/gateway:${NODE_HOME:-/var/lib/skerry-node}/services/gateway
    healthcheck: {<<: *health, test: [CMD, curl, -fsS, "http://127.0.0.1:7439/readyz"]}

  template:
    <<: *node
    command: [serve, template]
    cap_add: [SETGID, SETUID]
    volumes:
      - *sockets
      - ${NODE_HOME:-/var/lib/skerry-node}/services/template:${NODE_HOME:-/var/lib/skerry-node}/services/template
    healthcheck: {<<: *health, test: [CMD, curl, -fsS, "http://127.0.0.1:7435/readyz"]}

  vm:
    <<: *node
    command: [serve, vm]
    cap_add: [SETGID, SETUID]
    volumes:
      - *sockets
      - ${NODE_HOME:-/var/lib/skerry-node}/services/vm:${NODE_HOME:-/var/lib/skerry-node}/services/vm
    healthcheck: {<<: *health, test: [CMD, curl, -fsS, "http://127.0.0.1:7434/readyz"]}

  # Only deploy/compose/init runs it.
  init:
    <<: *skerry
    profiles: [init]
    restart: "no"
    command: [cluster, init, /secrets/cluster]
    network_mode: none
    volumes: ["./deploy/compose/secrets:/secrets"]

  postgres:
    <<: *confined
    image: ${POSTGRES_IMAGE:-postgres:17}
    user: postgres
    environment:
      POSTGRES_USER: skerry
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/compose/init}
    networks: [storage]
    volumes: ["postgres:/var/lib/postgresql/data"]
    tmpfs: [/tmp, "/var/run/postgresql:mode=1777"]
    healthcheck: {<<: *health, test: [CMD, pg_isready, --host=127.0.0.1, --username=skerry]}

  s3:
    <<: *confined
    image: ${S3_IMAGE:-chrislusf/seaweedfs:4.18}
    user: seaweed
    entrypoint: [weed, -logtostderr, server]
    command:
      - -dir=/data
      # Its master, volume server and filer ask for no key.
      - -ip=127.0.0.1
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    # This key is an administrator's, so the first object makes the bucket.
    environment:
      AWS_ACCESS_KEY_ID: skerry
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run deploy/compose/init}
    networks: [storage]
    volumes: ["s3:/data"]
    tmpfs: [/tmp]
    stop_grace_period: 1m
    healthcheck: {<<: *health, test: [CMD, wget, -qO-, "http://127.0.0.1:8333/healthz"]}

  jaeger:
    <<: *confined
    image: ${JAEGER_IMAGE:-jaegertracing/all-in-one:1.76.0}
    command: [--memory.max-traces=20000]
    environment:
      COLLECTOR_OTLP_HTTP_HOST_PORT: 0.0.0.0:4318
    ports: ["127.0.0.1:16686:16686"]
    healthcheck: {<<: *health, test: [CMD, wget, -qO-, "http://127.0.0.1:14269/"]}

  prometheus:
    <<: *confined
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command: [--config.file=/etc/skerry/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - prometheus:/prometheus
      - ./deploy/compose/prometheus.yml:/etc/skerry/prometheus.yml:ro
      - ./deploy/prometheus/alerts.yml:/etc/skerry/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]
    healthcheck: {<<: *health, test: [CMD, wget, -qO-, "http://127.0.0.1:9090/-/ready"]}

  grafana:
    <<: *confined
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.2.0}
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run deploy/compose/init}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/skerry/dashboards/skerry.json
    volumes:
      - grafana:/var/lib/grafana
      - ./deploy/compose/grafana/datasources.yml:/etc/grafana/provisioning/datasources/skerry.yml:ro
      - ./deploy/compose/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/skerry.yml:ro
      - ./deploy/grafana/skerry.json:/etc/skerry/dashboards/skerry.json:ro
    tmpfs: [/tmp]
    ports: ["127.0.0.1:3000:3000"]
    healthcheck: {<<: *health, test: [CMD, wget, -qO-, "http://127.0.0.1:3000/api/health"]}

networks:
  # No container of the node is on it.
  storage: {internal: true}

volumes: {postgres: {}, s3: {}, prometheus: {}, grafana: {}}

secrets:
  api-key: {file: deploy/compose/secrets/cluster/api-key}
  api-token: {file: deploy/compose/secrets/cluster/api-token}
  authority: {file: deploy/compose/secrets/cluster/authority}
  controller-token: {file: deploy/compose/secrets/cluster/controller-token}
  master-key: {file: deploy/compose/secrets/cluster/master-key}
  node-token: {file: deploy/compose/secrets/cluster/node-token}
