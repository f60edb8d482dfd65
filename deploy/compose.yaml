# Headrace on the CPU, with Prometheus and Grafana. For a GPU, add `-f deploy/compose.gpu.yaml`.
name: headrace

services:
  headrace:
    image: headrace:cpu
    pull_policy: build
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    command:
      - serve
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --config=/etc/headrace/headrace.toml
    environment:
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - headrace:/var/lib/headrace
      # A folder, as a file that is mounted alone does not show the edits of most editors.
      - ${HEADRACE_CONFIG:?name the folder of headrace.toml, which holds the API keys}:/etc/headrace:ro
    stop_grace_period: 45s  # --shutdown-timeout, and time to stop the engines
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://localhost:8000/health')"]
      start_period: 30m

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [headrace-key]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set a password for Grafana's admin}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana-source.yml:/etc/grafana/provisioning/datasources/headrace.yml:ro
      - ./monitoring/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/headrace.yml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/headrace.json:ro
    restart: unless-stopped

secrets:
  headrace-key: {environment: HEADRACE_METRICS_KEY}

volumes:
  headrace:
  prometheus:
