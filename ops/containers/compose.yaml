# Copy env.example to .env, fill it in, then: docker compose up --build
# With GPUs: docker compose --profile gpu --profile second-judge -f compose.yaml -f compose.gpu.yaml up --build
x-worker: &worker
  build: {context: ../.., dockerfile: ops/containers/Containerfile, target: worker}
  # Exit code 0 is a finished run, or one that needs a person; see the Containerfile.
  restart: on-failure
  stop_grace_period: 90s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on: [nats, postgres]
  environment:
    STREAMRL_BUS_URL: nats://streamrl:${NATS_PASSWORD:?}@nats:4222
    STREAMRL_STORE_URL: postgresql://streamrl:${POSTGRES_PASSWORD:?}@postgres/streamrl
    STREAMRL_API_KEY: ${STREAMRL_API_KEY:-}
    STREAMRL_SERVER_KEY: ${STREAMRL_SERVER_KEY:-}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - state:/var/lib/streamrl
    - ${PROJECT:?the folder that streamrl init wrote}:/project:ro

x-server: &server
  <<: *worker
  profiles: [gpu]
  build:
    context: ../..
    dockerfile: ops/containers/Containerfile
    target: server
    args: {ENGINE: "${ENGINE:-vllm==0.36.0}"}
  # A crashed engine can exit with 0.
  restart: always
  shm_size: 8gb
  deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}

services:
  scheduler:
    <<: *worker
    command: worker scheduler /project/${CONFIG:?} --set metrics.host=0.0.0.0 --set metrics.port=9400 --set metrics.linger_seconds=45
  learner:
    <<: *worker
    command: worker learner /project/${CONFIG:?} --set metrics.host=0.0.0.0 --set metrics.port=9400 --set metrics.linger_seconds=45
  rollout:
    <<: *worker
    command: worker rollout /project/${CONFIG:?} --set metrics.host=0.0.0.0 --set metrics.port=9400 --set metrics.linger_seconds=45
  judge:
    <<: *worker
    command: worker judge /project/${CONFIG:?} --set metrics.host=0.0.0.0 --set metrics.port=9400 --set metrics.linger_seconds=45
  tutor:
    <<: *worker
    command: worker tutor /project/${CONFIG:?} --set metrics.host=0.0.0.0 --set metrics.port=9400 --set metrics.linger_seconds=45

  policy-server:
    <<: *server
    command: serve policy /project/${CONFIG:?} --host 0.0.0.0 --set servers.vllm=/opt/engine --set servers.sglang=/opt/engine
  judge-server-1:
    <<: *server
    command: serve judge-1 /project/${CONFIG:?} --host 0.0.0.0 --set servers.vllm=/opt/engine --set servers.sglang=/opt/engine
  judge-server-2:
    <<: *server
    profiles: [second-judge]
    command: serve judge-2 /project/${CONFIG:?} --host 0.0.0.0 --set servers.vllm=/opt/engine --set servers.sglang=/opt/engine

  nats:
    image: docker.io/library/nats:2.11
    # It needs no volume: the scheduler sends again whatever a restart loses.
    command: [--config, /etc/nats.conf]
    environment:
      # NATS parses the value, and without the inner quotes would take 12e5 for a number.
      NATS_PASSWORD: '"${NATS_PASSWORD:?}"'
    volumes:
      - ./nats.conf:/etc/nats.conf:ro
    restart: unless-stopped

  postgres:
    image: docker.io/library/postgres:17
    environment:
      POSTGRES_USER: streamrl
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
      READER_PASSWORD: ${READER_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./reader.sql:/docker-entrypoint-initdb.d/reader.sql:ro
    ports: ["127.0.0.1:5432:5432"]
    restart: unless-stopped

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    volumes:
      - prometheus:/prometheus
      - ../prometheus:/etc/prometheus:ro
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/streamrl.json
      READER_PASSWORD: ${READER_PASSWORD:?}
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  state:
  postgres:
  prometheus:
