# A controller, Prometheus and Grafana on this machine's loopback. docs/deploying.md has the steps.
name: ttp
x-host: &host
  network_mode: host  # The ranks run on the machine itself.
  restart: unless-stopped
services:
  controller:
    <<: *host
    build: {context: .., dockerfile: deploy/Dockerfile}
    user: ${TTP_USER:?set it to the ranks' uid:gid}
    read_only: true
    stop_grace_period: 10m
    environment:
      TTP_RUN_DIR: ${TTP_RUN_DIR:?set it to an absolute path}
      TTP_WORLD_SIZE: ${TTP_WORLD_SIZE:?set it to the number of ranks}
      TTP_LISTEN: 127.0.0.1:29400
      TTP_METRICS_LISTEN: 127.0.0.1:29401
      TTP_PAGE_LISTEN: 127.0.0.1:29402
    volumes:
      - {type: bind, source: "${TTP_RUN_DIR}", target: "${TTP_RUN_DIR}"}
  prometheus:
    <<: *host
    image: prom/prometheus:v2.53.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=60d
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - metrics:/prometheus
  grafana:
    <<: *host
    image: grafana/grafana:11.1.0
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose one for its admin}
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/ttp.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/ttp.yml:ro
      - ./grafana/ttp.json:/etc/grafana/ttp/ttp.json:ro
volumes:
  metrics:
