# For `promtool test rules`. The model `good` must raise nothing.
rule_files: [../../deploy/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="headrace", instance="a"}', values: 0x20}
      - {series: 'process_cpu_seconds_total{job="headrace", instance="b"}', values: 0+58x20}
      - {series: 'process_cpu_seconds_total{job="headrace", instance="c"}', values: 0+20x20}
      - {series: 'vllm:num_requests_waiting{model_name="good"}', values: 0x20}
      - {series: 'vllm:num_requests_waiting{model_name="empty"}', values: 0x20}
      - {series: 'vllm:num_requests_waiting{model_name="unloaded"}', values: 0x20}
      - {series: 'headrace_model_on_standby{model_name="unloaded"}', values: 1x20}
      - {series: 'headrace_model_on_standby{model_name="bad"}', values: 0x20}
      - {series: 'vllm:num_requests_waiting{model_name="bad"}', values: 0x20}
      - {series: 'headrace_replica_ready{model_name="good", engine="0"}', values: 1x20}
      - {series: 'headrace_replica_ready{model_name="good", engine="1"}', values: 0x20}
      - {series: 'headrace_replica_ready{model_name="bad", engine="0"}', values: 0x20}
      - {series: 'headrace_restarts_total{model_name="good"}', values: 0+1x20}
      - {series: 'headrace_worker_deaths_total{model_name="good"}', values: 0x9 1x10}
      - {series: 'headrace_worker_deaths_total{model_name="bad"}', values: 0+1x20}
      - {series: 'vllm:admission_rejections_total{model_name="good"}', values: 5x20}
      - {series: 'vllm:admission_rejections_total{model_name="bad"}', values: 0+1x20}
      - {series: 'vllm:request_success_total{model_name="good", finished_reason="stop"}', values: 0+1000x20}
      - {series: 'vllm:request_success_total{model_name="good", finished_reason="error"}', values: 0+1x20}
      - {series: 'vllm:request_success_total{model_name="bad", finished_reason="error"}', values: 0+1x20}
      - {series: 'headrace_queue_wait_seconds_bucket{model_name="good", class="bulk", le="5"}', values: 0x20}
      - {series: 'headrace_queue_wait_seconds_bucket{model_name="good", class="bulk", le="+Inf"}', values: 0+9x20}
      - {series: 'headrace_queue_wait_seconds_bucket{model_name="bad", class="interactive", le="5"}', values: 0x20}
      - {series: 'headrace_queue_wait_seconds_bucket{model_name="bad", class="interactive", le="+Inf"}', values: 0+9x20}
      - {series: 'headrace_resumes_total{model_name="good"}', values: 0x9 200x10}
      - {series: 'headrace_resumes_total{model_name="bad"}', values: 0+3x20}
    promql_expr_test:
      - expr: count by (alertname, model_name, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="HeadraceDown", instance="a"}', value: 1}
          - {labels: '{alertname="HeadraceFrontIsFull", instance="b"}', value: 1}
          - {labels: '{alertname="HeadraceHasNoReplica", model_name="empty"}', value: 1}
          - {labels: '{alertname="HeadraceHasNoReplica", model_name="bad"}', value: 1}
          - {labels: '{alertname="HeadraceReplicaKeepsRestarting", model_name="bad"}', value: 1}
          - {labels: '{alertname="HeadraceRefusesRequests", model_name="bad"}', value: 1}
          - {labels: '{alertname="HeadraceAnswersFail", model_name="bad"}', value: 1}
          - {labels: '{alertname="HeadraceChatsWait", model_name="bad"}', value: 1}
          - {labels: '{alertname="HeadraceKeepsLosingWorkers", model_name="bad"}', value: 1}
